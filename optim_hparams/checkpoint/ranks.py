"""What the ranks must agree on when they save or load one folder."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from .._errors import CheckpointError
from ..params.naming import listing
from ..params.operands import has_values, local
from ..params.sharding import is_distributed, is_dtensor

_SAMPLED = 4096  # elements of each parameter
_TOLERANCE = 1e-4  # for replicas on different hardware


class Piece(NamedTuple):
    """A rank's part of a parameter. A checkpoint has room for one under each name and place."""

    name: str
    place: tuple[int, ...]  # in its mesh, if it is sharded
    is_unshared: bool  # whether `clip.across` says that no other rank has it
    sample_norm: float


def pieces_of(optimizer: Any, names: Mapping[Tensor, str]) -> list[Piece]:
    if not is_distributed():
        return []
    clip, pieces = getattr(optimizer, "clip", None), []
    differ = getattr(clip, "across", None) is not None
    if differ and (group := clip.process_group) is not None:  # type: ignore[union-attr]
        differ = 0 in dist.get_process_group_ranks(group)  # any other group holds replicas of that one
    split = optimizer._clipping.split if differ else None
    for param, name in names.items():
        place = tuple(param.device_mesh.get_coordinate() or ()) if is_dtensor(param) else ()  # type: ignore[attr-defined]
        shard = local(param).detach()
        is_sampled = param.requires_grad and type(shard) is Tensor and has_values(shard)  # others may be quantised
        norm = float(shard.flatten()[:_SAMPLED].abs().float().norm()) if is_sampled else 0.0
        pieces.append(Piece(name, place, differ and (split is None or id(param) in split), norm))
    return pieces


def refuse_clashes(pieces: Sequence[Piece]) -> None:
    """`pieces` are those of all ranks."""
    unshared, norms = Counter(piece[:2] for piece in pieces if piece.is_unshared), defaultdict(list)
    for piece in (piece for piece in pieces if math.isfinite(piece.sample_norm)):
        norms[piece[:2]].append(piece.sample_norm)
    clashing = {name for (name, _), count in unshared.items() if count > 1}
    clashing |= {name for (name, _), found in norms.items() if min(found) < max(found) * (1 - _TOLERANCE)}
    if clashing:
        raise ValueError(
            f"ranks hold different values under the names {listing(sorted(clashing))}, and only one rank's would be "
            "saved. Give each rank's modules names of their own, or have each rank `torch.save` its `state_dict()`s"
        )


def is_first_rank() -> bool:
    return not is_distributed() or dist.get_rank() == 0


def from_all_ranks(value: Any) -> list[Any]:
    if not is_distributed():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def together() -> Iterator[Callable[[], None]]:
    """If the block fails on any rank, all of them raise.

    They compare at its end, or earlier where it calls the function that this yields.
    """
    outcomes: list[str | None] = []

    def compare() -> None:
        outcomes[:] = outcomes or from_all_ranks(None)
        for rank, problem in enumerate(outcomes):
            if problem is not None:
                raise CheckpointError(f"rank {rank} has failed: {problem}")

    try:
        yield compare
    except Exception as error:
        if not outcomes:
            from_all_ranks(f"{type(error).__name__}: {error}")
        raise
    compare()
