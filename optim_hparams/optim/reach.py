"""Clipping and recording for an optimizer that a trainer has wrapped, or that is another library's own object."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from ..step.record import Record
from .base import ClippingOptimizer
from .clip import Clip
from .combined import Combined


def unwrapped(optimizer: Any) -> Optimizer:
    """The optimizer inside Lightning's, Accelerate's and like wrappers."""
    inner = next((own for name in ("_optimizer", "optimizer") if (own := vars(optimizer).get(name))), None)
    return unwrapped(inner) if isinstance(inner, Optimizer) else optimizer


def set_clip(optimizer: Optimizer, clip: Clip | float | None) -> None:
    """Assign the clipping of any optimizer, also where `optimizer.clip = ...` would not be seen."""
    _stepping_for(optimizer).clip = clip


@contextmanager
def recording(optimizer: Optimizer) -> Iterator[Record]:
    """`optimizer.recording()`, for any optimizer."""
    inner = unwrapped(optimizer)
    own_step = vars(inner).get("step")
    stepping = _stepping_for(optimizer)
    is_borrowed = vars(inner).get("step") is not own_step
    try:
        with stepping.recording() as record:
            yield record
    finally:
        if is_borrowed:
            del vars(inner)["step"]
            vars(inner).update({"step": own_step} if own_step else {})


def _stepping_for(wrapper: Optimizer) -> ClippingOptimizer:
    """Another library's object is made to take its steps through one of ours."""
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
            self._opt_called = True  # as a scheduler's own patch would note
            return stepping.step(closure)
        finally:
            self.step = patched

    vars(step).update(stepping=stepping, _wrapped_by_lr_sched=hasattr(optimizer.step, "_wrapped_by_lr_sched"))
    optimizer.step = types.MethodType(step, optimizer)  # type: ignore[method-assign]
    return stepping
