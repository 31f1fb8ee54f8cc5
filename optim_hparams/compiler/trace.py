"""Running a rule once on symbolic values, with the pieces around it in their order."""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ..rules.reductions import read_per, total
from ..rules.rule import State
from ..rules.value import Per, UnsupportedOperationError, Value, as_float
from . import averaging, cautious, clipping, decay, rounding, storage
from .coefficients import kept_name
from .host import NUMPY_OPS
from .program import GRAD, HALF_DTYPES, PARAM, Operand, StateLayout, Variant, load, spread


class Trace(NamedTuple):
    """What one update computes, as symbolic values."""

    states: dict[str, StateLayout]
    stores: dict[Operand, Value]
    small_stores: dict[str, Value]
    kept: dict[str, Value]  # the new values of `Rule.kept`
    recorded: tuple[Value, ...]
    gradient_sign: Value
    asked: set[str]  # what the rule asked about the parameter: `ndim`, `matrix_dtype`


class _Weight(Value):
    """What a rule sees as `param`."""

    def __init__(self, value: Value, variant: Variant) -> None:
        super().__init__(value.op, value.args, detail=value.detail, per=Per.ELEMENT)
        self.dtype, self.asked, self._variant = variant.param_dtype, set[str](), variant

    @property
    def ndim(self) -> int | None:
        self.asked.add("ndim")
        return self._variant.ndim

    @property
    def matrix_dtype(self) -> torch.dtype | None:
        self.asked.add("matrix_dtype")
        return self._variant.matrix_dtype


class _States:
    """What a rule sees as `state`. It notes which states are used, and the latest value of each."""

    def __init__(self, layouts: dict[str, StateLayout], kept: dict[str, Value]) -> None:
        vars(self).update(_layouts=layouts, _kept=kept, _values={}, _assigned=set())

    def _layout(self, name: str) -> StateLayout:
        if name not in self._layouts:
            raise AttributeError(f"the rule uses state.{name}, but its states are {list(self._layouts)}")
        return self._layouts[name]

    def __getattr__(self, name: str) -> Any:
        if name in self._kept:
            return self._kept[name]
        if name not in self._values:
            self._values[name] = _saved_value(name, self._layout(name))
        return self._values[name]

    def __setattr__(self, name: str, value: Value | float) -> None:
        self._assigned.add(name)
        if name in self._kept:
            if not _is_the_same_for_all(value := as_float(value)):
                raise UnsupportedOperationError(
                    f'state.{name} can be made only of coefficients and sums per="optimizer"'
                )
            self._kept[name] = value
            return
        per, value = self._layout(name).per, as_float(value)
        if per is None:
            raise UnsupportedOperationError(f"state.{name} has its own shape, so only on_matrices can change it")
        if value.per & ~per:
            given = value.per.name.lower()
            raise UnsupportedOperationError(f"state.{name} is per {per.name.lower()}, but is set per {given}")
        self._values[name] = value


def _is_the_same_for_all(value: Value) -> bool:
    if value.on_host or value.op == "pooled":
        return True
    return value.op in NUMPY_OPS and all(map(_is_the_same_for_all, value.args))


def _saved_value(name: str, layout: StateLayout) -> Value:
    if layout.per == Per.ELEMENT:
        return storage.read(name, layout.dtype)
    if layout.per is None:
        return Value("own_shape", detail=name, per=Per.TENSOR)
    held = Value("small_state", detail=name, per=layout.per)
    # Values per tensor are kept in the ledger. A sum, here of one number, is how a pass brings them there.
    return Value("sum", (held,), per=Per.TENSOR) if layout.per == Per.TENSOR else held


def state_layouts(variant: Variant) -> dict[str, StateLayout]:
    """Every state that the variant could use: the rule's own, then those of rounding and averaging."""
    layouts = {}
    for name, declared in variant.rule.states.items():
        state = declared if isinstance(declared, State) else State(declared)
        per = None if state.shape else read_per(state.per)
        dtype = variant.state_dtype if per == Per.ELEMENT and not state.exact else variant.real
        if dtype == torch.uint8 and (state.bf16_with, True) in variant.signature:
            dtype = torch.bfloat16
        layouts[name] = StateLayout(state.start, dtype, per, state.keepdim, state.shape)
    layouts.setdefault(rounding.COMPENSATION, StateLayout(0.0, variant.state_dtype))
    layouts.setdefault(averaging.AVERAGE, averaging.layout(variant.real))
    return layouts


