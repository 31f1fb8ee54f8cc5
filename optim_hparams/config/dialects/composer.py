"""Composer's yahp files. llm-foundry shares their clipping and schedules."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Any

from ..._errors import fold
from ..node import Node
from .view import View, norm_clip, take

Named = list[tuple[str, Node]]

_TIME_FIELDS = ("tmax", "t0", "stepsize", "milestones", "decayperiod", "tscale", "tcooldown")
_ALGORITHMS_LEFT_BEHIND = ("sam", "swa", "ema", "layer_freezing")


def detect(view: View) -> bool:
    if view.has("optimizers"):
        return True
    optimizer = view.node.find("optimizer")
    is_keyed_by_name = optimizer is not None and any(view.catalog.key("optimizer", key) for key in optimizer.children)
    algorithms = dict(_named(view.node.find("algorithms")))
    has_clipping = view.has("grad_clip_norm") or "gradient_clipping" in algorithms or "agc" in algorithms
    return is_keyed_by_name and (has_clipping or view.has("schedulers"))


def read(view: View) -> dict[str, Any]:
    if view.get("optimizers") and view.get("optimizer"):
        raise view.node.error("the file has both `optimizer` and `optimizers`: keep one")
    node = view.get("optimizers") or view.get("optimizer")
    optimizer = None
    if node is not None:
        node.check("optimizers")
        if len(entries := _named(node)) != 1:
            raise node.error(f"expected one optimizer with its settings under it, got {len(entries)}", "optimizers")
        optimizer = node.holding(dict(entries))
    if view.get("schedulers") and view.get("scheduler"):
        raise view.node.error("the file has both `scheduler` and `schedulers`: keep one")
    schedules = view.get("schedulers") or view.get("scheduler")
    if schedules is not None:
        schedules.check("schedulers")
    return {"optimizer": optimizer, **read_shared(view, _named(schedules))}


def _named(node: Node | None) -> Named:
    """The entries of a list or a map. yahp tells repeated names apart by a `+suffix`."""
    items = [] if node is None else node.value if isinstance(node.value, list) else [node]
    entries: Named = []
    for item in items:
        entries += [(item.value, item.holding({}))] if isinstance(item.value, str) else item.children.items()
    return [(name.partition("+")[0], settings) for name, settings in entries]


def read_shared(view: View, schedules: Named) -> dict[str, Any]:
    ratio = view.read(float, "scale_schedule_ratio", default=1.0)
    _note_algorithms(view)
    view.note_if_set("deepspeed_config.gradient_clipping", "deepspeed_config.optimizer")
    if not view.read(bool, "step_schedulers_every_batch", default=True):
        view.not_carried.append("step_schedulers_every_batch: false")
    duration = view.get("max_duration")
    if duration is not None and re.fullmatch(r"\d+", str(duration.value)):  # Composer reads a bare number as epochs
        duration = duration.holding(f"{duration.value}ep")
    if len(schedules) > 1:
        view.not_carried.append("schedulers multiply here, while in Composer the last one alone sets the lr")
    clip = _clip(view)
    if clip is not None and fold(clip.children["type"].value) == "adaptive":
        view.not_carried.append("adaptive clipping counts a weight norm as at least 1e-3 here, and Composer's does not")
    native = [_schedule(name, settings, ratio) for name, settings in schedules]
    return {
        "clip": clip,
        "scheduler": native[0] if len(native) == 1 else native or None,
        "max_duration": duration and _scaled(duration, ratio, whole_epochs=True),
    }


def _note_algorithms(view: View) -> None:
    """Note the algorithms by name, whether they stand in a list or a map."""
    node = view.node.find("algorithms")
    items = enumerate(node.value) if node and isinstance(node.value, list) else [(None, node)]
    for index, item in items:
        for name in (name for name, _ in _named(item) if name in _ALGORITHMS_LEFT_BEHIND):
            view.not_carried.append(f"algorithms.{name}")
            view.mark_read("algorithms", name if index is None else str(index))


def _clip(view: View) -> Node | None:
    algorithms = view.node.find("algorithms")
    if "agc" in dict(_named(algorithms)) and "gradient_clipping" not in dict(_named(algorithms)):
        node = dict(_named(view.get("algorithms")))["agc"]
        return norm_clip(node.find("clipping_threshold") or node.holding(0.01), "adaptive")
    if algorithms is None or "gradientclipping" not in (fold(name) for name, _ in _named(algorithms)):
        return norm_clip(view.get("grad_clip_norm"))
    algorithms.check("algorithms")
    node = next(settings for name, settings in _named(view.get("algorithms")) if fold(name) == "gradientclipping")
    node.check("algorithms", "gradient_clipping")
    settings = dict(node.children)
    kind, threshold = take(settings, "clipping_type"), take(settings, "clipping_threshold")
    if kind is None or threshold is None or settings:
        raise node.error(
            "expected clipping_type and clipping_threshold, and no more", "algorithms", "gradient_clipping"
        )
    if norm_clip(view.get("grad_clip_norm")):
        view.not_carried.append("grad_clip_norm, as algorithms.gradient_clipping wins")
    return node.holding({"type": kind, "threshold": threshold})


def _schedule(name: str, node: Node, ratio: float) -> Node:
    if node.problem or not isinstance(node.value, dict | None):
        return node.holding({name: node})
    settings = dict(node.children)
    switch = take(settings, "scale_warmup")
    scaled = (*_TIME_FIELDS, "twarmup") if switch and switch.read(bool, name, "scale_warmup") else _TIME_FIELDS
    if fold(name) == "constantwithwarmup":
        take(settings, "t_max")  # it has no effect there
    if fold(name) == "cosinewarmrestart" and (growth := node.find("t_mult")) and growth.read(float, name, "t_mult") % 1:
        settings["whole_steps"] = node.holding(True)
    if fold(name) == "exponential" and ratio != 1 and node.find("decay_period") is None:
        settings["decay_period"] = node.holding("1ep")
    return node.holding({name: {key: _scaled(v, ratio) if fold(key) in scaled else v for key, v in settings.items()}})


def _scaled(time: Node, ratio: float, whole_epochs: bool = False) -> Node:
    """A share of the run needs no scaling, since the run is scaled."""
    if isinstance(time.value, list) and not time.problem:
        return time.holding([_scaled(item, ratio) for item in time.value])
    match = re.fullmatch(
        r"(\d{1,30}(?:\.\d*)?(?:e\d\d?)?) ?(ba|ep|sp|tok|)", str(time.value).replace("_", "").lower().strip()
    )
    if ratio == 1 or match is None or time.problem:
        return time
    amount = Decimal(match[1]) * Decimal(repr(ratio))
    # Composer rounds down to whole units, but in a schedule it turns epochs into steps first.
    is_exact = match[2] == "ep" and not whole_epochs
    return time.holding(f"{amount.normalize():f}ep" if is_exact else f"{int(amount)}{match[2] or 'ba'}")
