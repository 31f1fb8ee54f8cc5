"""A scheduler that is given to Accelerate's `prepare`.

Accelerate's wrapper steps a scheduler once for each process, as if the schedule counted every process's batches.
Ours counts updates. So it declines the wrapper, and does the wrapper's other job itself: standing still between them.
"""

from __future__ import annotations

import sys

PREPARED = "_is_accelerate_prepared"  # `prepare` gives back whatever has this attribute as it is


def has_several_processes() -> bool:
    state = sys.modules.get("accelerate.state")
    return state is not None and state.is_initialized() and state.PartialState().num_processes > 1


def is_accumulating() -> bool:
    return not sys.modules["accelerate.state"].GradientState().sync_gradients
