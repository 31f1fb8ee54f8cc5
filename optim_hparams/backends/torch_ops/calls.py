"""Turning a pass into few torch calls: drop what the numbers make idle, fuse, and work in place."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...compiler.program import PARAM, Instruction, Pass

HOST_VALUES = ("number", "integer", "literal")
MULTI_TENSOR = ("add", "sub", "mul", "div", "maximum", "minimum", "neg", "abs", "sqrt", "sign")
FUSED = ("add_scaled", "addcmul", "addcdiv")  # first + weight * (the other operands); the detail is a Weight
_COMMUTATIVE = ("add", "mul", "maximum", "minimum")

Code = dict[int, Instruction]


class Weight(NamedTuple):
    sign: int
    numbers: tuple[int, ...]  # columns to multiply


class ForeachCall(NamedTuple):
    result: int
    instruction: Instruction
    in_place: bool  # overwrites its first operand
    last_uses: tuple[int, ...]


@dataclass(frozen=True)
class Script:
    kernel_pass: Pass
    calls: tuple[ForeachCall, ...]
    stores: dict[int, int]
    summed: list[int]
    ignores_zero_gradient: bool  # the update is `param + weight * grad` and nothing else


def script_for(kernel_pass: Pass, numbers: Sequence[float]) -> Script:
    """The calls for tensors with this row of numbers."""
    return _script(kernel_pass, tuple(number == 1 for number in numbers))


@functools.cache
def _script(kernel_pass: Pass, is_one: tuple[bool, ...]) -> Script:
    code, renamed = _simplify(kernel_pass, is_one)
    stores = {operand: renamed[number] for operand, number in kernel_pass.stores.items()}
    for operand, number in stores.items():
        if code[number].op.startswith("round_"):  # the copy into a 16-bit tensor rounds to nearest by itself
            stores[operand] = code[number].args[0]
    summed = [renamed[each.instruction] for each in kernel_pass.sums]
    outputs = [*stores.values(), *summed]
    code = _live(_fuse(_live(code, outputs), outputs), outputs)

    arithmetic = [call for call in code.values() if call.op not in ("load", *HOST_VALUES)]
    is_plain_descent = len(outputs) == 1 and [call.op for call in arithmetic] == ["add_scaled"]
    first = code[arithmetic[0].args[0]] if is_plain_descent else None
    is_plain_descent = first is not None and first.op == "load" and kernel_pass.operands[first.detail].name == PARAM
    return Script(kernel_pass, _schedule(kernel_pass, code, outputs), stores, summed, is_plain_descent)


def _simplify(kernel_pass: Pass, is_one: tuple[bool, ...]) -> tuple[Code, list[int]]:
    """Drop multiplications by 1 and branches that the numbers decide, and put numbers second."""
    code: Code = {}
    renamed: list[int] = []

    def equals_one(number: int) -> bool:
        return code[number].op == "number" and is_one[code[number].detail]

    for number, (op, args, detail, kind) in enumerate(kernel_pass.instructions):
        args = tuple(renamed[arg] for arg in args)
        if op in _COMMUTATIVE and code[args[0]].op in HOST_VALUES:
            args = args[::-1]
        if op == "hold" or (op == "mul" and equals_one(args[1])):
            renamed.append(args[0])
            continue
        if op == "where" and code[args[0]].op == "truth" and code[flag := code[args[0]].args[0]].op == "number":
            chosen = args[1] if equals_one(flag) else args[2]
            if code[chosen].op != "number":
                renamed.append(chosen)
                continue
            op, args = "spread", (chosen,)
        code[number] = Instruction(op, args, detail, kind)
        renamed.append(number)
    return code, renamed


def _live(code: Code, outputs: Iterable[int]) -> Code:
    needed = set(outputs)
    for number in reversed(code):
        if number in needed:
            needed.update(code[number].args)
    return {number: instruction for number, instruction in code.items() if number in needed}


def _fuse(code: Code, outputs: Iterable[int]) -> Code:
    """Rewrite `a + weight * b`, `a + weight * b * c` and `a + weight * b / c` as one call each."""
    uses = Counter([*outputs, *(arg for instruction in code.values() for arg in instruction.args)])

    def factors(number: int) -> tuple[list[int], list[int], list[int]]:
        """Columns of numbers, numerators and denominators."""
        op, args, detail, _ = code[number]
        if op == "number":
            return [detail], [], []
        if uses[number] == 1 and op == "mul" and code[args[1]].op != "literal":
            left, right = map(factors, args)
            return left[0] + right[0], left[1] + right[1], left[2] + right[2]
        if uses[number] == 1 and op == "div" and code[args[1]].op != "number":
            numbers, above, below = factors(args[0])
            return numbers, above, [*below, args[1]]
        return [], [number], []

    fused = dict(code)
    for number, (op, args, *_) in code.items():
        if op in ("add", "sub") and code[args[0]].op != "number":
            numbers, above, below = factors(args[1])
            name = {(1, 0): "add_scaled", (2, 0): "addcmul", (1, 1): "addcdiv"}.get((len(above), len(below)))
            if name:
                weight = Weight(1 if op == "add" else -1, tuple(numbers))
                fused[number] = Instruction(name, (args[0], *above, *below), weight)
    return fused


def _schedule(kernel_pass: Pass, code: Code, outputs: Iterable[int]) -> tuple[ForeachCall, ...]:
    last_use = {arg: number for number, instruction in code.items() for arg in instruction.args}
    for number in outputs:
        last_use.pop(number, None)

    def may_overwrite(number: int) -> bool:
        op, _, operand, _ = code[number]
        if op == "load":  # a load that converts makes a copy
            return kernel_pass.operands[operand].dtype != kernel_pass.real or operand in kernel_pass.stores
        return op not in (*HOST_VALUES, "from_bits", "spread")

    viewed = {instruction.args[0] for instruction in code.values() if instruction.op in ("to_bits", "spread")}
    calls = []
    for number, instruction in code.items():
        ending = tuple({arg for arg in instruction.args if last_use.get(arg) == number})
        first = instruction.args[0] if instruction.op in (*MULTI_TENSOR, *FUSED) else None
        in_place = first is not None and first in ending and first not in viewed and may_overwrite(first)
        calls.append(ForeachCall(number, instruction, in_place, ending))
    return tuple(calls)
