"""Muon (Jordan et al., 2024, kellerjordan.github.io/posts/muon), as torch defines it.

    b = momentum b + (1 - momentum) g
    x = (1 - momentum) g + momentum b            without Nesterov momentum, x = b

It orthogonalises each matrix of `x`, and subtracts that times `lr √max(1, rows / columns)`, or with `match_rms_adamw`
times `0.2 lr √max(rows, columns)`.

NorMuon (Li et al., 2025, arXiv:2510.05491) first divides each orthogonalised row by the root of a moving average of
its mean square, and then restores the matrix's norm.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, repeat
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from .._errors import ConfigError, brief, choose, under
from .._numbers import BELOW_ONE, FINITE, NOT_NEGATIVE
from ..backends.devices import matrix_dtype
from ..compiler.decay import SCALED
from ..rules import Rule, State, Value, maximum, norm
from ..rules.reductions import MatrixCall, of_shape
from ..rules.rule import Coefficients, Group
from .fused import FusedOptimizer
from .options import TorchOptions
from .orthogonalise import POLAR_EXPRESS, matrix_norms, orthogonalised, product_for

CHOICES = {
    "adjust_lr_fn": ("original", "match_rms_adamw", "spectral_unclamped"),
    "ns_dtype": ("auto", "bf16", "fp32"),
    "iteration": ("newton_schulz", "polar_express"),
    "matrices": ("flatten", "stack"),
}
_NS_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_EPS, _NORMUON_EPS = 1e-7, 1e-10
_POLAR_MARGIN, _POLAR_EPS = 1.02, 1e-6


def _as_matrices(group: Group, shape: Sequence[int]) -> tuple[int, int, int]:
    """How many matrices a parameter holds, and their rows and columns."""
    if group["matrices"] == "stack":
        return math.prod(shape[:-2]), shape[-2], shape[-1]
    return 1, shape[0], math.prod(shape[1:])


def _split(group: Group, rows: int, columns: int) -> tuple[list[int], int]:
    """The sizes of a matrix's parts, and the dimension that they lie along."""
    sizes = list(group["split"] or [rows])
    return sizes, -2 if sum(sizes) == rows else -1


def _row_var_shape(group: Group, shape: Sequence[int]) -> tuple[int, ...]:
    count, rows, columns = _as_matrices(group, shape)
    sizes, dim = _split(group, rows, columns)
    return count, rows if dim == -2 else rows * len(sizes), 1


def _parts_of(group: Group, shape: Sequence[int]) -> list[tuple[int, int]]:
    """The rows and columns of each part of one of a parameter's matrices."""
    _, rows, columns = _as_matrices(group, shape)
    sizes, dim = _split(group, rows, columns)
    return [(size, columns) if dim == -2 else (rows, size) for size in sizes]


def _original_scale(shape: Sequence[int]) -> float:
    return math.sqrt(max(1, shape[0] / max(math.prod(shape[1:]), 1)))


def _adamw_scale(shape: Sequence[int]) -> float:
    return 0.2 * math.sqrt(max(shape[0], math.prod(shape[1:])))


def _unclamped_scale(shape: Sequence[int]) -> float:
    return math.sqrt(shape[0] / max(math.prod(shape[1:]), 1))


_SCALES = {"original": _original_scale, "match_rms_adamw": _adamw_scale, "spectral_unclamped": _unclamped_scale}


def _iteration_dtype(group: Group, x: Tensor) -> torch.dtype:
    default = x.dtype if x.is_cpu else matrix_dtype(x.device)
    return {"auto": default, "bf16": torch.bfloat16, "fp32": torch.float32}[group["ns_dtype"]]


def _iterated(x: Tensor, group: Group) -> Tensor:
    """`x` is a stack of matrices whose norms are at most 1."""
    polynomials = [group["ns_coefficients"]] * group["ns_steps"]
    if group["iteration"] == "polar_express":
        polynomials = list(POLAR_EXPRESS[: group["ns_steps"]])
    return orthogonalised(x, polynomials, group["backend"])


def _normalised(x: Tensor, group: Group) -> Tensor:
    norms = matrix_norms(x)
    return x.div_(
        _POLAR_MARGIN * norms + _POLAR_EPS if group["iteration"] == "polar_express" else norms.clamp(min=group["eps"])
    )


def _in_16_bits(stack: Tensor, group: Group) -> Tensor:
    """Orthogonalise whole parameters in place. The passes scale the result, and have normalised an fp16 stack."""
    if stack.numel() == 0:
        return stack
    for matrices in _pieces(stack.flatten(2)):
        x = _iterated(matrices if stack.dtype == torch.float16 else _normalised(matrices, group), group)
        if not x.is_set_to(matrices):
            matrices.copy_(x)
    return stack


