"""A ledger pass as LLVM code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from ...compiler.program import Instruction, LedgerPass
from .builder import F64, I64, POINTER, Builder, Value
from .request import LedgerPassRequest


def source(ledger_pass: LedgerPass) -> str:
    b = Builder(torch.float64)
    kinds = LedgerPassRequest(ledger=POINTER, height=I64, width=I64, rows=POINTER, row_count=I64)
    ledger, height, width, rows, row_count = (b.word(b.request, place, kind) for place, kind in enumerate(kinds))

    totals = {term: b.variable(F64(0)) for op, _, term, _ in ledger_pass.instructions if op == "across"}
    with b.each(I64(0), height) as row:
        terms = _evaluate(b, ledger_pass.terms, b.address(ledger, b.mul(row, width)), {})
        for term, total in totals.items():
            b.store(b.fadd(b.load(total), terms[term]), total)
    with b.each(I64(0), row_count) as number:
        numbers = b.address(ledger, b.mul(b.word(rows, number), width))
        values = _evaluate(b, ledger_pass.instructions, numbers, totals)
        for column, instruction in ledger_pass.stores.items():
            b.store(values[instruction], b.address(numbers, column))
    return b.finish()


def _evaluate(b: Builder, code: Sequence[Instruction], numbers: Value, totals: Mapping[int, Value]) -> list[Value]:
    values: list[Value] = []
    for op, args, detail, _ in code:
        if op == "number":
            values.append(b.word(numbers, detail, F64))
        elif op == "across":
            values.append(b.load(totals[detail]))
        else:
            values.append(b.compute(op, [values[arg] for arg in args], detail))
    return values
