"""A registry that users and other packages can add to."""

from __future__ import annotations

import functools
import inspect
import re
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._errors import fold
from .base import with_shared_fields_last
from .registry import Entry, Registry, RegistryError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


class OpenRegistry(Registry[Entry]):
    """A subclass says in `_as_entry` what may be registered."""

    def __init__(self, what: str, entry_point_group: str, built_in: dict[str, type[Entry]]) -> None:
        super().__init__(what)
        self._built_in = set(built_in)
        self._entry_point_group = entry_point_group
        self._sources: dict[str, str] = {}
        self._plugins: list[str] | None = None  # until the entry points have been read
        self._broken: dict[str, str] = {}
        for key, cls in built_in.items():
            self._add_class(key, cls, "optim_hparams")

    def _as_entry(self, key: str, cls: Any) -> type[Entry]:
        raise NotImplementedError

    def _register(self, name: str, cls: Any) -> type[Entry]:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name):
            raise ValueError(f"a name is a letter and then letters, digits, _ or -; got {name!r}")
        if name in self and self._key(name) not in self._built_in:
            raise ValueError(self._clash(self._key(name)))
        entry = self._as_entry(name, cls)
        if name in self:
            key = self._key(name)
            warnings.warn(f"{cls.__name__} replaces the built-in {key!r} in this program", stacklevel=4)
            self._built_in.remove(key)
            del self._keys[fold(name)], self._loaders[key], self._loaded[key], self._sources[key]
        self._add_class(name, entry, cls.__module__.partition(".")[0])
        return entry

    def __iter__(self) -> Iterator[str]:
        """Broken plugins are left out with a warning, so that what is listed can be looked up."""
        keys = list(self._known().values())
        for key in self._plugins or ():
            if key not in self._broken:
                try:
                    self[key]
                except RegistryError as error:
                    self._broken[key] = str(error)
                    warnings.warn(str(error), stacklevel=2)
        return (key for key in keys if key not in self._broken)

    def _known(self) -> dict[str, str]:
        if self._plugins is None:
            from importlib.metadata import entry_points

            self._plugins = []
            for entry_point in entry_points(group=self._entry_point_group):
                self._add_plugin(entry_point, self._plugins)
        return self._keys

    def _add_class(self, key: str, cls: type[Entry], source: str) -> None:
        self._add(key, lambda: cls)
        with_shared_fields_last(cls)
        self._loaded[key], self._sources[key] = cls, source

    def _add_plugin(self, entry_point: EntryPoint, plugins: list[str]) -> None:
        key = entry_point.name
        if fold(key) not in self._keys:
            self._add(key, functools.partial(self._load_plugin, entry_point))
            self._sources[key] = entry_point.dist.name if entry_point.dist else entry_point.module
            plugins.append(key)
            return
        # Raising here would break every look-up over one plugin's mistake.
        taken = self._keys[fold(key)]
        clash = f"the plugin {entry_point.value} is not loaded: {self._clash(taken)}"
        if taken in plugins:
            self._loaders[taken] = functools.partial(_refuse, clash)
        else:
            warnings.warn(clash, stacklevel=2)

    def _load_plugin(self, entry_point: EntryPoint) -> type[Entry]:
        try:
            return with_shared_fields_last(self._as_entry(entry_point.name, entry_point.load()))
        except Exception as error:  # importing a stranger's package can raise anything
            problem = f"{type(error).__name__}: {error}"
            raise RegistryError(f"the plugin {entry_point.name} = {entry_point.value} is broken: {problem}") from error

    def _clash(self, key: str) -> str:
        return f"the name {key!r} is already taken by {self._sources[key]}"


def _refuse(reason: str) -> Any:
    raise RegistryError(reason)


def require_dataclass(cls: type) -> None:
    if inspect.get_annotations(cls).keys() - {"optimizer_cls"} and "__dataclass_fields__" not in vars(cls):
        raise TypeError(f"{cls.__name__} needs the @dataclass decorator")
