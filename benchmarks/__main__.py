"""Run the benchmark and write its tables and chart."""

import argparse
import os
import platform
import subprocess
import sys
from pathlib import Path

import torch

from . import comparisons, finetuning, memory, offload, overheads, report, search, small, steps, text, training, tuning
from .workloads import WORKLOADS

PARTS = (
    "steps", "small", "comparisons", "offload", "memory", "text", "widths", "untuned", "search", "scaling",
    "checkpoints", "startup", "transformer", "precision", "finetuning", "soak", "huge",
)  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--verify", action="store_true", help="first run `doctor` and the kernels' tests")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:-1], help="`huge` needs 9 GB of memory")
    parser.add_argument("--families", nargs="+", choices=steps.FAMILIES, default=list(steps.FAMILIES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--dtypes", nargs="+", choices=steps.DTYPES, default=list(steps.DTYPES))
    parser.add_argument("--compile", choices=("none", "adamw", "all"), default="adamw", help="torch.compile'd peers")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmark"), help="for results.md and speed.png")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        parser.error("unset TRITON_INTERPRET: the interpreter's speed means nothing")
    if args.verify:
        subprocess.run([sys.executable, "-m", "optim_hparams", "doctor"], check=True)
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "tests/backends", "tests/step", "tests/optim"], check=True
        )

    torch.manual_seed(0)
    args.output.mkdir(parents=True, exist_ok=True)
    machine = torch.cuda.get_device_name() if args.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    sections = [f"{machine}, torch {torch.__version__}, Python {platform.python_version()}"]

    def add(*texts: str) -> None:
        sections.extend(texts)
        print(*texts, sep="\n\n", end="\n\n", flush=True)
        (args.output / "results.md").write_text("\n\n".join(sections) + "\n")

    if "steps" in args.parts:
        results = steps.measure_all(args.device, args.families, args.workloads, args.dtypes, args.compile)
        add(*report.tables(results, args.device))
        report.chart(results, args.output / "speed.png")
    others = {
        "small": small.compare,
        "comparisons": comparisons.compare,
        "offload": offload.compare,
        "widths": tuning.widths,
        "untuned": tuning.untuned,
        "search": search.searches,
        "memory": memory.peaks,
        "text": text.losses,
        "scaling": overheads.scaling,
        "checkpoints": overheads.checkpoints,
        "startup": overheads.startup,
        "transformer": training.transformer_step,
        "precision": training.precision,
        "finetuning": finetuning.smollm2,
        "soak": overheads.soak,
        "huge": overheads.huge_tensor,
    }
    for name, part in others.items():
        if name in args.parts:
            add(part(args.device))


if __name__ == "__main__":
    main()
