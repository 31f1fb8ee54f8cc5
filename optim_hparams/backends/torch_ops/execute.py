"""Running a plan on lists of tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from ..program import PARAM, Instruction
from ..rounding import wrap_int32
from .plan import FUSED, MULTI_TENSOR, Plan

_PER_TENSOR: dict[str, Callable[..., Tensor]] = {
    "sub": operator.sub, "div": operator.truediv,  # with a scalar first, which no multi-tensor call takes
    "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge, "eq": operator.eq, "ne": operator.ne,
    "int_add": operator.add, "int_mul": operator.mul, "and": operator.and_, "xor": operator.xor,
    "shift_right": operator.rshift,
    "to_bits": lambda x: x.float().view(torch.int32),
    "round_bfloat16": lambda x: x.bfloat16().float(),
    "round_float16": lambda x: x.half().float(),
}  # fmt: skip


@dataclass
class Bundle:
    """Tensors, or pieces of one, that share their scalars."""

    columns: list[list[Tensor]]
    scalars: list[float]
    proceed: Tensor | None  # if given, nothing is stored unless it is true
    clip_factor: Tensor | list[Tensor] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)
    first_index: int = 0  # of this piece, within its tensor


def execute(plan: Plan, bundle: Bundle) -> None:
    values: dict[int, Any] = {}
    for result, instruction, in_place, last_uses in plan.calls:
        operands = [values[arg] for arg in instruction.args]
        values[result] = _call(instruction, operands, in_place, bundle, plan.program.compute_dtype)
        for number in last_uses:
            del values[number]

    copies = []
    for tensor, number in plan.stores.items():
        targets, results = bundle.columns[tensor], values[number]
        if results is targets:
            continue
        if not isinstance(results, list):
            results = [torch.full_like(target, results) for target in targets]
        elif any(results is column for column in bundle.columns):  # an earlier copy might overwrite it
            results = [result.clone() for result in results]
        if bundle.proceed is not None:
            results = [torch.where(bundle.proceed, new, old) for new, old in zip(results, targets)]
        copies.append((targets, results))
    for targets, results in copies:
        torch._foreach_copy_(targets, results)


def _call(instruction: Instruction, operands: list[Any], in_place: bool, bundle: Bundle, real: torch.dtype) -> Any:
    """The result: a list of tensors, or a number. A call in place returns the very list that it was given."""
    op, _, detail = instruction
    if op == "scalar":
        return bundle.scalars[detail]
    if op == "load":
        tensors = bundle.columns[detail]
        return tensors if tensors[0].dtype == real else [tensor.to(real) for tensor in tensors]
    if op in FUSED:
        weight = detail.sign * math.prod(bundle.scalars[column] for column in detail.scalars)
        if op == "add_scaled":
            return _multi_tensor("add", operands, in_place, alpha=weight)
        return _multi_tensor(op, operands, in_place, value=weight)
    if op in MULTI_TENSOR and isinstance(operands[0], list):
        return _multi_tensor(op, operands, in_place)
    if op == "clip":
        return _multi_tensor("mul", [operands[0], bundle.clip_factor], in_place=False)
    if op == "integer":
        return detail
    if op == "seed":
        return [wrap_int32(seed + bundle.first_index) for seed in bundle.seeds]

    params = bundle.columns[PARAM]
    if op == "index":
        return [torch.arange(p.numel(), dtype=torch.int32, device=p.device).view(p.shape) for p in params]
    if op == "fill":
        return [torch.full_like(p, operands[0], dtype=real) for p in params]
    if op == "from_bits":
        return [bits.view(torch.float32).to(real) for bits in operands[0]]
    if op == "where" and not isinstance(operands[1], list):  # two plain numbers would give the default dtype
        operands[1] = [torch.full((), operands[1], dtype=real, device=params[0].device)] * len(params)
    function = torch.where if op == "where" else _PER_TENSOR[op]
    return list(map(function, *(x if isinstance(x, list) else repeat(x) for x in operands)))


def _multi_tensor(name: str, operands: list[Any], in_place: bool, **weight: float) -> list[Tensor]:
    if in_place:
        getattr(torch, f"_foreach_{name}_")(*operands, **weight)
        return operands[0]
    return list(getattr(torch, f"_foreach_{name}")(*operands, **weight))
