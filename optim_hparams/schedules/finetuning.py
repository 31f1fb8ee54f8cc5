"""Lightning's fine-tuning callbacks, which add a group with the lr that it is to have now.

Anyone else adds a group with its base lr. The group itself does not tell which is meant, so the caller must.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from .._callers import is_called_from

_CALLBACKS = ("lightning.pytorch.callbacks.finetuning", "pytorch_lightning.callbacks.finetuning")


def intercept_added_groups(optimizer: Optimizer, add_at_current_lr: Callable[[dict[str, Any]], None]) -> None:
    """Hand the groups that those callbacks add to a scheduler's method. Nothing is kept alive by this."""
    owner, method = weakref.ref(optimizer), weakref.WeakMethod(add_at_current_lr)

    def add_param_group(param_group: dict[str, Any]) -> None:
        if (alive := method()) is not None and any(map(is_called_from, _CALLBACKS)):
            return alive(param_group)
        target: Any = owner()
        return type(target).add_param_group(target, param_group)

    if any(map(sys.modules.__contains__, _CALLBACKS)):
        optimizer.add_param_group = add_param_group  # type: ignore[method-assign]
