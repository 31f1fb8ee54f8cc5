"""Symbolic numbers. Running a rule on them records its arithmetic, which each back end then compiles."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any, Literal, NoReturn

Kind = Literal["float", "int", "bool"]

_SUPPORTED = (
    "+ - * /, ** with a small whole power, comparisons, abs, "
    "and sqrt, sign, maximum, minimum, where, total, mean, norm and on_matrices from optim_hparams.rules"
)
_LARGEST_POWER = 8


class Per(enum.IntEnum):
    """What a value has one number for.

    A tensor is seen as a stack of matrices, which are its last two dimensions. Each member has a bit for every axis
    that the value varies along, so `|` gives the result of combining two values.
    """

    TENSOR = 0b000
    MATRIX = 0b100
    ROW = 0b110
    COLUMN = 0b101
    ELEMENT = 0b111

    def varies_along(self, dim: int, ndim: int) -> bool:
        """Whether the value changes along dimension `dim` of a tensor with `ndim` dimensions."""
        return bool(self >> min(ndim - 1 - dim, 2) & 1)


class UnsupportedOperationError(TypeError):
    """A rule used an operation that the kernels lack."""


def _refuse(operation: str) -> NoReturn:
    raise UnsupportedOperationError(f"the kernels have no {operation}. A rule may use {_SUPPORTED}")


def _refused(operation: str) -> Callable[..., Any]:
    return lambda *_: _refuse(operation)


def _arithmetic(op: str, reflected: bool = False) -> Callable[[Value, Value | float], Value]:
    return lambda self, other: apply(op, other, self) if reflected else apply(op, self, other)


def _comparison(op: str) -> Callable[[Value, object], Any]:
    return lambda self, other: Value(op, (as_float(self), as_float(other)), "bool")


class Value:
    """A number inside a rule: one element of a tensor, a coefficient, or the result of a reduction.

    Attributes:
        op: The operation that gives it, from `args` and `detail`.
        per: What it has one number for; by default whatever its arguments have.
        on_host: Whether it depends on coefficients alone, so that the host computes it, in float64.
    """

    __slots__ = ("args", "detail", "kind", "on_host", "op", "per")

    def __init__(
        self, op: str, args: tuple[Value, ...] = (), kind: Kind = "float", detail: Any = None, per: Per | None = None
    ) -> None:
        self.op, self.args, self.kind, self.detail = op, args, kind, detail
        self.per: Per = Per(functools.reduce(operator.or_, (arg.per for arg in args), 0)) if per is None else per
        self.on_host: bool = per is None and all(arg.on_host for arg in args)

    __hash__ = object.__hash__  # by identity, since == builds a comparison

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_comparison, ("eq", "ne"))

    __bool__ = _refused("`if`, `and`, `or`, `max` or `min` on a number (branch on a bool coefficient, or use where)")
    __float__ = __int__ = __index__ = _refused("functions of the math module")
    __floordiv__ = __rfloordiv__ = _refused("//")
    __mod__ = __rmod__ = _refused("%")
    __matmul__ = _refused("@")
    __and__ = __or__ = __invert__ = _refused("&, | or ~ (nest where instead)")
    __rpow__ = _refused("power with a variable exponent")
    __getitem__ = _refused("indexing")
    __round__ = _refused("round")

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __pow__(self, power: float) -> Value:
        if isinstance(power, Value) or power not in (0.5, *range(1, _LARGEST_POWER + 1)):
            _refuse(f"power other than 0.5 and 1 to {_LARGEST_POWER}")
        if power == 0.5:
            return sqrt(self)
        return self if power == 1 else self ** (power - 1) * self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f"tensor method .{name}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse(f"torch.{function.__name__}")

    def __array_ufunc__(self, function: Any, *_: Any, **__: Any) -> NoReturn:
        _refuse(f"numpy.{function.__name__}")


def as_float(operand: object) -> Value:
    if isinstance(operand, Value):
        return where(operand, 1.0, 0.0) if operand.kind == "bool" else operand
    if not isinstance(operand, int | float):
        _refuse(f"operand of type {type(operand).__name__}")
    return Value("constant", detail=float(operand))


def apply(op: str, *operands: Value | float) -> Value:
    return Value(op, tuple(map(as_float, operands)))


def sqrt(x: Value | float) -> Value:
    """The square root, correctly rounded."""
    return apply("sqrt", x)


def sign(x: Value | float) -> Value:
    """-1, 0 or 1; 0 for NaN, as in torch."""
    return apply("sign", x)


def maximum(x: Value | float, y: Value | float) -> Value:
    """The larger of the two; NaN if either is."""
    return apply("maximum", x, y)


def minimum(x: Value | float, y: Value | float) -> Value:
    """The smaller of the two; NaN if either is."""
    return apply("minimum", x, y)


def where(condition: Value | bool, x: Value | float, y: Value | float) -> Value:
    """`x` where the comparison `condition` holds, else `y`."""
    if not isinstance(condition, Value):
        return as_float(x if condition else y)
    if condition.kind != "bool":
        condition = condition != 0
    return Value("where", (condition, as_float(x), as_float(y)))
