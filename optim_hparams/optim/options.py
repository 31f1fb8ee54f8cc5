"""The keyword-only options that every fused optimizer takes. Each is declared once, here."""

from __future__ import annotations

import inspect
import re
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args, get_origin, get_type_hints

import torch

from .._errors import ConfigError, brief, choose, fold, under
from .clip import ClipLike

_DTYPE_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16", "none": "auto"}

# Where an option's value is kept.
Scope = Literal[
    "optimizer",  # once for the whole optimizer
    "storage",  # likewise, but a group may have its own. It says how state is held, so no checkpoint restores it
    "add-on",  # in each group, like lr. Its default leaves it off
    "torch",  # in each group, where torch expects it
]


class Option(NamedTuple):
    scope: Scope
    default: Any
    help: str
    choices: tuple[str, ...] = ()


# A `Literal` gives an editor the choices. The `str` beside it lets a program pass on what it has read.
# fmt: off
class KernelOptions(TypedDict, total=False):
    """The options that are no hyperparameters, and so no fields of an optimizer's dataclass."""

    clip: Annotated[ClipLike, Option(
        "optimizer", None, "A number clips the gradients' global norm. A `Clip` offers other kinds.")]
    nonfinite: Annotated[Literal["auto", "skip", "raise", "propagate"] | str, Option(
        "optimizer", "auto",
        "What NaN or inf in a gradient does: auto, skip, raise or propagate. auto skips when clipping.")]
    max_skips: Annotated[int | None, Option("optimizer", None, "If set, raise after this many skipped steps in a row.")]
    backend: Annotated[Literal["auto", "torch", "cpu", "triton"] | str, Option(
        "optimizer", "auto", "auto, cpu, triton or torch. auto takes the device's kernel where that can serve.")]
    rounding: Annotated[Literal["auto", "nearest", "stochastic", "kahan"] | str, Option(
        "storage", "auto", "auto (stochastic), kahan or nearest, for bf16 and fp16 weights.")]
    state_dtype: Annotated[Literal["auto", "fp32", "bf16", "8bit"] | str | torch.dtype | None, Option(
        "storage", "auto", "auto, fp32, bf16 or 8bit. auto is the parameter's dtype, and fp32 for 16-bit weights.")]
    offload: Annotated[bool, Option("storage", False, "Keep the state of GPU parameters in pinned host memory.")]


class Options(KernelOptions, total=False):
    """The keyword arguments that every fused optimizer takes besides its hyperparameters, and `adopt` too."""

    cautious: Annotated[bool, Option(
        "add-on", False, "Update only the elements where the step agrees in sign with the gradient.")]
    cautious_decay: Annotated[bool, Option(
        "add-on", False, "Decay only the weights that the step moves towards 0 anyway.")]
    ema_decay: Annotated[float | None, Option(
        "add-on", None, "If set, keep a moving average of the weights with this decay rate.")]
    ema_warmup: Annotated[bool, Option("add-on", False, "Limit that rate to (1 + step) / (10 + step).")]
    fused: Annotated[bool | None, Option("torch", None, "If true, a GradScaler leaves the unscaling to the step.")]


class TorchOptions(Options, total=False):
    """`Options`, with the keyword arguments that torch's own optimizers have."""

    maximize: Annotated[bool, Option("torch", False, "Ascend instead of descending.")]
    foreach: Annotated[bool | None, Option("torch", None, "It has no effect, since `backend` chooses.")]
    capturable: Annotated[bool, Option("torch", False, "It must be false.")]
    differentiable: Annotated[bool, Option("torch", False, "It must be false.")]
# fmt: on


def _with_choices(hint: Any) -> Option:
    types, option = get_args(hint)
    literals = (kind for kind in get_args(types) if get_origin(kind) is Literal)
    return option._replace(choices=get_args(next(literals, None)))


OPTIONS = {name: _with_choices(hint) for name, hint in get_type_hints(TorchOptions, include_extras=True).items()}


def with_options_described(docstring: str) -> str:
    """An optimizer's docstring, with a line for each option in place of the entry `options`."""
    lines = "".join(
        f"    {name}: {option.help}\n" for name, option in OPTIONS.items() if f"    {name}:" not in docstring
    )
    return re.sub(r"^    \*\*options: .*\n(?:        .*\n)*", lines, inspect.cleandoc(docstring), flags=re.MULTILINE)


def defaults_of(*scopes: Scope) -> dict[str, Any]:
    """The options that are kept in those places, with their defaults."""
    return {name: option.default for name, option in OPTIONS.items() if option.scope in scopes}


def read_option(name: str, value: Any) -> Any:
    """The standard spelling of an option's value."""
    option = OPTIONS[name]
    with under(name):
        if isinstance(option.default, bool):
            if value not in (True, False):
                raise ConfigError(f"expected true or false, got {brief(value)}")
            return bool(value)
        if name == "state_dtype":
            spelt = fold(value).removeprefix("torch.")
            value = _DTYPE_NAMES.get(spelt, spelt)
            if value == "fp16":
                raise ConfigError("fp16 state underflows: squares of small gradients become 0. Use bf16, 8bit or fp32")
        return choose(name, value, option.choices) if option.choices else value
