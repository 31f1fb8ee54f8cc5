"""What all our dataclasses share: values checked on construction, and strict reading from plain data."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import yahp

from .._decode import decode
from .._errors import ConfigError, brief, fold, under, unknown
from ..migrate import pickles

TRUE_TYPE = "true type"  # in the metadata of a field whose type yahp does not take

Checked = TypeVar("Checked", bound="CheckedHparams")


@dataclasses.dataclass
class CheckedHparams(yahp.Hparams):
    """A yahp dataclass that reads each value by its field's type, and checks it, when it is constructed."""

    _may_be_infinite: ClassVar[tuple[str, ...]] = ()  # besides the fields whose default is
    _listed_last: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name in annotations_of(type(self)):
            with under(name):
                setattr(self, name, self._decode(name, getattr(self, name)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = pickles.of_dataclass(type(self), state)

    @classmethod
    def _decode(cls, name: str, value: Any) -> Any:
        may_be_infinite = name in cls._may_be_infinite or getattr(cls, name, None) == math.inf
        return decode(value, annotations_of(cls)[name], may_be_infinite)

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in annotations_of(type(self))}

    def _require_at_least(self, least: float, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name, None)) is not None and value < least:
                raise ConfigError(f"must be at least {least:g}, got {value:g}", [name])


def with_shared_fields_last(cls: type[Checked]) -> type[Checked]:
    """List a dataclass's own fields before those that all of its kind have, although these come from its base."""
    fields = cls.__dataclass_fields__.items()
    cls.__dataclass_fields__ = dict(
        sorted(fields, key=lambda item: item[0] in cls._listed_last and item[1].kw_only is True)
    )
    return cls


def _annotations_of(cls: type) -> dict[str, Any]:
    """Each field's type, in order."""
    hints = typing.get_type_hints(cls)
    fields = (field for field in dataclasses.fields(cls) if field.init)
    return {field.name: field.metadata.get(TRUE_TYPE, hints[field.name]) for field in fields}


annotations_of: Callable[[type], dict[str, Any]] = functools.cache(_annotations_of)


def default_of(field: dataclasses.Field[Any], if_required: Any = dataclasses.MISSING) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return if_required if field.default is dataclasses.MISSING else field.default


def described(doc: str, default: Any = dataclasses.MISSING, example: Any = dataclasses.MISSING) -> Any:
    """A yahp field. Without a default it is required, and templates show `example`."""
    if default is dataclasses.MISSING:
        return yahp.required(doc, template_default=example)
    if isinstance(default, list | tuple):  # yahp would dump a tuple as text that it cannot read back
        return yahp.optional(doc, default_factory=lambda: list(default))
    return yahp.optional(doc, default=default)


def read_keys(data: Any, names: Iterable[str], what: str = "key") -> dict[str, Any]:
    """`data` under the standard spelling of its keys. An empty section is an empty mapping."""
    if data is None:
        return {}
    if not isinstance(data, Mapping):
        raise ConfigError(f"expected `key: value` pairs, got {brief(data)}")
    standard = {fold(name): name for name in names}
    values = {}
    for key, value in data.items():
        name = standard.get(fold(key))
        if name is None and value is None and re.fullmatch(r"\d+(e[-+]?\d+)?", str(key)):
            raise ConfigError("a number stands where a key should; write a decimal point, not a comma", [key])
        if name is None:
            raise ConfigError(unknown(what, key, standard.values()), [key])
        if name in values:
            raise ConfigError(f"duplicate key: {name} is given twice", [key])
        values[name] = value
    return values


def from_data(cls: type[Checked], data: Any) -> Checked:
    """An instance from a file's section. Any key that is not a field is an error."""
    if isinstance(data, cls):
        return data
    values = read_keys(data, annotations_of(cls))
    for field in dataclasses.fields(cls):
        if field.init and field.name not in values and default_of(field) is dataclasses.MISSING:
            raise ConfigError(f"{field.name} is required, as it has no default")
    return cls(**values)
