"""A mapping from names to dataclasses that forgives spelling and loads entries when they are asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from .._errors import ConfigError, brief, fold, under, unknown
from .base import CheckedHparams, from_data

Entry = TypeVar("Entry", bound=CheckedHparams)

if TYPE_CHECKING:  # yahp only reads its `hparams_registry`, but declares a dict
    _Mapping = dict[str, Any]
else:
    _Mapping = Mapping


class RegistryError(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put it in quotes


class Registry(_Mapping, Generic[Entry]):
    """Look-up ignores case, `_` and `-`. It can stand in a yahp class's `hparams_registry` as it is."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._keys: dict[str, str] = {}  # folded -> as registered
        self._aliases: dict[str, str] = {}
        self._loaders: dict[str, Callable[[], type[Entry]]] = {}
        self._loaded: dict[str, type[Entry]] = {}

    def __getitem__(self, name: str) -> type[Entry]:
        key = self._key(name)
        if key not in self._loaded:
            self._loaded[key] = self._loaders[key]()
        return self._loaded[key]

    def __contains__(self, name: object) -> bool:
        return fold(name) in self._known() or fold(name) in self._aliases

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._known().values()))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<{self._what} registry: {', '.join(self._known().values())}>"

    def _known(self) -> dict[str, str]:
        return self._keys

    def _key(self, name: str) -> str:
        key = self._known().get(fold(name)) or self._aliases.get(fold(name))
        if key is None:
            raise RegistryError(unknown(self._what, name, self._known().values()))
        return key

    def _add(self, key: str, loader: Callable[[], type[Entry]]) -> None:
        self._keys[fold(key)] = key
        self._loaders[key] = loader

    def _key_of(self, hparams: Entry) -> str:
        for key, cls in self._loaded.items():
            if type(hparams) is cls:
                return key
        raise ConfigError(f"{type(hparams).__name__} is not a registered {self._what}, so it has no name")

    def _read(self, data: Any) -> Entry:
        """An instance from `name` or `{name: {key: value}}`."""
        if isinstance(data, CheckedHparams):
            return cast(Entry, data)
        data = {data: None} if isinstance(data, str) else data
        if not isinstance(data, Mapping) or not data:
            raise ConfigError(f"expected the name of one {self._what}, with its settings under it; got {brief(data)}")
        name, *others = sorted(data, key=lambda key: key not in self)
        if others and name in self:
            problem = f"a second {self._what}" if others[0] in self else f"a setting beside {name}: indent it under it"
            raise ConfigError(f"expected the name of one {self._what}, but here is {problem}", others[:1])
        with under(name):
            try:
                cls = self[name]
            except RegistryError as error:
                raise ConfigError(str(error)) from None
            return from_data(cls, data[name])

    def _write(self, hparams: Entry) -> dict[str, Any]:
        return {self._key_of(hparams): hparams._values()}
