"""From the gradients' sums of squares to their norms, the clip factors and the decision to skip."""

from __future__ import annotations

import functools
import math

from ..rules.value import Per, Value, as_float, minimum, sqrt, where
from . import columns
from .columns import OVERFLOW_SCALE
from .flatten import make_ledger_pass
from .program import LedgerPass, step_number

_NORM_EPS = 1e-6  # as in torch's clip_grad_norm_


def across(x: Value) -> Value:
    """The sum of `x` over all rows of the ledger."""
    return Value("across", (x,), per=Per.TENSOR)


@functools.cache
def decision(clip: str | None, nonfinite: str) -> LedgerPass:
    is_clipped, is_counted, loss_scale = map(step_number, (columns.IS_CLIPPED, columns.IS_COUNTED, columns.LOSS_SCALE))
    plain, scaled = step_number(columns.SQUARES), step_number(columns.SCALED_SQUARES)
    scaled = where(scaled != 0, scaled, plain * OVERFLOW_SCALE * OVERFLOW_SCALE)  # only float64 ones have their own

    unscale = 1 / loss_scale
    norm = _root(plain, scaled) * unscale
    grad_norm = _root(*(across(where(is_counted, squares, 0.0)) for squares in (plain, scaled))) * unscale
    factor = unscale
    if clip in ("norm", "per_param"):
        limited = step_number(columns.THRESHOLD) / ((grad_norm if clip == "norm" else norm) + _NORM_EPS)
        factor = where(is_clipped, minimum(limited, 1.0), 1.0) * unscale

    proceed = where(grad_norm > step_number(columns.SPIKE_LIMIT), 0.0, as_float(step_number(columns.FOUND_INF) == 0))
    if nonfinite != "propagate":
        proceed = where(across(scaled) < math.inf, proceed, 0.0)
    scale = step_number(columns.SIGN) * factor
    return make_ledger_pass(
        {columns.PROCEED: proceed, columns.GRADIENT_SCALE: scale, columns.NORM: norm, columns.GRAD_NORM: grad_norm}
    )


def _root(plain: Value, scaled: Value) -> Value:
    return where(plain == math.inf, sqrt(scaled) / OVERFLOW_SCALE, sqrt(plain))
