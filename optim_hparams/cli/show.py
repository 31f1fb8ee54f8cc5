"""Print the recipe that a file and overrides resolve to, or what a run folder or a checkpoint holds."""

from __future__ import annotations

import argparse
import json
import zipfile
from pathlib import Path
from typing import Any

from .._errors import ConfigError, printable
from ..checkpoint.summary import SUFFIXES, summary_of
from ..config import yaml_io
from ..recipe import Recipe
from ..trainer.folder import read_run, recipe_file_in
from .common import add_recipe_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("path", nargs="?", help="in place of -f: a recipe, the folder of a run, or a checkpoint")
    parser.add_argument("--json", action="store_true", help="print JSON instead of YAML")


def run(args: argparse.Namespace) -> None:
    if args.path and args.recipe_file:
        raise ConfigError("give a path or -f, not both")
    args.recipe_file = args.recipe_file or args.path
    path, results = Path(args.recipe_file) if isinstance(args.recipe_file, str) else None, {}
    if path and path.is_dir() and (file := recipe_file_in(path)):
        args.recipe_file, results = file, read_run(path).results
    elif path and (path.is_dir() or path.suffix in SUFFIXES or (path.is_file() and zipfile.is_zipfile(path))):
        if args.recipe_overrides:
            raise ConfigError("a checkpoint takes no overrides")
        return _print(summary_of(path / "optimizer.pt" if (path / "optimizer.pt").is_file() else path), args.json)
    _print(Recipe.from_args(args, ignore=args.ignore).to_dict(), args.json)
    if not args.json:
        for name, value in results.items():
            print(printable(f"# {name}: {value}"))  # as comments, so that the output is still a recipe


def _print(data: dict[str, Any], as_json: bool) -> None:
    print(json.dumps(data, indent=2) + "\n" if as_json else yaml_io.dump(data), end="")
