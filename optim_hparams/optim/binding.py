"""A back end's batch, tied to an optimizer's tensors and checked against them at every step."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import Batch
from ..backends.program import GRAD, PARAM, Program
from .clip import clip_adaptively
from .guard import watch
from .job import Job
from .operands import local, local_gradient
from .sharding import placed_like

get_grad = attrgetter("grad")
_get_step = itemgetter("step")


class Member(NamedTuple):
    """A parameter in a binding."""

    param: Tensor
    position: int  # among all the optimizer's parameters
    group: int
    clipped: bool
    steps: float


class Row(NamedTuple):
    """Parameters that share their coefficients."""

    group: int
    clipped: bool
    example: int  # one of them


@dataclass
class FusedJob(Job):
    backend: str
    params: list[Tensor]
    binding: Binding
    raw_grads: list[Tensor]
    columns: list[list[Tensor]]
    scalars: np.ndarray
    seeds: np.ndarray | None

    def measure(self) -> Tensor:
        return self.binding.batch.measure(self.raw_grads)

    def update(self, squares: Tensor | None) -> None:
        # Kernels write through addresses, which autograd cannot see.
        torch.autograd.graph.increment_version(self.params)
        if not self.binding.is_plain:
            torch.autograd.graph.increment_version(self.columns[PARAM])
        self.binding.batch.update(self.columns, self.scalars, self.seeds, squares)
        self.binding.steps += 1
        self.binding.has_stepped = True


class Binding:
    """Building one replaces each member's `step` with a view of `steps`, so that one addition counts for all."""

    def __init__(self, backend: type[Batch], program: Program, members: list[Member], state: Mapping) -> None:
        self.program = program
        self.params = [member.param for member in members]
        self.has_stepped = False
        self.steps = np.array([member.steps for member in members], dtype=np.float32)
        for index, param in enumerate(self.params):
            # Each has a storage of its own, or pickle would write the whole array once per parameter.
            state[param]["step"] = torch.from_numpy(self.steps[index, ...])

        numbers: dict[tuple[int, bool, float], int] = {}
        rows = [numbers.setdefault((m.group, m.clipped, m.steps), len(numbers)) for m in members]
        examples = np.unique(rows, return_index=True)[1]
        self.rows = [Row(group, clipped, int(example)) for (group, clipped, _), example in zip(numbers, examples)]
        self._example_of = examples[rows]
        self._positions = np.array([member.position for member in members], dtype=np.uint64)

        found = self._columns([state[param] for param in self.params])
        columns = self._localised(found)
        self.is_plain = all(a is b for old, new in zip(found, columns) for a, b in zip(old, new))
        self.batch = backend(program, columns, rows, [member.clipped for member in members])
        self._watch = watch(columns, [state[param]["step"] for param in self.params], backend.name != "torch")
        slots = {id(owner): slot for slot, owner in enumerate(state)}
        self._state_slots = [slots[id(param)] for param in self.params]

    def current_columns(self, all_states: list[dict[str, Any]]) -> list[list[Tensor]] | None:
        """The tensors as they are now, or None if anything differs from when the binding was made."""
        states = list(map(all_states.__getitem__, self._state_slots))
        try:
            columns, steps = self._columns(states), list(map(_get_step, states))
        except KeyError:  # some state was deleted
            return None
        if not self.is_plain:
            columns = self._localised(columns)
        grads = self._watch(columns, steps)
        if grads is None or (self.steps != self.steps[self._example_of]).any():
            return None
        return [grads, *columns[PARAM:]]

    def job(self, columns: list[list[Tensor]], scalars: np.ndarray, seeds: Sequence[int], adaptive: float) -> FusedJob:
        """This step's work. `seeds` has one per row, and `adaptive` is that clipping's threshold, or inf."""
        self.has_stepped = False
        raw_grads = columns[GRAD]
        if adaptive != math.inf:
            grads = [
                local_gradient(clip_adaptively(param, placed_like(param.grad, param), adaptive), param) if on else grad
                for param, grad, on in zip(self.params, raw_grads, self.batch.clipped)
            ]
            columns = [grads, *columns[PARAM:]]
        return FusedJob(self.batch.name, self.params, self, raw_grads, columns, scalars, self._seeds(seeds))

    def undo_count(self) -> None:
        if self.has_stepped:
            self.steps -= 1
        self.has_stepped = False

    def _columns(self, states: list[Any]) -> list[list[Tensor]]:
        state_columns = (list(map(itemgetter(name), states)) for name in self.program.states)
        return [list(map(get_grad, self.params)), self.params, *state_columns]

    def _localised(self, columns: list[list[Tensor]]) -> list[list[Tensor]]:
        grads = list(map(local_gradient, columns[GRAD], self.params))
        return [grads, *(list(map(local, column)) for column in columns[PARAM:])]

    def _seeds(self, row_seeds: Sequence[int]) -> np.ndarray | None:
        """32 bits per tensor from its group's seed, its position and its step: the same on every replica."""
        if not self.program.is_stochastic:
            return None
        mixed = np.array(row_seeds, dtype=np.uint64)[self.batch.rows]
        for part in (np.uint64(1), self._positions, self.steps.astype(np.uint64), np.uint64(1)):
            mixed = (mixed + part) * np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(29)
        return (mixed >> np.uint64(32)).astype(np.int64)
