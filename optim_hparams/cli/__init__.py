"""The `optim-hparams` command."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from .. import __version__
from .._errors import CheckpointError, ConfigError, printable, unknown
from ..optim import BackendError, NonFiniteGradientError, TooManySkipsError
from ..trainer.loop import DivergedError
from . import compare, doctor, explain, listing, migrate, schema, show, template, train, tune

_COMMANDS: dict[str, Any] = {
    "list": listing,
    "template": template,
    "show": show,
    "explain": explain,
    "schema": schema,
    "doctor": doctor,
    "train": train,
    "tune": tune,
    "compare": compare,
    "migrate": migrate,
}
_EXPECTED = (
    ConfigError,
    CheckpointError,
    BackendError,
    NonFiniteGradientError,
    TooManySkipsError,
    DivergedError,
    OSError,
)


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="optim-hparams", description="From a YAML file to a PyTorch optimizer.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = module.__doc__.splitlines()[0]
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    return parser, commands.choices


def _run(words: list[str]) -> int:
    if words and not words[0].startswith("-") and words[0] not in _COMMANDS:
        raise ConfigError(unknown("command", words[0], _COMMANDS))
    parser, commands = _parser()
    args, extras = parser.parse_known_args(words or ["--help"])
    if extras:
        declared = commands[args.command]._option_string_actions
        flags = [flag for flag in declared if flag.startswith("--")] + getattr(args, "_recipe_flags", [])
        raise ConfigError(
            unknown("flag" if extras[0].startswith("-") else "argument", extras[0].partition("=")[0], flags)
        )
    return _COMMANDS[args.command].run(args) or 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for bad input."""

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        print(f"warning: {printable(str(message))}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            return _run(list(sys.argv[1:] if argv is None else argv))
        except BrokenPipeError:  # the reader, such as `head`, has all that it wants
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0
        except _EXPECTED as error:
            print(f"error: {printable(str(error))}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return 130
