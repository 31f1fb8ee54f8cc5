"""The columns of the ledger, which is a table of float64 numbers with a row for each of an optimizer's parameters.

Everything that is one number for a tensor passes through it. These columns come first, and a program's own follow.
"""

# What the step decides.
PROCEED = 0  # a pass leaves a tensor alone if this is 0
GRADIENT_SCALE = 1  # the sign, times any clip factor, over any loss scale
NORM = 2  # of this gradient
GRAD_NORM = 3  # of all that are clipped
DECIDED = slice(PROCEED, GRAD_NORM + 1)

# Sums of squares.
SQUARES = 4  # of the gradient
SCALED_SQUARES = 5  # of a float64 gradient times `OVERFLOW_SCALE`
MEASURED = slice(SQUARES, SCALED_SQUARES + 1)
WEIGHT_SQUARES = 6
CHANGE_SQUARES = 7
RECORDED = slice(WEIGHT_SQUARES, CHANGE_SQUARES + 1)

# What the step is asked to do.
IS_CLIPPED = 8
THRESHOLD = 9
VALUE_LIMIT = 10
SPIKE_LIMIT = 11
LOSS_SCALE = 12
FOUND_INF = 13
IS_COUNTED = 14  # in the global norm

# From here on, the host computes the numbers from a group's settings and the step count.
SEED = 15
SIGN = 16
FIRST_FREE = 17

# Squares of float64 gradients can overflow, so their sum is also taken at this scale.
OVERFLOW_SCALE = 2.0**-600
