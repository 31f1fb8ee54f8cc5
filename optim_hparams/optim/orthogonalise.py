"""Muon's iteration, which takes a matrix's singular values towards 1.

Each step is `X = (aI + bR + cR²) X`, with `R = X Xᵀ`.
"""

from __future__ import annotations

from collections.abc import Sequence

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
    """`x` is a stack of matrices whose singular values are at most 1."""
    if x.shape[1] > x.shape[2]:
        return orthogonalised(x.mT, polynomials).mT
    # Several steps on R alone lose accuracy: too much in bf16, and in fp32 unless it starts afresh after the second.
    on_gram = x.dtype != torch.bfloat16 and x.shape[2] >= _LEAST_ASPECT_FOR_GRAM * x.shape[1]
    starts = [0, *range(2, len(polynomials), 3)] if on_gram else list(range(len(polynomials)))
    for start, stop in zip(starts, [*starts[1:], None]):
        x = _steps(x, polynomials[start:stop])
    return x


def _steps(x: Tensor, polynomials: Sequence[Polynomial]) -> Tensor:
    """Several steps with only two products that involve the large `x`."""
    if not polynomials:
        return x
    gram = x @ x.mT
    if len(polynomials) == 1:
        a, b, c = polynomials[0]
        return torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    product = None
    for number, (a, b, c) in enumerate(polynomials, 1):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        product = factor if product is None else factor @ product
        if number < len(polynomials):
            gram = factor @ gram @ factor
    return product @ x  # type: ignore[operator]
