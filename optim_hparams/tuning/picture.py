"""The picture of a search: the loss against each setting, and each optimizer's losses on fresh seeds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._errors import printable
from .._plots import save_figure
from .candidates import LR, SHRINK, Candidate
from .result import SearchResult, SearchRun, as_number
from .section import SearchRange

_MOST_ACROSS = 3
_TOP = 0.97  # of a panel's height: where runs that diverged are marked


def plot_search(path: Path, result: SearchResult, candidates: Sequence[Candidate]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    spaces = {key: values for candidate in candidates for key, values in candidate.space.items()}
    across, down = min(len(spaces) + 1, _MOST_ACROSS), len(spaces) // _MOST_ACROSS + 1
    figure = Figure(figsize=(1 + 4.2 * across, 0.5 + 3.8 * down), layout="constrained")
    axes = [figure.add_subplot(down, across, number + 1) for number in range(len(spaces) + 1)]
    colors = {candidate.name: f"C{number}" for number, candidate in enumerate(candidates)}
    for axis, (key, values) in zip(axes, spaces.items()):
        _draw_setting(
            axis, key, values, [run for run in result.runs if key in run.settings and not run.is_fresh], colors
        )
    _draw_fresh_seeds(axes[-1], result, colors)

    handles = [Line2D([], [], marker="o", linestyle="", color=color, label=name) for name, color in colors.items()]
    for label, marker in ("stopped early", "o"), ("diverged", "x"):
        handles.append(Line2D([], [], marker=marker, linestyle="", color="grey", fillstyle="none", label=label))
    figure.legend(handles=handles, loc="outside upper center", ncols=min(len(handles), 6), frameon=False)
    save_figure(figure, path)


def _draw_setting(axis: Any, key: str, values: Any, runs: Sequence[SearchRun], colors: dict[str, str]) -> None:
    is_range = isinstance(values, SearchRange)
    for run in runs:
        x = as_number(run.settings[key]) if is_range else values.index(run.settings[key])
        fill = "none" if run.outcome == "pruned" else "full"
        _mark(axis, x, run.loss, color=colors[run.optimizer], fillstyle=fill)
    if not is_range:
        axis.set_xticks(range(len(values)), [printable(str(value))[:24] for value in values], parse_math=False)
        axis.set_xlim(-0.5, len(values) - 0.5)
    elif values.is_log or key == LR:
        axis.set_xscale("log" if values.low > 0 else "linear")
    title = "weight decay, as the shrink of a step" if key == SHRINK else printable(key)
    axis.set_xlabel(f"{title} ({values.unit})" if is_range and values.unit else title, parse_math=False)
    _finish(axis, [run.loss for run in runs])


def _draw_fresh_seeds(axis: Any, result: SearchResult, colors: dict[str, str]) -> None:
    for x, standing in enumerate(result.ranking):
        for loss in standing.losses.values() or [math.inf]:
            _mark(axis, x, loss, color=colors[standing.optimizer])
        if standing.mean < math.inf:
            axis.hlines(standing.mean, x - 0.25, x + 0.25, color=colors[standing.optimizer])
    axis.set_xticks(range(len(result.ranking)), [standing.optimizer for standing in result.ranking], rotation=15)
    axis.set(xlim=(-0.5, len(result.ranking) - 0.5), xlabel="best settings on fresh seeds, with their mean")
    _finish(axis, [loss for standing in result.ranking for loss in standing.losses.values()])


def _mark(axis: Any, x: Any, loss: float, **style: Any) -> None:
    if loss < math.inf:
        axis.plot(x, loss, "o", alpha=0.85, **style)
    else:
        axis.plot(x, _TOP, "x", transform=axis.get_xaxis_transform(), **style)


def _finish(axis: Any, losses: Sequence[float]) -> None:
    finite = [loss for loss in losses if loss < math.inf]
    axis.set(ylabel="loss", yscale="log" if 0 < 5 * min(finite, default=0) < max(finite, default=0) else "linear")
    axis.margins(y=0.1)
    axis.grid(alpha=0.3)
