"""A matrix product whose result is known to be symmetric, so that it takes half the work."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch

TILE, DEPTH = 128, 64
OPTIONS = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": True}


@triton.jit
def lower_tiles(
    x: tl.tensor, y: tl.tensor, added: tl.tensor, out: tl.tensor, alpha: float, beta: float,
    n: tl.constexpr, k: tl.constexpr, adds: tl.constexpr, tile: tl.constexpr, depth: tl.constexpr,
) -> None:  # fmt: skip
    """Each program computes one tile on or below the diagonal, and stores its mirror image too."""
    number, matrix = tl.program_id(0), tl.program_id(1).to(tl.int64)
    # Tiles are numbered row by row, so the row is the largest whose triangular number fits.
    down = ((tl.sqrt(8.0 * number + 1.5) - 1) * 0.5).to(tl.int32)
    across = number - down * (down + 1) // 2
    rows, columns = down * tile + tl.arange(0, tile), across * tile + tl.arange(0, tile)
    inner = tl.arange(0, depth)
    # Past the edge, rows wrap around. That needs no mask, and their results are not stored.
    left = x + matrix * n * k + (rows % n)[:, None] * k + inner[None, :]
    right = y + matrix * n * k + (columns % n)[None, :] * k + inner[:, None]
    total = tl.zeros((tile, tile), tl.float32)
    for done in range(0, k, depth):
        ours, theirs = tl.load(left, inner[None, :] < k - done, 0.0), tl.load(right, inner[:, None] < k - done, 0.0)
        total = tl.dot(ours, theirs, total)
        left += depth
        right += depth

    corner, exists = matrix * n * n, (rows[:, None] < n) & (columns[None, :] < n)
    place = corner + rows[:, None] * n + columns[None, :]
    total *= alpha
    if adds:
        total += beta * tl.load(added + place, exists).to(tl.float32)
    result = total.to(out.dtype.element_ty)
    # The iteration would magnify any difference between the two triangles, also within a tile on the diagonal.
    tl.store(out + place, result, exists)
    mirror = out + corner + columns[:, None] * n + rows[None, :]
    if down != across:
        tl.store(mirror, tl.trans(result), tl.trans(exists))
    else:
        tl.debug_barrier()
        tl.store(mirror, tl.trans(result), tl.trans(exists) & (columns[:, None] < rows[None, :]))


def symmetric_product(
    x: Tensor, y: Tensor, added: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0
) -> Tensor:
    """`alpha x yᵀ + beta added`, for contiguous stacks of matrices."""
    count, n, k = x.shape
    out, tiles = torch.empty(count, n, n, dtype=x.dtype, device=x.device), triton.cdiv(n, TILE)
    arguments = x, y, out if added is None else added, out, alpha, beta, n, k, added is not None, TILE, DEPTH
    launch(lower_tiles, (tiles * (tiles + 1) // 2, count), *arguments, options=OPTIONS)
    return out
