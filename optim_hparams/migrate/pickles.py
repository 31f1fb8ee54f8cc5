"""Bringing the attributes of a pickled object up to date. Each function serves one `__setstate__`.

Pickles also name functions that nothing else needs: `Decoded` in `params/eight_bit.py`, and `inverse_sqrt` and
`stable_then_linear` in `schedules/shapes.py`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from .state_dicts import FORMAT_VERSION

Attributes = dict[str, Any]

_ADD_ONS_OFF = {"cautious": False, "cautious_decay": False, "ema_decay": None, "ema_warmup": False}


def of_dataclass(cls: Any, saved: Attributes) -> Attributes:
    """A field that has been added since gets its default. Only a list's is not found on the class."""
    factories = {field.name: field.default_factory for field in dataclasses.fields(cls)}
    return {name: make() for name, make in factories.items() if make is not dataclasses.MISSING} | saved


def of_optimizer(saved: Attributes) -> Attributes:
    """A fused or a combined one."""
    renamed = {"_memory": "_saved_skip_state", "_whose_hparams": "_resume_policy"}
    saved = {renamed.get(name, name): value for name, value in saved.items()}
    if "_members" in saved:
        saved.setdefault("_groups", [group for member in saved["_members"] for group in member.param_groups])
    groups = saved["_groups" if "_members" in saved else "param_groups"]
    for group in (group for group in groups if "format_version" in group):
        group.update({"state_forms": (), "code_orders": (), **group, "format_version": FORMAT_VERSION})
    if "_options" in saved:
        saved["_options"] = {"offload": False, **saved["_options"]}
        for settings in (saved["defaults"], *groups):
            settings.update({name: off for name, off in _ADD_ONS_OFF.items() if name not in settings})
    return saved


def of_scheduler(saved: Attributes, make: Mapping[str, Callable[..., Any]]) -> Attributes:
    """`make` has the classes of its parts, by name."""
    if "_tracks" not in saved:  # 0.1.0
        tracks = [make["Track"](saved["_schedule"])] if saved["_schedule"] else []
        saved = {**saved, "_tracks": tracks, "_plateaus": [], "_position": make["Position"](), "_accounts": []}
    if "_resume" not in saved:  # and 0.2.0
        progress = make["Progress"](saved["last_epoch"], {}, list(saved.get("_lrs_once_scheduled", ())), ())
        resume = make["_Resume"](progress if saved.get("_has_loaded") else None, saved.get("_loaded_lrs"))
        saved = {**saved, "_resume": resume}
    return saved


def of_inf_sgd(saved: Attributes) -> Attributes:
    """0.1.0 kept the arguments of pi-limit's optimizer in dataclasses."""
    if "_sgd" not in saved:
        return saved
    multipliers = ("first_layer_lr_mult", "last_layer_lr_mult", "bias_lr_mult", "apply_lr_mult_to_wd")
    return {
        **{name: getattr(saved["_groups"], name) for name in multipliers},
        "model": saved["_model"],
        "lr": saved["lr"],
        "wd": saved["_sgd"].weight_decay,
        "momentum": saved["_sgd"].momentum,
        "gclip": max(saved["gclip"] or 0, 0),
        "gclip_per_param": saved["_per_param"],
    }


def of_inf_multi_step_lr(saved: Attributes) -> Attributes:
    """0.1.0 kept the arguments inside the schedule's function."""
    if "_schedule" not in saved:
        return saved
    _, first_lr, shape = saved["_schedule"].args
    return {**saved, "_first_lr": first_lr, "gamma": shape.args[0], "milestones": shape.args[1]}
