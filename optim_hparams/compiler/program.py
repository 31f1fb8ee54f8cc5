"""What the compiler is given, and what it gives the back ends."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from ..rules.rule import Rule
from ..rules.value import Kind, Per, Value

GRAD, PARAM = "the gradient", "the parameter"  # as operand names, which no state can have
HALF_DTYPES = (torch.bfloat16, torch.float16)
BLOCK = 64  # elements of 8-bit state that share a scale

# Every tensor has a row of numbers in each step. These come first, and the rule's own follow.
PROCEED, SEED, GRADIENT_SCALE, VALUE_LIMIT = range(4)

Signature = tuple[tuple[str, bool | None], ...]  # each coefficient's name, with its setting if it is a switch


class Variant(NamedTuple):
    """Everything that is fixed when a program is compiled."""

    rule: Rule
    signature: Signature
    param_dtype: torch.dtype = torch.float32
    grad_dtype: torch.dtype = torch.float32
    state_dtype: torch.dtype = torch.float32  # uint8 stands for 8-bit state
    rounding: str = "nearest"
    clips_values: bool = False
    ndim: int | None = None  # None if the rule does not ask for it
    records: bool = False  # whether to measure the weights and the update too

    @property
    def real(self) -> torch.dtype:
        """The dtype of the arithmetic."""
        return torch.float64 if self.param_dtype == torch.float64 else torch.float32


class Operand(NamedTuple):
    """A tensor that a pass reads or writes, of which each parameter has its own."""

    name: str
    dtype: torch.dtype
    per: Per = Per.ELEMENT
    per_block: bool = False  # it has one number for each `BLOCK` elements


class StateLayout(NamedTuple):
    """How one of the states is held."""

    start: float | None  # None for a copy of the weights
    dtype: torch.dtype
    per: Per | None = Per.ELEMENT  # None if `shape` decides
    keepdim: bool = True
    shape: Callable[..., Sequence[int]] | None = None


class Instruction(NamedTuple):
    op: str
    args: tuple[int, ...] = ()  # earlier instructions
    detail: Any = None
    kind: Kind = "float"


class Sum(NamedTuple):
    instruction: int
    per: Per
    squared: bool  # a square may overflow fp32, so back ends square with care


@dataclass(frozen=True, eq=False)
class Pass:
    """One walk over all elements, as straight-line code for one of them. It becomes one kernel."""

    real: torch.dtype
    operands: tuple[Operand, ...]
    instructions: tuple[Instruction, ...]
    stores: dict[int, int]  # operand -> instruction; a value for a 16-bit operand is already rounded
    sums: tuple[Sum, ...]  # either all per tensor, or all per row or column
    number_count: int  # the length of each tensor's row of numbers
    # What must be at hand before it runs, and what it leaves behind:
    extra_numbers: tuple[Value, ...]  # per tensor, appended to the host's numbers
    inputs: dict[str, Value]  # operands that earlier stages give
    results: tuple[Value, ...]  # one for each of `sums`

    @functools.cached_property
    def is_tiled(self) -> bool:
        """Whether it sums rows or columns, and so walks each matrix in tiles."""
        return any(summed.per != Per.TENSOR for summed in self.sums)

    @functools.cached_property
    def reads_rows_or_columns(self) -> bool:
        return any(operand.per != Per.ELEMENT for operand in self.operands)

    @functools.cached_property
    def encodes_blocks(self) -> bool:
        return any(self.operands[operand].per_block for operand in self.stores)


class Stage(NamedTuple):
    """Work that needs only the results of earlier stages."""

    passes: tuple[Pass, ...]
    small_sums: tuple[Value, ...] = ()  # of values per row, column or matrix, which need no pass
    calls: dict[str, Value] = {}  # noqa: RUF012  # matrix calls, under the operand in which a pass leaves their input


@dataclass(frozen=True, eq=False)
class Program:
    """A whole update. Only its last stage writes to the weights and the state."""

    variant: Variant
    states: dict[str, StateLayout]
    stages: tuple[Stage, ...]
    small_stores: dict[str, Value]  # the new values of states per row, column, matrix or tensor
    host_numbers: dict[Value, int]  # what the host computes from coefficients, with its place in a row of numbers
    recorded: tuple[Value, ...]  # if the variant records: the sums of squares of the weights and of their change

    @functools.cached_property
    def passes(self) -> list[Pass]:
        return [walk for stage in self.stages for walk in stage.passes]

    @functools.cached_property
    def is_stochastic(self) -> bool:
        return any(instruction.op == "seed" for instruction in self.passes[-1].instructions)

    @functools.cached_property
    def calls_matrices(self) -> bool:
        return any(stage.calls for stage in self.stages)

    @functools.cached_property
    def needs_matrix_order(self) -> bool:
        """Whether a kernel must know where each row begins, so that only contiguous tensors will do."""
        return self.calls_matrices or any(walk.is_tiled or walk.reads_rows_or_columns for walk in self.passes)

    def numbers(self, coefficients: Sequence[Sequence[float]]) -> np.ndarray:
        """A row of numbers, in float64, for each row of coefficients."""
        columns = np.fromiter(chain.from_iterable(coefficients), np.float64).reshape(len(coefficients), -1).T

        def evaluate(value: Value) -> Any:
            if value.op == "coefficient":
                return columns[value.detail]
            return value.detail if value.op == "constant" else NUMPY_OPS[value.op](*map(evaluate, value.args))

        table = np.empty((len(coefficients), len(self.host_numbers)))
        with np.errstate(all="ignore"):
            for value, column in self.host_numbers.items():
                table[:, column] = evaluate(value)
        return table


NUMPY_OPS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "abs": np.abs,
    "sqrt": np.sqrt, "maximum": np.maximum, "minimum": np.minimum, "where": np.where,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
    "sign": lambda x: np.where(x == x, np.sign(x), 0),
}  # fmt: skip


def load(operand: Operand) -> Value:
    return Value("load", detail=operand, per=Per.ELEMENT)


def step_number(column: int) -> Value:
    """One of the numbers that the step itself fills in for each tensor, such as `GRADIENT_SCALE`."""
    return Value("number", detail=column, per=Per.TENSOR)
