"""The source of the small Triton kernels that run between two passes."""

from __future__ import annotations

import functools

from ...compiler.program import LedgerPass
from .codegen import SPELLINGS
from .spelling import indent, spell

ROWS_AT_ONCE = 128

_SPELLINGS = {
    **SPELLINGS,
    "number": "tl.load({rows} + {detail}, mask={mask}, other=0)",
    "across": "tl.sum(total{detail}, 0)",
}

# Each program takes the sums over all rows for itself, in the same order, so that none has to wait for another.
_KERNEL = f"""
def kernel(table, tensors, ledger, everyone, width):
    {{before}}
    first = everyone * 0
    while first < {{rows_to_sum}}:
        slots = first + tl.arange(0, {ROWS_AT_ONCE})
        others, exists = ledger + slots.to(tl.int64) * width, slots < everyone
        {{terms}}
        first += {ROWS_AT_ONCE}
    index = tl.program_id(0) * {ROWS_AT_ONCE} + tl.arange(0, {ROWS_AT_ONCE})
    mask = index < tensors
    entries = ledger + tl.load(table + index, mask=mask, other=0) * width
    {{body}}
"""


@functools.cache
def source(ledger_pass: LedgerPass) -> str:
    summed = [code.detail for code in ledger_pass.instructions if code.op == "across"]
    terms = spell(ledger_pass.terms, _SPELLINGS, "term", real="tl.float64", rows="others", mask="exists")
    terms += [f"total{n} += masked(exists, term{n})" for n in summed]
    body = spell(ledger_pass.instructions, _SPELLINGS, real="tl.float64", rows="entries", mask="mask")
    body += [f"tl.store(entries + {column}, v{number}, mask=mask)" for column, number in ledger_pass.stores.items()]
    before = [f"total{n} = tl.zeros(({ROWS_AT_ONCE},), tl.float64)" for n in summed]
    rows_to_sum = "everyone" if summed else "0"
    return _KERNEL.format(
        before=indent(before, 1), rows_to_sum=rows_to_sum, terms=indent(terms, 2), body=indent(body, 1)
    )
