"""The two pictures: what a recipe will do, and what a run did."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import ConfigError, printable
from .._files import atomic_write
from ..groups import Plan
from ..hparams import ClipHparams
from ..schedules.shapes import Schedule

_POINTS = 2000
_MOST_LABELS = 16


def _figure(rows: int) -> tuple[Any, list[Any]]:
    from matplotlib.figure import Figure  # no pyplot, so no window and no global state

    figure = Figure(figsize=(9, 2.5 + 2 * rows), layout="constrained")
    axes = list(figure.subplots(rows, squeeze=False, sharex=True)[:, 0])
    for axis in axes:
        axis.grid(alpha=0.3)
    axes[-1].set_xlabel("step")
    return figure, axes


def _save(figure: Any, path: str | Path) -> None:
    kind = Path(path).suffix[1:].lower() or "png"
    if kind not in figure.canvas.get_supported_filetypes():
        raise ConfigError(f"cannot draw a .{kind} file: use .png, .svg or .pdf")
    with atomic_write(path) as stream:
        figure.savefig(stream, format=kind, dpi=110)


def plot_schedules(
    path: str, plan: Plan, clip: ClipHparams | None, lr: Schedule | None, threshold: Schedule | None, total_steps: int
) -> None:
    from matplotlib import colormaps

    steps = np.unique(np.linspace(0, total_steps, _POINTS).astype(int))

    def factors(schedule: Schedule | None) -> np.ndarray:
        return np.array([1.0 if schedule is None else schedule(int(step)) for step in steps])

    reasons: dict[float, dict[str, None]] = defaultdict(dict)  # groups with one lr share a line
    for group in plan._groups:
        reasons[group.settings.get("lr") or 0.0][", ".join(group.reasons) or "default"] = None
    figure, axes = _figure(2 if clip and clip.threshold else 1)
    curve, bases = factors(lr), sorted(reasons, reverse=True)
    for number, base in enumerate(bases):
        label = textwrap.shorten(printable(f"{base:.3g}: {'; '.join(reasons[base])}"), 48, placeholder=" ...")
        is_labelled = number % -(-len(bases) // _MOST_LABELS) == 0
        color = colormaps["viridis"](0.9 * number / max(len(bases) - 1, 1))
        axes[0].plot(steps, base * curve, color=color, label=label if is_labelled else None)
    axes[0].set_ylabel("lr")
    if min(bases) > 0 and max(bases) > 30 * min(bases):
        axes[0].set_yscale("log")
        axes[0].set_ylim(min(bases) / 30, max(bases) * 2)
    for text in figure.legend(loc="outside right upper", title="base lr", fontsize="small").get_texts():
        text.set_parse_math(False)  # a rule's name may hold dollar signs
    if clip and clip.threshold:
        axes[1].plot(steps, clip.threshold * factors(threshold), color="tab:red")
        axes[1].set(ylabel=f"clip threshold ({clip.type})", ylim=(0, 1.1 * clip.threshold * factors(threshold).max()))
    _save(figure, path)


def plot_history(path: Path, history: dict[str, list[float]]) -> None:
    figure, (top, bottom) = _figure(2)
    top.plot(history["loss"], linewidth=0.8)
    is_wide = 0 < 10 * min(history["loss"], default=0) < max(history["loss"], default=0)
    top.set(ylabel="training loss", yscale="log" if is_wide else "linear")
    bottom.plot(history["lr"], color="tab:orange")
    bottom.set(ylabel="highest lr", ylim=(0, None))
    _save(figure, path)
