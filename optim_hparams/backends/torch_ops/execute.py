"""Running a script of torch calls on lists of tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from ...compiler.bits import wrap_int32
from ...compiler.program import BLOCK, Instruction, Pass
from .calls import FUSED, MULTI_TENSOR, Script


def _block_max(x: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(x, (0, -len(x) % BLOCK)).view(-1, BLOCK)
    return padded.amax(1, keepdim=True).expand_as(padded).reshape(-1)[: len(x)]


PER_TENSOR: dict[str, Callable[..., Tensor]] = {
    "sub": operator.sub, "div": operator.truediv,  # with a number first, which no multi-tensor call takes
    "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge, "eq": operator.eq, "ne": operator.ne,
    "where": torch.where, "truth": lambda x: x != 0,
    "int_add": operator.add, "int_sub": operator.sub, "int_mul": operator.mul,
    "int_max": lambda x, y: x.clamp(min=y), "int_min": lambda x, y: x.clamp(max=y),
    "and": operator.and_, "or": operator.or_, "xor": operator.xor,
    "shift_left": operator.lshift, "shift_right": operator.rshift, "block_max": _block_max,
    "to_bits": lambda x: x.float().view(torch.int32),
    "round_bfloat16": lambda x: x.bfloat16().float(),
    "round_float16": lambda x: x.half().float(),
}  # fmt: skip


@dataclass
class Bundle:
    """Tensors, or pieces of one, that share their numbers."""

    columns: list[list[Tensor]]  # one for each operand
    model: int  # a column whose tensors have the parameters' shapes
    numbers: Sequence[float]
    seeds: list[int]
    sum_targets: list[list[Tensor]]
    first_index: int = 0  # of this piece, within its tensor

    def indices(self) -> list[Tensor]:
        """Each element's number within the piece."""
        models = self.columns[self.model]
        return [torch.arange(x.numel(), dtype=torch.int32, device=x.device).view(x.shape) for x in models]


def execute_on(device: torch.device, script: Script, bundle: Bundle) -> list[list[Tensor]]:
    """Compute and store, and give the values to be summed. Offloaded state is brought to `device` and back."""
    columns = bundle.columns
    offloaded = [] if device.type == "cpu" else [n for n, column in enumerate(columns) if column[0].is_cpu]
    brought = [
        [tensor.to(device) for tensor in column] if n in offloaded else column for n, column in enumerate(columns)
    ]
    summed = _execute(script, replace(bundle, columns=brought) if offloaded else bundle)
    for n in script.stores.keys() & offloaded:
        for on_host, new in zip(columns[n], brought[n]):
            on_host.copy_(new)  # waits
    return summed


def _execute(script: Script, bundle: Bundle) -> list[list[Tensor]]:
    values: dict[int, Any] = {}
    for result, instruction, in_place, last_uses in script.calls:
        operands = [values[arg] for arg in instruction.args]
        values[result] = _call(script.kernel_pass, instruction, operands, in_place, bundle)
        for number in last_uses:
            del values[number]

    def detached(results: list[Tensor]) -> list[Tensor]:
        """Safe from the stores below."""
        is_stored = any(results is bundle.columns[operand] for operand in script.stores)
        return [result.clone() for result in results] if is_stored else results

    summed = [[term.detach() for term in detached(values[number])] for number in script.summed]
    copies = []
    for operand, number in script.stores.items():
        targets, results = bundle.columns[operand], values[number]
        if script.kernel_pass.operands[operand].per_block:
            results = [result[::BLOCK] for result in results]
            targets = [target[bundle.first_index // BLOCK :][: len(new)] for target, new in zip(targets, results)]
        if results is not targets:
            copies.append((targets, detached(results)))
    for targets, results in copies:
        torch._foreach_copy_(targets, results)
    return summed


def _call(kernel_pass: Pass, instruction: Instruction, operands: list[Any], in_place: bool, bundle: Bundle) -> Any:
    """The result: a list of tensors, or a number. A call in place returns the very list that it was given."""
    op, _, detail, kind = instruction
    dtype, models = torch.int32 if kind == "int" else kernel_pass.real, bundle.columns[bundle.model]
    if op in FUSED:
        weight = detail.sign * math.prod(bundle.numbers[column] for column in detail.numbers)
        if op == "add_scaled":
            return _multi_tensor("add", operands, in_place, alpha=weight)
        return _multi_tensor(op, operands, in_place, value=weight)
    if op in MULTI_TENSOR and isinstance(operands[0], list):
        return _multi_tensor(op, operands, in_place)
    if op == "number":
        return bundle.numbers[detail]
    if op in ("integer", "literal"):
        return detail
    if op == "load":
        tensors = bundle.columns[detail]
        if kernel_pass.operands[detail].per_block:
            first, offset = divmod(bundle.first_index, BLOCK)
            tensors = [scales[first:][(index + offset) // BLOCK] for scales, index in zip(tensors, bundle.indices())]
        return tensors if tensors[0].dtype == dtype else [tensor.to(dtype) for tensor in tensors]
    if op == "seed":
        return [wrap_int32(seed + bundle.first_index) for seed in bundle.seeds]
    if op == "seeded_index":
        return [(index + seed) * operands[1] for index, seed in zip(bundle.indices(), operands[0])]
    if op == "spread":
        is_number = not isinstance(operands[0], list)
        return [torch.full_like(x, operands[0], dtype=dtype) for x in models] if is_number else operands[0]
    if op == "from_bits":
        return [bits.view(torch.float32).to(dtype) for bits in operands[0]]
    if op == "where" and not isinstance(operands[1], list):  # two plain numbers would give the default dtype
        operands[1] = [torch.full((), operands[1], dtype=dtype, device=models[0].device)] * len(models)
    return list(map(PER_TENSOR[op], *(x if isinstance(x, list) else repeat(x, len(models)) for x in operands)))


def _multi_tensor(name: str, operands: list[Any], in_place: bool, **weight: float) -> list[Tensor]:
    if in_place:
        getattr(torch, f"_foreach_{name}_")(*operands, **weight)
        return operands[0]
    return list(getattr(torch, f"_foreach_{name}")(*operands, **weight))
