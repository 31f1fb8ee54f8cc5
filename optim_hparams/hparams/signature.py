"""Fields from an optimizer's signature and docstring, so that defaults and help are written once."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import typing
from typing import Any, Optional, Union

import docstring_parser

from .._decode import field_type
from ..optim.options import OPTIONS, defaults_of
from .base import TRUE_TYPE, described

_EXAMPLE_LR = 0.1
_NO_FIELDS = defaults_of("optimizer", "storage", "torch").keys() - {"maximize"}
_PRIMITIVES = (bool, int, float, str)
_ALWAYS_FLOAT = ("lr", "weight_decay", "momentum", "dampening", "eps")  # whose default is often written as 0 or 1


@functools.cache
def _help(cls: type) -> dict[str, str]:
    """Each argument's description; a subclass's docstring need only mention what differs."""
    found = {}
    for base in reversed(cls.__mro__):
        for text in (base.__doc__, getattr(vars(base).get("__init__"), "__doc__", None)):
            found.update(_parse_arguments(text or ""))
    return found


@functools.cache
def _parse_arguments(docstring: str) -> dict[str, str]:
    style = docstring_parser.Style.GOOGLE if "Args:" in docstring else docstring_parser.Style.AUTO
    try:
        params = docstring_parser.parse(docstring, style).params
    except (docstring_parser.ParseError, ValueError, IndexError):
        # One odd line makes the parser give up on all; plain `name (type): text` lines can still be had.
        return dict(re.findall(r"^\s+(\w+)(?: \(.*?\))?: (.+)$", docstring, re.MULTILINE))
    return {param.arg_name: " ".join((param.description or "").split()) for param in params}


def help_for(optimizer_class: type, name: str) -> str:
    text = _help(optimizer_class).get(name) or (OPTIONS[name].help if name in OPTIONS else name)
    return text.replace("%", " percent")  # yahp hands help to argparse, which reads % as a format


def auto(optimizer_class: type, name: str) -> Any:
    """A dataclass field with the default and help of that argument of `optimizer_class`."""
    doc = help_for(optimizer_class, name)
    if (argument := inspect.signature(optimizer_class).parameters.get(name)) is None:
        raise ValueError(f"{optimizer_class.__name__} does not have an argument named {name}")
    default = dataclasses.MISSING if argument.default is argument.empty else argument.default
    return described(doc, default, example=_EXAMPLE_LR if name == "lr" else dataclasses.MISSING)


def option(name: str) -> Any:
    """A dataclass field with the default and help of one of the fused optimizers' options."""
    return described(OPTIONS[name].help, OPTIONS[name].default)


def fields_of(optimizer_class: type) -> list[tuple[str, Any, Any]]:
    """`make_dataclass` fields for the arguments that a file can hold. The others keep their defaults."""
    try:
        hints = typing.get_type_hints(optimizer_class.__init__)  # type: ignore[misc]
    except (NameError, TypeError):
        hints = {}
    fields = []
    for name, argument in list(inspect.signature(optimizer_class).parameters.items())[1:]:
        if name in _NO_FIELDS or argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            continue
        annotation = _annotation(name, hints.get(name), argument.default)
        if annotation is None and argument.default is argument.empty:
            raise TypeError(f"{optimizer_class.__name__} requires {name!r}, which a file cannot hold")
        if annotation is None:
            continue
        field = auto(optimizer_class, name)
        if isinstance(argument.default, tuple | list) and None in argument.default:  # yahp has no such list
            doc = f"{field.metadata['doc']} Unset: the class's default, {argument.default}."
            annotation, field = Optional[annotation], described(doc, None)  # noqa: UP045
        if {int, float} <= set(typing.get_args(annotation)):  # yahp 0.1.0 has no such union
            field.metadata = {**field.metadata, TRUE_TYPE: annotation}
            annotation = Optional[float] if type(None) in typing.get_args(annotation) else float  # noqa: UP045
        fields.append((name, annotation, field))
    # Required fields come first, as dataclasses demand.
    return sorted(fields, key=lambda f: f[2].default is not dataclasses.MISSING or callable(f[2].default_factory))


def _annotation(name: str, hint: Any, default: Any) -> Any:
    """The type in a form that yahp takes (no tuple, no `X | None`), or None if there is none."""
    if isinstance(default, tuple | list):
        kinds = {type(item) for item in default if item is not None}
        return list[str] if kinds == {str} else list[float] if kinds <= {int, float} else None
    items, is_list, is_optional = field_type(hint)
    kind: Any = next((kind for kind in items if kind in _PRIMITIVES), None)
    if is_list or any(typing.get_origin(kind) is tuple for kind in items):
        kind = list[kind or float]  # type: ignore[misc]
    elif name in _ALWAYS_FLOAT or (kind is int and isinstance(default, float)):
        kind = float
    elif kind is None and type(default) in _PRIMITIVES:
        kind = Union[int, float] if type(default) is int else type(default)  # noqa: UP007
    elif kind is None and hint is None and default in (None, inspect.Parameter.empty):
        kind = Union[int, float]  # noqa: UP007
    return Optional[kind] if kind and (is_optional or default is None) else kind  # noqa: UP045
