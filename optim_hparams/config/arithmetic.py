"""The arithmetic that a reference may hold. Python parses it, and only what is listed here is computed, in float64."""

from __future__ import annotations

import ast
import math
import operator
import re
import warnings
from collections.abc import Callable

from .._errors import brief

_LONGEST = 400  # characters, which also bounds the nesting
_ALLOWED = "It may hold numbers, keys, + - * / // **, brackets, sqrt, min and max"

_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Pow: operator.pow, ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "min": lambda first, *others: min((first, *others)),
    "max": lambda first, *others: max((first, *others)),
}


class ExpressionError(Exception):
    """Its text goes on from the expression's."""


def is_arithmetic(text: str) -> bool:
    """As against a mere key."""
    return re.search(r"[-+*/()%^]|^\.?\d[\d._e]*$", text) is not None


def compute(text: str, value_of: Callable[[str], float]) -> int | float:
    """`value_of` is given each dotted key. A whole result is an int."""
    if len(text) > _LONGEST:
        raise ExpressionError(f"is longer than the limit of {_LONGEST} characters")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(" ".join(text.split()), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ExpressionError(f"cannot be parsed. {_ALLOWED}") from None
    try:
        result = _value(tree.body, value_of)
    except RecursionError:
        raise ExpressionError("is nested too deeply") from None
    except ZeroDivisionError:
        raise ExpressionError("divides by zero") from None
    except OverflowError:
        raise ExpressionError("is too large") from None
    is_whole = math.isclose(result, round(result), rel_tol=4e-16)  # 0.07 * 100 is one bit above 7
    return round(result) if is_whole and abs(result) <= 2**53 else result


def _value(node: ast.expr, value_of: Callable[[str], float]) -> float:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            result = float(number)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_value(left, value_of), _value(right, value_of))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_value(operand, value_of))
        case ast.Call(ast.Name(name), [_, *others] as given, []) if name in _FUNCTIONS and (
            name != "sqrt" or not others
        ):
            result = _FUNCTIONS[name](*(_value(own, value_of) for own in given))
        case _:
            result = value_of(_key(node))
    if isinstance(result, complex) or math.isnan(result):
        raise ExpressionError(f"is not a real number, at {brief(ast.unparse(node))}")
    if math.isinf(result):
        raise OverflowError
    return result


def _key(node: ast.expr) -> str:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name):
            return f"{_key(owner)}.{name}"
        case ast.Subscript(owner, ast.Constant(value=int() as index)):
            return f"{_key(owner)}.{index}"
    raise ExpressionError(f"holds {brief(ast.unparse(node))}. {_ALLOWED}")
