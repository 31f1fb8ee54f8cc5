"""The step benchmark's tables and chart."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .measure import judged, milliseconds, ratio, table
from .steps import CLIP, DTYPES, FAMILIES, Results
from .workloads import WORKLOADS

_EAGER = ("default", "foreach")
_PEERS = (*_EAGER, "fused", "compiled")


class Target(NamedTuple):
    """The fastest of `above` over `below`, in fp32, must be at least (or at most) a bound for each workload."""

    title: str
    family: str
    above: tuple[str, ...]
    below: str
    bounds: tuple[float | None, ...]
    is_limit: bool = False


_NONE = (None, None)
_TARGETS = {
    "cpu": [
        Target("AdamW against torch's fused", "adamw", ("fused",), "adamw", (0.95, 1.15, 2)),
        Target("The same, both clipping", "adamw", ("fused" + CLIP,), "adamw" + CLIP, (1.3, 1.5, 2.3)),
        Target("DecoupledAdamW against torch's default AdamW", "adamw", ("default",), "decoupled_adamw", (4, 2.3, 6)),
        Target("DecoupledAdamW against torch's fused AdamW", "adamw", ("fused",), "decoupled_adamw", (1.0, *_NONE)),
        Target("RMSprop against torch's fastest eager", "rmsprop", _EAGER, "rmsprop", (3, 2, 5)),
        Target("RAdam against torch's fastest eager", "radam", _EAGER, "radam", (3, 2, 5)),
        Target("Lion against a plain torch loop", "lion", ("default",), "lion", (3, 2, 5)),
        Target("DecoupledLionW against a plain torch loop", "lion", ("default",), "decoupled_lionw", (3, 2, 5)),
        Target("bf16 state against our fp32 AdamW", "adamw", ("adamw",), "bf16 state", (1.1, *_NONE)),
        Target(
            "bf16 state against torch's fused, both clipping",
            "adamw",
            ("fused" + CLIP,),
            "bf16 state" + CLIP,
            (1.7, *_NONE),
        ),
        Target("The floor against torch's fused AdamW", "adamw", ("fused",), "floor", (None,) * 3),
        Target("The floor against the plain Lion loop", "lion", ("default",), "floor", (None,) * 3),
        Target("AdamW's time over the floor's", "adamw", ("adamw",), "floor", (1.1, *_NONE), is_limit=True),
        *(
            Target(
                f"`torch` back end's time over `foreach`, {name}",
                name,
                ("torch back end",),
                "foreach",
                (1.5,) * 3,
                True,
            )
            for name, family in FAMILIES.items()
            if "foreach" in family.modes
        ),
    ],
    "cuda": [
        Target("AdamW's share of copy bandwidth", "adamw", ("floor",), "adamw", (0.9, *_NONE)),
        Target("AdamW against torch's fused", "adamw", ("fused",), "adamw", (1.0,) * 3),
        Target("The same, both clipping", "adamw", ("fused" + CLIP,), "adamw" + CLIP, (1.3,) * 3),
    ],
}


def _target_rows(results: Results, device: str) -> Iterator[list[str]]:
    for target in _TARGETS[device]:
        cells = []
        for workload, bound in zip(WORKLOADS, target.bounds):
            if (result := results.get((target.family, workload, "fp32"))) is None:
                cells.append("")
                continue
            value = min(ratio(result.times, above, target.below) for above in target.above)
            cells.append(judged(value, bound, target.is_limit))
        if any(cells):
            yield [target.title, *cells]


def _time_table(results: Results, dtype: str, suffix: str) -> str:
    others = ["bf16 state", *_PEERS, "grad_scale"] if suffix else ["bf16 state", "torch back end", *_PEERS, "floor"]
    rows = []
    for (name, workload, _), result in (item for item in results.items() if item[0][2] == dtype):

        def cell(label: str, times: dict[str, list[float]] = result.times) -> str:
            return milliseconds(times[label + suffix]) if label + suffix in times else ""

        keys = FAMILIES[name].ours
        rows.append([" / ".join(keys), workload, " / ".join(map(cell, keys)), *map(cell, others)])
    title = f"Milliseconds a step: {dtype} weights, {'with' if suffix else 'without'} clipping"
    return table(title, ["optimizer", "workload", "ours", *others], rows)


def tables(results: Results, device: str) -> list[str]:
    made = [table("Targets", ["fp32; the target is in brackets", *WORKLOADS], _target_rows(results, device))]
    dtypes = [dtype for dtype in DTYPES if any(key[2] == dtype for key in results)]
    made += [_time_table(results, dtype, suffix) for dtype in dtypes for suffix in ("", CLIP)]
    if large := results.get(("adamw", "large", "fp32")):
        labels = [label for label in large.times if label != "floor" and not label.startswith("decoupled")]
        rows = ([label, f"{large.megabytes[label]:.0f}", f"{large.first_step[label]:.2f}"] for label in labels)
        made.append(table("Memory and first step: AdamW, large, fp32", ["", "temporary MiB", "first step, s"], rows))
    return made


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    shown = {workload: results[key].times for workload in WORKLOADS if (key := ("adamw", workload, "fp32")) in results}
    if not shown:
        return
    names = {"adamw": "ours", "bf16 state": "ours, bf16 state", **{peer: f"torch {peer}" for peer in _PEERS[::-1]}}
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    for axis, (workload, times) in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown.items()):
        labels = [label for label in names if label in times]
        for offset, suffix, alpha in ((-0.2, "", 1.0), (0.2, CLIP, 0.45)):
            values = [statistics.median(times[label + suffix]) * 1e3 for label in labels]
            colors = ["tab:gray" if label in _PEERS else "tab:blue" for label in labels]
            bars = axis.barh([row + offset for row in range(len(labels))], values, 0.4, color=colors, alpha=alpha)
            axis.bar_label(bars, [milliseconds(times[label + suffix]) for label in labels], padding=2, fontsize=8)
        axis.set_yticks(range(len(labels)), [names[label] for label in labels])
        axis.set(title=workload, xlabel="ms a step")
        axis.margins(x=0.15)
        axis.invert_yaxis()
    figure.suptitle("AdamW in fp32. The pale bars include clipping by the global norm.")
    figure.savefig(path, dpi=100)
