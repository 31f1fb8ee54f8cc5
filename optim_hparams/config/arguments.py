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
from contextlib import suppress
from typing import Any, NamedTuple

from .._errors import ConfigError, fold
from .catalog import Catalog, Field
from .dialects import DIALECTS
from .flags import ASSIGNMENT, is_flag
from .node import SECTIONS, Node
from .overrides import BETA_FLAGS, SWITCHES, section_of
from .reading import Source, leading_keys, read

_SWITCH_VALUE = re.compile(r"true|false|yes|no|on|off", re.IGNORECASE)
_NUMERIC = re.compile(r"[-+(\[]*\.?\d[\w.%+-]*[,)\]]*")
_LISTS_OF_TEXT = ("nodecay", "match", "type", "exclude", "layers", "kind", "only")
_FILE_HELP = "a YAML, JSON or TOML file. Several are merged, and the later one wins"
OVERRIDES_HELP = (
    "Any key can be overridden: --optimizer sgd, --lr 1e-4, --betas 0.9 0.95, --clip 1.0, "
    "--scheduler.t_warmup 5%, param_groups.rules.head.lr_mult=5. --help lists the flags of the chosen optimizer "
    "and schedule."
)


class Flags(NamedTuple):
    """What a recipe can be given on the command line, as far as that depends on the recipe."""

    fields: Mapping[str, Field]  # the chosen optimizer's. Until one is known, those of all built-in ones
    of_file: set[str]  # the file's own keys that an override may begin with
    listed: dict[str, Mapping[str, Field]]  # what --help shows, under each title


