"""Cutting a traced update into stages, and each stage into passes.

A stage ends where a sum or a matrix call is needed. A later stage computes again whatever it needs from the unchanged
weights and state, so that no full-size temporary appears and nothing is written before the last stage.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

import torch

from ..rules.reductions import total
from ..rules.value import Per, UnsupportedOperationError, Value, as_float
from . import averaging, rounding, storage
from .columns import CHANGE_SQUARES, FIRST_FREE, OVERFLOW_SCALE, SCALED_SQUARES, SIGN, SQUARES, WEIGHT_SQUARES
from .flatten import make_ledger_pass, make_pass, seen_from
from .program import (
    GRAD,
    PARAM,
    Call,
    LedgerPass,
    Operand,
    Partial,
    Pass,
    Pool,
    Program,
    Stage,
    Variant,
    load,
    spread,
    step_number,
)
from .trace import Trace, trace

LAYERS, LAYERS_ADDED = "layers", "layers added"  # the operand and the result of `layer_sum_pass`
EXACT = "exact"  # the operand of `rounding_pass`

_FINEST_FIRST = (Per.ELEMENT, Per.ROW, Per.COLUMN, Per.MATRIX, Per.TENSOR)


@functools.cache
def compile_program(variant: Variant) -> Program:
    traced = trace(variant)
    # So that tensors share a program if they differ only in what the rule does not ask about.
    general = variant._replace(**dict.fromkeys({"ndim", "matrix_dtype"} - traced.asked))  # type: ignore[arg-type]
    return _Cutter(variant, traced).program() if general == variant else compile_program(general)


@functools.cache
def gradient_norm_pass(dtype: torch.dtype) -> Pass:
    """Sum each gradient's squares, for the clipping norm."""
    grad = load(Operand(GRAD, dtype))
    if dtype != torch.float64:
        return make_pass(torch.float32, Per.ELEMENT, {}, {total(grad * grad): SQUARES}, lambda value: None)
    scaled = grad * OVERFLOW_SCALE
    sums = {total(grad * grad): SQUARES, total(scaled * scaled): SCALED_SQUARES}
    return make_pass(dtype, Per.ELEMENT, {}, sums, lambda value: None)


@functools.cache
def layer_sum_pass(real: torch.dtype) -> Pass:
    """Add up partial sums, of which each row holds one layer."""
    sums = {total(load(Operand(LAYERS, real)), "column"): LAYERS_ADDED}
    return make_pass(real, Per.ELEMENT, {}, sums, lambda value: None)


@functools.cache
def conversion(source: torch.dtype, target: torch.dtype, is_stochastic: bool) -> Pass:
    """A pass that copies the state "source" into the state "target"."""
    stores = storage.written("target", target, storage.read("source", source), stream=0 if is_stochastic else None)
    return make_pass(torch.float32, Per.ELEMENT, stores, {}, lambda value: None)


@functools.cache
def rounding_pass(dtype: torch.dtype) -> Pass:
    """Round fp32 values stochastically into 16-bit weights."""
    stores = {Operand(PARAM, dtype): rounding.stochastic(load(Operand(EXACT, torch.float32)), dtype, 0)}
    return make_pass(torch.float32, Per.ELEMENT, stores, {}, lambda value: None)


@functools.cache
def resting_pass(dtype: torch.dtype, real: torch.dtype, compensation: torch.dtype | None) -> Pass:
    """Advance the average of a weight that does not move, by the share in the column `FIRST_FREE`."""
    weight, average = load(Operand(PARAM, dtype)), Operand(averaging.AVERAGE, real)
    if compensation is not None:
        weight += storage.read(rounding.COMPENSATION, compensation)
    stores = {average: averaging.updated(load(average), weight, step_number(FIRST_FREE))}
    return make_pass(real, Per.ELEMENT, stores, {}, lambda value: None)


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


