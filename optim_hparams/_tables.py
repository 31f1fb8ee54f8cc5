"""A table as plain text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ._errors import printable


def as_text(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [list(map(printable, row)) for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
