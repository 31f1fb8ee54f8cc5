"""Parameters that are spread over processes: recognising them, and bringing together what their shards give."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.ledger import to_device
from ..backends.runner import LocalSum
from ..rules.rule import Group
from ..rules.value import Per


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded wherever one exists
    return module is not None and isinstance(tensor, module.DTensor)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_offloaded(param: Any) -> bool:
    """Whether its shard is kept away from the devices that compute with it, as by FSDP2's `CPUOffloadPolicy`."""
    return is_dtensor(param) and param._local_tensor.device.type != param.device_mesh.device_type


def placed_like(tensor: Any, param: Any) -> Any:
    """`tensor`, sharded as `param` is. Under sequence parallelism, say, a gradient arrives as partial sums."""
    if is_dtensor(tensor) and is_dtensor(param) and tensor.placements != param.placements:
        return tensor.redistribute(param.device_mesh, param.placements)
    return tensor


def sharded_like(param: Any, shard: Tensor, shape: Sequence[int], per: Per, keepdim: bool) -> Tensor:
    """A DTensor for a value `per` part of `param`. It is replicated where `param` is sharded along a reduced axis."""
    from torch.distributed.tensor import Replicate

    kept = [dim for dim in range(param.ndim) if per.varies_along(dim, param.ndim)]
    placements = [
        Replicate() if _dim_of(own) not in kept else own if keepdim else _moved(own, kept.index(own.dim))
        for own in param.placements
    ]
    return _from_shard(shard, param.device_mesh, placements, shape)


def _dim_of(placement: Any) -> int | None:
    return getattr(placement, "dim", None)


def _moved(placement: Any, dim: int) -> Any:
    extra = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(dim, **extra)


def _from_shard(shard: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    from torch.distributed.tensor import DTensor

    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(shard, mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides)


def _all_reduce(message: Tensor, mesh: Any, dims: Iterable[int | None]) -> Tensor:
    """The sum over those dimensions of `mesh`. None stands for the whole world.

    If the message is on the host and the mesh on GPUs, this waits for the device.
    """
    sent = message.to(mesh.device_type)
    for dim in dims:
        dist.all_reduce(sent, group=None if dim is None else mesh.get_group(dim))
    return sent.to(message.device)


class Shards:
    """Adds up each parameter's sums over its shards, in one message for each mesh."""

    def __init__(self) -> None:
        self._specs: list[Any] = []
        self._shares: dict[Any, Tensor] = {}  # by mesh: for each slot 1 / replicas, or 0 if it is not on the mesh

    def add_up(self, sums: Tensor, params: Sequence[Any]) -> None:
        """`sums` has two for each parameter, with or without a gradient, so that all ranks agree on the slots.

        One more row at the end becomes NaN if any rank has a sum that is not finite. Where a row's second sum is not
        0, it is the one that tells.
        """
        specs = list(map(getattr, params, repeat("_spec"), repeat(None)))
        if len(specs) != len(self._specs) or not all(map(is_, specs, self._specs)):
            shares = {mesh: to_device(own, sums.device) for mesh, own in _shares_by_mesh(params).items()}
            self._specs, self._shares = specs, shares
        for mesh, share in self._shares.items():
            is_on_mesh = share > 0
            message = torch.where(is_on_mesh, sums * share, 0.0)
            message[-1] = torch.where(sums[:, 1] != 0, sums[:, 1], sums[:, 0]).sum() * 0
            # A part of the world has a process group only along each of its dimensions.
            dims = [None] if mesh.size() == dist.get_world_size() else range(mesh.ndim)
            sums.copy_(torch.where(is_on_mesh, _all_reduce(message, mesh, dims), sums))


def _shares_by_mesh(params: Sequence[Any]) -> dict[Any, np.ndarray]:
    shares: dict[Any, np.ndarray] = defaultdict(lambda: np.eye(len(params) + 1, 1, -len(params)))
    for slot, param in enumerate(params):
        if is_dtensor(param) and (mesh := param.device_mesh).get_coordinate() is not None:
            shares[mesh][slot] = 1 / math.prod(n for n, own in zip(mesh.shape, param.placements) if own.is_replicate())
    return dict(shares)


class ShardedSums(NamedTuple):
    """What a stage has summed over this process's shards of some parameters."""

    slots: np.ndarray
    params: Sequence[Any]
    sums: list[LocalSum]


def complete_sums(stages: Iterable[ShardedSums]) -> None:
    """Add the other ranks' share, in one message for each dimension of a mesh that cuts through a sum."""
    wanted = []
    for slots, params, sums in stages:
        for number, (pieces, kept, summed) in enumerate(sums):
            for slot, param, piece in zip(slots.tolist(), params, pieces):
                for mesh_dim, dim in enumerate(map(_dim_of, param.placements)):
                    if dim is not None and summed.varies_along(dim, param.ndim) > kept.varies_along(dim, param.ndim):
                        wanted.append(((slot, number, mesh_dim), param.device_mesh, piece))
    messages = defaultdict(list)
    for (*_, mesh_dim), mesh, piece in sorted(wanted, key=lambda entry: entry[0]):  # one order on all ranks
        messages[mesh, mesh_dim].append(piece)
    for (mesh, mesh_dim), pieces in messages.items():
        message = torch.cat([piece.to(mesh.device_type) for piece in pieces]).double()
        torch._foreach_copy_(pieces, _all_reduce(message, mesh, [mesh_dim]).split([len(piece) for piece in pieces]))


def call_on_whole_matrices(
    param: Any, group: Group, function: Callable[..., Tensor], stack: Tensor, states: dict[str, Tensor]
) -> Tensor:
    """Call `function` on a stack of shards like `param`'s. Each rank gets some of the matrices, whole."""
    if not is_dtensor(param):
        return function(stack, group, **states)
    from torch.distributed.tensor import Replicate, Shard

    mesh, shape = param.device_mesh, (len(stack), *param.shape)
    as_held = [own if _dim_of(own) is None else _moved(own, own.dim + 1) for own in param.placements]
    shared_out, everywhere = [Shard(0)] * mesh.ndim, [Replicate()] * mesh.ndim

    def moved(shard: Tensor, whole: Sequence[int], old: Sequence[Any], new: Sequence[Any]) -> Tensor:
        shard = (
            _from_shard(shard.to(mesh.device_type).contiguous(), mesh, old, whole).redistribute(mesh, new).to_local()
        )
        return (shard.wait() if hasattr(shard, "wait") else shard).to(stack.device)

    mine = moved(stack, shape, as_held, shared_out)
    my_states = {name: moved(state, state.shape, everywhere, shared_out).clone() for name, state in states.items()}
    result = function(mine, group, **my_states).to(stack.dtype) if len(mine) else mine
    for name, state in states.items():
        state.copy_(moved(my_states[name], state.shape, shared_out, everywhere))
    return moved(result, shape, shared_out, as_held)