def _pieces(stack: Tensor) -> Sequence[Tensor]:
    """The stack, or on the CPU each matrix alone: batching gains nothing there, and would change the last bits."""
    return stack.split(1) if stack.is_cpu else [stack]


def _cut(x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    """`Tensor.split`, but with views that lazy devices can write through."""
    return [x.narrow(dim, stop - size, size) for stop, size in zip(accumulate(sizes), sizes)]


def _orthogonal_updates(stack: Tensor, group: Group, row_var: Tensor | None = None) -> Tensor:
    if stack.numel() == 0:
        return stack
    _, rows, columns = _as_matrices(group, stack.shape[1:])
    sizes, dim = _split(group, rows, columns)
    for piece, piece_var in zip(_pieces(stack), repeat(None) if row_var is None else _pieces(row_var)):
        parts = _cut(piece.view(-1, rows, columns), sizes, dim)
        variances = (
            repeat(None) if piece_var is None else _cut(piece_var.flatten(0, 1), [part.shape[1] for part in parts], 1)
        )
        for part, variance in zip(parts, variances):
            part.copy_(_orthogonal_update(part, group, variance))
    return stack


def _orthogonal_update(x: Tensor, group: Group, row_var: Tensor | None) -> Tensor:
    real, dtype, shape = x.dtype, _iteration_dtype(group, x), x.shape[1:]
    # fp16 has too small a range for a matrix that is not normalised yet.
    x = _normalised(x, group).to(dtype) if dtype == torch.float16 else _normalised(x.to(dtype), group)
    x = _iterated(x, group).to(real)
    if row_var is not None:
        row_var.lerp_(torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / shape[1], 1 - group["row_beta"])
        before = matrix_norms(x)
        x /= row_var.sqrt() + _NORMUON_EPS
        x *= before / (matrix_norms(x) + _NORMUON_EPS)
    scale = _SCALES[group["adjust_lr_fn"] or "original"](shape)
    return x if scale == 1 else x.mul_(scale)


def _check_products(group: Group, shape: Sequence[int], device: torch.device) -> None:
    if group["ns_dtype"] == "auto" and matrix_dtype(device) == torch.float16:
        for rows, columns in _parts_of(group, shape):
            product_for(group["backend"], rows, columns, device)


def _coefficients(group: Group, step: int) -> Coefficients:
    is_polar = group["iteration"] == "polar_express"
    return {
        "lr": group["lr"],
        "momentum": group["momentum"],
        "least_norm": 0.0 if is_polar else group["eps"],
        "norm_factor": _POLAR_MARGIN if is_polar else 1.0,
        "norm_offset": _POLAR_EPS if is_polar else 0.0,
        "nesterov": bool(group["nesterov"]),
        "normalises_rows": group["row_beta"] is not None,
        "is_one_matrix": group["matrices"] != "stack" and not group["split"],
        "in_bf16": group["ns_dtype"] == "bf16",
        "in_fp32": group["ns_dtype"] == "fp32",
        **{name: name == (group["adjust_lr_fn"] or "original") for name in _SCALES},
    }


def _direction(param: Any, grad: Value, state: Any, c: Any) -> Value:
    x = state.momentum_buffer = c.momentum * state.momentum_buffer + (1 - c.momentum) * grad
    if c.nesterov:
        x = c.momentum * x + (1 - c.momentum) * grad
    dtype = torch.bfloat16 if c.in_bf16 else torch.float32 if c.in_fp32 else param.matrix_dtype
    if c.normalises_rows or not c.is_one_matrix or dtype == torch.float32 or param.dtype == torch.float64:
        states = (("row_var", state.row_var.detail),) if c.normalises_rows else ()
        return c.lr * MatrixCall(_orthogonal_updates, states, check=_check_products).on(x)

    # In the usual case on a GPU, the passes do all but the iteration itself, and hand it the matrices in its dtype.
    if dtype == torch.float16:
        x = x / maximum(c.norm_factor * norm(x) + c.norm_offset, c.least_norm)
    call = MatrixCall(_in_16_bits, dtype=dtype, check=_check_products)
    scale = next(function for name, function in _SCALES.items() if getattr(c, name))
    return c.lr * (call.on(x) * of_shape(scale))


_STATES: dict[str, float | State] = {"momentum_buffer": 0.0, "row_var": State(shape=_row_var_shape)}
_TorchMuon: Any = getattr(torch.optim, "Muon", torch.optim.Optimizer)  # torch has had one since 2.9


class Muon(FusedOptimizer, _TorchMuon):
    """Muon, for a model's hidden matrices. Give embeddings, the head and vectors to another optimizer.

    Args:
        params: Tensors, named tensors or group dicts. Each has two dimensions or more.
        lr: Learning rate.
        weight_decay: Each step multiplies the weights by 1 - lr * weight_decay.
        momentum: Decay rate of the average of the gradient.
        nesterov: Use Nesterov momentum.
        ns_coefficients: a, b and c of the Newton-Schulz iteration.
        eps: The least norm that a matrix is divided by.
        ns_steps: Steps of the iteration.
        adjust_lr_fn: How a matrix's shape scales lr: original (the default), match_rms_adamw or spectral_unclamped.
        ns_dtype: The iteration's dtype: bf16, fp32, or auto, which is fp16 on most GPUs and at least fp32 on the CPU.
        iteration: newton_schulz, or polar_express, whose coefficients change at each step.
        row_beta: If set, the decay rate of NorMuon's average of each row's mean square, such as 0.95.
        matrices: For more than two dimensions: flatten (a convolution), or stack (experts, each on its own).
        split: Sizes of the parts of a fused weight, each of which is treated as a matrix of its own.
        **options: Any of `Options`, such as `clip=1.0` to clip the gradients, or `state_dtype="8bit"` to save memory.

    Example:
        >>> optimizer = Muon([param for param in model.parameters() if param.ndim == 2], lr=0.02)
    """

    rule = Rule("muon", _STATES, _coefficients, direction=_direction)
    decay_style = SCALED
    _ranges: ClassVar = {
        "momentum": NOT_NEGATIVE,
        "ns_coefficients": [FINITE] * 3,
        "row_beta": BELOW_ONE._replace(optional=True),
    }
    _exact_arguments: ClassVar = {"ns_dtype": "fp32"}
    _shape_settings = ("matrices", "split")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = _NS_COEFFICIENTS,
        eps: float = _EPS,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: str = "auto",
        iteration: str = "newton_schulz",
        row_beta: float | None = None,
        matrices: str | None = None,
        split: Sequence[int] | None = None,
        **options: Unpack[TorchOptions],
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov, "eps": eps}
        steps = {"ns_coefficients": ns_coefficients, "ns_steps": ns_steps, "ns_dtype": ns_dtype, "iteration": iteration}
        shapes = {"adjust_lr_fn": adjust_lr_fn, "row_beta": row_beta, "matrices": matrices, "split": split}
        super().__init__(params, {**defaults, **steps, **shapes}, **options)

    @classmethod
    def _read(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        settings = super()._read(group)
        for key, choices in CHOICES.items():
            if settings[key] is not None or key in ("ns_dtype", "iteration"):
                with under(key):
                    settings[key] = choose(key, settings[key], choices)
        is_polar, sizes = settings["iteration"] == "polar_express", settings["split"] or ()
        most = len(POLAR_EXPRESS) if is_polar else 99
        if settings["ns_steps"] not in range(most + 1):
            raise ConfigError(f"expected a whole number up to {most}, got {brief(settings['ns_steps'])}", ["ns_steps"])
        for key, default in {"ns_coefficients": _NS_COEFFICIENTS, "eps": _EPS}.items():
            if is_polar and settings[key] != default:
                raise ConfigError(f"polar_express has its own {key}, so this would be ignored", [key])
        if not isinstance(sizes, Sequence) or not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ConfigError(f"expected a list of sizes above 0, got {brief(sizes)}", ["split"])
        return {**settings, "ns_steps": int(settings["ns_steps"])}

    @classmethod
    def _shape_problem(cls, group: Mapping[str, Any], shape: Sequence[int]) -> str | None:
        if len(shape) < 2:
            return (
                f"its shape is {tuple(shape)}, and Muon takes only matrices. Leave the rest to a main optimizer such "
                "as adamw, with a group rule that has a `kind`: `hidden: {kind: hidden_matrix, optimizer: muon}`"
            )
        if len(shape) == 3 and group["matrices"] is None:
            return (
                f"its shape is {tuple(shape)}. Set `matrices` to stack if that is {shape[0]} matrices, such as "
                "experts, or to flatten if it is a convolution"
            )
        _, rows, columns = _as_matrices(group, shape)
        if group["split"] and sum(group["split"]) not in (rows, columns):
            return (
                f"it has {rows} rows and {columns} columns, but `split` adds up to {sum(group['split'])}. "
                "Set `split` in a group rule that matches only the fused weights"
            )
        return None
