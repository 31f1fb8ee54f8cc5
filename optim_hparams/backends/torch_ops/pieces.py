"""Gathering small tensors and cutting large ones, so that temporaries stay below a fixed size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..memory import in_memory_order
from .calls import Script
from .execute import Bundle


def piece_limit(device: torch.device) -> int:
    """Elements at a time: what fits a processor's cache, or enough to hide an accelerator's launches."""
    return 2**18 if device.type == "cpu" else 2**24


def bundles_of(indices: Sequence[int], sizes: Sequence[int], limit: int) -> list[list[int]]:
    """Runs of tensors with fewer than `limit` elements in all. A larger tensor stands alone."""
    bundles: list[list[int]] = []
    room = 0
    for index in indices:
        if sizes[index] >= room:
            bundles.append([])
            room = limit
        bundles[-1].append(index)
        room -= sizes[index]
    return bundles


def split(tensors: Sequence[Tensor], limit: int) -> Iterator[Sequence[Tensor]]:
    """Matching views of same-shaped tensors, in order, of at most `limit` elements each."""
    size = tensors[0].numel()
    if size <= limit:
        yield tensors
    elif all(tensor.is_contiguous() for tensor in tensors):
        yield from zip(*(tensor.view(-1).split(limit) for tensor in tensors))
    elif slices := limit // (size // len(tensors[0])):
        yield from zip(*(tensor.split(slices) for tensor in tensors))
    else:
        for inner in zip(*tensors):
            yield from split(inner, limit)


def cut(bundle: Bundle, script: Script, limit: int) -> Iterator[Bundle]:
    """The dense pieces to run in turn."""
    operands, first = script.kernel_pass.operands, [column[0] for column in bundle.columns]
    sparse = next((tensor.coalesce() for tensor in first if tensor.is_sparse), None)
    if sparse is not None and not script.kernel_pass.reads_numbers:  # only the gradient's norm is wanted
        yield from cut(replace(bundle, columns=[[sparse.values()]]), script, limit)
    elif sparse is not None and script.ignores_zero_gradient:
        param, touched = first[bundle.model], tuple(sparse.indices())
        rows = [[sparse.values() if tensor.is_sparse else tensor[touched]] for tensor in first]
        yield from cut(replace(bundle, columns=rows), script, limit)
        param[touched] = rows[bundle.model][0]
    elif sparse is not None:
        yield from cut(replace(bundle, columns=[[tensor.to_dense()] for tensor in first]), script, limit)
    elif first[bundle.model].numel() > limit or bundle.seeds or any(operand.per_block for operand in operands):
        yield from _in_order(bundle, script, limit)
    else:
        yield bundle


def _in_order(bundle: Bundle, script: Script, limit: int) -> Iterator[Bundle]:
    """Pieces whose elements are numbered as the kernels number them. Blocks' scales are left whole."""
    kernel_pass, columns = script.kernel_pass, [*bundle.columns, *bundle.sum_targets]
    cuttable = [
        n for n in range(len(columns)) if n >= len(kernel_pass.operands) or not kernel_pass.operands[n].per_block
    ]

    def with_tensors(members: Sequence[Sequence[Tensor]], first_index: int) -> Bundle:
        new = dict(enumerate(columns)) | dict(zip(cuttable, map(list, zip(*members))))
        tensors, count = list(new.values()), len(kernel_pass.operands)
        return replace(bundle, columns=tensors[:count], sum_targets=tensors[count:], first_index=first_index)

    ordered = [in_memory_order([operands[n] for n in cuttable], operands[bundle.model]) for operands in zip(*columns)]
    if kernel_pass.encodes_blocks:  # flat pieces end where blocks do
        ordered = [[tensor.reshape(-1) for tensor in operands] for operands in ordered]
    if len(ordered) > 1:
        yield with_tensors(ordered, 0)
        return
    first_index = 0
    for pieces in split(ordered[0], limit):
        yield with_tensors([pieces], first_index)
        first_index += pieces[0].numel()
