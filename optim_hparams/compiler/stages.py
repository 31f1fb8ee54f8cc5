"""Cutting a traced update into stages, and flattening each stage into passes.

A stage ends where a sum or a matrix call is needed. A later stage computes again whatever it needs from the unchanged
weights and state, so that no full-size temporary appears and nothing is written before the last stage.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import torch

from ..rules.reductions import total
from ..rules.value import Per, UnsupportedOperationError, Value, as_float
from . import storage
from .program import GRAD, SEED, Instruction, Operand, Pass, Program, Stage, Sum, Variant, load
from .trace import trace

# Squares of float64 gradients can overflow, so their sum is also taken at this scale.
OVERFLOW_SCALE = 2.0**-600


@functools.cache
def compile_program(variant: Variant) -> Program:
    traced = trace(variant)
    if variant.ndim is not None and not traced.reads_ndim:  # so that tensors of all shapes share one program
        return compile_program(variant._replace(ndim=None))

    depths = _depths([*traced.stores.values(), *traced.small_stores.values()])
    # In the order of PROCEED, SEED, GRADIENT_SCALE and VALUE_LIMIT.
    first = [as_float(1.0), as_float(0.0), traced.gradient_sign, as_float(math.inf)]
    host = {value: column for column, value in enumerate(dict.fromkeys([*first, *_host_values(depths)]))}
    calls = [value for value in depths if value.op == "call"]

    def flattened(stores: Mapping[Operand, Value], sums: Sequence[Value]) -> Pass:
        return _Flattener(variant.real, host).finish(stores, sums)

    stages = []
    for depth in range(1, max(depths.values()) + 1):
        sums = [value for value, own in depths.items() if own == depth and value.op == "sum"]
        of_elements = [value for value in sums if value.args[0].per == Per.ELEMENT]
        tiled = [value for value in of_elements if value.per != Per.TENSOR]
        flat = [value for value in of_elements if value.per == Per.TENSOR]
        called = {f"the input of call {n}": value for n, value in enumerate(calls) if depths[value] == depth}
        stores = {Operand(name, variant.real): value.args[0] for name, value in called.items()}
        passes = [flattened(*work) for work in (({}, tiled), (stores, flat)) if any(work)]
        stages.append(Stage(tuple(passes), tuple(v for v in sums if v.args[0].per != Per.ELEMENT), called))
    stages.append(Stage((flattened(traced.stores, traced.recorded),)))
    return Program(variant, traced.states, tuple(stages), traced.small_stores, host, traced.recorded)


@functools.cache
def gradient_norm_pass(dtype: torch.dtype) -> Pass:
    """Sum each gradient's squares, for the clipping norm."""
    grad, is_double = load(Operand(GRAD, dtype)), dtype == torch.float64
    scaled = Value("mul", (grad, Value("literal", detail=OVERFLOW_SCALE, per=Per.ELEMENT)))
    sums = [total(x * x) for x in ((grad, scaled) if is_double else (grad,))]
    return _Flattener(dtype if is_double else torch.float32, {}).finish({}, sums)


@functools.cache
def conversion(source: torch.dtype, target: torch.dtype) -> tuple[Pass, list[float]]:
    """A pass that copies the state "source" into the state "target", and the row of numbers that it needs."""
    stores = storage.written("target", target, storage.read("source", source), stream=None)
    constants = [as_float(1.0), *_host_values(_depths(stores.values()))]
    flattener = _Flattener(torch.float32, {value: column for column, value in enumerate(constants)})
    return flattener.finish(stores, ()), [value.detail for value in constants]


def _depths(outputs: Iterable[Value]) -> dict[Value, int]:
    """Every value that `outputs` need, arguments first, with the number of stages that must run before it is known."""
    depths: dict[Value, int] = {}

    def visit(value: Value) -> int:
        if value.op == "own_shape":
            raise UnsupportedOperationError(f"state.{value.detail} has its own shape, so only on_matrices can read it")
        if value not in depths:
            inner = 0 if value.on_host else max(map(visit, value.args), default=0)
            depths[value] = inner + (value.op in ("sum", "call"))
        return depths[value]

    for output in outputs:
        visit(output)
    return depths


def _host_values(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.on_host]


class _Flattener:
    """Numbers values in order of use. Equal ones are shared, and those that are not per element become inputs."""

    def __init__(self, real: torch.dtype, host: Mapping[Value, int]) -> None:
        self._real, self._host = real, host
        self._instructions: dict[Instruction, int] = {}
        self._operands: dict[Operand, int] = {}
        self._extra_numbers: list[Value] = []
        self._inputs: dict[str, Value] = {}
        self._seen: dict[Value, int] = {}

    def finish(self, stores: Mapping[Operand, Value], results: Sequence[Value]) -> Pass:
        stored = {self._operand(operand): self._visit(value) for operand, value in stores.items()}
        sums = tuple(map(self._sum, results))
        return Pass(
            self._real, tuple(self._operands), tuple(self._instructions), stored, sums,
            len(self._host) + len(self._extra_numbers), tuple(self._extra_numbers), self._inputs, tuple(results),
        )  # fmt: skip

    def _sum(self, result: Value) -> Sum:
        (x,) = result.args
        squared = result.per == Per.TENSOR and x.op == "mul" and self._visit(x.args[0]) == self._visit(x.args[1])
        return Sum(self._visit(x.args[0] if squared else x), result.per, squared)

    def _add(self, instruction: Instruction) -> int:
        return self._instructions.setdefault(instruction, len(self._instructions))

    def _operand(self, operand: Operand) -> int:
        return self._operands.setdefault(operand, len(self._operands))

    def _visit(self, value: Value) -> int:
        if value not in self._seen:
            is_input = value.per != Per.ELEMENT or value.op == "call"
            self._seen[value] = self._input(value) if is_input else self._computed(value)
        return self._seen[value]

    def _computed(self, value: Value) -> int:
        detail = self._operand(value.detail) if value.op == "load" else SEED if value.op == "seed" else value.detail
        return self._add(Instruction(value.op, tuple(map(self._visit, value.args)), detail, value.kind))

    def _input(self, value: Value) -> int:
        if value.per != Per.TENSOR:
            name = f"input {len(self._inputs)}"
            self._inputs[name] = value
            per = Per.ROW if value.per == Per.MATRIX else value.per
            instruction = Instruction("load", detail=self._operand(Operand(name, self._real, per)))
        elif value.on_host or value.op == "number":
            instruction = Instruction("number", detail=self._host[value] if value.on_host else value.detail)
        else:
            instruction = Instruction("number", detail=len(self._host) + len(self._extra_numbers))
            self._extra_numbers.append(value)
        number = self._add(instruction)
        return self._add(Instruction("truth", (number,), kind="bool")) if value.kind == "bool" else number
