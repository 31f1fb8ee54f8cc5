"""Parameters that are spread over processes: recognising them, and bringing together what their shards give."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._torch import shard_of
from ..backends.devices import widest_float
from ..backends.ledger import to_device
from ..backends.runner import LocalSum
from ..compiler.columns import OVERFLOW_SCALE
from ..rules.rule import Group
from ..rules.value import Per


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded wherever one exists
    return module is not None and isinstance(tensor, module.DTensor)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_offloaded(param: Any) -> bool:
    """Whether its shard is kept away from the devices that compute with it, as by FSDP2's `CPUOffloadPolicy`."""
    return is_dtensor(param) and shard_of(param).device.type != param.device_mesh.device_type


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
        Replicate()
        if _dim_of(placement) not in kept
        else placement
        if keepdim
        else _moved(placement, kept.index(placement.dim))
        for placement in param.placements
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


def _sent_to(device: Any, sums: Tensor) -> Tensor:
    return sums.to(device, widest_float(torch.device(device)))


def _all_reduce(message: Tensor, mesh: Any, dims: Iterable[int | None]) -> Tensor:
    """The sum over those dimensions of `mesh`. None stands for the whole world.

    If the message is on the host and the mesh on GPUs, this waits for the device.
    """
    sent = _sent_to(mesh.device_type, message)
    for dim in dims:
        dist.all_reduce(sent, group=None if dim is None else mesh.get_group(dim))
    return sent.to(message.device).to(message.dtype)


class Shards:
    """Adds up each parameter's sums over its shards, in one message for each mesh.

    `params` has one for each row of the ledger, with or without a gradient, so that all ranks agree on the rows.
    """

    def __init__(self, params: Sequence[Any]) -> None:
        self._params = params
        self._shares: dict[Any, tuple[Tensor, Tensor]] | None = None  # by mesh: its rows, and 1 / their replicas

    def add_up(self, sums: Tensor) -> None:
        """The last row becomes NaN if any rank has a sum that is not finite.

        Where a row's second sum is not 0, it is the one that tells.
        """
        if self._shares is None:
            self._shares = _shares_by_mesh(self._params, sums.device)
        for mesh, (rows, shares) in self._shares.items():
            message = sums.index_select(0, rows) * shares
            message[-1] = torch.where(sums[:, 1] != 0, sums[:, 1], sums[:, 0]).sum() * 0
            # A part of the world has a process group only along each of its dimensions.
            dims = [None] if mesh.size() == dist.get_world_size() else range(mesh.ndim)
            sums.index_copy_(0, rows, _all_reduce(message, mesh, dims))


def _shares_by_mesh(params: Sequence[Any], device: torch.device) -> dict[Any, tuple[Tensor, Tensor]]:
    """Plain tensors are left out, since ranks may have different numbers of them."""
    replicas: dict[Any, dict[int, int]] = defaultdict(dict)
    for row, param in enumerate(params):
        if is_dtensor(param) and (mesh := param.device_mesh).get_coordinate() is not None:
            copies = (size for size, placement in zip(mesh.shape, param.placements) if placement.is_replicate())
            replicas[mesh][row] = math.prod(copies)
    return {
        mesh: (to_device(np.array([*rows, len(params)]), device), to_device(1 / np.c_[[*rows.values(), 1]], device))
        for mesh, rows in replicas.items()
    }


class Span:
    """Sums over a process group whose ranks hold different parameters, such as pipeline stages or experts.

    Args:
        group: The process group.
        params: One for each row of the ledger but its last.
        split: The ids of those that differ between the ranks, or None for all.
        excluded: The ids of those that count in no norm.
    """

    def __init__(
        self, group: Any, params: Sequence[Any], split: Container[int] | None, excluded: Container[int]
    ) -> None:
        ranks = set(dist.get_process_group_ranks(group))

        def holders(param: Any) -> int:
            """How many of the ranks have this one's whole sum, once its shards have been added up."""
            if split is not None and id(param) not in split:
                return len(ranks)
            return len(ranks.intersection(param.device_mesh.mesh.flatten().tolist())) if is_dtensor(param) else 1

        shares = [(share := 1 / max(holders(param), 1), share * (id(param) not in excluded)) for param in params]
        self._shares = np.array([*shares, (0.0, 0.0)])
        self._shares_on: dict[torch.device, Tensor] = {}
        self._group = group
        self._device = "cpu" if "gloo" in dist.get_backend(group) else torch.accelerator.current_accelerator()

    def _shares_beside(self, tensor: Tensor) -> Tensor:
        if tensor.device not in self._shares_on:
            self._shares_on[tensor.device] = to_device(self._shares, tensor.device)
        return self._shares_on[tensor.device]

    def all_reduce(self, message: Tensor) -> Tensor:
        sent = _sent_to(self._device, message)
        dist.all_reduce(sent, group=self._group)
        return sent.to(message.device).to(message.dtype)

    def weighted(self, ledger: Tensor) -> Tensor:
        """Each row times this rank's share of it."""
        return ledger * self._shares_beside(ledger)[:, :1]

    def add_up_squares(self, sums: Tensor) -> None:
        """Put all ranks' total into the last row. Its second sum is NaN if any gradient is not finite."""
        plain, scaled, shares = sums[:, 0], sums[:, 1], self._shares_beside(sums)[:, 1:]
        scaled = torch.where(scaled != 0, scaled, plain * OVERFLOW_SCALE * OVERFLOW_SCALE)
        message = torch.where(shares > 0, torch.stack([plain, scaled], 1) * shares, 0.0).sum(0)
        message[1] += scaled.sum() * 0
        sums[-1] = self.all_reduce(message)


class ShardedSums(NamedTuple):
    """What a stage has summed over this process's shards of some parameters."""

    ledger_rows: np.ndarray
    params: Sequence[Any]
    sums: list[LocalSum]


def complete_sums(stages: Iterable[ShardedSums]) -> None:
    """Add the other ranks' share, in one message for each dimension of a mesh that cuts through a sum."""
    wanted = []
    for ledger_rows, params, sums in stages:
        for number, (pieces, kept, summed) in enumerate(sums):
            for ledger_row, param, piece in zip(ledger_rows.tolist(), params, pieces):
                for mesh_dim, dim in enumerate(map(_dim_of, param.placements)):
                    if dim is not None and summed.varies_along(dim, param.ndim) > kept.varies_along(dim, param.ndim):
                        wanted.append(((ledger_row, number, mesh_dim), param.device_mesh, piece))
    messages = defaultdict(list)
    for (*_, mesh_dim), mesh, piece in sorted(wanted, key=lambda entry: entry[0]):  # one order on all ranks
        messages[mesh, mesh_dim].append(piece)
    for (mesh, mesh_dim), pieces in messages.items():
        message = torch.cat([_sent_to(mesh.device_type, piece) for piece in pieces])
        torch._foreach_copy_(pieces, _all_reduce(message, mesh, [mesh_dim]).split([len(piece) for piece in pieces]))


def call_on_whole_matrices(
    param: Any, group: Group, function: Callable[..., Tensor], stack: Tensor, states: dict[str, Tensor]
) -> Tensor:
    """Call `function` on a stack of shards like `param`'s. Each rank gets some of the matrices, whole."""
    if not is_dtensor(param):
        return function(stack, group, **states)
    from torch.distributed.tensor import Replicate, Shard

    mesh, shape = param.device_mesh, (len(stack), *param.shape)
    as_held = [
        placement if _dim_of(placement) is None else _moved(placement, placement.dim + 1)
        for placement in param.placements
    ]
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
