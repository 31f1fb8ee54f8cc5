"""Muon's iteration, which takes a matrix's singular values towards 1.

Each step is `X = (aI + bR + cR²) X`, with `R = X Xᵀ`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..backends.choice import choose_product

Polynomial = Sequence[float]
Product = Callable[..., Tensor]  # `(x, y, added, alpha, beta)` to `alpha x yᵀ + beta added`, which must be symmetric

# Polar Express (Amsel et al., 2025, arXiv:2505.16932), with the figures of Microsoft's dion.
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)

_LEAST_ASPECT_FOR_GRAM = 1.5  # below this, the extra products of small matrices cost more than they save
_MOST_IN_A_LAUNCH = 2**16 - 1  # matrices; CUDA's limit on a grid's second dimension


def matrix_norms(x: Tensor) -> Tensor:
    """Row by row first, so that the number of threads does not change the order of the sum."""
    rows = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    return torch.linalg.vector_norm(rows, dim=-2, keepdim=True).to(x.dtype)


def product_for(backend: str, rows: int, columns: int, device: torch.device) -> Product | None:
    """The symmetric product for fp16 matrices of this shape, if there is one. It is checked before its first use."""
    if not 0 < rows * columns < 2**31:
        return None
    return choose_product(backend, min(rows, columns), max(rows, columns), device)


def orthogonalised(x: Tensor, polynomials: Sequence[Polynomial], backend: str) -> Tensor:
    """`x` is a stack of matrices whose singular values are at most 1. It may be overwritten."""
    count, rows, columns = x.shape
    if rows > columns:
        return orthogonalised(x.mT, polynomials, backend).mT
    if (
        x.dtype == torch.float16
        and count <= _MOST_IN_A_LAUNCH
        and (product := product_for(backend, rows, columns, x.device))
    ):
        return _with_symmetric_products(x, polynomials, product)
    # Several steps on R alone lose accuracy: too much in 16 bits, and in fp32 unless it starts afresh after the second.
    if not polynomials or x.dtype.itemsize == 2 or columns < _LEAST_ASPECT_FOR_GRAM * rows:
        for a, b, c in polynomials:
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x
    spare = torch.empty_like(x)  # in the layout of `x`, so that a tall matrix is never transposed in memory
    small = [x.new_empty(len(x), rows, rows) for _ in range(4)]  # reused, so that they stay in the processor's cache
    for steps in _runs(polynomials):
        gram = torch.bmm(x, x.mT, out=small[0])
        x, spare = torch.bmm(_combined(steps, gram, *small[1:]), x, out=spare), x
    return x


def _runs(polynomials: Sequence[Polynomial]) -> list[Sequence[Polynomial]]:
    """The steps that go together on one `R`: two, and then three at a time."""
    starts = [0, *range(2, len(polynomials), 3), len(polynomials)]
    return [polynomials[start:stop] for start, stop in pairwise(starts) if start < stop]


def _with_symmetric_products(x: Tensor, polynomials: Sequence[Polynomial], product: Product) -> Tensor:
    """All polynomials in `R` are symmetric and commute, so only the products with `X` itself need both triangles."""
    is_square = x.shape[1] == x.shape[2]  # then steps on R alone save nothing
    runs = [[step] for step in polynomials] if is_square else _runs(polynomials)
    given = x
    x = x.contiguous()
    for number, steps in enumerate(runs, 1):
        out = given if number == len(runs) and x is not given else None
        gram = product(x, x)
        if is_square:
            ((a, b, c),) = steps
            x = torch.baddbmm(x, product(gram, gram, gram, c, b), x, beta=a, out=out)
        else:
            x = torch.bmm(_combined_in_fp16(steps, gram, product), x, out=out)
    return x


def _combined_in_fp16(polynomials: Sequence[Polynomial], gram: Tensor, product: Product) -> Tensor:
    """`_combined` in fp16. Each factor is held without its `aI`, which would swamp the rest and is added in fp32."""
    for number, (a, b, c) in enumerate(polynomials, 1):
        factor = product(gram, gram, gram, c, b)
        if number == 1:
            combined = factor.clone()
            combined.diagonal(dim1=1, dim2=2).add_(a)
        else:
            combined = product(combined, factor, combined, 1.0, a)
        if number < len(polynomials):
            half = product(gram, factor, gram, 1.0, a)
            gram = product(factor, half, half, 1.0, a)
    return combined


def _combined(
    polynomials: Sequence[Polynomial], gram: Tensor, factor: Tensor, product: Tensor, spare: Tensor
) -> Tensor:
    """The one factor that takes `X` through several steps, from its `R` alone. All four tensors are overwritten."""
    for number, (a, b, c) in enumerate(polynomials, 1):
        torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=factor).diagonal(dim1=1, dim2=2).add_(a)
        if number < len(polynomials):
            torch.bmm(torch.bmm(factor, gram, out=spare), factor, out=gram)
        if number == 1:
            product, factor = factor, product
        else:
            product, spare = torch.bmm(factor, product, out=spare), product
    return product
