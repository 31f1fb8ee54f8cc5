"""What a model's wrappers tell an optimizer that its parameters do not."""

from __future__ import annotations

import weakref

from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Wrappers:
    """It does not keep the model alive.

    Attributes:
        beside_ddp: If DDP replicates part of the model, the ids of the other parameters. Those may differ by rank.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._sharded = weakref.WeakSet(module for module in modules if callable(getattr(module, "reshard", None)))
        replicated = {
            id(param)
            for ddp in modules
            if isinstance(ddp, DistributedDataParallel)
            for name, param in ddp.module.named_parameters()
            if name not in ddp.parameters_to_ignore
        }
        self.beside_ddp = frozenset(map(id, model.parameters() if replicated else ())) - replicated

    def reshard(self) -> None:
        """FSDP2's root stays gathered after a forward, and would not see a change of its shards."""
        for module in self._sharded:
            module.reshard()  # type: ignore[operator]
