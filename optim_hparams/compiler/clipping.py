"""The gradient as a rule sees it: scaled, clipped, and reversed under `maximize`."""

from __future__ import annotations

from ..rules.rule import Coefficients, Group
from ..rules.value import Value, maximum, minimum
from .columns import GRADIENT_SCALE, VALUE_LIMIT
from .program import spread, step_number

SIGN = "gradient sign"


def coefficients(settings: Group) -> Coefficients:
    return {SIGN: -1.0 if settings["maximize"] else 1.0}


def clipped(grad: Value, clips_values: bool) -> Value:
    """The scale starts as the sign. The step multiplies it by the clip factor and divides it by any loss scale."""
    grad = grad * step_number(GRADIENT_SCALE)
    if not clips_values:
        return grad
    limit = step_number(VALUE_LIMIT)
    return minimum(maximum(grad, -spread(limit)), limit)
