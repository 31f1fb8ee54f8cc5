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
_KEY = re.compile(r"(?<![\w.])\.*[^\W\d](?:\w|[.-]\w|\[\w+\])*")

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
    """An expression is wrong. The message completes a sentence that begins with the expression."""


def is_arithmetic(text: str) -> bool:
    """Whether a reference holds arithmetic, and not just a key."""
    return re.search(r"[-+*/()%^]|^\.?\d[\d._e]*$", text) is not None


def compute(text: str, value_of: Callable[[str], float], is_key: Callable[[str], bool]) -> int | float:
    """`value_of` is given each key. `is_key` tells a hyphen in a key from a minus. A whole result is an int."""
    if len(text) > _LONGEST:
        raise ExpressionError(f"is longer than the limit of {_LONGEST} characters")
    try:
        tree = _parse(" ".join(text.split()), is_key)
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


def _parse(text: str, is_key: Callable[[str], bool]) -> ast.Expression:
    """Keys such as `lambda` and `stages.0` are no Python, so the parser sees a plain name in the place of each."""
    keys: list[str] = []

    def plain_names(match: re.Match[str]) -> str:
        parts = match[0].split("-")
        length = next((n for n in range(len(parts), 1, -1) if is_key("-".join(parts[:n]))), 1)
        keys.append("-".join(parts[:length]))
        return f"_{len(keys) - 1}" + _KEY.sub(plain_names, match[0][len(keys[-1]) :])

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(_KEY.sub(plain_names, text), mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = keys[int(node.id[1:])]
    return tree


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
            result = _FUNCTIONS[name](*(_value(argument, value_of) for argument in given))
        case ast.Name(key):
            result = value_of(key)
        case _:
            raise ExpressionError(f"holds {brief(ast.unparse(node))}. {_ALLOWED}")
    if isinstance(result, complex) or math.isnan(result):
        raise ExpressionError(f"is not a real number, at {brief(ast.unparse(node))}")
    if math.isinf(result):
        raise OverflowError
    return result
