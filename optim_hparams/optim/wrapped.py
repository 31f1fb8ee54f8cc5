"""Our methods for an optimizer that a trainer has wrapped, or that is another library's own object."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._errors import ConfigError
from .._torch import STEPPED, WATCHED
from ..params.record import Record
from .base import ClippingOptimizer
from .clip import ClipLike
from .combined import Combined


def unwrapped(optimizer: Any) -> Optimizer:
    """The optimizer inside Lightning's, Accelerate's and like wrappers."""
    inner = next((value for name in ("_optimizer", "optimizer") if (value := vars(optimizer).get(name))), None)
    return unwrapped(inner) if isinstance(inner, Optimizer) else optimizer


def set_clip(optimizer: Optimizer, clip: ClipLike) -> None:
    """Assign the clipping of any optimizer, also where `optimizer.clip = ...` would not be seen."""
    _stepping_for(optimizer).clip = clip


@contextmanager
def recording(optimizer: Optimizer) -> Iterator[Record]:
    """`optimizer.recording()`, for any optimizer."""
    inner = unwrapped(optimizer)
    earlier_step = vars(inner).get("step")
    stepping = _stepping_for(optimizer)
    is_borrowed = vars(inner).get("step") is not earlier_step
    try:
        with stepping.recording() as record:
            yield record
    finally:
        if is_borrowed:
            del vars(inner)["step"]
            vars(inner).update({"step": earlier_step} if earlier_step else {})


def averaged(optimizer: Optimizer, model: nn.Module | None = None) -> AbstractContextManager[None]:
    """`optimizer.averaged(model)`, also through a trainer's wrapper."""
    return _require_ours(optimizer, "keeps no average of ours", ", ema_decay=0.999").averaged(model)


def stepping_in_backward(optimizer: Optimizer) -> AbstractContextManager[None]:
    """`optimizer.stepping_in_backward()`, also through a trainer's wrapper."""
    if getattr(vars(optimizer).get("scaler"), "is_enabled", bool)():  # Accelerate's, with fp16
        raise ConfigError("inside backward, the gradients are still multiplied by the loss scale. Use bf16")
    return _require_ours(optimizer, "cannot step a few parameters at a time", "").stepping_in_backward()


def _require_ours(wrapper: Optimizer, lack: str, options: str) -> ClippingOptimizer:
    if not isinstance(optimizer := unwrapped(wrapper), ClippingOptimizer):
        advice = f"Use optim.adopt(optimizer{options}), before a trainer wraps it"
        raise ConfigError(f"{type(optimizer).__name__} is another library's optimizer, and {lack}. {advice}")
    return optimizer


def _stepping_for(wrapper: Optimizer) -> ClippingOptimizer:
    """Our optimizer behind `wrapper`. Another library's is patched to take its steps through one of ours."""
    optimizer = unwrapped(wrapper)
    if isinstance(optimizer, ClippingOptimizer):
        return optimizer
    if (known := getattr(vars(optimizer).get("step"), "stepping", None)) is not None:
        return known
    if "_optimizer_original_step_method" in vars(wrapper):
        raise RuntimeError(
            f"with fp16, Accelerate keeps its own copy of {type(optimizer).__name__}.step, so this would have no "
            "effect. Call optim.set_clip(optimizer, None) once before accelerator.prepare"
        )
    stepping = Combined([optimizer])

    def step(self: Any, closure: Callable[[], Any] | None = None) -> Any:
        patched = vars(self).pop("step")  # so that the call from `stepping` reaches the class's own
        try:
            setattr(self, STEPPED, True)  # as a scheduler's own patch would note
            return stepping.step(closure)
        finally:
            self.step = patched

    vars(step).update({"stepping": stepping, WATCHED: hasattr(optimizer.step, WATCHED)})
    optimizer.step = types.MethodType(step, optimizer)  # type: ignore[method-assign]
    return stepping
