"""A whole recipe in one field of a yahp trainer's settings."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import inspect
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import yahp
import yaml
from yahp.inheritance import load_yaml_with_inheritance

from .._errors import ConfigError, fold, under, unknown
from ..config import arguments
from ..config.flags import is_flag
from ..config.merge import merge
from ..config.node import SEARCH, SECTIONS
from ..config.reading import leading_keys, root_of
from ..hparams.catalog import RegistryCatalog
from ..recipe import Recipe, as_recipe

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["RecipeMixin"]

_YAHPS_FLAGS = ("-f", "--file", "-d", "--dump", "-s", "--save_template")


class _Loaded(dict[str, Recipe]):
    """Carries a recipe through yahp, which passes on only plain data."""


class RecipeMixin(yahp.Hparams):
    """Put it before `yahp.Hparams` among your class's bases. A field may then have the type `Recipe`.

    Example:
        >>> @dataclass
        ... class TrainerHparams(RecipeMixin, yahp.Hparams):
        ...     recipe: Recipe = yahp.required("The optimizer, its groups, clipping and schedule.")
        >>> TrainerHparams.create(data={"recipe": {"optimizer": "adamw", "clip": 1.0}}, cli_args=["--lr", "3e-4"])
    """

    _recipe_fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        """yahp takes no type that it does not know, so it is shown a dict."""
        super().__init_subclass__(**options)
        hints = inspect.get_annotations(cls)
        names = [name for name, hint in hints.items() if hint is Recipe or str(hint).rpartition(".")[2] == "Recipe"]
        cls.__annotations__ = hints | dict.fromkeys(names, dict[str, Any])
        cls._recipe_fields = tuple(dict.fromkeys([*cls._recipe_fields, *names]))
        for field in (vars(cls).get(name) for name in names):
            if isinstance(field, dataclasses.Field) and field.default is field.default_factory:  # it is required
                field.metadata = {**field.metadata, "template_default": {"optimizer": "adamw"}}  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._recipe_fields:
            value = value["recipe"] if isinstance(value, _Loaded) else as_recipe(value)
        super().__setattr__(name, value)

    @classmethod
    def create(cls, f: Any = None, data: dict[str, Any] | None = None, cli_args: list[str] | bool = True) -> Self:
        """yahp's `create`. Each recipe is read by `Recipe.load`, with the flags that are meant for it."""
        words = sys.argv[1:] if cli_args is True else list(cli_args or ())
        file_parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        file_parser.add_argument("-f", "--file")
        named, words = file_parser.parse_known_args(words)
        if sum(source is not None for source in (named.file, f, data)) > 1:
            raise ConfigError("the settings come from one of `f`, `data` and the flag -f, and several were given")
        file = named.file or f
        is_path = isinstance(file, str | os.PathLike)
        if file is not None:
            data = _load_trainers_file(file) if is_path else yaml.safe_load(file)
        data = dict(data or {})
        for name in cls._recipe_fields:
            layers = _layers_in(Path(file), name) if is_path else [data[name]] if data.get(name) is not None else []
            recipe, words = cls._load_recipe(name, cls._source_of(name, layers), words)
            data |= {} if recipe is None else {name: _Loaded(recipe=recipe)}
        return super().create(data=data, cli_args=words)

    @classmethod
    def _source_of(cls, name: str, layers: list[Any]) -> Any:
        """What the trainer's files have for a recipe, or else the field's default."""
        if not layers:
            field = cls.__dataclass_fields__[name]
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            return None if default is dataclasses.MISSING else default
        if len(layers) == 1:
            return Path(layers[0]).expanduser() if isinstance(layers[0], str) else layers[0]
        with under(name):
            catalog = RegistryCatalog()
            merged = functools.reduce(
                functools.partial(merge, catalog=catalog), (root_of(each, catalog) for each in layers)
            )
            for layer in layers:
                _refuse_other_keys(layer, merged)
        return merged

    @classmethod
    def _load_recipe(cls, name: str, source: Any, words: list[str]) -> tuple[Recipe | None, list[str]]:
        """The recipe, if anything gives one, and the words that are left for yahp."""
        is_alone, prefix = len(cls._recipe_fields) == 1, f"{name}."
        files, overrides, words = _take_flags_of(name, words)
        source = files or (source.to_dict() if isinstance(source, Recipe) else source) or {}
        flags = arguments.flags_for(source, [*overrides, *words], RegistryCatalog())
        if arguments.wants_help(words):
            parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False)
            parser.add_argument_group(name, f"--{name} FILE replaces it. {arguments.OVERRIDES_HELP}")
            arguments.describe(flags, parser, "" if is_alone else prefix)
            parser.print_help()
        declared = dict.fromkeys([*_YAHPS_FLAGS, *(f"--{field}" for field in cls.__dataclass_fields__)], True)
        bare, rest = arguments.take_overrides(words, flags, declared)
        if bare and not is_alone:
            raise ConfigError(f"there are several recipes, so write {bare[0]} as --{prefix}{bare[0].lstrip('-')}")
        if not (source or bare or overrides):
            return None, rest
        with under(name):
            _refuse_other_keys(source, source)
            return Recipe.load(source, [*bare, *overrides]), rest

    def _with_dicts(self) -> Any:
        """A copy that holds what yahp has been told to expect."""
        twin: Any = copy.copy(self)
        vars(twin).update({name: getattr(self, name).to_dict() for name in self._recipe_fields})
        return super(RecipeMixin, twin)

    def to_dict(self) -> dict[str, Any]:
        return self._with_dicts().to_dict()

    def validate(self) -> None:
        self._with_dicts().validate()


