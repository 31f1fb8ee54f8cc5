"""Print the recipe that a file and overrides resolve to. This also converts other tools' files."""

from __future__ import annotations

import argparse
import json

from ..recipe import Recipe
from .common import add_recipe_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of YAML")


def run(args: argparse.Namespace) -> None:
    recipe = Recipe.from_args(args, ignore=args.ignore)
    print(json.dumps(recipe.to_dict(), indent=2) + "\n" if args.json else recipe.to_yaml(), end="")
