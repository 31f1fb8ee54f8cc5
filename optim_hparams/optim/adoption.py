"""Taking over from an optimizer that someone else has built."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

from torch.optim import Optimizer
from typing_extensions import Unpack

from .._errors import ConfigError, brief, unknown
from .._torch import STEPPED, WATCHED, holds_hooks
from ..foreign.entry import Foreign
from ..foreign.table import by_class
from ..params.state import IN_FP32
from .adafactor import Adafactor, AdafactorHF
from .adam import Adam, AdamW, RAdam
from .ademamix import AdEMAMix
from .base import ClippingOptimizer
from .fused import FusedOptimizer
from .lamb import LARS, Lamb
from .lion import Lion
from .muon import Muon
from .options import Options, defaults_of, read_option
from .prodigy import Prodigy
from .rmsprop import RMSprop, RMSpropTF
from .schedule_free import AdamWScheduleFree
from .sgd import SGD
from .wrapped import unwrapped

_EQUIVALENTS: dict[str, Any] = {
    "adam": Adam, "adamw": AdamW, "radam": RAdam, "sgd": SGD, "rmsprop": RMSprop, "rmsprop_tf": RMSpropTF, "lion": Lion,
    "muon": Muon, "lamb": Lamb, "lars": LARS, "adafactor": Adafactor, "adafactor_hf": AdafactorHF, "ademamix": AdEMAMix,
    "prodigy": Prodigy, "adamw_schedule_free": AdamWScheduleFree,
}  # fmt: skip


def adopt(optimizer: Optimizer, **options: Unpack[Options]) -> ClippingOptimizer:
    """Our equivalent of another library's optimizer, with its state so far and its hooks.

    The result has the very same group dicts, so a scheduler that was made for the original goes on driving it. The
    original refuses to step afterwards. One of ours comes back as it is.

    Args:
        optimizer: One of torch's, bitsandbytes', torchao's, timm's, transformers', torch-optimizer's, prodigyopt's or
            schedulefree's.
        **options: Any of `Options`, such as `clip` or `state_dtype`.

    Raises:
        ConfigError: If we lack its class or one of its settings. It is then unchanged.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, got {type(optimizer).__name__}")
    if odd := options.keys() - Options.__annotations__.keys():
        raise TypeError(unknown("option", odd.pop(), Options.__annotations__))
    if isinstance(inner := unwrapped(optimizer), ClippingOptimizer):
        _apply_to_ours(inner, options)
        return optimizer  # type: ignore[return-value]
    if inner is not optimizer:
        raise ConfigError(f"{type(optimizer).__name__} is a wrapper: adopt its optimizer before a trainer wraps it")
    try:
        ours = _equivalent(optimizer, entry := _entry_for(optimizer), options)
    except ValueError as error:
        raise ConfigError(f"cannot adopt {type(optimizer).__module__}.{type(optimizer).__name__}: {error}") from None
    betas = [group.get("betas") for group in optimizer.param_groups]
    _hand_over(optimizer, ours)
    if entry.first_beta is not None:
        _follow_first_beta(ours, entry.first_beta, betas)
    return ours


