"""The part of a program that is not per element: values per tensor, matrix, row or column.

They are few, so torch operations compute them. Each value is one flat tensor, with all parameters end to end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..compiler.program import PROCEED, Program
from ..rules.value import Per, Value
from .batch import Batch, Numbers, axis_product, upload

_OPS: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for name in "add sub mul div neg abs sqrt sign maximum minimum where lt le gt ge eq ne".split()  # noqa: SIM905
}


class SmallValues:
    """They live where `numbers` do. `whole_shapes` are the parameters' shapes before any sharding."""

    def __init__(self, program: Program, batch: Batch, numbers: Numbers, whole_shapes: np.ndarray) -> None:
        self._program, self._batch, self._whole_shapes = program, batch, whole_shapes
        self._given_numbers = numbers
        self._device = numbers.device if isinstance(numbers, Tensor) else torch.device("cpu")
        self._known: dict[Value, Tensor] = {}
        self._known_lengths: dict[tuple[Per, Per], Tensor] = {}  # on a GPU, each costs an upload

    @functools.cached_property
    def _numbers(self) -> Tensor:
        return torch.as_tensor(self._given_numbers, device=self._device)

    def learn(self, value: Value, result: Numbers) -> Tensor:
        """Take note of a sum. Under sharding, the tensor that this returns is then completed in place."""
        self._known[value] = torch.as_tensor(result, device=self._device)
        return self._known[value]

    def add_up(self, value: Value) -> Tensor:
        """Compute a sum over a small value."""
        (term,) = value.args
        lengths = self._lengths(value.per, term.per)
        sums = torch.segment_reduce(self.get(term, term.per).double(), "sum", lengths=lengths, unsafe=True, initial=0)
        return self.learn(value, sums.to(self._dtype(value.per)))

    def get(self, value: Value, per: Per) -> Tensor:
        """`value`, repeated so that it has a number `per` part."""
        result = self._known[value] if value in self._known else self._compute(value)
        if value.per == Per.TENSOR:  # keeping the larger ones too would add up to a share of the weights
            self._known[value] = result
        if value.per == per:
            return result
        result = result if result.dtype == torch.bool else result.to(self._dtype(per))
        lengths = self._lengths(value.per, per)
        if result.is_cpu:  # torch's own would first make an index of twice the result's size
            return torch.from_numpy(result.numpy().repeat(lengths.numpy()))
        return result.repeat_interleave(lengths, output_size=int(self._batch.sizes(per).sum()))

    def for_each_tensor(self, value: Value, per: Per) -> list[Tensor]:
        """`value` as an operand of a pass."""
        flat = self.get(value, per).to(self._batch.device, self._program.variant.real)
        return list(flat.split(self._batch.sizes(per).tolist()))

    def store_states(self) -> None:
        """Write the new values of the small states, unless the step is skipped."""
        copies = []
        for name, value in self._program.small_stores.items():
            per, states = self._program.states[name].per, self._batch.tensors[name]
            assert per is not None
            new = self.get(value, per)
            if isinstance(self._given_numbers, Tensor):  # otherwise the host would not have run a skipped step
                proceed = self.get(Value("number", detail=PROCEED, per=Per.TENSOR) != 0, per)
                new = torch.where(proceed, new, self._state(name))
            new = new.to(self._batch.device, states[0].dtype)
            copies.append((states, new.split(self._batch.sizes(per).tolist())))
        for states, pieces in copies:
            torch._foreach_copy_(list(states), [piece.view(state.shape) for state, piece in zip(states, pieces)])

    def _lengths(self, coarse: Per, fine: Per) -> Tensor:
        """For each number of a `coarse` value, how many numbers of a `fine` one it covers."""
        if (coarse, fine) not in self._known_lengths:
            lengths = np.repeat(self._batch.sizes(fine & ~coarse), self._batch.sizes(coarse))
            self._known_lengths[coarse, fine] = upload(lengths, self._device)
        return self._known_lengths[coarse, fine]

    def _dtype(self, per: Per) -> torch.dtype:
        return torch.float64 if per == Per.TENSOR else self._program.variant.real

    def _state(self, name: str) -> Tensor:
        return torch.cat([state.reshape(-1) for state in self._batch.tensors[name]]).to(self._device)

    def _compute(self, value: Value) -> Tensor:
        if value.op == "constant":
            return torch.full_like(self._numbers[:, 0], value.detail)
        if value.on_host or value.op == "number":
            column = self._numbers[:, self._program.host_numbers[value] if value.on_host else value.detail]
            return column != 0 if value.kind == "bool" else column
        if value.op == "count":
            return upload(np.maximum(axis_product(self._whole_shapes, value.detail), 1).astype(float), self._device)
        if value.op == "small_state":
            return self._state(value.detail).to(self._dtype(value.per))
        args = [self.get(arg, value.per) for arg in value.args]
        if value.per == Per.TENSOR or value.kind == "bool":
            return _OPS[value.op](*args)
        # A large result takes the place of an argument that is not kept, to hold down the temporary memory.
        kept = set(map(id, self._known.values()))
        spare = (arg for arg in args if arg.dtype == self._dtype(value.per) and id(arg) not in kept)
        return _OPS[value.op](*args, out=next(spare, None))
