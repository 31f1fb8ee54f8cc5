"""Rewrite an earlier release's distributed checkpoint, so that torch's own loader takes it."""

from __future__ import annotations

import argparse

from .._errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="the checkpoint's folder, which stays as it is")
    parser.add_argument("new", metavar="NEW", help="the folder to create")


def run(args: argparse.Namespace) -> None:
    from ..migrate.distributed import migrate  # torch's package for these is slow to import

    migrate(args.old, args.new)
    print(f"wrote {printable(args.new)}")
