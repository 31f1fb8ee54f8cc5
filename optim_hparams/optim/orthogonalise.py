"""Muon's iteration, which takes a matrix's singular values towards 1.

Each step is `X = (aI + bR + cR²) X`, with `R = X Xᵀ`.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

Polynomial = Sequence[float]

# Polar Express (Amsel et al., 2025, arXiv:2505.16932), with the figures of Microsoft's dion.
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)

_LEAST_ASPECT_FOR_GRAM = 1.5  # below this, the extra products of small matrices cost more than they save


def matrix_norms(x: Tensor) -> Tensor:
    """Row by row first, so that the number of threads does not change the order of the sum."""
    return torch.linalg.vector_norm(torch.linalg.vector_norm(x, dim=-1, keepdim=True), dim=-2, keepdim=True)


def orthogonalised(x: Tensor, polynomials: Sequence[Polynomial]) -> Tensor:
    """`x` is a stack of matrices whose singular values are at most 1. It may be overwritten."""
    rows, columns = x.shape[1:]
    if rows > columns:
        return orthogonalised(x.mT, polynomials).mT
    # Several steps on R alone lose accuracy: too much in bf16, and in fp32 unless it starts afresh after the second.
    if not polynomials or x.dtype == torch.bfloat16 or columns < _LEAST_ASPECT_FOR_GRAM * rows:
        for a, b, c in polynomials:
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x
    spare = torch.empty_like(x)  # in the layout of `x`, so that a tall matrix is never transposed in memory
    small = x.new_empty(4, len(x), rows, rows).unbind()  # reused, so that they stay in the processor's cache
    restarts = range(2, len(polynomials), 3)
    for start, stop in pairwise([0, *restarts, len(polynomials)]):
        gram = torch.bmm(x, x.mT, out=small[0])
        x, spare = torch.bmm(_combined(polynomials[start:stop], gram, *small[1:]), x, out=spare), x
    return x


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
