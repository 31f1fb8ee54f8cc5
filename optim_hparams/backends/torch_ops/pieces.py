"""Gathering small tensors and cutting large ones, so that temporaries stay below a fixed size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..program import GRAD, PARAM
from .execute import Bundle


def piece_limit(device: torch.device) -> int:
    """Elements at a time: what fits a processor's cache, or enough to hide an accelerator's launches."""
    return 2**18 if device.type == "cpu" else 2**24


def bundle_indices(grads: Sequence[Tensor], limit: int, rows: Sequence[int]) -> list[list[int]]:
    """Runs of tensors with one row and at most `limit` elements. A larger or sparse tensor stands alone."""
    bundles: list[list[int]] = []
    room, current_row = -1, None
    for index, (grad, row) in enumerate(zip(grads, rows)):
        size = limit + 1 if grad.is_sparse else grad.numel()
        if size > room or row != current_row:
            bundles.append([])
            room, current_row = limit, row
        bundles[-1].append(index)
        room -= size
    return bundles


def in_memory_order(tensors: Sequence[Tensor], model: Tensor) -> Sequence[Tensor]:
    """Views whose elements are numbered as the kernels number `model`'s."""
    if model.is_contiguous():
        return tensors
    order = sorted(range(model.ndim), key=model.stride, reverse=True)
    return [tensor.permute(order) for tensor in tensors]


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


def cut(bundle: Bundle, limit: int, touched_rows_only: bool) -> Iterator[Bundle]:
    """The dense pieces to run in turn."""
    grad, param = bundle.columns[GRAD][0], bundle.columns[PARAM][0]
    if grad.is_sparse and touched_rows_only:
        grad = grad.coalesce()
        touched = tuple(grad.indices())
        gathered = param[touched]
        yield from cut(replace(bundle, columns=[[grad.values()], [gathered]]), limit, touched_rows_only)
        param[touched] = gathered
    elif grad.is_sparse or param.numel() > limit:
        whole = [grad.to_dense(), *(column[0] for column in bundle.columns[PARAM:])]
        first_index = 0
        for pieces in split(in_memory_order(whole, param), limit):
            yield replace(bundle, columns=[[piece] for piece in pieces], first_index=first_index)
            first_index += pieces[0].numel()
    elif bundle.seeds:
        ordered = [in_memory_order(tensors, tensors[PARAM]) for tensors in zip(*bundle.columns)]
        yield replace(bundle, columns=[list(column) for column in zip(*ordered)])
    else:
        yield bundle
