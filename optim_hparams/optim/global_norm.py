"""Joining the jobs' sums of squares into the whole model's, across devices and processes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.batch import FIRST_TENSOR, upload, with_totals
from .job import Job
from .sharding import is_dtensor


class Measurement(NamedTuple):
    squares: Tensor  # the totals, then one sum for each of `params`
    params: list[Tensor]
    per_job: list[Tensor]  # the same totals, then the job's own sums, where the job can read them


def measure(jobs: Sequence[Job], groups: Sequence[dict[str, Any]], excluded: frozenset[int]) -> Measurement:
    own = [job.measure() for job in jobs]
    meshes = _meshes(groups)
    if len(jobs) == 1 and not meshes:
        return Measurement(own[0], jobs[0].params, own)

    # One slot for every parameter, with or without a gradient, so that all ranks agree on the slots.
    params = [param for group in groups for param in group["params"]]
    slot_of = {id(param): slot for slot, param in enumerate(params)}
    device = next((squares.device for squares in own if not squares.is_cpu), torch.device("cpu"))
    slots = [upload(np.array([slot_of[id(param)] for param in job.params]), device) for job in jobs]
    sums = torch.zeros(len(params) + 1, dtype=torch.float64, device=device)
    for job_slots, squares in zip(slots, own):
        sums.index_copy_(0, job_slots, squares[FIRST_TENSOR:].to(device))
    for mesh in meshes:
        sums = _add_over_mesh(sums, mesh, params)

    stepped = [group.get("lr_mult") != 0 for group in groups for _ in group["params"]]
    clipped = np.array([*(on and id(param) not in excluded for param, on in zip(params, stepped)), False])
    whole = with_totals(sums, clipped)
    per_job = [torch.cat([whole[:FIRST_TENSOR], sums[job_slots]]).to(o.device) for job_slots, o in zip(slots, own)]
    return Measurement(whole, params, per_job)


def _meshes(groups: Sequence[dict[str, Any]]) -> list[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        return []
    found = dict.fromkeys(p.device_mesh for group in groups for p in group["params"] if is_dtensor(p))
    return [mesh for mesh in found if mesh.get_coordinate() is not None]


def _add_over_mesh(sums: Tensor, mesh: Any, params: list[Any]) -> Tensor:
    """Add up the shards on `mesh`. The last slot carries NaN to all ranks if any has seen a non-finite sum."""
    shares = [1 / _replicas(param) if is_dtensor(param) and param.device_mesh == mesh else 0.0 for param in params]
    share = upload(np.array([*shares, 1.0]), sums.device)
    message = torch.where(share > 0, sums * share, 0.0)
    message[-1] = sums.sum() * 0
    message = message.to(mesh.device_type) if message.device.type != mesh.device_type else message
    if mesh.size() == dist.get_world_size():
        dist.all_reduce(message)
    else:  # a part of the world has a process group only along each of its dimensions
        for dim in range(mesh.ndim):
            dist.all_reduce(message, group=mesh.get_group(dim))
    return torch.where(share > 0, message.to(sums.device), sums)


def _replicas(param: Any) -> int:
    sizes = (size for size, placement in zip(param.device_mesh.shape, param.placements) if placement.is_replicate())
    return math.prod(sizes)
