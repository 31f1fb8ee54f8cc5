"""The language in which an update is written."""

from .reductions import mean, norm, on_matrices, total
from .rule import Rule, State
from .value import UnsupportedOperationError, Value, maximum, minimum, sign, sqrt, where

__all__ = [
    "Rule",
    "State",
    "UnsupportedOperationError",
    "Value",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "on_matrices",
    "sign",
    "sqrt",
    "total",
    "where",
]
