"""The kinds that a group rule can select: what part each parameter plays in its model."""

from __future__ import annotations

import re

from torch import Tensor

from .inventory import Alias, Entry, Inventory
from .kinds import is_bias, is_embedding, is_matrix_layer, is_norm, is_vector, once_per_module
from .layers import HEAD, end_layers, real_block_lists

KINDS = ("bias", "norm", "embedding", "head", "hidden_matrix")

_LEARNED_TABLE = re.compile(r"token|emb|(^|_)pos(ition(al|s)?)?(_|$)")  # such as cls_token or pos_embed
_ACTS_ELEMENTWISE = re.compile(r"(^|_)(log|bias(es)?|table|scale|gamma|time)(_|\d*$)")  # such as Mamba's A_log
_PATCH_EMBEDDING = re.compile(r"(^|\.)(patch_emb\w*|conv_proj)\.")


def kinds_of(inventory: Inventory) -> dict[Entry, set[str]]:
    """A parameter may be of several kinds: a tied weight, say, or the head's bias."""
    owner_is_norm, heads = once_per_module(is_norm), _head_modules(inventory)
    kinds: dict[Entry, set[str]] = {}
    for entry in inventory.entries:
        own = kinds[entry] = set()
        for alias in entry.aliases:
            tests = {
                "bias": is_bias(alias, entry.param),
                "norm": owner_is_norm(alias.owner),
                "embedding": _embeds(alias, entry.param),
                "head": id(alias.owner) in heads,
            }
            own.update(kind for kind, holds in tests.items() if holds)
        if not own and _is_a_linear_map(entry):
            own.add("hidden_matrix")
    return kinds


def _is_a_linear_map(entry: Entry) -> bool:
    """As against a vector that is shaped for broadcasting, or a grid of numbers that each act alone."""
    param, (alias, *_) = entry.param, entry.aliases
    if is_matrix_layer(alias.owner) and param.ndim == 2:
        return True
    return param.ndim >= 2 and not is_vector(param) and _ACTS_ELEMENTWISE.search(alias.attribute) is None


def _embeds(alias: Alias, param: Tensor) -> bool:
    if is_matrix_layer(alias.owner):
        return param.ndim >= 2 and _PATCH_EMBEDDING.search(alias.name) is not None
    return is_embedding(alias) or _LEARNED_TABLE.search(alias.attribute) is not None


def _head_modules(inventory: Inventory) -> set[int]:
    """Outside the repeated blocks, the layers that are named as a head, or else the last layer with a matrix."""
    blocks = tuple(f"{path}." for path in real_block_lists(inventory.modules))
    outside = [alias for entry in inventory.entries for alias in entry.aliases if not alias.name.startswith(blocks)]
    layers = [alias for alias in outside if is_matrix_layer(alias.owner)]
    if named := {id(alias.owner) for alias in layers if HEAD.search(alias.name)}:
        return named
    last = {id(alias.owner) for entry in end_layers(inventory)[1] for alias in entry.aliases}
    return last.intersection(id(alias.owner) for alias in layers)