def trace(variant: Variant) -> Trace:
    c: dict[str, Any] = {
        name: Value("coefficient", detail=column) if switch is None else switch
        for column, (name, switch) in enumerate(variant.signature)
    }
    layouts = state_layouts(variant)
    state = _States(layouts, {name: c[kept_name(name)] for name in variant.rule.kept})
    is_half, param = variant.param_dtype in HALF_DTYPES, Operand(PARAM, variant.param_dtype)
    compensates = is_half and variant.rounding == "kahan"
    reserved = {"step": True, rounding.COMPENSATION: compensates, averaging.AVERAGE: c[averaging.SWITCH]}
    for name, is_taken in reserved.items():
        if is_taken and name in variant.rule.states:
            raise ValueError(
                f"the optimizer keeps a state called {name!r} itself: rename that of rule {variant.rule.name!r}"
            )

    old = load(param)
    weight = _Weight(old + getattr(state, rounding.COMPENSATION) if compensates else old, variant)
    grad = clipping.clipped(load(Operand(GRAD, variant.grad_dtype)), variant.clips_values)
    exact = new = _new_weight(variant, weight, grad, state, c)

    # The streams of random bits go to the rule's states, then to the weight or its compensation, then to the average.
    streams = {name: stream for stream, name in enumerate(n for n in variant.rule.states if n in state._values)}
    weight_stream = len(streams)
    streams = {rounding.COMPENSATION: weight_stream, averaging.AVERAGE: weight_stream + 1, **streams}
    if is_half and variant.rounding == "stochastic":
        new = rounding.stochastic(exact, variant.param_dtype, weight_stream)
    elif is_half:
        new = rounding.nearest(exact, variant.param_dtype)
    if compensates:
        setattr(state, rounding.COMPENSATION, rounding.remainder(exact, new))
    kept = exact if compensates else new
    if c[averaging.SWITCH]:
        average = averaging.updated(getattr(state, averaging.AVERAGE), kept, c[averaging.SHARE])
        setattr(state, averaging.AVERAGE, average)

    used = {name: layout for name, layout in layouts.items() if name in state._values}
    stores: dict[Operand, Value] = {}
    for name, layout in used.items():
        if layout.per == Per.ELEMENT and name in state._assigned:
            stores |= storage.written(name, layout.dtype, spread(state._values[name]), streams[name])
    small = {name: state._values[name] for name, layout in used.items() if layout.per not in (None, Per.ELEMENT)}
    recorded = tuple(total(x * x) for x in (weight, kept - weight)) if variant.records else ()
    numbers = {name: value for name, value in state._kept.items() if name in state._assigned}
    return Trace(used, {**stores, param: new}, small, numbers, recorded, as_float(c[clipping.SIGN]), weight.asked)


def _new_weight(variant: Variant, weight: Value, grad: Value, state: _States, c: Mapping[str, Any]) -> Value:
    """The rule, with weight decay and the cautious add-ons around it."""
    rule, placed = variant.rule, []
    if not rule.places_decay:
        grad = decay.penalised(grad, weight, c)

    def with_decay(direction: Value, rate: Value | float) -> Value:
        if not rule.places_decay:
            raise TypeError(f"rule {rule.name!r} uses c.with_decay, so it needs places_decay=True")
        placed.append(direction)
        decayed = Value("where", (as_float(rate) != 0, rate * weight, as_float(0.0)))
        return cautious.update(direction, grad, c) + cautious.decay(decayed, 0.0, direction, weight, c)

    shrunk = weight if rule.places_decay else decay.shrunk(weight, c)
    namespace = SimpleNamespace(**{"with_decay": with_decay, **c})
    formula: Any = rule.update or rule.direction
    result = formula(shrunk if rule.update else weight, grad, state, namespace)
    if not isinstance(result, Value) or result.per != Per.ELEMENT:
        wanted = "update must return the new parameter" if rule.update else "direction must return a value per element"
        raise TypeError(f"rule {rule.name!r}: {wanted}, computed from `param` or `grad`")
    result = as_float(result)

    if placed:
        return weight - result
    if rule.places_decay and c[cautious.DECAY]:
        raise ValueError(f"cautious_decay cannot reach the decay of rule {rule.name!r}, which lacks c.with_decay")
    if rule.update and not (c[cautious.UPDATE] or c[cautious.DECAY]):
        return result
    if rule.update:  # taking the direction from the result by subtraction would lose its low bits
        result = result.args[1] if result.op == "sub" and result.args[0] is shrunk else shrunk - result
    return cautious.decay(shrunk, weight, result, weight, c) - cautious.update(result, grad, c)
