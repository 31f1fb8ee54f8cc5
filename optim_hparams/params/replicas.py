"""Checking that the ranks hold replicas of one model, as clipping and skipping assume unless they are told otherwise.

Replicas have the same gradient norm. Each optimizer leaves its first norms in the process group's store, and looks for
them among those of the next rank. No call here waits for another rank, which may have no such optimizer at all.
"""

from __future__ import annotations

import math
import uuid
import warnings
from collections import defaultdict

import numpy as np
import torch.distributed as dist
from torch import Tensor

from .._errors import ConfigError
from .._torch import store_of_the_world
from .sharding import is_distributed

# A replica that has its second norm has been through a backward that this rank began after posting its first.
_NORMS = 2
_STEPS_THAT_ALL_LOOK, _LAST_STEP = 8, 1024  # between them, only powers of two look
_TOLERANCE = 1e-6  # for ranks on different hardware

Norms = dict[str, list[float]]  # for each optimizer of one rank


class ReplicaCheck:
    def __init__(self) -> None:
        self.is_done = False
        self._name = uuid.uuid4().hex
        self._posted = self._steps = 0

    def before_update(self, grad_norm: Tensor) -> None:
        """Raise if the next rank is known to hold other parameters. The first steps wait for their own device."""
        if not is_distributed() or dist.get_world_size() == 1:
            self.is_done = True
            return
        step = self._steps + 1
        try:
            if self._posted < _NORMS:
                self._post(float(grad_norm))
            if self._posted == _NORMS and (step <= _STEPS_THAT_ALL_LOOK or step.bit_count() == 1):
                self._compare()
        except RuntimeError as error:  # the rank that served the store may have finished
            self.is_done = True
            warnings.warn(f"cannot check that the ranks hold replicas, so that is assumed: {error}", stacklevel=2)
        self._steps = step
        self.is_done |= step >= _LAST_STEP

    def _post(self, norm: float) -> None:
        if 0 < norm < math.inf:  # any two models may share the others
            store_of_the_world().append(_key(dist.get_rank()), f"{self._name} {norm!r}\n")
            self._posted += 1

    def _compare(self) -> None:
        rank = dist.get_rank()
        neighbour = (rank + 1) % dist.get_world_size()
        ours, theirs = _read(rank), _read(neighbour)
        verdict = self._name not in ours or _has_replica(ours[self._name], theirs)  # the first, in a new process group
        self.is_done = bool(verdict)
        # An optimizer that only this rank has is no fault. One without a replica on each side is.
        complete = (norms for norms in theirs.values() if len(norms) == _NORMS)
        if verdict is False and (strangers := [norms for norms in complete if _has_replica(norms, ours) is False]):
            raise ConfigError(
                f"ranks {rank} and {neighbour} do not hold replicas of one model: their second gradient norms were "
                f"{ours[self._name][-1]:.6g} and {strangers[-1][-1]:.6g}, so each has clipped and skipped alone. "
                "If they hold pipeline stages, set `across` to 'world', or to the process group that the stages "
                "span. If only some parameters differ, such as experts, also name those in `split`. If each rank "
                "trains a model of its own, set `across` to 'rank'",
                ["clip", "across"],
            )


def _key(rank: int) -> str:
    return f"optim_hparams/first norms/{rank}"


def _read(rank: int) -> Norms:
    norms: Norms = defaultdict(list)
    if store_of_the_world().check([_key(rank)]):  # `get` alone would wait for the key
        for name, norm in map(str.split, store_of_the_world().get(_key(rank)).decode().splitlines()):
            norms[name].append(float(norm))
    return norms


def _has_replica(norms: list[float], others: Norms) -> bool | None:
    """None if a second norm that would tell has yet to be posted.

    The first norms alone show nothing: behind a layer that starts at zero, experts have no gradient yet.
    """
    comparisons = [np.isclose(np.c_[norms], posted, rtol=_TOLERANCE, atol=0).ravel() for posted in others.values()]
    if any(are_equal[1:].any() for are_equal in comparisons):
        return True
    return None if any(are_equal[0] and len(are_equal) < _NORMS**2 for are_equal in comparisons) else False
