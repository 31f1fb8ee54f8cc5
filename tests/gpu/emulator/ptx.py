"""PTX's types and instructions, as the emulator's parts share them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Array = Any  # NumPy's, of any dtype
Grid = tuple[int, int, int]
Names = Any  # a register's, or a list of them
Spans = Sequence[tuple[int, int]]

TYPES = {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}") for letter, kind in ("bu", "uu", "si") for size in (1, 2, 4, 8)
}
TYPES |= {
    name: np.dtype(kind)
    for name, kind in {
        "pred": "?",
        "f16": "f2",
        "f32": "f4",
        "f64": "f8",
        "bf16": "u2",
        "f16x2": "u4",
        "bf16x2": "u4",
        "f32x2": "u8",
    }.items()
}
BITS = {size: TYPES[f"b{8 * size}"] for size in (1, 2, 4, 8)}
GARBAGE = 0xFD


class Instruction(NamedTuple):
    guard: str | None
    op: str
    modifiers: list[str]
    types: list[str]
    args: list[Any]
    text: str


Handler = Callable[[Any, Instruction], None]
HANDLERS: dict[str, tuple[Handler, set[str]]] = {}  # for each operation, with the modifiers that it knows
loose: Counter[str] = Counter()  # instructions that were taken as exact, though a GPU's need not be


class Fault(RuntimeError):
    """The kernel did what a GPU forbids or leaves undefined."""


class Unknown(NotImplementedError):
    """The emulator cannot run this."""


def handles(ops: str, modifiers: str = "") -> Callable[[Handler], Handler]:
    def register(function: Handler) -> Handler:
        HANDLERS.update({op: (function, set(modifiers.split())) for op in ops.split()})
        return function

    return register