def _load_trainers_file(path: Any) -> dict[str, Any]:
    """yahp would complain that a recipe file which a field inherits has no such field."""

    def is_worth_logging(record: logging.LogRecord) -> bool:
        inherited = Path(record.getMessage().partition("inherited YAML file: ")[2])
        return not (inherited.is_file() and _read_as_yahp_does(inherited).keys() & set(SECTIONS))

    logger = logging.getLogger(load_yaml_with_inheritance.__module__)
    logger.addFilter(is_worth_logging)
    try:
        return load_yaml_with_inheritance(os.fspath(path))
    finally:
        logger.removeFilter(is_worth_logging)


def _read_as_yahp_does(file: Path) -> dict[str, Any]:
    return yaml.full_load(file.read_bytes()) or {}


def _has_inherits(value: Any) -> bool:
    return isinstance(value, Mapping) and ("inherits" in value or any(map(_has_inherits, value.values())))


def _layers_in(file: Path, name: str) -> list[Any]:
    """The files and mappings that make up a field's recipe, of which later ones win.

    yahp's own merge would drop a `null` and the recipe files that the field inherits, and forget where paths start.
    """

    def parents_of(mapping: Mapping[str, Any]) -> list[Path]:
        named = mapping.get("inherits") or []
        return [file.parent / os.path.expanduser(path) for path in ([named] if isinstance(named, str) else named)]

    data = _read_as_yahp_does(file)
    if isinstance(value := data.get(name), str):
        return [file.parent / os.path.expanduser(value)]
    layers = [layer for parent in parents_of(data) for layer in _layers_in(parent, name)]
    if not isinstance(value, Mapping):
        return layers if value is None else [value]
    if any(map(_has_inherits, value.values())):  # inside a section, it can only be meant as yahp's
        return [_load_trainers_file(file)[name]]
    for parent in parents_of(value):  # a trainer's file, or a recipe's
        layers += _layers_in(parent, name) or [parent]
    return [*layers, {key: section for key, section in value.items() if key != "inherits"}]


def _take_flags_of(name: str, words: list[str]) -> tuple[list[str], list[str], list[str]]:
    """The files of `--NAME FILE`, the overrides of `--NAME.key value` without their `NAME.`, and the other words."""
    files: list[str] = []
    overrides: list[str] = []
    rest: list[str] = []
    receiver = rest
    for word in words:
        flag, _, value = word.partition("=")
        if flag == f"--{name}":
            receiver, word = files, value
        elif flag.startswith(f"--{name}."):
            receiver, word = overrides, "--" + word.removeprefix(f"--{name}.")
        elif is_flag(word):
            receiver = rest
        receiver += [word] if word or receiver is not files else []
    return files, overrides, rest


def _refuse_other_keys(source: Any, whole: Any) -> None:
    """A file may hold a trainer's other keys, but the field holds only the recipe, which is `whole` once merged."""
    if isinstance(source, Mapping):
        known = (*SECTIONS, SEARCH, "inherits")
        allowed = {*map(fold, known), *leading_keys(whole, RegistryCatalog())}
        for key in source:
            if fold(key) not in allowed:
                raise ConfigError(unknown("key", key, known), [key])
