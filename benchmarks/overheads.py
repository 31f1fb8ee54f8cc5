"""What grows with the number of groups, tensors, rules or steps, and what starting costs."""

import functools
import gc
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from optim_hparams import Recipe, optim

from .measure import Step, in_turn, megabytes_in_use, milliseconds, ratio, table
from .workloads import WORKLOADS, Tensors

_SOAK_STEPS = 100_000

_START = """
import time, torch
from benchmarks.workloads import WORKLOADS, Tensors
def lap(laps=[]):
    torch.cuda.synchronize() if {device!r} == "cuda" else None
    laps.append(time.perf_counter())
    return laps[-1] - laps[max(-2, -len(laps))]
tensors = Tensors(WORKLOADS["medium"], {device!r})
lap()
import optim_hparams
print(lap())
from optim_hparams import registry
print(lap())
from optim_hparams import Recipe
print(lap())
optimizer = registry["adamw"]().initialize_object(tensors.params, clip=1.0)
lap()
optimizer.step()
print(lap())
"""


def _compare(title: str, larger: Step, smaller: Step, device: str, rounds: int) -> list[str]:
    steps = {"larger": larger, "smaller": smaller}
    in_turn(steps, device, 1)
    times = in_turn(steps, device, rounds)
    return [title, milliseconds(times["larger"]), milliseconds(times["smaller"]), f"{ratio(times, *steps):.2f}"]


def _planning(tensors: int) -> Step:
    with torch.device("meta"):
        blocks = (nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)), nn.LayerNorm(2)) for _ in range(tensors // 10))
        model = nn.ModuleDict({"blocks": nn.ModuleList(blocks)})
    rules = {f"glob {n}": {"match": f"blocks.*{n}.0.*", "lr_mult": 2} for n in range(10)}
    rules |= {f"regex {n}": {"regex": rf"\.\d*{n}\.1\.weight", "wd_mult": 2} for n in range(10)}
    recipe = Recipe("adamw", {"no_decay": "all", "rules": rules})
    return lambda: recipe.plan(model).param_groups()


def _loading(folder: str, kilobytes: int) -> Step:
    path = Path(folder, f"{kilobytes}.yaml")
    lines = (f"key_{n:08}: {{a: [1, 2], b: text}}\n" for n in range(kilobytes * 1000 // 35))
    path.write_text("optimizer: adamw\n" + "".join(lines))
    return lambda: Recipe.load(path)


def scaling(device: str) -> str:
    rows = []
    for workload, shapes in WORKLOADS.items():
        params = Tensors(shapes, device).params
        grouped = optim.AdamW([{"params": params[n::100], "lr": 1e-5 * (n + 1)} for n in range(100)])
        rows.append(_compare(f"100 groups against 1, {workload}", grouped.step, optim.AdamW(params).step, device, 41))
    many, few = (optim.AdamW(Tensors([(64, 64)] * count, device).params) for count in (10_000, 1000))
    rows.append(_compare("10,000 tensors against 1,000", many.step, few.step, device, 41))
    with tempfile.TemporaryDirectory() as folder:
        pairs = {
            "Planning 100,000 tensors against 10,000, with 20 rules": (_planning(100_000), _planning(10_000)),
            "Loading a 1 MB file against 100 kB": (_loading(folder, 1000), _loading(folder, 100)),
        }
        for title, pair in pairs.items():
            rows.append(_compare(title, *pair, "cpu", 5))
            gc.disable()
            rows.append(_compare("The same with Python's garbage collector off", *pair, "cpu", 5))
            gc.enable()
    return table("Scaling", ["", "larger, ms", "smaller, ms", "ratio"], rows)


def checkpoints(device: str) -> str:
    def loading(cls: type[torch.optim.Optimizer], count: int, misfits: bool = False) -> Callable[[], object]:
        (source := cls(Tensors([(8, 8)] * count, device).params)).step()
        saved, target = source.state_dict(), cls(Tensors([(8, 8 + misfits)] * count, device).params)
        return functools.partial(target.load_state_dict, saved, **({"strict": False} if misfits else {}))

    ours = loading(optim.AdamW, 2000)
    pairs = {
        "2,000 tensors, against torch's": (ours, loading(torch.optim.AdamW, 2000)),
        "20,000 tensors against 2,000": (loading(optim.AdamW, 20_000), ours),
        "The same, when all start afresh": (loading(optim.AdamW, 20_000, True), loading(optim.AdamW, 2000, True)),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rows = [_compare(title, *pair, "cpu", 3) for title, pair in pairs.items()]
    return table("Loading a checkpoint", ["", "first, ms", "second, ms", "ratio"], rows)


def startup(device: str) -> str:
    def run(cache: str) -> list[float]:
        variables = {**os.environ, "TRITON_CACHE_DIR": cache}
        command = [sys.executable, "-c", _START.format(device=device)]
        return list(
            map(float, subprocess.check_output(command, env=variables, cwd=Path(__file__).parent.parent).split())
        )

    cold, warm = [], []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(run(cache))
            warm.append(run(cache))
    figures = {
        "`import optim_hparams`, after torch": [laps[0] for laps in warm],
        "The same with `registry`, which loads yahp": [sum(laps[:2]) for laps in warm],
        "The same with `Recipe` too": [sum(laps[:3]) for laps in warm],
        "First step with clipping on the medium workload": [laps[3] for laps in cold],
        **({"The same with Triton's cache warm": [laps[3] for laps in warm]} if device == "cuda" else {}),
    }
    return table("Starting", ["new process", "s"], ([k, f"{statistics.median(v):.2f}"] for k, v in figures.items()))


def soak(device: str) -> str:
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 1)).to(device)
    recipe = Recipe("decoupled_adamw", {"no_decay": "all"}, 1.0, {"cosine_decay": {"t_warmup": "1%"}}, str(_SOAK_STEPS))
    optimizer, scheduler = recipe.build(model)
    rows = []
    for step in range(1, _SOAK_STEPS + 1):
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        if step % 100 == 0:  # as with experts that a batch does not reach
            model[0].bias.grad = None
        optimizer.step()
        scheduler.step()
        if step in (1000, _SOAK_STEPS // 2, _SOAK_STEPS):
            gc.collect()
            rows.append([f"{step:,}", f"{megabytes_in_use(device):.1f}"])
    return table("Soak", ["after step", "MiB in use"], rows)


def huge_tensor(device: str) -> str:
    size = 2**31 + 77
    param = torch.ones(size, dtype=torch.bfloat16, device=device)
    param.grad = torch.ones_like(param)
    rows = []
    for backend in ("triton" if device == "cuda" else "cpu", "torch"):
        param.fill_(1)
        optimizer = optim.SGD([param], lr=0.5, clip=1e9, rounding="stochastic", backend=backend)
        optimizer.step()
        wrong = sum(int((piece != 0.5).sum()) for piece in param.split(2**24))
        rows.append([backend, f"{size:,}", wrong, f"{abs(float(optimizer.grad_norm or 0) / size**0.5 - 1):.0e}"])
    return table("More than 2^31 elements", ["back end", "elements", "wrong", "relative error of the norm"], rows)
