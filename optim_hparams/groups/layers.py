"""A parameter's depth in the model, for layer-wise decay and the first and last layers' multipliers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from .._errors import ConfigError, unknown
from .._torch import child_table
from .inventory import Alias, Entry, Inventory, join, unwrap
from .kinds import is_bias, is_embedding, is_norm, once_per_module

# Order of registration decides, except for what is plainly one end of the model.
_STEM = re.compile(r"(^|\.)(stem|wte|wpe|(cls|class|reg|dist|mask)_tokens?|(pos|patch|tok)\w*_emb\w*|embeddings)(\.|$)")
HEAD = re.compile(r"(^|\.)(head(_dist)?|lm_heads?|classifiers?)(\.|$)")


def _has_params(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _blocks_in(module: nn.Module) -> dict[str, nn.Module]:
    return {
        name: unwrap(child) for name, child in child_table(module).items() if child is not None and _has_params(child)
    }


def _block_lists(modules: dict[str, nn.Module]) -> list[str]:
    """The outermost containers that repeat one kind of block."""
    found: list[str] = []
    for path, module in modules.items():
        if not path or not isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
            continue
        if any(path.startswith(f"{outer}.") for outer in found):
            continue
        kinds = [type(block).__name__ for block in _blocks_in(module).values()]
        if kinds and (isinstance(module, nn.ModuleList) or (len(kinds) > 1 and len(set(kinds)) == 1)):
            found.append(path)
    # A run of bare layers is a head or a stem, if the model also has real blocks.
    return [path for path in found if _holds_real_blocks(modules[path])] or found


def _holds_real_blocks(container: nn.Module) -> bool:
    return any(map(_blocks_in, _blocks_in(container).values()))


def real_block_lists(modules: dict[str, nn.Module]) -> list[str]:
    return [path for path in _block_lists(modules) if _holds_real_blocks(modules[path])]


def _named_containers(modules: dict[str, nn.Module], name: str) -> list[str]:
    at_that_depth = (path for path in modules if path and path.count(".") == name.count("."))
    paths = [path for path in at_that_depth if fnmatchcase(path, name)] if name else [""]
    if not paths:
        paths = [path for path in modules if path.endswith(f".{name}")]
        if len(paths) > 1:
            raise ConfigError(f"{name!r} is ambiguous: it may mean {', '.join(paths[:8])}. Give the full path")
    if not (paths := [path for path in paths if _has_params(modules[path])]):
        raise ConfigError(unknown("block list", name, _block_lists(modules) or _blocks_in(modules[""])))
    return paths


def _lists_within_stages(modules: dict[str, nn.Module], path: str) -> list[str]:
    """Swin and ConvNeXt have a list of stages, each of which has a list of blocks. Other models give nothing."""
    lists = []
    for stage in (join(path, name) for name in _blocks_in(modules[path])):
        inner = next((child for name in ("blocks", "layers") if (child := join(stage, name)) in modules), None)
        if inner is None or not isinstance(modules[inner], nn.ModuleList | nn.Sequential):
            return []
        if not _holds_real_blocks(modules[inner]) or len(set(map(type, _blocks_in(modules[inner]).values()))) > 1:
            return []
        lists.append(inner)
    return lists


def find_blocks(modules: dict[str, nn.Module], layers: Sequence[str]) -> list[str]:
    """The blocks' paths, first to last. A named module that is no container is itself one block."""
    containers = [path for name in layers for path in _named_containers(modules, name)]
    if not layers:
        containers = _block_lists(modules)
        if len(containers) != 1:
            found = "is ambiguous: it may be" if containers else "cannot be found among its parts"
            choices = ", ".join(containers or _blocks_in(modules[""]))
            advice = "" if containers else ', or write "*" for all of them'
            raise ConfigError(f"the model's list of blocks {found} {choices}. Name one or several in `layers`{advice}")
        containers = _lists_within_stages(modules, containers[0]) or containers
    blocks = []
    for path in dict.fromkeys(containers):
        is_container = isinstance(modules[path], nn.ModuleList | nn.Sequential | nn.ModuleDict)
        blocks += [join(path, name) for name in _blocks_in(modules[path])] if is_container else [path]
    return blocks


def depths(inventory: Inventory, blocks: list[str]) -> dict[Entry, int]:
    """0 for the stem, then 1 for each block, and one more for the head. A tied tensor takes its shallowest place."""
    number_of = {path: number for number, path in enumerate(blocks, 1)}
    head = len(blocks) + 1

    def block_of(alias: Alias) -> int | None:
        path = alias.name
        while path and path not in number_of:
            path = path.rpartition(".")[0]
        return number_of.get(path)

    result = {}
    last_block = 0
    for entry in inventory.entries:
        places = []
        for alias in entry.aliases:
            if (number := block_of(alias)) is not None:
                places.append(number)
                last_block = number if alias is entry.aliases[0] else last_block
            elif is_embedding(alias) or _STEM.search(alias.name):
                places.append(0)
            elif HEAD.search(alias.name) or alias is not entry.aliases[0]:
                places.append(head)
            else:  # what lies between two stages goes with the later one
                places.append(last_block and last_block + 1)
        result[entry] = min(places)
    return result


def end_layers(inventory: Inventory) -> tuple[set[Entry], set[Entry]]:
    """The weights of the first and of the last registered module that has a matrix weight."""
    weights: dict[int, set[Entry]] = {}
    owner_is_norm = once_per_module(is_norm)
    for entry in inventory.entries:
        for alias in entry.aliases:
            is_weight = "weight" in alias.attribute and entry.param.ndim >= 2 and not is_bias(alias, entry.param)
            if is_weight and not owner_is_norm(alias.owner):
                weights.setdefault(id(alias.owner), set()).add(entry)
    ordered = [weights[id(module)] for module in inventory.modules.values() if id(module) in weights]
    return (ordered[0], ordered[-1]) if ordered else (set(), set())