class _Cutter:
    """Makes the stages in order, and finds a place for each value that one kernel hands to another."""

    def __init__(self, variant: Variant, traced: Trace) -> None:
        self._variant, self._traced, self._real = variant, traced, variant.real
        self._depths = _depths([*traced.stores.values(), *traced.small_stores.values(), *traced.kept.values()])
        on_host = (traced.gradient_sign, *(value for value in self._depths if value.on_host))
        self._on_host = {value: column for column, value in enumerate(on_host, SIGN)}
        self._columns: dict[Value, int] = {}  # of the other values per tensor
        self._width = SIGN + len(on_host)
        self._scratch: dict[str, Per] = {}
        self._sums: dict[Value, str] = {}  # those that are not per tensor, each with its scratch
        self._inputs: dict[Value, Operand] = {}
        self._stacks: dict[Value, Operand] = {}
        # Of the stage that is being made:
        self._for_ledger: dict[int, Value] = {}
        self._passes: list[Pass] = []

    def program(self) -> Program:
        stages = (*map(self._early_stage, range(1, max(self._depths.values()) + 1)), self._last_stage())
        shaped = {column: value.detail for value, column in self._columns.items() if value.op == "of_shape"}
        if any(stage.pools for stage in stages) and any(stage.calls for stage in stages):
            raise UnsupportedOperationError(
                'on_matrices takes a few parameters at a time, so no sum is per="optimizer"'
            )
        traced, on_host = self._traced, tuple(self._on_host)
        return Program(self._variant, traced.states, stages, self._scratch, self._width, on_host, shaped, traced.kept)

    def _early_stage(self, depth: int) -> Stage:
        due = [value for value, stage in self._depths.items() if stage == depth]
        sums = {value: self._place_for(value) for value in due if value.op == "sum"}
        calls = {value: self._stack_for(value) for value in due if value.op == "call"}
        inputs = {stack: self._rounded(value.args[0], stack.dtype) for value, stack in calls.items()}
        for over in _FINEST_FIRST:
            summed = {value: into for value, into in sums.items() if value.args[0].per == over}
            self._add_pass(over, {}, {value: into for value, into in summed.items() if value.per != Per.TENSOR})
            flat = {value: into for value, into in summed.items() if value.per == Per.TENSOR}
            self._add_pass(over, inputs if over == Per.ELEMENT else {}, flat)
        partials = (Partial(into, value.per, value.args[0].per) for value, into in sums.items())
        pooled = sorted((value for value in due if value.op == "pooled"), key=lambda value: value.detail)
        return Stage(
            self._take_kernels(),
            tuple(Call(value.detail, stack) for value, stack in calls.items()),
            tuple(partial for partial in partials if partial.kept != partial.summed),
            tuple(Pool(value, self._column_for(value.args[0]), self._column_for(value)) for value in pooled),
        )

    def _last_stage(self) -> Stage:
        """A finer value may read a coarser state, so that is replaced later."""
        traced = self._traced
        self._add_pass(Per.ELEMENT, traced.stores, dict(zip(traced.recorded, (WEIGHT_SQUARES, CHANGE_SQUARES))))
        for over in _FINEST_FIRST[1:]:
            states = {name: new for name, new in traced.small_stores.items() if traced.states[name].per == over}
            self._add_pass(over, {Operand(name, self._real): spread(new) for name, new in states.items()}, {})
        return Stage(self._take_kernels())

    def _add_pass(self, over: Per, stores: Mapping[Operand, Value], sums: Mapping[Value, int | str]) -> None:
        if stores or sums:
            kernel_pass = make_pass(self._real, over, stores, sums, functools.partial(self._source, over))
            self._passes.append(kernel_pass)  # after those that make its inputs

    def _take_kernels(self) -> tuple[LedgerPass | Pass, ...]:
        def source(value: Value) -> int | None:
            return self._column_for(value) if _is_given(value) else self._on_host.get(value)

        ledger_pass = [make_ledger_pass(self._for_ledger, source)] if self._for_ledger else []
        kernels: tuple[LedgerPass | Pass, ...] = (*ledger_pass, *self._passes)
        self._for_ledger, self._passes = {}, []
        return kernels

    def _source(self, over: Per, value: Value) -> Operand | int | None:
        """Where a pass finds `value`, unless it computes it."""
        if value.op == "call":
            return self._stacks[value]
        if value.per == Per.ELEMENT or value.on_host:
            return self._on_host.get(value)
        if value.per == Per.TENSOR and value.op != "small_state":
            if value not in self._columns and not _is_given(value):
                self._for_ledger[self._column_for(value)] = value
            return self._column_for(value)
        if value.op in ("sum", "small_state") and not (over == Per.ELEMENT and value.per == Per.MATRIX):
            name = value.detail if value.op == "small_state" else self._sums[value]
            return Operand(name, self._real, seen_from(over, value.per))
        return self._computed_once(value) if over == Per.ELEMENT else None

    def _computed_once(self, value: Value) -> Operand:
        """A value per row, column or matrix gets a pass of its own, so that each element need not compute it."""
        if value not in self._inputs:
            per = seen_from(Per.ELEMENT, value.per)
            operand = self._inputs[value] = Operand(self._new_scratch(per), self._real, per)
            self._add_pass(per, {operand._replace(per=Per.ELEMENT): spread(as_float(value))}, {})
        return self._inputs[value]

    def _new_scratch(self, per: Per) -> str:
        name = f"scratch {len(self._scratch)}"
        self._scratch[name] = per
        return name

    def _column_for(self, value: Value) -> int:
        if value not in self._columns:
            self._columns[value], self._width = self._width, self._width + 1
        return self._columns[value]

    def _place_for(self, result: Value) -> int | str:
        if result.per == Per.TENSOR:
            return self._column_for(result)
        self._sums[result] = self._new_scratch(result.per)
        return self._sums[result]

    def _stack_for(self, call: Value) -> Operand:
        self._stacks[call] = Operand(f"stack {len(self._stacks)}", call.detail.dtype or self._real)
        return self._stacks[call]

    def _rounded(self, value: Value, dtype: torch.dtype) -> Value:
        return spread(value) if dtype == self._real else rounding.nearest(spread(value), dtype)


def _is_given(value: Value) -> bool:
    """Whether a value per tensor reaches the ledger neither from coefficients nor through a ledger pass."""
    return value.op in ("sum", "pooled", "of_shape")
