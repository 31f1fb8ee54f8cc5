"""What a model's wrappers tell an optimizer that its parameters do not."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Wrappers:
    """How DDP and FSDP2 wrap a model. It does not keep the model alive.

    Attributes:
        beside_ddp: If DDP replicates part of the model, the ids of the other parameters. Those may differ by rank.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._parts = weakref.WeakSet(modules)  # which may be sharded later
        replicated = {
            id(param)
            for ddp in modules
            if isinstance(ddp, DistributedDataParallel)
            for name, param in ddp.module.named_parameters()
            if name not in ddp.parameters_to_ignore
        }
        self.beside_ddp = frozenset(map(id, model.parameters() if replicated else ())) - replicated

    def reshard(self) -> bool:
        return reshard_modules(self._parts)


def reshard_modules(modules: Iterable[nn.Module]) -> bool:
    """FSDP2's root stays gathered after a forward, and would not see a change of its shards.

    The result is whether any module is sharded.
    """
    methods = [method for module in modules if callable(method := getattr(module, "reshard", None))]
    for method in methods:
        method()
    return bool(methods)
