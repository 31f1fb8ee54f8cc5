"""What the compiler is given, and what it gives the back ends."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..rules.reductions import MatrixCall
from ..rules.rule import Rule
from ..rules.value import Kind, Per, Value
from .columns import FIRST_FREE
from .host import HostCode

GRAD, PARAM = "the gradient", "the parameter"  # as operand names, which no state can have
HALF_DTYPES = (torch.bfloat16, torch.float16)
BLOCK = 64  # elements of 8-bit state that share a scale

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
    matrix_dtype: torch.dtype | None = None  # in which the device best multiplies matrices. Likewise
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
    """One operation of straight-line code."""

    op: str
    args: tuple[int, ...] = ()  # earlier instructions
    detail: Any = None
    kind: Kind = "float"


class Sum(NamedTuple):
    """A sum that a pass takes of one instruction's results."""

    instruction: int
    per: Per
    squared: bool  # a square may overflow fp32, so back ends square with care
    into: Any  # a column of the ledger, or for a sum per row or column the name of some scratch


@dataclass(frozen=True, eq=False)
class Pass:
    """One walk over all elements, as straight-line code for one of them. It becomes one kernel.

    A pass `over` rows or columns takes the values that a parameter has for those as its elements. It sees them as one
    matrix, which has a row for each of the parameter's matrices.
    """

    real: torch.dtype
    over: Per
    operands: tuple[Operand, ...]
    instructions: tuple[Instruction, ...]
    stores: dict[int, int]  # operand -> instruction; a value for a 16-bit operand is already rounded
    sums: tuple[Sum, ...]  # either all per tensor, or all per row or column
    with_subnormals: Pass | None = None  # the same in fewer instructions, where subnormal numbers cost no extra time

    @functools.cached_property
    def is_tiled(self) -> bool:
        """Whether it sums rows or columns, and so walks each matrix in tiles."""
        return any(summed.per != Per.TENSOR for summed in self.sums)

    @functools.cached_property
    def reads_rows_or_columns(self) -> bool:
        return any(operand.per != Per.ELEMENT for operand in self.operands)

    @functools.cached_property
    def has_blocks(self) -> bool:
        return any(operand.per_block for operand in self.operands)

    @functools.cached_property
    def encodes_blocks(self) -> bool:
        return any(self.operands[operand].per_block for operand in self.stores)

    @functools.cached_property
    def reads_numbers(self) -> tuple[int, ...]:
        """The columns of the ledger that its instructions read."""
        return tuple(sorted({code.detail for code in self.instructions if code.op in ("number", "seed")}))


@dataclass(frozen=True, eq=False)
class LedgerPass:
    """Arithmetic on the ledger, as straight-line code for one row. It writes no column that it reads."""

    instructions: tuple[Instruction, ...]
    stores: dict[int, int]  # column -> instruction
    terms: tuple[Instruction, ...] = ()  # run on every row. The instruction `across` is the sum of one of them


class Partial(NamedTuple):
    """A sum that a stage has taken over this process's shards only."""

    into: Any  # as for `Sum`
    kept: Per
    summed: Per  # what its terms had one number for


class Pool(NamedTuple):
    """A sum over all of an optimizer's parameters. It is taken on the ledger, after a stage's other work."""

    value: Value
    terms: int  # the column that has each parameter's share
    into: int


class Call(NamedTuple):
    """A call of a function on whole matrices, between two stages."""

    spec: MatrixCall
    stack: Operand  # a pass leaves the function's input there, and later ones find its result there


class Stage(NamedTuple):
    """Work that needs only the results of earlier stages."""

    kernels: tuple[LedgerPass | Pass, ...]
    calls: tuple[Call, ...] = ()
    partials: tuple[Partial, ...] = ()
    pools: tuple[Pool, ...] = ()


@dataclass(frozen=True, eq=False)
class Program:
    """A whole update. Only its last stage writes to the weights and the state."""

    variant: Variant
    states: dict[str, StateLayout]
    stages: tuple[Stage, ...]
    scratch: dict[str, Per]  # values per row, column or matrix that passes hand to each other
    width: int  # how many of the ledger's columns it uses
    host_numbers: tuple[Value, ...]  # what the host computes from coefficients, for the columns from `SIGN` on
    shape_numbers: dict[int, Callable[[Sequence[int]], float]]  # by column, functions of a parameter's whole shape
    kept: dict[str, Value]  # the new values of the numbers that the rule keeps in the groups

    @functools.cached_property
    def kernels(self) -> list[LedgerPass | Pass]:
        return [kernel for stage in self.stages for kernel in stage.kernels]

    @functools.cached_property
    def passes(self) -> list[Pass]:
        return [kernel for kernel in self.kernels if isinstance(kernel, Pass)]

    @functools.cached_property
    def calls(self) -> list[Call]:
        return [call for stage in self.stages for call in stage.calls]

    @functools.cached_property
    def pools(self) -> list[Pool]:
        return [pool for stage in self.stages for pool in stage.pools]

    @functools.cached_property
    def is_stochastic(self) -> bool:
        return any(instruction.op == "seed" for kernel_pass in self.passes for instruction in kernel_pass.instructions)

    @functools.cached_property
    def needs_whole_tensors(self) -> bool:
        """Whether an element's update depends on the tensor's other elements."""
        return any(stage.calls or stage.partials for stage in self.stages)

    @functools.cached_property
    def needs_matrix_order(self) -> bool:
        """Whether a kernel must know where each row begins, so that only contiguous tensors will do."""
        return bool(self.calls or self.scratch) or any(kernel_pass.reads_rows_or_columns for kernel_pass in self.passes)

    @functools.cached_property
    def has_small_states(self) -> bool:
        return any(layout.per != Per.ELEMENT for layout in self.states.values())

    @functools.cached_property
    def _names_and_switches(self) -> tuple[list[str], Any]:
        signature = self.variant.signature
        return [name for name, _ in signature], {name: on for name, on in signature if on is not None}.items()

    def is_for(self, coefficients: Mapping[str, Any]) -> bool:
        """Whether they have its signature."""
        names, switches = self._names_and_switches
        return list(coefficients) == names and switches <= coefficients.items()

    @functools.cached_property
    def pooling_stages(self) -> list[int]:
        """The stage of each of its sums over the optimizer."""
        return [number for number, stage in enumerate(self.stages) for _ in stage.pools]

    @functools.cached_property
    def compute_host_numbers(self) -> HostCode:
        return HostCode(self.host_numbers, len(self.variant.signature))

    @functools.cached_property
    def compute_kept(self) -> HostCode:
        return HostCode(list(self.kept.values()), len(self.variant.signature), [pool.value for pool in self.pools])


def columns_used(kernel: LedgerPass | Pass) -> int:
    """How wide a ledger must be for it."""
    if isinstance(kernel, LedgerPass):
        used = [*kernel.stores, *(code.detail for code in (*kernel.instructions, *kernel.terms) if code.op == "number")]
    else:
        used = [*kernel.reads_numbers, *(summed.into for summed in kernel.sums if summed.per == Per.TENSOR)]
    return max([FIRST_FREE - 1, *used]) + 1


def load(operand: Operand) -> Value:
    return Value("load", detail=operand, per=Per.ELEMENT)


def spread(value: Value) -> Value:
    """`value` for each of a pass's elements."""
    return value if value.per == Per.ELEMENT else Value("spread", (value,), per=Per.ELEMENT)


def step_number(column: int) -> Value:
    """One of the ledger's first columns, such as `GRADIENT_SCALE`."""
    return Value("number", detail=column, per=Per.TENSOR)
