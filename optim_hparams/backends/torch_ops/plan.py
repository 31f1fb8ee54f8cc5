"""Turning a program into few torch calls: drop what the scalars make idle, fuse, and work in place."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..program import GRAD, PARAM, Instruction, Program

HOST_VALUES = ("scalar", "integer")
MULTI_TENSOR = ("add", "sub", "mul", "div", "maximum", "minimum", "neg", "abs", "sqrt", "sign")
FUSED = ("add_scaled", "addcmul", "addcdiv")  # first + weight * (the other operands); the detail is a Weight
_COMMUTATIVE = ("add", "mul", "maximum", "minimum")

Code = dict[int, Instruction]


class Weight(NamedTuple):
    sign: int
    scalars: tuple[int, ...]  # columns to multiply


class Call(NamedTuple):
    result: int
    instruction: Instruction
    in_place: bool  # overwrites its first operand
    last_uses: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    program: Program
    calls: tuple[Call, ...]
    stores: dict[int, int]
    ignores_zero_gradient: bool  # the update is `param + weight * grad` and nothing else


def plan_for(program: Program, scalars: Sequence[float], gated: bool) -> Plan:
    """The plan for one row of scalars. A gated plan leaves its tensors alone until the stores."""
    return _plan(program, tuple(scalar == 1 for scalar in scalars), gated)


@functools.cache
def _plan(program: Program, is_one: tuple[bool, ...], gated: bool) -> Plan:
    code, stores = _simplify(program, is_one)
    code = _fuse(_live(code, stores.values()), stores.values())
    code = _live(code, stores.values())
    arithmetic = [call for call in code.values() if call.op in (*MULTI_TENSOR, *FUSED, "where")]
    is_plain_descent = len(stores) == 1 and [call.op for call in arithmetic] == ["add_scaled"]
    is_plain_descent = is_plain_descent and code[arithmetic[0].args[0]] == Instruction("load", detail=PARAM)
    return Plan(program, _schedule(program, code, stores, gated), stores, is_plain_descent)


def _simplify(program: Program, is_one: tuple[bool, ...]) -> tuple[Code, dict[int, int]]:
    """Drop multiplications by 1 and branches that the host has decided, and put scalars second."""
    code: Code = {}
    renamed: list[int] = []

    def equals_one(number: int) -> bool:
        return code[number].op == "scalar" and is_one[code[number].detail]

    for number, (op, args, detail) in enumerate(program.instructions):
        args = tuple(renamed[arg] for arg in args)
        if op in _COMMUTATIVE and code[args[0]].op in HOST_VALUES:
            args = args[::-1]
        if op == "mul" and equals_one(args[1]):
            renamed.append(args[0])
            continue
        if op == "where" and code[args[0]].op == "truth":
            chosen = args[1] if equals_one(code[args[0]].args[0]) else args[2]
            if code[chosen].op != "scalar":
                renamed.append(chosen)
                continue
            op, args = "fill", (chosen,)
        code[number] = Instruction(op, args, detail)
        renamed.append(number)

    stores = {}
    for tensor, number in program.stores.items():
        result = code[renamed[number]]
        # The copy into a 16-bit tensor rounds to nearest by itself.
        stores[tensor] = result.args[0] if tensor == PARAM and result.op.startswith("round_") else renamed[number]
    return code, stores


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
        """Scalar columns, numerators and denominators."""
        op, args, detail = code[number]
        if op == "scalar":
            return [detail], [], []
        if uses[number] == 1 and op == "mul":
            left, right = map(factors, args)
            return left[0] + right[0], left[1] + right[1], left[2] + right[2]
        if uses[number] == 1 and op == "div" and code[args[1]].op != "scalar":
            scalars, above, below = factors(args[0])
            return scalars, above, [*below, args[1]]
        return [], [number], []

    fused = dict(code)
    for number, (op, args, _) in code.items():
        if op in ("add", "sub") and code[args[0]].op != "scalar":
            scalars, above, below = factors(args[1])
            name = {(1, 0): "add_scaled", (2, 0): "addcmul", (1, 1): "addcdiv"}.get((len(above), len(below)))
            if name:
                weight = Weight(1 if op == "add" else -1, tuple(scalars))
                fused[number] = Instruction(name, (args[0], *above, *below), weight)
    return fused


def _schedule(program: Program, code: Code, stores: dict[int, int], gated: bool) -> tuple[Call, ...]:
    last_use = {arg: number for number, instruction in code.items() for arg in instruction.args}
    for number in stores.values():
        last_use.pop(number, None)

    def may_overwrite(number: int) -> bool:
        op, _, tensor = code[number]
        if op == "load":  # a load that converts makes a copy
            return program.dtypes[tensor] != program.compute_dtype or (tensor != GRAD and not gated)
        return op not in (*HOST_VALUES, "from_bits")

    calls = []
    for number, instruction in code.items():
        ending = tuple({arg for arg in instruction.args if last_use.get(arg) == number})
        first = instruction.args[0] if instruction.op in (*MULTI_TENSOR, *FUSED) else None
        calls.append(Call(number, instruction, first in ending and first is not None and may_overwrite(first), ending))
    return tuple(calls)
