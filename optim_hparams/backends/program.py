"""A whole step for one element (clip, decay, rule, rounding), traced into straight-line code."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..rules.rule import Rule
from ..rules.value import Value, as_float, maximum, minimum, where
from . import rounding

GRAD, PARAM, FIRST_STATE = 0, 1, 2  # the order of a program's tensors
THRESHOLD = 0  # the first scalar is always the clip threshold, infinite for tensors left unclipped
COMPENSATION = "compensation"
HALF_DTYPES = (torch.bfloat16, torch.float16)


class Common(NamedTuple):
    """The coefficients that every program takes ahead of its rule's own."""

    threshold: Any
    direction: Any  # -1 to maximize
    l2: Any
    shrink: Any


class Variant(NamedTuple):
    """Everything that is fixed when a kernel is compiled."""

    rule: Rule
    coefficients: tuple[tuple[str, bool | None], ...]  # each name, with its setting if it is a switch
    param_dtype: torch.dtype
    grad_dtype: torch.dtype
    state_dtype: torch.dtype
    rounding: str = "nearest"
    clip: str | None = None  # norm, per_param or value
    skip_nonfinite: bool = False


class Instruction(NamedTuple):
    op: str
    args: tuple[int, ...] = ()  # earlier instructions
    detail: Any = None


_HOST_OPS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "abs": np.abs,
    "sqrt": np.sqrt, "sign": np.sign, "maximum": np.maximum, "minimum": np.minimum, "where": np.where,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Program:
    variant: Variant
    states: dict[str, float]  # the state tensors in use, with their starting values
    instructions: tuple[Instruction, ...]
    stores: dict[int, int]  # tensor -> instruction; values stored to 16 bits are already rounded
    formulas: tuple[Value, ...]  # how the host computes each scalar

    @property
    def dtypes(self) -> list[torch.dtype]:
        return [self.variant.grad_dtype, self.variant.param_dtype, *[self.variant.state_dtype] * len(self.states)]

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.float64 if self.variant.param_dtype == torch.float64 else torch.float32

    @functools.cached_property
    def is_stochastic(self) -> bool:
        return any(instruction.op == "seed" for instruction in self.instructions)

    @property
    def scales_gradient(self) -> bool:
        return self.variant.clip in ("norm", "per_param")

    def scalars(self, rows: Sequence[Sequence[float]]) -> np.ndarray:
        """The kernel's scalars, in float64, for each row of `Common` and rule coefficients."""
        columns = np.fromiter(chain.from_iterable(rows), np.float64).reshape(len(rows), -1).T

        def evaluate(value: Value) -> Any:
            if value._op == "coefficient":
                return columns[value._detail]
            return value._detail if value._op == "constant" else _HOST_OPS[value._op](*map(evaluate, value._args))

        table = np.empty((len(rows), len(self.formulas)))
        with np.errstate(all="ignore"):
            for column, formula in enumerate(self.formulas):
                table[:, column] = evaluate(formula)
        return table


class _State:
    """What a rule sees as `state`: it notes which tensors are touched."""

    def __init__(self, declared: dict[str, float]) -> None:
        vars(self).update(_declared=declared, _values={})

    def _require(self, name: str) -> None:
        if name not in self._declared:
            raise AttributeError(f"the rule uses state.{name}, but its states are {list(self._declared)}")

    def __getattr__(self, name: str) -> Any:
        self._require(name)
        return self._values.setdefault(name, Value("load", detail=name))

    def __setattr__(self, name: str, value: Value | float) -> None:
        self._require(name)
        self._values[name] = as_float(value)


def _trace_step(variant: Variant, state: _State) -> Value:
    """The value to store in the parameter."""
    common = Common(*(Value("coefficient", detail=column) for column in range(len(Common._fields))))
    own = {
        name: Value("coefficient", detail=column) if switch is None else switch
        for column, (name, switch) in enumerate(variant.coefficients, len(common))
    }
    param, grad = Value("load", detail=PARAM), Value("load", detail=GRAD)
    is_half = variant.param_dtype in HALF_DTYPES
    if is_half and variant.rounding == "kahan":
        param = param + getattr(state, COMPENSATION)

    if variant.clip == "value":
        grad = minimum(maximum(grad, -common.threshold), common.threshold)
    elif variant.clip is not None:
        grad = Value("clip", (grad,))
    grad = grad * common.direction
    grad = where(common.l2 != 0, grad + common.l2 * param, grad)  # 0 * param would be NaN for an infinite weight

    result = variant.rule.update(param * common.shrink, grad, state, SimpleNamespace(**own))
    if not isinstance(result, Value) or result._uniform:
        raise TypeError(f"rule {variant.rule.name!r}: update must return the new parameter, computed from `param`")
    result = as_float(result)

    if not is_half:
        return result
    if variant.rounding == "stochastic":
        return rounding.stochastic(result, variant.param_dtype, stream=len(state._values))
    stored = rounding.nearest(result, variant.param_dtype)
    if variant.rounding == "kahan":
        setattr(state, COMPENSATION, where(abs(stored) < math.inf, result - stored, 0.0))
    return stored


def _per_element(value: Value) -> Value:
    """Rounding works on bits, which the host's scalars do not have."""
    grad = Value("load", detail=GRAD)
    return where(grad == grad, value, value) if value._uniform else value


class _Flattener:
    """Numbers values in order of use. Equal ones are shared, and uniform ones become scalars."""

    def __init__(self, tensors: dict[str, int]) -> None:
        self.tensors = tensors
        self.instructions: dict[Instruction, int] = {}
        self.formulas = [Value("coefficient", detail=Common._fields.index("threshold"))]
        self.seen: dict[int, tuple[Value, int]] = {}  # holds the value, so that its id is not reused

    def add(self, instruction: Instruction) -> int:
        return self.instructions.setdefault(instruction, len(self.instructions))

    def visit(self, value: Value) -> int:
        if id(value) not in self.seen:
            self.seen[id(value)] = value, self._emit(value)
        return self.seen[id(value)][1]

    def _emit(self, value: Value) -> int:
        if value._uniform:
            self.formulas.append(value)
            scalar = self.add(Instruction("scalar", detail=len(self.formulas) - 1))
            return self.add(Instruction("truth", (scalar,))) if value._kind == "bool" else scalar
        detail = self.tensors.get(value._detail, value._detail) if value._op == "load" else value._detail
        return self.add(Instruction(value._op, tuple(map(self.visit, value._args)), detail))


@functools.cache
def build_program(variant: Variant) -> Program:
    declared = {**variant.rule.states, COMPENSATION: 0.0}
    state = _State(declared)
    new_param = _trace_step(variant, state)
    states = {name: start for name, start in declared.items() if name in state._values}
    flattener = _Flattener({name: FIRST_STATE + number for number, name in enumerate(states)})
    stores = {}
    for stream, name in enumerate(states):
        value = state._values[name]
        if variant.state_dtype == torch.bfloat16:  # rounded to nearest, a slow average would never move
            value = rounding.stochastic(_per_element(value), torch.bfloat16, stream)
        stores[FIRST_STATE + stream] = flattener.visit(value)
    stores[PARAM] = flattener.visit(new_param)
    return Program(variant, states, tuple(flattener.instructions), stores, tuple(flattener.formulas))
