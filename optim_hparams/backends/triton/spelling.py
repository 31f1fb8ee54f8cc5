"""Spelling a pass as Python source, which Triton compiles."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Mapping, Sequence
from typing import Any

from ...compiler.program import Instruction

# Positional fields are an instruction's arguments. Each kernel adds the operations that it spells its own way.
OPERATORS = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}",
    "lt": "{0} < {1}", "le": "{0} <= {1}", "gt": "{0} > {1}", "ge": "{0} >= {1}",
    "eq": "{0} == {1}", "ne": "{0} != {1}", "truth": "{0} != 0",
    "neg": "-{0}", "spread": "{0}", "hold": "{0}",
}  # fmt: skip


def spell(
    instructions: Sequence[Instruction], spellings: Mapping[str, str], name: str = "v", **fields: Any
) -> list[str]:
    """One assignment per instruction; instruction `n` is called `<name><n>`. The spellings may use `fields`."""
    return [
        f"{name}{number} = " + spellings[op].format(*(f"{name}{arg}" for arg in args), detail=detail, **fields)
        for number, (op, args, detail, _) in enumerate(instructions)
    ]


def indent(lines: list[str], depth: int) -> str:
    """Join `lines` for a template field that is itself indented `depth` levels."""
    return ("\n" + "    " * depth).join(lines)


def define(source: str, name: str, scope: Mapping[str, Any]) -> Any:
    """The function `name` that `source` defines, with its text where `inspect` (and so Triton) finds it."""
    filename = f"<optim_hparams kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = dict(scope)
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return namespace[name]
