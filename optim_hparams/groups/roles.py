"""The kinds that a group rule can select: what part each parameter plays in its model."""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor

from .inventory import Alias, Entry, Inventory
from .kinds import is_bias, is_convolution, is_matrix_layer, is_norm, is_table, is_vector, once_per_module
from .layers import HEAD, end_layers, real_block_lists

KINDS = ("bias", "norm", "embedding", "head", "hidden_matrix")

# Such as Mamba's A_log.
_ACTS_ELEMENTWISE = re.compile(r"(^|_)(log|logits|bias(es)?|table|bank|scale|gamma|time)(_|\d*$)")
_ROTATION = re.compile(r"(^|\.)b?oft_R\.")  # PEFT's OFT packs the numbers of each block into a row
_ANOTHER_HEAD = re.compile(
    r"(^|\.)((?!multi_?head|att)(\w+_)?(heads?|classifier|predictor)|cls|(text|visual)_projection)(\.|$)"
)
_PATCH_EMBEDDING = re.compile(r"(^|\.)(patch_emb\w*|conv_proj)\.")
_STEM = re.compile(r"(^|\.)(conv_)?stem\.")
_MOST_INPUT_CHANNELS = 4  # of an image or a sound


def kinds_of(inventory: Inventory) -> dict[Entry, set[str]]:
    """A parameter may be of several kinds: a tied weight, say, or the head's bias."""
    owner_is_norm, heads = once_per_module(is_norm), _head_modules(inventory)
    first_weights = end_layers(inventory)[0]
    kinds: dict[Entry, set[str]] = {}
    for entry in inventory.entries:
        found = kinds[entry] = set()
        for alias in entry.aliases:
            tests = {
                "bias": is_bias(alias, entry.param),
                "norm": owner_is_norm(alias.owner),
                "embedding": _embeds(alias, entry.param),
                "head": id(alias.owner) in heads,
            }
            found.update(kind for kind, holds in tests.items() if holds)
        if not found and _is_a_linear_map(entry) and not _is_stem_or_depthwise(entry, entry in first_weights):
            found.add("hidden_matrix")
    return kinds


def _is_a_linear_map(entry: Entry) -> bool:
    """False for a vector that is shaped for broadcasting, or a grid of numbers that each act alone."""
    param, (alias, *_) = entry.param, entry.aliases
    if _ROTATION.search(alias.name):
        return False
    if is_matrix_layer(alias.owner) and param.ndim == 2:
        return True
    return param.ndim >= 2 and not is_vector(param) and _ACTS_ELEMENTWISE.search(alias.attribute) is None


def _is_stem_or_depthwise(entry: Entry, is_first: bool) -> bool:
    """A convolution that reads the raw input, or that filters each channel alone."""
    alias = entry.aliases[0]
    if not is_convolution(alias.owner):
        return False
    inputs: Any = alias.owner.in_channels
    is_on_raw_input = is_first or (inputs <= _MOST_INPUT_CHANNELS and entry.param.shape[2:].numel() > 1)
    return is_on_raw_input or inputs == alias.owner.groups or bool(_STEM.search(alias.name))


def _embeds(alias: Alias, param: Tensor) -> bool:
    if is_matrix_layer(alias.owner):
        return param.ndim >= 2 and _PATCH_EMBEDDING.search(alias.name) is not None
    return is_table(alias)


def _head_modules(inventory: Inventory) -> set[int]:
    """Outside the repeated blocks, the layers that are named as the head, or else the last layer with a matrix.

    Those that are named like one of several heads come on top.
    """
    lists = (
        path for path in real_block_lists(inventory.modules) if not (HEAD.search(path) or _ANOTHER_HEAD.search(path))
    )
    blocks = tuple(f"{path}." for path in lists)
    outside = [alias for entry in inventory.entries for alias in entry.aliases if not alias.name.startswith(blocks)]
    layers = [alias for alias in outside if is_matrix_layer(alias.owner)]
    last = {id(alias.owner) for entry in end_layers(inventory)[1] for alias in entry.aliases}
    named, others = ({id(alias.owner) for alias in layers if name.search(alias.name)} for name in (HEAD, _ANOTHER_HEAD))
    return others | (named or last.intersection(id(alias.owner) for alias in layers))
