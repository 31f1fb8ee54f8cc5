"""Each tensor's row of numbers for this step, computed once for all tensors of one group and step count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backends.batch import Numbers, beside, library_of, upload
from ..compiler.coefficients import all_coefficients, signature_of
from ..compiler.program import SEED, Program
from .jobs import Doubt
from .roster import Roster


class PendingNumbers(NamedTuple):
    """While the previous step is in doubt, so are the step counts. The device then chooses between two sets of rows."""

    rows: np.ndarray
    rows_if_skipped: np.ndarray | None = None
    skipped: Numbers | None = None

    def placed(self, device: Any) -> Numbers:
        """On `device`, or on the host if that is None."""
        rows = self.rows if device is None else upload(self.rows, device)
        if self.rows_if_skipped is None:
            return rows
        return library_of(rows).where(beside(self.skipped, rows), beside(self.rows_if_skipped, rows), rows)


def numbers_for(
    program: Program, roster: Roster, settings: Sequence[dict[str, Any]], doubt: Doubt | None
) -> PendingNumbers | None:
    """None if `program` no longer fits the settings and the step counts."""
    counts = roster.step_counts.read()
    rows = _rows(program, roster, settings, counts)
    if doubt is None:
        return None if rows is None else PendingNumbers(rows)
    was_counted = np.fromiter(map(doubt.counted.__contains__, map(id, roster.counts)), bool)
    rows_if_skipped = _rows(program, roster, settings, counts - was_counted)
    if rows is None or rows_if_skipped is None:  # a switch may depend on the count, so the host must know
        doubt.resolve()
        return numbers_for(program, roster, settings, None)
    return PendingNumbers(rows, rows_if_skipped, doubt.skipped)


def _rows(
    program: Program, roster: Roster, settings: Sequence[dict[str, Any]], counts: np.ndarray
) -> np.ndarray | None:
    keys = np.floor(counts) * len(settings) + roster.groups
    cohorts = sorted(set(keys.tolist()))
    coefficients = []
    for cohort in cohorts:
        if not 0 <= cohort < np.inf:
            return None
        count, group = divmod(int(cohort), len(settings))
        own = all_coefficients(program.variant.rule, settings[group], count + 1)
        if signature_of(own) != program.variant.signature:
            return None
        coefficients.append(list(own.values()))
    rows = program.numbers(coefficients)[np.array(cohorts).searchsorted(keys)]
    if program.is_stochastic:
        seeds = np.array([group["rounding_seed"] for group in settings], np.uint64)[roster.groups]
        rows[:, SEED] = _mix(seeds, roster.positions.astype(np.uint64), counts.astype(np.uint64))
    return rows


def _mix(seeds: np.ndarray, positions: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """32 bits for each tensor, which are the same on every replica."""
    for part in (np.uint64(1), positions, counts, np.uint64(1)):
        seeds = (seeds + part) * np.uint64(0x9E3779B97F4A7C15)
        seeds ^= seeds >> np.uint64(29)
    return seeds >> np.uint64(32)
