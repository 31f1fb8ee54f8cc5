"""The numbers that a rule keeps in its groups, such as Prodigy's `d`.

The host computes their new values once it knows that the step went ahead, and has the sums that they depend on. On a
GPU that is when the next step begins.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.ledger import Ledger, Reading
from ..compiler.coefficients import all_coefficients, signature_of
from ..compiler.program import Program, evaluate
from ..compiler.stages import compile_program
from ..rules.rule import Group


@dataclass
class Keeper:
    groups: Sequence[Any]
    settings: Sequence[Group]  # as the step has read them
    program: Program  # of one of its jobs
    row: int  # one of that job's, in the ledger
    step: int
    _reading: Reading | None = None

    def start_reading(self, ledger: Ledger) -> None:
        self._reading = ledger.start_reading() if self.program.pools else None

    @property
    def needs_waiting(self) -> bool:
        return self._reading is not None and self._reading.needs_waiting

    def wait_and_store(self) -> None:
        rule = self.program.variant.rule
        sums = [self._reading.wait()[self.row, pool.into] for pool in self.program.pools] if self._reading else []
        first = self._new_values(self.settings[0], sums)
        for group, settings in zip(self.groups, self.settings):
            own = self._new_values(settings, sums) if rule.per_group and settings is not self.settings[0] else first
            group.update({name: (first if name in rule.once else own)[name] for name in own})

    def _new_values(self, settings: Group, sums: Sequence[float]) -> dict[str, float]:
        variant = self.program.variant
        coefficients = all_coefficients(variant.rule, settings, self.step)
        program = compile_program(variant._replace(signature=signature_of(coefficients)))
        numbers = np.fromiter(coefficients.values(), np.float64)
        pooled = {pool.value: total for pool, total in zip(program.pools, sums)}
        with np.errstate(all="ignore"):
            new = {name: float(evaluate(value, numbers, pooled)) for name, value in program.kept.items()}
        return {
            name: int(value) if _is_a_count(variant.rule.kept[name], value) else value for name, value in new.items()
        }


def _is_a_count(start: object, value: float) -> bool:
    return type(start) is int and value.is_integer()
