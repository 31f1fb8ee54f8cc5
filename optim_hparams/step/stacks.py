"""The job of a rule that calls a function on whole matrices.

The function needs a copy of its input, so the parameters go through the program in rounds of bounded size. A round's
passes run once, and the function once for each stack, which holds the round's parameters of one shape and group.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import Batch
from ..backends.ledger import Ledger
from ..backends.runner import Runner
from ..compiler.program import GRAD, PARAM, Call
from ..params.sharding import call_on_whole_matrices, is_dtensor
from .fused import FusedJob, Launches
from .jobs import Run

_ROUND_BYTES_ON_DEVICE = 2**28  # enough matrices to keep a GPU busy
_LARGEST_IN_A_CPU_ROUND = 2  # more would gain nothing there
_ALIGNMENT = 256  # bytes


class _Stack(NamedTuple):
    members: slice  # of its round's parameters
    shape: tuple[int, ...]  # local, with the number of parameters first
    starts: dict[Call, int]  # in the borrowed memory


class _Round(NamedTuple):
    indices: list[int]  # among the job's parameters
    stacks: list[_Stack]
    offsets: dict[str, np.ndarray]  # for each call's operand, where every parameter's lies in the borrowed memory
    size: int  # in bytes
    runner: Runner


class MatrixJob(FusedJob):
    calls_matrices = runs_alone = True

    def _prepare_update(self, batch: Batch, ledger: Ledger) -> list[_Round]:
        return [self._prepare_round(stacks, batch, ledger) for stacks in self._share_out()]

    def stack_bytes(self, prepared: Launches) -> int:
        return max((own.size for own in prepared.update or ()), default=0)

    def _share_out(self) -> list[list[list[int]]]:
        """The indices of each stack of each round. It goes by whole sizes, so that all ranks agree."""
        alike = defaultdict(list)
        for index, (param, group) in enumerate(zip(self.params, self._roster.groups.tolist())):
            layout = (param.device_mesh, param.placements) if is_dtensor(param) else None  # type: ignore[attr-defined]
            alike[group, param.shape, layout].append(index)
        room = _LARGEST_IN_A_CPU_ROUND * max(param.numel() for param in self.params)
        if self.device.type != "cpu":
            room = _ROUND_BYTES_ON_DEVICE // sum(call.stack.dtype.itemsize for call in self._program.calls)

        rounds: list[list[list[int]]] = []
        room_left = -1.0
        for (_, shape, layout), indices in alike.items():
            ranks = 1 if layout is None else layout[0].size()
            most = max(room // max(shape.numel(), 1), 1) * ranks
            for stack in (indices[first : first + most] for first in range(0, len(indices), most)):
                size = len(stack) * shape.numel() / ranks
                if size > room_left:
                    rounds.append([])
                    room_left = room
                rounds[-1].append(stack)
                room_left -= size
        return rounds

    def _prepare_round(self, members: list[list[int]], batch: Batch, ledger: Ledger) -> _Round:
        stacks: list[_Stack] = []
        offsets: dict[str, list[int]] = defaultdict(list)
        indices: list[int] = []
        size = 0
        for own in members:
            weight, starts = self._tensors[PARAM][own[0]], {}
            for call in self._program.calls:
                if call.spec.check is not None:
                    call.spec.check(self._group_of(own[0]), self.params[own[0]].shape, self.device)
                each, starts[call] = weight.numel() * call.stack.dtype.itemsize, size
                offsets[call.stack.name] += [size + number * each for number in range(len(own))]
                size += math.ceil(len(own) * each / _ALIGNMENT) * _ALIGNMENT
            stacks.append(_Stack(slice(len(indices), len(indices) + len(own)), (len(own), *weight.shape), starts))
            indices += own
        whole_shapes = self._roster.whole_shapes[indices].tolist()
        runner = Runner(self._program, self.backend, batch.part(indices), whole_shapes, ledger)
        return _Round(indices, stacks, {name: np.array(own) for name, own in offsets.items()}, size, runner)

    def _locate_update(self, borrowed: Mapping[torch.device, Tensor]) -> None:
        self._memory = borrowed[self.device]
        if self.backend_name == "torch":  # it takes tensors, which may have no address
            return
        for own in self._launches.update:
            stacks = {name: self._memory.data_ptr() + offsets for name, offsets in own.offsets.items()}
            own.runner.locate({GRAD: self._addresses[GRAD][own.indices], **stacks})

    def runs(self) -> Sequence[Run]:
        return list(map(self._run_round, self._launches.update)) if self._computes else super().runs()

    def _run_round(self, own: _Round) -> Run:
        params = [self.params[index] for index in own.indices]
        tensors = {name: [column[index] for index in own.indices] for name, column in self._tensors.items()}
        for call in self._program.calls if self.backend_name == "torch" else ():
            tensors[call.stack.name] = [matrix for stack in own.stacks for matrix in self._view(stack, call)]
        proceeds = self._ledger.proceeds() if self._policy.may_skip else True
        if isinstance(proceeds, Tensor):  # a skipped pass writes nothing, and a function must not be given leftovers
            self._memory[: own.size].zero_()

        # The function works on copies of its states, which are stored once the last stage has run.
        names = {name for call in self._program.calls for _, name in call.spec.states}
        copies = [{name: torch.stack(tensors[name][stack.members]) for name in names} for stack in own.stacks]
        yield from self._run(own.runner, own.indices, params, tensors, functools.partial(self._call, own, copies))
        for stack, states in zip(own.stacks, copies):
            for name, new in states.items():
                held = tensors[name][stack.members]
                kept = torch.where(proceeds, new, torch.stack(held)) if isinstance(proceeds, Tensor) else new
                torch._foreach_copy_(held, kept.unbind())

    def _call(self, own: _Round, copies: list[dict[str, Tensor]], call: Call) -> None:
        kind = self.device.type  # a step that is called under autocast keeps its precision
        is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        for stack, states in zip(own.stacks, copies):
            first, matrices = own.indices[stack.members.start], self._view(stack, call)
            keywords = {keyword: states[name] for keyword, name in call.spec.states}
            with torch.autocast(kind, enabled=False) if is_cast else nullcontext():
                arguments = self.params[first], self._group_of(first), call.spec.function, matrices, keywords
                result = call_on_whole_matrices(*arguments)
            if not isinstance(result, Tensor) or result.shape != stack.shape or result.device != self.device:
                wanted = f"a tensor of shape {stack.shape} on {self.device}"
                raise ValueError(f"the function of on_matrices must return {wanted}")
            place = self._view(stack, call)  # anew, in case the function has changed its view
            shares_memory = result.untyped_storage().data_ptr() == place.untyped_storage().data_ptr()
            if not result.is_set_to(place) or result.is_neg():
                place.copy_(result.clone() if shares_memory else result)

    def _view(self, stack: _Stack, call: Call) -> Tensor:
        size = math.prod(stack.shape) * call.stack.dtype.itemsize
        return self._memory[stack.starts[call] :][:size].view(call.stack.dtype).view(stack.shape)

    def _group_of(self, index: int) -> dict[str, Any]:
        return self._settings[self._roster.groups[index]]
