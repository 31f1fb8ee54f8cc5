"""A whole file as one tree, with the files that it inherits from or composes."""

from __future__ import annotations

import importlib.util
import os
from dataclasses import replace
from pathlib import Path

from .._errors import ConfigError, Place
from .catalog import Catalog
from .formats import parse_mapping
from .merge import merge
from .node import Node
from .text import read_text

MAX_CHAIN = 32


def load_file(path: Path, catalog: Catalog) -> Node:
    return _Loader(catalog).load(path, None, ())


def with_parents(root: Node, catalog: Catalog) -> Node:
    """A mapping, merged over the files that it `inherits`. Those are relative to the working directory."""
    return _Loader(catalog).inherit(root, Path(), ())


class _Loader:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        # A file that is reached along many routes is read once for each length of route.
        self._loaded: dict[tuple[str, int], Node] = {}

    def load(self, path: Path, named_at: Place | None, chain: tuple[str, ...]) -> Node:
        text = read_text(path, named_at)
        real = os.path.realpath(path)
        if real in chain:
            cycle = " -> ".join(os.path.basename(link) for link in (*chain[chain.index(real) :], real))
            raise ConfigError(f"the files inherit in a cycle: {cycle}", ["inherits"], named_at)
        if len(chain) > MAX_CHAIN:
            raise ConfigError(f"the chain of files is longer than the limit of {MAX_CHAIN}", ["inherits"], named_at)
        if (real, len(chain)) not in self._loaded:
            root = parse_mapping(text, path)
            if "defaults" in root.children and isinstance(root.children["defaults"].value, list):
                root = _compose(path, root)
            self._loaded[real, len(chain)] = self.inherit(root, path.parent, (*chain, real))
        return self._loaded[real, len(chain)]

    def inherit(self, root: Node, folder: Path, chain: tuple[str, ...]) -> Node:
        key = root.key_for("inherits")
        if key is None:
            return root
        named = root.children[key]
        merged = root.holding({})
        for parent in named.read(list[str], key):
            merged = merge(merged, self.load(folder / os.path.expanduser(parent), named.place, chain), self._catalog)
        overlay = {name: node for name, node in root.children.items() if name != key}
        return merge(merged, replace(root, value=overlay), self._catalog)


def _compose(path: Path, root: Node) -> Node:
    if importlib.util.find_spec("hydra") is None:
        problem = "a Hydra defaults list needs Hydra: install the `hydra` extra, or `pip install hydra-core`"
        raise root.children["defaults"].error(problem, "defaults")
    from .hydra_defaults import compose

    return compose(path, root.children["defaults"].place)
