"""The two pictures: what a recipe will do, and what a run did."""

from __future__ import annotations

import math
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import printable, under
from .._plots import save_figure
from ..groups import Plan
from ..hparams import ClipHparams
from ..hparams.scheduling import Timetable
from ..recipe import labels_of
from ..schedules.fields import field_named, value_of
from ..schedules.tracks import Driver, check_targets, drivers_of

_POINTS = 2000
_MOST_LABELS = 16
_MOST_LAYER_LABELS = 32
_DEAD_SHARE = 1e-6  # of the step's largest gradient norm, below which a layer counts as having none


def _figure(heights: list[int]) -> tuple[Any, list[Any]]:
    from matplotlib.figure import Figure  # no pyplot, so no window and no global state

    figure = Figure(figsize=(10, 1.5 + 1.8 * sum(heights)), layout="constrained")
    axes = list(figure.subplots(len(heights), squeeze=False, sharex=True, height_ratios=heights)[:, 0])
    for axis in axes:
        axis.grid(alpha=0.3)
    axes[-1].set_xlabel("step")
    return figure, axes


def _draw_lines(axis: Any, steps: np.ndarray, lines: dict[str, np.ndarray], label: str, is_smooth: bool = True) -> None:
    """One line for each name, with a legend beside the axis, and a log scale where they lie far apart."""
    from matplotlib import colormaps

    colors = colormaps["tab10"].colors if len(lines) <= 10 else colormaps["viridis"](np.linspace(0, 0.9, len(lines)))  # type: ignore[attr-defined]
    for number, (name, values) in enumerate(lines.items()):
        is_labelled = number % -(-len(lines) // _MOST_LABELS) == 0 and (label == "lr" or np.isfinite(values).any())
        shown = textwrap.shorten(printable(name), 44, placeholder=" ...") if is_labelled else None
        style = "--" if is_smooth and number % 2 else "-"  # so that a line shows through one that covers it
        axis.plot(steps, values, style, color=colors[number], linewidth=1.2, label=shown and f" {shown}")
    axis.set_ylabel(label)
    peaks = [values[np.isfinite(values)].max() for values in lines.values() if np.isfinite(values).any()]
    if min(peaks, default=0) > 0 and max(peaks) > 30 * min(peaks):
        axis.set(yscale="log", ylim=(min(peaks) / 30, max(peaks) * 2))
    for text in axis.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="x-small", frameon=False).get_texts():
        text.set_parse_math(False)  # a rule's name may hold dollar signs


def plot_schedules(path: str, plan: Plan, clip: ClipHparams | None, times: Timetable) -> None:
    steps = np.unique(np.linspace(0, times.clock.total_steps or 0, _POINTS).astype(int))
    groups, labels = [{**group.optimizer.settings, **group.settings} for group in plan._groups], labels_of(plan)
    with under("scheduler"):
        check_targets(groups, labels, [track for track in times.tracks if track.field != "lr" or track.only])
        drivers = [drivers_of(group, rules, times.tracks) for group, rules in zip(groups, labels)]
    shown = list(dict.fromkeys(["lr", *(field for by_field in drivers for field in by_field)]))
    figure, axes = _figure([1] * (len(shown) + 1 if clip and clip.threshold else len(shown)))
    alike: dict[bytes, list[str]] = defaultdict(list)  # groups that agree in every panel share a line and its colour
    for group, by_field in zip(groups, drivers):
        courses = [_course(group, field, by_field.get(field), steps) for field in shown]
        alike[np.array(courses).tobytes()].append(group["name"])
    names = {
        "all groups" if len(alike) == 1 else ", ".join(alike_names): np.frombuffer(key)
        for key, alike_names in alike.items()
    }
    for number, (axis, field) in enumerate(zip(axes, shown)):
        _draw_lines(
            axis, steps, {name: course.reshape(len(shown), -1)[number] for name, course in names.items()}, field
        )
    if clip and clip.threshold:
        thresholds = np.array([clip.threshold * (times.clip(step) if times.clip else 1) for step in steps.tolist()])
        axes[-1].plot(steps, thresholds, color="tab:red")
        axes[-1].set(ylabel=f"clip threshold ({clip.type})", ylim=(0, 1.1 * thresholds.max()))
    save_figure(figure, path)


def _course(group: dict[str, Any], field: str, driver: Driver | None, steps: np.ndarray) -> list[float]:
    """NaN if the group has no such field."""
    base = value_of(group, field) if field_named(group, field) else math.nan
    return [driver.value(base, step) if driver else base for step in steps.tolist()]


