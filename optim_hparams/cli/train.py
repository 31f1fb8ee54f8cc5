"""Train a model with a recipe: a small net on scikit-learn's digits, or your own task."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path
from typing import Any

from .._errors import ConfigError, printable
from .._files import write_text
from ..config import interpolation, yaml_io
from ..params.naming import listing
from ..recipe import Recipe
from ..trainer import folder as files
from ..trainer.loop import DivergedError, Trainer
from ..trainer.processes import joined
from ..trainer.settings import Settings
from ..trainer.task import require_extra
from .common import add_recipe_arguments, add_task_arguments, name_of_run, positive, read_recipe
from .plots import plot_history


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    add_task_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="default: runs/<file>; numbered if it is taken"
    )
    parser.add_argument("--save-every", type=positive, metavar="STEPS", help="default: every epoch")
    parser.add_argument(
        "--resume", nargs="?", const="", metavar="DIR", help="continue that run, or the output's latest"
    )


def _run_to_resume(given: str, output: Path) -> Path:
    folder = Path(given) if given else files.latest(output)
    folder = folder.parent if folder.name == files.CHECKPOINT else folder
    if not (folder / files.CHECKPOINT).is_file():
        raise ConfigError(f"cannot resume: there is no {folder / files.CHECKPOINT}")
    return folder


def run(args: argparse.Namespace) -> None:
    require_extra("matplotlib")
    output = args.output or Path("runs", name_of_run(args))
    folder = None if args.resume is None else _run_to_resume(args.resume, output)
    if folder is not None:
        if args.resume and args.output:
            raise ConfigError("a resumed run stays in its own folder: pass --resume DIR or --output, not both")
        args.recipe_file = args.recipe_file or str(folder / files.RECIPE)
    reading, recorded = read_recipe(args), files.read_record(folder / files.RECIPE) if folder else (None, None)
    recipe, settings = Recipe._from_reading(reading), Settings.read(reading.whole, args, recorded[1])

    with joined(args.device) as world:
        trainer = Trainer(recipe, settings, world)
        if folder is not None:
            trainer.resume(folder)
        if world.rank > 0:
            trainer.run(None, args.save_every)
            return
        record = recipe.to_yaml() + yaml_io.dump(interpolation.escape(settings.to_dict()))
        if folder is not None and recorded != (recipe, settings):
            before, now = (each.to_flat() | its.to_dict() for each, its in (recorded, (recipe, settings)))  # type: ignore[union-attr]
            keys = listing([key for key in before | now if before.get(key) != now.get(key)], str)
            message = f"the recipe differs from {folder / files.RECIPE} in {keys}, and replaces it from here on"
            warnings.warn(message, stacklevel=1)
        folder = folder or files.create(output)
        files.remove_partial_files(folder)
        write_text(folder / files.RECIPE, record)
        try:
            metrics = trainer.run(folder, args.save_every)
        except DivergedError:
            _write_results(folder, {"diverged": True, "history": trainer.history})
            raise
        _write_results(folder, metrics)
        _report(metrics, str(world.device), folder)


def _write_results(folder: Path, metrics: dict[str, Any]) -> None:
    files.write_metrics(folder, metrics)
    plot_history(folder / files.PLOT, metrics["history"])


def _report(metrics: dict[str, Any], device: str, folder: Path) -> None:
    losses = metrics["history"]["loss"]
    print(
        f"{metrics['steps']} steps on {device} in {metrics['seconds']:.1f} s; loss {losses[0]:.4f} -> {losses[-1]:.4f}"
    )
    names = {"cpu": "the cpu kernel", "triton": "the triton kernel", "torch": "the torch back end"}
    used = [f"{names.get(name, 'unfused code')} ({count} tensors)" for name, count in metrics["backends"].items()]
    if used:
        print(f"stepped by {' and '.join(used)}")
    if metrics["skipped_steps"]:
        print(f"skipped {metrics['skipped_steps']} steps with non-finite gradients or spikes")
    for prefix, title in ("", "held-out loss"), ("averaged_", "with the averaged weights, held-out loss"):
        if (loss := metrics.get(f"{prefix}held_out_loss")) is not None:
            accuracy = metrics.get(f"{prefix}held_out_accuracy")
            print(f"{title} {loss:.4f}" + ("" if accuracy is None else f", accuracy {accuracy:.2%}"))
    print(f"wrote {printable(str(folder))}")
