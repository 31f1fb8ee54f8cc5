"""The job of a rule that calls a function on whole matrices.

The function needs a copy of its input, so the parameters go through the program in rounds of bounded size. A round's
passes run once, and the function once for each stack, which holds the round's parameters of one shape and group.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import Batch
from ..backends.runner import Runner
from ..compiler.program import GRAD, PARAM, Call
from ..params.sharding import ShardedSums, call_on_whole_matrices, complete_sums, is_dtensor
from ..rules.rule import Group
from .jobs import FusedJob
from .policy import Policy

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
    def _prepare_update(self, batch: Batch) -> None:
        self._rounds = [self._prepare_round(stacks, batch) for stacks in self._divide_into_rounds()]
        self.borrowed_bytes = max(round_.size for round_ in self._rounds)

    def _divide_into_rounds(self) -> list[list[list[int]]]:
        """The indices of each stack of each round. It goes by whole sizes, so that all ranks agree."""
        alike = defaultdict(list)
        for index, (param, group) in enumerate(zip(self.params, self.bucket.groups.tolist())):
            layout = (param.device_mesh, param.placements) if is_dtensor(param) else None  # type: ignore[attr-defined]
            alike[group, param.shape, layout].append(index)
        room = _LARGEST_IN_A_CPU_ROUND * max(param.numel() for param in self.params)
        if self.device.type != "cpu":
            room = _ROUND_BYTES_ON_DEVICE // sum(call.stack.dtype.itemsize for call in self.program.calls)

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

    def _prepare_round(self, members: list[list[int]], batch: Batch) -> _Round:
        stacks: list[_Stack] = []
        offsets: dict[str, list[int]] = defaultdict(list)
        indices: list[int] = []
        size = 0
        for alike in members:
            weight, starts = self.tensors[PARAM][alike[0]], {}
            for call in self.program.calls:
                if call.spec.check is not None:
                    call.spec.check(self._group_of(alike[0]), self.params[alike[0]].shape, self.device)
                each, starts[call] = weight.numel() * call.stack.dtype.itemsize, size
                offsets[call.stack.name] += [size + number * each for number in range(len(alike))]
                size += math.ceil(len(alike) * each / _ALIGNMENT) * _ALIGNMENT
            stacks.append(_Stack(slice(len(indices), len(indices) + len(alike)), (len(alike), *weight.shape), starts))
            indices += alike
        whole_shapes = self.bucket.whole_shapes[indices].tolist()
        runner = Runner(self.program, self.backend, batch.part(indices), whole_shapes, self.ledger)
        return _Round(indices, stacks, {name: np.array(starts) for name, starts in offsets.items()}, size, runner)

    def _locate_update(self, policy: Policy, borrowed: Mapping[torch.device, Tensor]) -> None:
        self._memory, self._may_skip = borrowed[self.device], policy.may_skip
        if self.backend_name == "torch":  # it takes tensors, which may have no address
            return
        grad_addresses = np.asarray(self._addresses[GRAD])
        for round_ in self._rounds:
            stacks = {name: self._memory.data_ptr() + offsets for name, offsets in round_.offsets.items()}
            round_.runner.locate({GRAD: grad_addresses[round_.indices], **stacks})

    def run(self) -> None:
        if not self.computes:
            return self.finish()
        for round_ in self._rounds:
            self._run_round(round_)

    def _run_round(self, round_: _Round) -> None:
        params = [self.params[index] for index in round_.indices]
        tensors = {name: [column[index] for index in round_.indices] for name, column in self.tensors.items()}
        if self.backend_name == "torch":
            for call in self.program.calls:  # by index, since lazy devices cannot write through `unbind`
                views = (self._view(stack, call) for stack in round_.stacks)
                tensors[call.stack.name] = [view[index] for view in views for index in range(len(view))]
        proceeds = self.ledger.proceeds() if self._may_skip else True
        if proceeds is not True:  # a skipped pass writes nothing, and a function must not be given leftovers
            self._memory[: round_.size].zero_()

        # The function works on copies of its states, which are stored once the last stage has run.
        names = {name for call in self.program.calls for _, name in call.spec.states}
        copies = [{name: torch.stack(tensors[name][stack.members]) for name in names} for stack in round_.stacks]
        self._start(params, tensors)  # type: ignore[arg-type]
        for number, stage in enumerate(self.program.stages):
            round_.runner.run_stage(number, tensors)
            for call in stage.calls:
                self._call(call, round_, copies)
            if self.bucket.key.is_sharded and stage.partials:
                complete_sums([ShardedSums(self.rows[round_.indices], params, round_.runner.local_sums(number))])
        if proceeds is False:
            return
        for stack, states in zip(round_.stacks, copies):
            for name, new in states.items():
                held = tensors[name][stack.members]
                kept = torch.where(proceeds, new, torch.stack(held)) if isinstance(proceeds, Tensor) else new
                torch._foreach_copy_(held, kept.unbind())
        self.finish(round_.indices)

    def _call(self, call: Call, round_: _Round, copies: list[dict[str, Tensor]]) -> None:
        kind = self.device.type  # a step that is called under autocast keeps its precision
        is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        for stack, states in zip(round_.stacks, copies):
            first, matrices = round_.indices[stack.members.start], self._view(stack, call)
            keywords = {keyword: states[name] for keyword, name in call.spec.states}
            with torch.autocast(kind, enabled=False) if is_cast else nullcontext():
                arguments = self.params[first], self._group_of(first), call.spec.function, matrices, keywords
                result = call_on_whole_matrices(*arguments)
            if not isinstance(result, Tensor) or result.shape != stack.shape or result.device != self.device:
                wanted = f"a tensor of shape {stack.shape} on {self.device}"
                raise ValueError(f"the function of on_matrices must return {wanted}")
            place = self._view(stack, call)  # anew, in case the function has changed its view
            shares_memory = result.untyped_storage() is place.untyped_storage()
            if not result.is_set_to(place) or result.is_neg():
                place.copy_(result.clone() if shares_memory else result)

    def _view(self, stack: _Stack, call: Call) -> Tensor:
        size = math.prod(stack.shape) * call.stack.dtype.itemsize
        return self._memory[stack.starts[call] :][:size].view(call.stack.dtype).view(stack.shape)

    def _group_of(self, index: int) -> Group:
        return self.binding.settings[self.bucket.groups[index]]

    def release(self) -> None:
        super().release()
        vars(self).pop("_memory", None)
