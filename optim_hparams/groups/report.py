"""A plan as a table that folds repeated blocks."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from .._tables import as_text

_INDEX = re.compile(r"(?<![^.])\d+(?=\.)")
_BLOCK = re.compile(r"(?<=layer_decay: block )\d+")
_NUMERIC = ("tensors", "elements", "lr", "decay")


class Line(NamedTuple):
    """What is shown of one parameter."""

    name: str
    elements: int
    lr: float | None
    weight_decay: float
    frozen: bool
    optimizer: str
    why: str
    precision: tuple[str, str, str]  # the dtype, the rounding and the state


def in_units(size: int | None) -> str:
    if size is None:
        return "not known"
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def render(params: Sequence[Line], group_count: int) -> str:
    optimizers = list(dict.fromkeys(planned.optimizer for planned in params))
    rows = []
    for row in _fold(params):
        first = row[0]
        cells = [
            _merged(_INDEX, [planned.name for planned in row], "[{}]"),
            str(len(row)),
            f"{sum(planned.elements for planned in row):,}",
            "frozen" if first.frozen else _span([planned.lr for planned in row]),
            "" if first.frozen else _span([planned.weight_decay for planned in row]),
            *first.precision,
            (f"{first.optimizer}: " if len(optimizers) > 1 else "") + _merged(_BLOCK, [p.why for p in row], "{}"),
        ]
        rows.append(cells)

    trained = [planned for planned in params if not planned.frozen]
    summary = (
        f"{' + '.join(optimizers)}: {sum(planned.elements for planned in trained):,} elements in "
        f"{_count(len(trained), 'tensor')} and {_count(group_count, 'group')}"
    )
    if len(trained) < len(params):
        summary += f"; {_count(len(params) - len(trained), 'tensor')} frozen"
    table = as_text(["parameters", *_NUMERIC, "dtype", "rounding", "state", "why"], rows, _NUMERIC)
    return f"{table}\n{summary}"


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def _fold(params: Sequence[Line]) -> list[list[Line]]:
    """One row for the parameters whose names and reasons differ only in a block's number."""
    rows = defaultdict(list)
    for planned in params:
        rows[_INDEX.sub("#", planned.name), _BLOCK.sub("#", planned.why), planned.precision].append(planned)
    return list(rows.values())


def _merged(numbers: re.Pattern[str], texts: list[str], style: str) -> str:
    """The first text, with each number replaced by the ranges that it takes over all of them."""
    columns = zip(*map(numbers.findall, texts))

    def replace(match: re.Match[str]) -> str:
        values = sorted(set(map(int, next(columns))))
        return match[0] if len(values) == 1 else style.format(_ranges(values))

    return numbers.sub(replace, texts[0])


def _ranges(values: list[int]) -> str:
    runs: list[list[int]] = []
    for value in values:
        if runs and value == runs[-1][-1] + 1:
            runs[-1][1:] = [value]
        else:
            runs.append([value])
    parts = ["-".join(map(str, run)) for run in runs]
    return ",".join(parts if len(parts) <= 4 else [*parts[:2], "..", parts[-1]])


def _span(values: list[float | None]) -> str:
    first, last = ("auto" if value is None else f"{value:.3g}" for value in (values[0], values[-1]))
    return first if first == last else f"{first} to {last}"
