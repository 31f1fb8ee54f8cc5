"""Pinned host memory for offloaded state, and knowing when a GPU has finished with it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

Size = tuple[torch.dtype, int]  # in elements

_GRID = 256  # in bytes. A tensor starts on it, as one of its own would
_USUAL_SLAB = 2**32  # at most, unless a tensor needs more


class Pinned:
    """Memory for several tensors.

    torch rounds each pinned allocation up to a power of two, which could nearly double a tensor's. So the tensors are
    packed into slabs of just such sizes.
    """

    def __init__(self, sizes: Iterable[Size] = ()) -> None:
        self._pieces: dict[Size, list[Tensor]] = defaultdict(list)
        sizes = list(sizes)
        try:
            for dtype in dict.fromkeys(dtype for dtype, _ in sizes):
                self._add([count for kind, count in sizes if kind == dtype], dtype)
        except RuntimeError as error:
            self._pieces.clear()
            needed = sum(dtype.itemsize * count for dtype, count in sizes)
            raise RuntimeError(
                f"offload needs {needed:,} bytes of pinned host memory, which could not be had. Nothing was changed. "
                f"The cause was: {error}"
            ) from None

    @torch.inference_mode(False)  # so that the state can be changed in any mode
    def _add(self, counts: list[int], dtype: torch.dtype) -> None:
        for size, members in slabs_for([count * dtype.itemsize for count in counts]):
            slab = torch.empty(size // dtype.itemsize, dtype=dtype, device="cpu", pin_memory=True)
            for index, start in members:
                self._pieces[dtype, counts[index]].append(slab[start // dtype.itemsize :][: counts[index]])

    def like(self, param: Tensor, dtype: torch.dtype) -> Tensor:
        """One of the tensors, with its elements in the order of the parameter's."""
        strides = torch.empty_like(param, device="meta").stride()
        return self._pieces[dtype, param.numel()].pop().as_strided(param.shape, strides).detach()


def slabs_for(sizes: Sequence[int]) -> list[tuple[int, list[tuple[int, int]]]]:
    """Each slab's size, and the index and start of what lies in it. Smaller tensors fill the larger ones' gaps."""
    padded = [max(-(-size // _GRID), 1) * _GRID for size in sizes]
    left, slabs = sorted(range(len(sizes)), key=padded.__getitem__, reverse=True), []
    while left:
        filled_by_the_rest = 1 << (sum(padded[index] for index in left).bit_length() - 1)
        size = max(1 << (padded[left[0]] - 1).bit_length(), min(filled_by_the_rest, _USUAL_SLAB))
        members, passed_over, used = [], [], 0
        for index in left:
            if used + padded[index] <= size:
                members.append((index, used))
                used += padded[index]
            else:
                passed_over.append(index)
        slabs.append((size, members))
        left = passed_over
    return slabs


def apart_from_its_slab(tensor: Tensor) -> Tensor:
    """The same memory under a storage of its own, since `torch.save` writes whole storages."""
    if tensor.numel() == 0:
        return tensor.clone()
    flat = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return torch.from_numpy(flat.numpy()).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


class InFlight:
    """Host tensors that queued kernels reach by their addresses. torch would free or reuse those at once."""

    def __init__(self) -> None:
        self._uses: list[tuple[torch.cuda.Event, object]] = []

    def hold(self, tensors: object, device: torch.device) -> None:
        """Keep them until `device` has done all that it has been given so far."""
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(device))
        self._uses.append((event, tensors))

    def wait(self) -> None:
        while self._uses:
            self._uses[-1][0].synchronize()
            self._uses.pop()

    __del__ = wait
