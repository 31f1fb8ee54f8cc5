"""Having Hydra compose a `defaults:` list.

Hydra is handed each file with numbered tokens in place of its values. It decides which value wins, while the
values keep their text and places, and every file passes our limits. It never sees a resolver or a search path.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .._errors import ConfigError, Place
from .formats import parse_mapping
from .node import Node
from .text import read_text

_SCHEME = "optimhparams"
_PRIMARY = "optim_hparams_primary"  # stands for the file itself, whose name need not end in .yaml
_SELF = "<this mapping>"
_MOST_VALUES, _LEAST_VALUES = 50_000, 100  # in all, and what a file counts as at least


@dataclass
class _Composition:
    primary: Path
    nodes: list[Node] = field(default_factory=list)
    files: dict[str, tuple[int, list[str]]] = field(default_factory=dict)  # by name: its values, and what it names

    def note(self, name: str, values: int, entries: Any) -> None:
        """Hydra reads a file once, but composes it as often as it is named, which can double with each file."""
        self.files[name] = max(values, _LEAST_VALUES), list(_names_in(entries))
        sizes: dict[str, int] = {}

        def size_of(name: str) -> int:
            if name in self.files and name not in sizes:
                sizes[name] = 0  # a cycle is Hydra's to report
                sizes[name] = self.files[name][0] + sum(map(size_of, self.files[name][1]))
            return sizes.get(name, 0)

        if sum(map(size_of, self.files.get(_PRIMARY, (0, []))[1])) > _MOST_VALUES:
            problem = f"the defaults lists expand beyond the limit of {_MOST_VALUES:,} values"
            raise ConfigError(problem, ["defaults"], Place(str(self.primary)))

    def tokens(self, node: Node) -> Any:
        if node.is_open:
            return "???"
        self.nodes.append(node)
        token = len(self.nodes) - 1
        if not isinstance(node.value, dict):
            return token
        return {**{key: self.tokens(child) for key, child in node.children.items()}, _SELF: token}

    def restore(self, data: Any, place: Place | None) -> Node:
        if not isinstance(data, dict):
            return self.nodes[data] if isinstance(data, int) else Node("", place).left_open("the file leaves it as ???")
        node = self.nodes[data[_SELF]] if _SELF in data else Node({}, place)
        return replace(node, value={key: self.restore(item, node.place) for key, item in data.items() if key != _SELF})


def _names_in(entry: Any) -> Iterator[str]:
    """The last parts of the files' names in a defaults list."""
    if isinstance(entry, dict | list):
        for inner in entry.values() if isinstance(entry, dict) else entry:
            yield from _names_in(inner)
    elif isinstance(entry, str):
        yield Path(entry.partition("@")[0]).name.removesuffix(".yaml")


_current: ContextVar[_Composition] = ContextVar("composition")


class _TokenSource(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return _SCHEME

    def is_config(self, config_path: str) -> bool:
        return config_path.startswith(_PRIMARY) or super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        composition = _current.get()
        is_primary = config_path.startswith(_PRIMARY)
        path = composition.primary if is_primary else Path(self.path, self._normalize_file_name(config_path))
        text = read_text(path)
        root = parse_mapping(text, path)
        known = len(composition.nodes)
        content = composition.tokens(replace(root, value={k: v for k, v in root.children.items() if k != "hydra"}))
        if "defaults" in root.children:
            entries = root.children["defaults"].plain("defaults")
            content["defaults"] = (
                [e for e in entries if "hydra/" not in str(e)] if isinstance(entries, list) else entries
            )
        composition.note(_PRIMARY if is_primary else path.stem, len(composition.nodes) - known, content.get("defaults"))
        header = self._get_header_dict(text[:512])
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), header)


def compose(path: Path, defaults_at: Place | None) -> Node:
    """Groups are looked up beside the file. A running Hydra application's own state is not touched."""
    Plugins.instance().register(_TokenSource)
    search_path = ConfigSearchPathImpl()
    search_path.append("hydra", "pkg://hydra.conf")
    search_path.append("main", f"{_SCHEME}://{path.parent}")
    search_path.append("schema", "structured://")
    composition = _Composition(path)
    _current.set(composition)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # advice on Hydra's own versions
            composed = ConfigLoaderImpl(search_path).load_configuration(_PRIMARY, [], RunMode.RUN, from_shell=False)
    except ConfigError:
        raise
    except (HydraException, OmegaConfBaseException, ValueError, TypeError, AssertionError, RecursionError) as error:
        cause = " ".join(str(error).split("Config search path")[0].replace(_PRIMARY, path.name).split())
        raise ConfigError(
            f"Hydra cannot compose it: {cause or type(error).__name__}", ["defaults"], defaults_at
        ) from None
    data: Any = OmegaConf.to_container(composed, resolve=False)
    data.pop("hydra", None)
    return replace(composition.restore(data, Place(str(path))), place=Place(str(path)))
