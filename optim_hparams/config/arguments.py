"""Joining a user's argparse parser.

Overrides cannot be declared in advance, as they hold rule names and depend on the optimizer. So they are
taken out of the words before the parser sees them, and whatever is not ours stays the parser's to judge.
"""

from __future__ import annotations

import argparse
import functools
import gc
import re
import sys
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from .._errors import fold
from .dialects import DIALECTS
from .flags import ASSIGNMENT, is_flag
from .node import SECTIONS
from .overrides import BETA_FLAGS, SWITCHES, section_of

_SWITCH_VALUE = re.compile(r"true|false|yes|no|on|off", re.IGNORECASE)
_NUMERIC = re.compile(r"[-+(\[]*\.?\d[\w.%+-]*[,)\]]*")
_LISTS_OF_TEXT = ("nodecay", "match", "type", "exclude", "layers", "kind", "only")
_FILE_HELP = "a YAML, JSON or TOML file"
_OVERRIDES_HELP = (
    "Any key can be overridden: --optimizer sgd, --lr 1e-4, --betas 0.9 0.95, --clip 1.0, "
    "--scheduler.t_warmup 5%, param_groups.rules.head.lr_mult=5. With an optimizer chosen, --help lists its flags."
)


class Field(NamedTuple):
    default: Any  # None if it has none
    help: str


# From a file, a section, a dialect and a named optimizer (each may be None) to the optimizer's name and fields, and
# to the file's own keys that an override may begin with.
Lookup = Callable[[str | None, str | None, str | None, str | None], tuple[str | None, Mapping[str, Field], set[str]]]


def add_arguments(parser: argparse.ArgumentParser, lookup: Lookup) -> None:
    group = parser.add_argument_group("recipe", _OVERRIDES_HELP)
    file_flags = [flag for flag in ("-f", "--file", "--recipe") if flag not in parser._option_string_actions]
    file = group.add_argument(*file_flags, action=_FileAction, dest="recipe_file", metavar="FILE", help=_FILE_HELP)
    group.add_argument(
        "--section", dest="recipe_section", metavar="A.B", help="the block to read, if there are several"
    )
    group.add_argument("--dialect", dest="recipe_dialect", choices=DIALECTS, help="whose file it is, if in doubt")
    file.on_adoption = functools.partial(_take_over, file_flags=file_flags, lookup=lookup)  # type: ignore[attr-defined]
    _take_over(parser, file_flags, lookup)


class _FileAction(argparse._StoreAction):
    """`parents=[...]` copies a parser's actions, not its methods. This one notices, and takes over the new parser."""

    on_adoption: Callable[[argparse.ArgumentParser], None] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "container" and self.on_adoption is not None:  # a group, which does not refer to its parser
            parsers = (found for found in gc.get_objects() if issubclass(type(found), argparse.ArgumentParser))
            self.on_adoption(next(parser for parser in parsers if value in vars(parser).get("_action_groups", ())))


def _take_over(parser: argparse.ArgumentParser, file_flags: list[str], lookup: Lookup) -> None:
    def parse_with_overrides(parse: Any, args: Sequence[str] | None = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        file = _value_of(words, *file_flags) or parser.get_default("recipe_file")
        chosen = _value_of(words, "--optimizer", "optimizer")
        name, fields, of_file = lookup(file, _value_of(words, "--section"), _value_of(words, "--dialect"), chosen)
        if name is not None and {"-h", "--help"} & set(words):
            _describe_fields(parser, name, fields)
        overrides, rest = _take_overrides(words, fields, of_file, parser._option_string_actions)
        _warn_of_shadowed(rest, of_file, parser._option_string_actions, overrides)
        namespace, extras = parse(rest, namespace)
        namespace.recipe_overrides = overrides
        namespace._recipe_flags = [f"--{key}" for key in (*fields, *SECTIONS)]  # to suggest, for a misspelt one
        return namespace, extras

    for method in ("parse_known_args", "parse_known_intermixed_args"):
        setattr(parser, method, functools.partial(parse_with_overrides, getattr(parser, method)))


def _value_of(words: list[str], *flags: str) -> str | None:
    found = None
    for word, following in zip(words, [*words[1:], None]):
        name, equals, value = word.partition("=")
        if name in flags and (equals or is_flag(name)):
            found = value if equals else following
    return found


def _describe_fields(parser: argparse.ArgumentParser, optimizer: str, fields: Mapping[str, Field]) -> None:
    group = parser.add_argument_group(f"flags of {optimizer}")
    if "betas" in fields and "beta1" not in fields:
        betas = zip(BETA_FLAGS, fields["betas"].default or ())
        fields = {**fields, **{flag: Field(beta, "One of betas.") for flag, beta in betas}}
    for name, (default, text) in fields.items():
        if f"--{name}" not in parser._option_string_actions:
            style: Any = {"action": argparse.BooleanOptionalAction} if isinstance(default, bool) else {"metavar": "X"}
            note = "no default" if default is None else f"default: {default}"
            group.add_argument(
                f"--{name}", default=argparse.SUPPRESS, help=f"{text} ({note})".replace("%", "%%"), **style
            )


def _warn_of_shadowed(words: list[str], of_file: set[str], declared: Container[str], overrides: list[str]) -> None:
    """The program's `--width` does not reach the file's `${width}`."""
    overridden = {fold(word.partition("=")[0]) for word in overrides}
    for flag in (word.partition("=")[0] for word in words):
        if flag in declared and fold(flag) in of_file - overridden:
            name = flag.lstrip("-")
            message = f"{flag} is the program's own flag, so the recipe keeps the file's {name}. Pass {name}=VALUE too"
            warnings.warn(message, stacklevel=4)


def _take_overrides(
    words: list[str], fields: Mapping[str, Field], of_file: set[str], declared: Mapping[str, argparse.Action]
) -> tuple[list[str], list[str]]:
    """Our words, and the rest."""
    switches = {fold(name) for name, field in fields.items() if isinstance(field.default, bool)}
    switches |= {f"no{name}" for name in switches} | set(SWITCHES)
    short = {*map(fold, fields), *BETA_FLAGS, *switches, *of_file}
    ours: list[str] = []
    rest: list[str] = []
    index = 0
    while index < len(words) and words[index] != "--":
        word = words[index]
        is_their_value = index > 0 and words[index - 1] in declared and declared[words[index - 1]].nargs != 0
        name = word.partition("=")[0]
        keys = name.lstrip("-+").split(".")
        is_override = word.startswith("--") or (ASSIGNMENT.fullmatch(word) and not is_their_value)
        count = 1
        if is_override and name not in declared and (section_of(keys[0]) or fold(keys[0]) in short):
            count += 0 if "=" in word else _value_count(keys, words[index + 1 :], switches)
            ours += words[index : index + count]
        else:
            rest.append(word)
        index += count
    return ours, rest + words[index:]


def _value_count(keys: list[str], following: list[str], switches: set[str]) -> int:
    """How many of the next words belong to a flag, and are not the parser's positional arguments."""
    key = fold(keys[-1])
    for count, word in enumerate(following):
        if key in switches:
            belongs = count == 0 and _SWITCH_VALUE.fullmatch(word) is not None
        else:
            belongs = count == 0 or _NUMERIC.fullmatch(word) is not None or (key in _LISTS_OF_TEXT and len(keys) > 1)
        if not belongs or is_flag(word) or ASSIGNMENT.fullmatch(word):
            return count
    return len(following)