def flags_for(source: Source, words: list[str], catalog: Catalog) -> Flags:
    """`words` may choose another optimizer or schedule. Whatever is wrong is reported when the recipe is loaded."""
    sections, of_file = Node({}), set()
    with suppress(ConfigError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        of_file = leading_keys(source, catalog)
        sections = read(source, (), catalog, _value_of(words, "--section"), _value_of(words, "--dialect")).sections

    def chosen(kind: str) -> dict[str, str]:
        """Each name, by what stands before a field in its flags."""
        named = _value_of(words, kind, f"--{kind}")
        node = Node(named) if named else sections.children.get(kind, Node(None))
        items = node.value if isinstance(node.value, list) else [node]
        names = {f"{kind}.{n}." if len(items) > 1 else f"{kind}.": item.chosen_name for n, item in enumerate(items)}
        return {start: name for start, name in names.items() if catalog.key(kind, name)}

    def under(start: str, fields: Mapping[str, Field]) -> dict[str, Field]:
        return {start + name: field for name, field in fields.items()}

    fields, listed = catalog.fields("optimizer"), {}
    for name in chosen("optimizer").values():
        with suppress(ConfigError):  # a broken plugin
            fields = catalog.fields("optimizer", name)
            listed[name] = _with_betas(fields)
    for start, name in chosen("scheduler").items():
        listed[f"{name} ({start[:-1]})"] = under(start, catalog.fields("scheduler", name))
    listed |= {section: under(f"{section}.", catalog.fields(section)) for section in ("clip", "kernel")}
    return Flags(fields, of_file, listed)  # type: ignore[arg-type]


def _with_betas(fields: dict[str, Field]) -> dict[str, Field]:
    betas = fields["betas"].default if "betas" in fields and "beta1" not in fields else None
    return fields | {flag: Field(beta, "One of betas.") for flag, beta in zip(BETA_FLAGS, betas or ())}


def add_arguments(parser: argparse.ArgumentParser, catalog: Catalog) -> None:
    group = parser.add_argument_group("recipe", OVERRIDES_HELP)
    file_flags = [flag for flag in ("-f", "--file", "--recipe") if flag not in parser._option_string_actions]
    file = group.add_argument(*file_flags, action=_FileAction, dest="recipe_file", metavar="FILE", help=_FILE_HELP)
    group.add_argument("--section", dest="recipe_section", metavar="A.B", help="the block to read, among several")
    group.add_argument("--dialect", dest="recipe_dialect", choices=DIALECTS, help="whose file it is, if in doubt")
    file.on_adoption = functools.partial(_take_over, file_flags=file_flags, catalog=catalog)  # type: ignore[attr-defined]
    _take_over(parser, file_flags, catalog)


class _FileAction(argparse.Action):
    """`parents=[...]` copies a parser's actions, not its methods. This one notices, and takes over the new parser."""

    on_adoption: Callable[[argparse.ArgumentParser], None] | None = None

    def __call__(self, parser: Any, namespace: argparse.Namespace, file: Any, flag: str | None = None) -> None:
        """Several files make a list. The first replaces any default."""
        files = namespace._recipe_files = [*getattr(namespace, "_recipe_files", ()), file]
        namespace.recipe_file = files if len(files) > 1 else file

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "container" and self.on_adoption is not None:  # a group, which does not refer to its parser
            parsers = (found for found in gc.get_objects() if issubclass(type(found), argparse.ArgumentParser))
            self.on_adoption(next(parser for parser in parsers if value in vars(parser).get("_action_groups", ())))


def _take_over(parser: argparse.ArgumentParser, file_flags: list[str], catalog: Catalog) -> None:
    def parse_with_overrides(parse: Any, args: Sequence[str] | None = None, namespace: Any = None) -> Any:
        words, declared = list(sys.argv[1:] if args is None else args), parser._option_string_actions
        flags = flags_for(_values_of(words, *file_flags) or parser.get_default("recipe_file") or {}, words, catalog)
        if wants_help(words):
            describe(flags, parser)
        overrides, rest = take_overrides(words, flags, {flag: action.nargs != 0 for flag, action in declared.items()})
        _warn_of_shadowed(rest, flags.of_file, declared, overrides)
        namespace, extras = parse(rest, namespace)
        namespace.recipe_overrides = overrides
        namespace._recipe_flags = [f"--{key}" for key in (*flags.fields, *SECTIONS)]  # to suggest, for a misspelt one
        return namespace, extras

    for method in ("parse_known_args", "parse_known_intermixed_args"):
        setattr(parser, method, functools.partial(parse_with_overrides, getattr(parser, method)))


def wants_help(words: Container[str]) -> bool:
    return "-h" in words or "--help" in words


def _values_of(words: list[str], *flags: str) -> list[str]:
    """What each use of these flags is given."""
    pairs = ((word.partition("="), following) for word, following in zip(words, [*words[1:], ""]))
    given = ((name, equals, value if equals else following) for (name, equals, value), following in pairs)
    return [value for name, equals, value in given if name in flags and (equals or is_flag(name))]


def _value_of(words: list[str], *flags: str) -> str | None:
    return next(reversed(_values_of(words, *flags)), None)


def describe(flags: Flags, parser: argparse.ArgumentParser, prefix: str = "") -> None:
    """Declare the flags, so that the parser's help lists them."""
    for title, fields in flags.listed.items():
        group = parser.add_argument_group(f"flags of {title}")
        for name, (default, text, _) in fields.items():
            if (flag := f"--{prefix}{name}") not in parser._option_string_actions:
                style: Any = {"metavar": "X"}
                if isinstance(default, bool):
                    style = {"action": "store_true" if "." in name else argparse.BooleanOptionalAction}
                text = f"{text} ({'no default' if default is None else f'default: {default}'})".replace("%", "%%")
                group.add_argument(flag, default=argparse.SUPPRESS, help=text, **style)


def _warn_of_shadowed(words: list[str], of_file: set[str], declared: Container[str], overrides: list[str]) -> None:
    """The program's `--width` does not reach the file's `${width}`."""
    overridden = {fold(word.partition("=")[0]) for word in overrides}
    for flag in (word.partition("=")[0] for word in words):
        if flag in declared and fold(flag) in of_file - overridden:
            name = flag.lstrip("-")
            message = f"{flag} is the program's own flag, so the recipe keeps the file's {name}. Pass {name}=VALUE too"
            warnings.warn(message, stacklevel=4)


def take_overrides(words: list[str], flags: Flags, declared: Mapping[str, bool]) -> tuple[list[str], list[str]]:
    """Our words, and the rest. `declared` has the program's own flags, and whether each takes a value."""
    fields, of_file, _ = flags
    switches = {fold(name) for name, field in fields.items() if isinstance(field.default, bool)}
    switches |= {f"no{name}" for name in switches} | set(SWITCHES)
    short = {*map(fold, fields), *BETA_FLAGS, *switches, *of_file}
    ours: list[str] = []
    rest: list[str] = []
    index = 0
    while index < len(words) and words[index] != "--":
        word = words[index]
        is_their_value = index > 0 and declared.get(words[index - 1])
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
