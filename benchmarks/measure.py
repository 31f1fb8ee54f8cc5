"""Timing contenders in turn, reading memory, and printing tables."""

import ctypes
import math
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

Step = Callable[[], object]
Times = dict[str, list[float]]


def seconds(step: Step, device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - started


def in_turn(steps: Mapping[str, Step], device: str, rounds: int, before: Step = lambda: None) -> Times:
    """Each round runs every contender once, so that a slow spell of the machine hits all alike.

    The order is shuffled, or a contender would always find the caches as the same other one left them.
    """
    times: Times = {name: [] for name in steps}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(steps), len(steps)):
            before()
            times[name].append(seconds(steps[name], device))
    return times


def ratio(times: Times, above: str, below: str) -> float:
    """The median of the rounds' ratios."""
    return statistics.median(a / b for a, b in zip(times[above], times[below]))


def judged(value: float, target: float | None, is_limit: bool = False) -> str:
    if target is None:
        return f"{value:.2f}"
    is_met = value <= target if is_limit else value >= target
    return f"{value:.2f} ({'at most ' if is_limit else ''}{target:g})" + ("" if is_met else " **missed**")


def milliseconds(samples: Sequence[float]) -> str:
    value = statistics.median(samples) * 1e3
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _status(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def megabytes_in_use(device: str) -> float:
    if device == "cuda":
        return torch.cuda.memory_allocated() / 2**20
    return _status("VmRSS") if sys.platform == "linux" else math.nan


def temporary_megabytes(step: Step, device: str) -> float:
    """How far memory rises during one step."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    elif sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # or freed blocks that malloc kept would hide the rise
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    else:
        return math.nan
    before = megabytes_in_use(device)
    step()
    return (torch.cuda.max_memory_allocated() / 2**20 if device == "cuda" else _status("VmHWM")) - before


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return f"### {title}\n\n" + "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