def _apply_to_ours(optimizer: ClippingOptimizer, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        now = getattr(optimizer, "_max_skips" if name == "max_skips" else name, optimizer.defaults.get(name))
        if name != "clip" and now != read_option(name, value):
            raise ConfigError(f"this {type(optimizer).__name__} is ours already: give it to its constructor", [name])
    if "clip" in options:
        optimizer.clip = options["clip"]


def _entry_for(optimizer: Optimizer) -> Foreign:
    step = vars(optimizer).get("step")
    if hasattr(step, "adopted"):
        raise ValueError("it has been adopted already. Use the optimizer that came of that")
    if step is not None and (hasattr(step, "stepping") or not hasattr(step, WATCHED)):
        raise ValueError("its `step` has been replaced, so it may not be what its class says")
    for base in type(optimizer).__mro__:
        if entry := by_class(base.__module__.partition(".")[0], base.__name__):
            if changed := _overridden(type(optimizer), base):
                raise ValueError(f"it overrides {', '.join(changed)}, so it is not its base {base.__name__}")
            return entry
    raise ValueError("it has no equivalent here. `optim.set_clip` and `optim.recording` work on it as it is")


def _overridden(cls: type, base: type) -> list[str]:
    """torch wraps the `step` of each class that it builds, which overrides nothing."""
    methods = (name for name, _ in inspect.getmembers(base, inspect.isfunction) if not name.startswith("__"))
    return [name for name in methods if inspect.unwrap(getattr(cls, name)) is not inspect.unwrap(getattr(base, name))]


def _equivalent(optimizer: Optimizer, entry: Foreign, options: Mapping[str, Any]) -> FusedOptimizer:
    cls, held = _EQUIVALENTS[entry.key], entry.held(optimizer)
    on_object = {name: getattr(optimizer, name) for name in entry.attributes}
    defaults, *groups = (
        {**entry.settings(group), **on_object} for group in (optimizer.defaults, *optimizer.param_groups)
    )
    clips = {group.pop("clip", None) for group in (defaults, *groups)}
    if len(clips) > 1:
        raise ValueError("its groups clip at different norms")
    for group, original in zip(groups, optimizer.param_groups):
        group.update(
            {name: options[name] for name in defaults_of("add-on", "torch") if name in options}, lr=original["lr"]
        )
        if group.get("initial_lr") is not None:  # a scheduler may have lowered the lr already
            group.setdefault("decay_lr", float(group["initial_lr"]))
        if exempt := [n for n, param in enumerate(group["params"]) if id(param) in held.in_fp32]:
            group[IN_FP32] = exempt

    takes = {*inspect.signature(cls).parameters, *defaults_of("add-on", "torch")}
    arguments = {key: value for key, value in defaults.items() if key in takes}
    ours: FusedOptimizer = cls(groups, **{**arguments, "clip": clips.pop(), **held.options, **options})
    for key in defaults.keys() - {*ours.defaults, *ours.rule.kept}:  # of a subclass, or of a later version
        if value := next(filter(None, (group.get(key) for group in groups)), None):
            raise ValueError(f"it has {key}={brief(value)}, which our {entry.key} lacks")
    if any(optimizer.state.values()):
        bare = object.__new__(type(optimizer))  # without the hooks, which are for real saves
        vars(bare).update({name: {} if holds_hooks(name) else value for name, value in vars(optimizer).items()})
        ours.load_state_dict(bare.state_dict(), hparams="config")
        for group, original in zip(ours.param_groups, optimizer.param_groups):
            group["lr"] = original["lr"]  # which may be a tensor that its owner fills
    if held.is_paged and "offload" not in options:
        warnings.warn("the state is no longer paged. The option `offload` keeps it in host memory", stacklevel=3)
    return ours


def _hand_over(original: Optimizer, ours: FusedOptimizer) -> None:
    """Give `ours` the original's groups and hooks, and disable the original. Nothing here can fail."""
    for group, new in zip(original.param_groups, ours.param_groups):
        group.clear()
        group.update(new)
    ours.param_groups, original.state = original.param_groups, ours.state
    ours._flat_shards.note(ours.param_groups)
    vars(ours).update({name: hooks for name, hooks in vars(original).items() if holds_hooks(name)})

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"this {name} has been adopted: use the optimizer that `optim.adopt` returned")

    # A scheduler warns unless it finds these two marks on the optimizer that it was made for.
    name = type(original).__name__
    vars(refuse).update({"adopted": True, WATCHED: True})
    vars(original).update(
        {STEPPED: True}, step=refuse, state_dict=refuse, load_state_dict=refuse, add_param_group=refuse
    )


def _follow_first_beta(optimizer: FusedOptimizer, setting: str, betas: list[Any]) -> None:
    """A cyclic scheduler that was made for the original goes on writing `betas`."""
    for group, pair in zip(optimizer.param_groups, betas):
        group["betas"] = pair

    def follow(optimizer: Optimizer, *_: Any) -> None:
        for number, group in enumerate(optimizer.param_groups[: len(betas)]):
            if group["betas"] != betas[number]:
                betas[number], group[setting] = group["betas"], group["betas"][0]

    optimizer.register_step_pre_hook(follow)
