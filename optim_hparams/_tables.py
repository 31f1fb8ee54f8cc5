"""A table as plain text."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from ._errors import printable


def as_text(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: Container[str] = ()) -> str:
    """The columns whose headings are in `numeric` are aligned to the right."""
    lines = [list(map(printable, row)) for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    formats = [f"{'>' if heading in numeric else '<'}{width}" for heading, width in zip(headings, widths)]
    return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)
