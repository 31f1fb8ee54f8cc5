"""From values to straight-line code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..rules.value import Per, Value, as_float
from .columns import SEED
from .program import Instruction, LedgerPass, Operand, Pass, Sum

# Where code finds a value that it does not compute: in an operand, or in a column of the ledger. Otherwise None.
Source = Callable[[Value], Operand | int | None]


class _Code:
    """Numbers values in order of use. Equal ones are shared."""

    def __init__(self, source: Source, operands: dict[Operand, int], with_subnormals: bool = False) -> None:
        self._source, self._operands, self._with_subnormals = source, operands, with_subnormals
        self._numbers: dict[Instruction, int] = {}
        self._seen: dict[Value, int] = {}
        self.terms: _Code | None = None

    @property
    def instructions(self) -> tuple[Instruction, ...]:
        return tuple(self._numbers)

    def operand(self, operand: Operand) -> int:
        return self._operands.setdefault(operand, len(self._operands))

    def number(self, value: Value) -> int:
        if value not in self._seen:
            place = value.detail if value.op in ("load", "number") else self._source(value)
            self._seen[value] = self._computed(value) if place is None else self._fetched(value, place)
        return self._seen[value]

    def _add(self, instruction: Instruction) -> int:
        return self._numbers.setdefault(instruction, len(self._numbers))

    def _fetched(self, value: Value, place: Operand | int) -> int:
        op, detail = ("load", self.operand(place)) if isinstance(place, Operand) else ("number", place)
        if value.kind != "bool":
            return self._add(Instruction(op, (), detail, value.kind))
        return self._add(Instruction("truth", (self._add(Instruction(op, (), detail)),), kind="bool"))

    def _computed(self, value: Value) -> int:
        if value.op == "either":
            return self.number(value.args[self._with_subnormals])
        if value.op == "across":
            self.terms = self.terms or _Code(self._source, {})
            return self._add(Instruction("across", detail=self.terms.number(value.args[0])))
        op = "literal" if value.op == "constant" else value.op
        detail = SEED if op == "seed" else value.detail
        return self._add(Instruction(op, tuple(map(self.number, value.args)), detail, value.kind))


def make_ledger_pass(stores: Mapping[int, Value], source: Source = lambda value: None) -> LedgerPass:
    """`stores` has the value for each column."""
    code = _Code(source, {})
    numbered = tuple((column, code.number(as_float(value))) for column, value in stores.items())
    return _shared_ledger_pass(code.instructions, numbered, code.terms.instructions if code.terms else ())


def make_pass(
    real: torch.dtype, over: Per, stores: Mapping[Operand, Value], sums: Mapping[Value, Any], source: Source
) -> Pass:
    """`sums` has the place for each sum: see `Sum.into`."""
    operands: dict[Operand, int] = {}

    def parts(with_subnormals: bool) -> tuple[Any, ...]:
        code = _Code(source, operands, with_subnormals)
        numbered = tuple((code.operand(operand), code.number(value)) for operand, value in stores.items())
        totals = tuple(_sum(code, over, value, into) for value, into in sums.items())
        return real, over, tuple(operands), code.instructions, numbered, totals

    portable = parts(with_subnormals=False)
    has_two_forms = real == torch.float32 and any(operand.per_block for operand in operands)
    return _shared_pass(*portable, _shared_pass(*parts(with_subnormals=True)) if has_two_forms else None)


def _sum(code: _Code, over: Per, result: Value, into: Any) -> Sum:
    (x,) = result.args
    squared = result.per == Per.TENSOR and x.op == "mul" and code.number(x.args[0]) == code.number(x.args[1])
    per = Per.TENSOR if result.per == Per.TENSOR else seen_from(over, result.per)
    return Sum(code.number(x.args[0] if squared else x), per, squared, into)


def seen_from(over: Per, per: Per) -> Per:
    """What a value has one number for, in the terms of a pass `over` elements, rows, columns or matrices."""
    if per == over:
        return Per.ELEMENT
    return Per.ROW if per == Per.MATRIX else per


# Many programs have pieces in common. As one object, each is compiled and checked once.


@functools.cache
def _shared_pass(
    real: torch.dtype, over: Per, operands: Any, instructions: Any, stores: Any, sums: Any, other: Pass | None = None
) -> Pass:
    return Pass(real, over, operands, instructions, dict(stores), sums, other)


@functools.cache
def _shared_ledger_pass(instructions: Any, stores: Any, terms: Any) -> LedgerPass:
    return LedgerPass(instructions, dict(stores), terms)
