"""The host's numbers for this step, computed once for all tensors of one group and step count."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..compiler.coefficients import all_coefficients, signature_of
from ..compiler.program import Signature
from ..rules.rule import Rule
from .roster import Roster


class Cohorts(NamedTuple):
    """A roster's tensors, sorted by group and step count."""

    counts: np.ndarray  # for each tensor
    of_tensor: np.ndarray  # the number of its cohort
    coefficients: list[list[float]]  # for each cohort
    signatures: list[Signature]


def cohorts_of(rule: Rule, roster: Roster, settings: Sequence[dict[str, Any]]) -> Cohorts | None:
    """None if a step count is no longer valid."""
    counts = roster.step_counts.read()
    keys = np.floor(counts) * len(settings) + roster.groups
    distinct = sorted(set(keys.tolist()))
    coefficients, signatures = [], []
    for key in distinct:
        if not 0 <= key < roster.step_counts.limit * len(settings):
            return None
        count, group = divmod(int(key), len(settings))
        own = all_coefficients(rule, settings[group], count + 1)
        coefficients.append(list(own.values()))
        signatures.append(signature_of(own))
    return Cohorts(counts, np.array(distinct).searchsorted(keys), coefficients, signatures)


def seeds_for(seeds: np.ndarray, positions: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """32 bits for each tensor, from its group's seed, its position and its step count. Replicas get the same."""
    for part in (np.uint64(1), positions.astype(np.uint64), counts.astype(np.uint64), np.uint64(1)):
        seeds = (seeds + part) * np.uint64(0x9E3779B97F4A7C15)
        seeds ^= seeds >> np.uint64(29)
    return seeds >> np.uint64(32)