def plot_history(path: Path, history: dict[str, Any]) -> None:
    """A spike shows in the gradient norm, and a dead layer as a red row of the map below it."""
    figures, layers = history.get("figures", {}), history.get("layers", {})
    heights = [1, 1, 1, 1] if figures else [1, 1]
    figure, axes = _figure([*heights, 2 if len(layers) > 10 else 1] if layers else heights)
    axes[0].plot(history["loss"], linewidth=0.8, label="training")
    if history.get("held_out"):
        axes[0].plot(*np.array(history["held_out"], float).T, ".-", label="held out")
        axes[0].legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="x-small", frameon=False)
    is_wide = 0 < 10 * min(history["loss"], default=0) < max(history["loss"], default=0)
    axes[0].set(ylabel="loss", yscale="log" if is_wide else "linear")
    if not figures:
        axes[1].plot(history["lr"], color="tab:orange")
        axes[1].set(ylabel="highest lr", ylim=(0, None))
        save_figure(figure, path)
        return

    series = {key: np.array(values, float) for key, values in figures.items()}
    steps = np.arange(len(history["loss"]))[-len(series["grad_norm"]) :]

    def of_groups(kind: str) -> dict[str, np.ndarray]:
        return {key.partition("/")[2]: values for key, values in series.items() if key.startswith(f"{kind}/")}

    _draw_lines(axes[1], steps, of_groups("lr"), "lr")
    axes[2].plot(steps, series["grad_norm"], color="tab:red", linewidth=0.8)
    axes[2].set(ylabel="gradient norm", yscale="log" if np.nanmax(series["grad_norm"], initial=0) > 0 else "linear")
    if len(skipped := steps[np.diff(series["skipped_steps"], prepend=0) > 0]):
        axes[2].plot(
            skipped, np.full(len(skipped), 0.95), "kv", transform=axes[2].get_xaxis_transform(), label="skipped"
        )
        axes[2].legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="x-small", frameon=False)
    _draw_lines(axes[3], steps, of_groups("update_ratio"), "update / weight", is_smooth=False)
    if layers:
        _draw_layers(figure, axes[4], steps, layers)
    save_figure(figure, path)


def plot_comparison(path: str, histories: dict[str, dict[str, Any]]) -> None:
    """Each run keeps its colour in all panels. The training loss is a running mean."""
    figure, (training, held_out, lrs) = _figure([2, 2, 1])
    for number, (name, history) in enumerate(histories.items()):
        losses, color = np.array(history["loss"], float), f"C{number}"
        window = max(len(losses) // 50, 1)
        means = np.convolve(losses, np.ones(window) / window, "valid") if len(losses) else losses
        training.plot(np.arange(len(means)) + window / 2, means, color=color, label=f" {printable(name)[-44:]}")
        held_out.plot(*np.array(history.get("held_out", []), float).reshape(-1, 2).T, ".-", color=color)
        lrs.plot(np.array(history.get("lr", []), float), color=color)
    for axis, label in (training, "training loss"), (held_out, "held-out loss"), (lrs, "highest lr"):
        low, high = axis.dataLim.intervaly
        axis.set(ylabel=label, yscale="log" if 0 < 10 * low < high else "linear")
    for text in training.legend(loc="upper right", fontsize="small", frameon=False).get_texts():
        text.set_parse_math(False)
    save_figure(figure, path)


def _draw_layers(figure: Any, axis: Any, steps: np.ndarray, layers: dict[str, list[float]]) -> None:
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm

    norms = np.array(list(layers.values()), float)
    is_finite = np.isfinite(norms)
    is_dead = norms <= _DEAD_SHARE * np.where(is_finite, norms, 0).max(0)
    alive = norms[is_finite & ~is_dead]
    low, high = np.percentile(alive, [1, 100]) if alive.size else (1.0, 1.0)
    colors = colormaps["viridis"].with_extremes(under="red", bad="white")
    shown = np.where(is_dead, low / 10, np.where(is_finite, norms.clip(low), np.nan))
    extent = steps[0] - 0.5, steps[-1] + 0.5, len(layers) - 0.5, -0.5
    scale = LogNorm(low / 1.1, high * 1.1)
    image = axis.imshow(shown, cmap=colors, norm=scale, aspect="auto", interpolation="nearest", extent=extent)
    every, names = -(-len(layers) // _MOST_LAYER_LABELS), list(map(printable, layers))
    axis.set_yticks(range(0, len(layers), every), names[::every], fontsize="x-small", parse_math=False)
    axis.grid(False)
    bar = axis.inset_axes((1.02, 0, 0.02, 1))
    figure.colorbar(image, cax=bar, extend="min", label="gradient norm of each layer (red: none)")
    if dead := [name for name, row in zip(names, is_dead[:, -(len(steps) // 20 + 1) :]) if row.all()]:
        title = textwrap.shorten(f"no gradient at the end ({len(dead)}): {', '.join(dead)}", 100, placeholder=" ...")
        axis.set_title(title, color="red", fontsize="small", loc="left", parse_math=False)
