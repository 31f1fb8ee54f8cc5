"""What several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from .._decode import as_list
from .._errors import printable
from ..config.reading import ParsedSource, leading_keys, read
from ..hparams.catalog import RegistryCatalog
from ..recipe import Recipe


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    Recipe.add_arguments(parser)
    parser.add_argument("--ignore", action="append", default=[], metavar="KEY", help="a top-level key to leave alone")


def add_task_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--task", metavar="PKG:FUNCTION", help="code to import and run for the model, data and loss")
    parser.add_argument("--task-arg", action="append", type=_pair, metavar="KEY=VALUE", help="an argument of the task")
    parser.add_argument("--batch-size", "--batch_size", type=int, metavar="N", help="over all processes (default: 64)")
    parser.add_argument("--seed", type=int, metavar="N", help="default: 0")
    parser.add_argument("--device", help="default: a GPU if there is one")


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    return key, value


def name_of_run(args: argparse.Namespace) -> str:
    """The name of the last recipe file, without its suffix."""
    return Path(as_list(args.recipe_file or "run")[-1]).stem


def overrides_of(args: argparse.Namespace) -> list[str]:
    overrides = list(args.recipe_overrides)
    if getattr(args, "batch_size", None) is not None and "batchsize" in leading_keys(
        args.recipe_file or {}, RegistryCatalog()
    ):
        overrides.append(f"batch_size={args.batch_size}")  # so that what the file computes from it follows the flag
    return overrides


def read_recipe(args: argparse.Namespace) -> ParsedSource:
    source, overrides = args.recipe_file or {}, overrides_of(args)
    return read(source, overrides, RegistryCatalog(), args.recipe_section, args.recipe_dialect, args.ignore)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)  # piped rows stay whole, for grep
