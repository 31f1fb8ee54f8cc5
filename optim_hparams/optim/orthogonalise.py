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
    if x.dtype == torch.bfloat16 or columns < _LEAST_ASPECT_FOR_GRAM * rows:
        for a, b, c in polynomials:
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x
    spare = torch.empty_like(x)  # in the layout of `x`, so that a tall matrix is never transposed in memory
    for start, stop in pairwise([0, *range(2, len(polynomials), 3), len(polynomials)] if polynomials else []):
        x, spare = torch.bmm(_combined(x @ x.mT, polynomials[start:stop]), x, out=spare), x
    return x


def _combined(gram: Tensor, polynomials: Sequence[Polynomial]) -> Tensor:
    """The one factor that takes `X` through several steps, from its small `R` alone."""
    product = None
    for number, (a, b, c) in enumerate(polynomials, 1):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else factor @ product
        if number < len(polynomials):
            gram = factor @ gram @ factor
    return product  # type: ignore[return-value]
