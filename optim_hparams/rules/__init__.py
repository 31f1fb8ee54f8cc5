"""The mathematics: one file per update rule, and the operations that a rule may use."""

from .rule import Rule
from .value import UnsupportedOperationError, Value, maximum, minimum, sign, sqrt, where

__all__ = ["Rule", "UnsupportedOperationError", "Value", "maximum", "minimum", "sign", "sqrt", "where"]
