"""Every private name of torch's that the package uses, apart from the documented `_foreach` operations.

`tests/test_torch.py` checks what is assumed of each.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.optim import Optimizer

LIBRARY_PATH: str = torch._C.__file__  # of the extension module, which links to torch's OpenMP

# Compiling

disable_dynamo = torch._disable_dynamo  # unlike torch.compiler.disable, it does not import the compiler beforehand


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


class untraced:
    """A block in which autograd records nothing, and new tensors are real even under a fake mode.

    `torch.no_grad` and its like would take a twentieth of a small model's step.
    """

    def __enter__(self) -> None:
        self._was_recording = torch.is_grad_enabled()
        self._unset_mode = unset_fake_temporarily() if torch._C._len_torch_dispatch_stack() else None
        if self._unset_mode is not None:
            self._unset_mode.__enter__()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        torch._C._set_grad_enabled(self._was_recording)
        if self._unset_mode is not None:
            self._unset_mode.__exit__(None, None, None)


# Tensors


def is_lazy_zero(tensor: Tensor) -> bool:
    """Autograd's zeros may have no memory at all."""
    return tensor._is_zerotensor()


def is_held_by_torch(tensor: Tensor) -> bool:
    """Whether a view or a running collective refers to it, which Python's own count does not show."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def shares_storage(tensor: Tensor) -> bool:
    """Whether another tensor lies in its memory."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # this tensor and that object


def shard_of(tensor: Any) -> Any:
    """A DTensor's local tensor, or else `tensor`. `to_local()` may make a new view, which no guard would recognise."""
    return getattr(tensor, "_local_tensor", tensor)


def shards_of(tensors: Sequence[Any]) -> list[Any]:
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def is_flattened_by_fsdp1(param: Tensor) -> bool:
    return bool(getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False))


class PortableGuard:
    """The same check as `torch_guard`, from Python: several times slower, but it uses nothing private."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._expected = list(map(self._describe, tensors))

    def check(self, *tensors: Any) -> bool:
        return list(map(self._describe, tensors)) == self._expected

    @staticmethod
    def _describe(t: Any) -> Any:
        if not isinstance(t, Tensor) or t.layout != torch.strided:
            return None
        return type(t), t.device, t.dtype, t.shape, t.stride(), t.is_neg(), t.is_conj(), t.is_inference()


def torch_guard(tensors: Sequence[Tensor]) -> Any:
    """The check that torch.compile runs on its inputs, in C++."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


@functools.cache
def torch_guards_work() -> bool:
    sample = torch.zeros(2, 3, dtype=torch.float32, device="cpu")
    others = [sample.double(), sample[:1], sample.t().contiguous().t(), sample.to("meta"), sample.to_sparse(), None]
    try:
        check = torch_guard([sample]).check
        return check(sample.clone()) and not any(map(check, [*others, torch._neg_view(sample)]))
    except (AttributeError, TypeError):
        return False


def make_guard(tensors: Sequence[Tensor]) -> Any:
    """A guard whose `check` tells whether other tensors have these types, devices, dtypes, shapes, strides and flags.

    It keeps none of them alive.
    """
    return torch_guard(tensors) if torch_guards_work() else PortableGuard(tensors)


# Processes


def store_of_the_world() -> Any:
    """The public `get_group_store` is missing from torch 2.6."""
    return torch.distributed.distributed_c10d._get_default_store()


# Modules

NormBase, ConvBase = nn.modules.batchnorm._NormBase, nn.modules.conv._ConvNd
BatchNormBase = nn.modules.batchnorm._BatchNorm

# Wrapper classes by name, so that none of them needs importing, with the attribute that holds what they wrap.
WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, it lists a module that is registered twice under both names."""
    return module._modules


def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's dict of buffers, which stays the same object when moving the module replaces them."""
    return module._buffers


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


# Optimizers and schedulers

_OPTIMIZER_MODULE = sys.modules["torch.optim.optimizer"]  # torch deletes it as an attribute of its package
STEPPED = "_opt_called"  # on an optimizer. A scheduler warns if it is stepped before this is set
WATCHED = "_wrapped_by_lr_sched"  # on an optimizer's `step`. A scheduler warns if this is missing
TAKES_LOSS_SCALE = "_step_supports_amp_scaling"  # on an optimizer. A GradScaler then leaves unscaling to its step
SCHEDULER_CALLS = "_step_count"
LAST_LRS = "_last_lr"  # what a scheduler's `get_last_lr` gives


def holds_hooks(attribute: str) -> bool:
    """Whether this attribute of an optimizer is one of its tables of hooks."""
    return attribute.endswith("_hooks")


def is_step_watched(optimizer: Any) -> bool:
    """Whether a hook or the profiler wants to know of this optimizer's steps."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _OPTIMIZER_MODULE._global_optimizer_pre_hooks
        or _OPTIMIZER_MODULE._global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
    )


def hooks_of(optimizer: Optimizer, event: str) -> list[Callable[..., Any]]:
    """`event` is `step`, `state_dict` or `load_state_dict`, with `_pre` or `_post`. They come in torch's order."""
    hooks: Iterable[Any] = getattr(optimizer, f"_optimizer_{event}_hooks").values()
    if not event.startswith("step_"):
        return list(hooks)
    when = event.removeprefix("step_")
    of_all = getattr(_OPTIMIZER_MODULE, f"_global_optimizer_{when}_hooks").values()
    return [*of_all, *hooks] if when == "pre" else [*hooks, *of_all]
