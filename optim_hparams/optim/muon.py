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
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._errors import ConfigError, brief, choose, under
from .._numbers import BELOW_ONE, FINITE, NOT_NEGATIVE
from ..checkpoint.fused import Upstream
from ..compiler.decay import SCALED
from ..rules import Rule, State, Value, on_matrices
from ..rules.rule import Coefficients, Group
from ..step.jobs import Part
from .fused import FusedOptimizer
from .options import TorchOptions
from .orthogonalise import POLAR_EXPRESS, matrix_norms, orthogonalised

if TYPE_CHECKING:
    from typing_extensions import Unpack

CHOICES = {
    "adjust_lr_fn": ("original", "match_rms_adamw"),
    "ns_dtype": ("auto", "bf16", "fp32"),
    "iteration": ("newton_schulz", "polar_express"),
    "matrices": ("flatten", "stack"),
}
_NS_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_EPS, _NORMUON_EPS = 1e-7, 1e-10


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


def _orthogonal_updates(stack: Tensor, group: Group, row_var: Tensor | None = None) -> Tensor:
    if stack.numel() == 0:
        return stack
    _, rows, columns = _as_matrices(group, stack.shape[1:])
    sizes, dim = _split(group, rows, columns)
    # On the CPU, batching gains nothing, and a parameter's bits would depend on what it is stacked with.
    at_once = 1 if stack.is_cpu else len(stack)
    for first in range(0, len(stack), at_once):
        parts = stack[first : first + at_once].view(-1, rows, columns).split(sizes, dim)
        own = None if row_var is None else row_var[first : first + at_once].flatten(0, 1)
        variances = [None] * len(parts) if own is None else own.split([part.shape[1] for part in parts], 1)
        for part, variance in zip(parts, variances):
            part.copy_(_orthogonal_update(part, group, variance))
    return stack


def _orthogonal_update(x: Tensor, group: Group, row_var: Tensor | None) -> Tensor:
    real, (rows, columns) = x.dtype, x.shape[1:]
    default = real if x.is_cpu else torch.bfloat16
    x = x.to({"auto": default, "bf16": torch.bfloat16, "fp32": torch.float32}[group["ns_dtype"]])
    norms = matrix_norms(x.to(real)).to(x.dtype)
    if group["iteration"] == "polar_express":
        x = orthogonalised(x.div_(1.02 * norms + 1e-6), POLAR_EXPRESS[: group["ns_steps"]]).to(real)
    else:
        polynomials = [group["ns_coefficients"]] * group["ns_steps"]
        x = orthogonalised(x.div_(norms.clamp(min=group["eps"])), polynomials).to(real)
    if row_var is not None:
        row_var.lerp_(torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / columns, 1 - group["row_beta"])
        before = matrix_norms(x)
        x /= row_var.sqrt() + _NORMUON_EPS
        x *= before / (matrix_norms(x) + _NORMUON_EPS)
    if group["adjust_lr_fn"] == "match_rms_adamw":
        return x.mul_(0.2 * math.sqrt(max(rows, columns)))
    return x.mul_(math.sqrt(rows / columns)) if rows > columns else x


def _coefficients(group: Group, step: int) -> Coefficients:
    switches = {"nesterov": bool(group["nesterov"]), "normalises_rows": group["row_beta"] is not None}
    return {"lr": group["lr"], "momentum": group["momentum"], **switches}


def _direction(param: Value, grad: Value, state: Any, c: Any) -> Value:
    x = state.momentum_buffer = c.momentum * state.momentum_buffer + (1 - c.momentum) * grad
    if c.nesterov:
        x = c.momentum * x + (1 - c.momentum) * grad
    return c.lr * on_matrices(_orthogonal_updates, x, **{"row_var": state.row_var} if c.normalises_rows else {})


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
        adjust_lr_fn: How a matrix's shape scales lr: original (the default), or match_rms_adamw.
        ns_dtype: The iteration's dtype: bf16, fp32, or auto, which is bf16 on a GPU and at least fp32 on the CPU.
        iteration: newton_schulz, or polar_express, whose coefficients change at each step.
        row_beta: If set, the decay rate of NorMuon's average of each row's mean square, such as 0.95.
        matrices: For more than two dimensions: flatten (a convolution), or stack (experts, each on its own).
        split: Sizes of the parts of a fused weight, each of which is treated as a matrix of its own.
    """

    rule = Rule("muon", _STATES, _coefficients, direction=_direction)
    decay_style = SCALED
    _ranges: ClassVar = {
        "momentum": NOT_NEGATIVE,
        "ns_coefficients": [FINITE] * 3,
        "row_beta": BELOW_ONE._replace(optional=True),
    }
    _upstream = Upstream(lacks_settings=("ns_dtype", "iteration", "row_beta", "matrices", "split"))
    _cuts = ""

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

    def _parts(self) -> list[Part]:
        # Shapes are checked against these two when the parameters are bound, so an edit must bind them again.
        cuts = repr([(group["matrices"], group["split"]) for group in self._groups()])
        if cuts != self._cuts:
            self._binding, self._cuts = None, cuts
        return super()._parts()

    @classmethod
    def _read(cls, group: Mapping[str, Any], add_ons: Sequence[str]) -> dict[str, Any]:
        settings = super()._read(group, add_ons)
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
                f"its shape is {tuple(shape)}, and Muon takes only matrices. Make adamw the main optimizer, and add "
                "the group rule `hidden: {kind: hidden_matrix, optimizer: muon}`"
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
