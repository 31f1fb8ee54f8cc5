"""The keyword-only options that every fused optimizer takes."""

from __future__ import annotations

from typing import Any, TypedDict

import torch

from .._errors import ConfigError, brief, choose, fold, under
from ..backends.choice import BACKENDS
from .clip import Clip

CHOICES = {
    "backend": BACKENDS,
    "rounding": ("auto", "nearest", "stochastic", "kahan"),
    "state_dtype": ("auto", "fp32", "bf16", "8bit"),
    "nonfinite": ("auto", "skip", "raise", "propagate"),
}
DEFAULTS: dict[str, Any] = {**{name: choices[0] for name, choices in CHOICES.items()}, "offload": False}
OPTIONS = ("clip", *DEFAULTS, "max_skips")
OF_STORAGE = ("rounding", "state_dtype", "offload")  # a group may have its own
OPTIMIZER_WIDE = tuple(name for name in OPTIONS if name not in OF_STORAGE)

# Settings of each group, like lr, with the values that leave them off.
ADD_ONS = {"cautious": False, "cautious_decay": False, "ema_decay": None, "ema_warmup": False}

# torch's arguments that choose an implementation. They are kept in the groups, where torch expects them.
HINTS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}

_DTYPE_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16", "none": "auto"}


class Options(TypedDict, total=False):
    clip: Clip | float | None
    nonfinite: str
    max_skips: int | None
    backend: str
    rounding: str
    state_dtype: str | torch.dtype | None
    fused: bool | None
    cautious: bool
    cautious_decay: bool
    ema_decay: float | None
    ema_warmup: bool
    offload: bool


class TorchOptions(Options, total=False):
    maximize: bool
    foreach: bool | None
    capturable: bool
    differentiable: bool


def read_option(name: str, value: object) -> Any:
    """The standard spelling of an option's value."""
    with under(name):
        if name == "offload":
            if value not in (True, False):
                raise ConfigError(f"expected true or false, got {brief(value)}")
            return bool(value)
        if name == "state_dtype":
            spelt = fold(value).removeprefix("torch.")
            value = _DTYPE_NAMES.get(spelt, spelt)
            if value == "fp16":
                raise ConfigError("fp16 state underflows: squares of small gradients become 0. Use bf16, 8bit or fp32")
        return choose(name, value, CHOICES[name])
