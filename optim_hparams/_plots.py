"""Saving a picture."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ._errors import ConfigError
from ._files import atomic_write


def save_figure(figure: Any, path: str | Path) -> None:
    kind = Path(path).suffix[1:].lower() or "png"
    if kind not in figure.canvas.get_supported_filetypes():
        raise ConfigError(f"cannot draw a .{kind} file: use .png, .svg or .pdf")
    for axis in (axis for axis in figure.axes if axis.get_yscale() == "log"):
        if axis.get_ylim()[1] > 100 * axis.get_ylim()[0]:  # the decades say enough, and ticks are slow to lay out
            axis.minorticks_off()
    with atomic_write(path) as stream:
        figure.savefig(stream, format=kind, dpi=110)
