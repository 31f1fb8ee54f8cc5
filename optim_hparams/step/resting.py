"""The job for parameters without a gradient, whose weight averages must advance all the same."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import AddressesOf, as_one_row
from ..backends.choice import choose_backend
from ..backends.ledger import Ledger
from ..backends.memory import is_dense, is_plain
from ..compiler import averaging
from ..compiler.columns import FIRST_FREE
from ..compiler.program import PARAM, Pass, Variant
from ..compiler.rounding import COMPENSATION
from ..compiler.stages import resting_pass
from ..compiler.trace import state_layouts
from ..params.coded_state import as_stored
from ..params.operands import check_parameter, has_values, local
from ..params.pinned import Pinned
from ..params.state import holds, missing_state, store, wanted_on_host
from ..rules.rule import Group
from .binding import Binding
from .jobs import Inputs, Job
from .policy import Policy


class RestingKey(NamedTuple):
    """All that a plan assumes of one job."""

    binding: Binding
    kernel_pass: Pass
    device: torch.device
    obstacle: str | None
    is_offloaded: bool
    members: tuple[tuple[int, int, int], ...] = ()  # each one's position, row and size


class Resting(NamedTuple):
    shares: list[float]
    tensors: dict[str, list[Tensor]]


def find_resting(binding: Binding, places: Iterable[tuple[int, int]]) -> dict[RestingKey, Resting]:
    """`places` has each one's position and row. They are few, so they are checked in full at every step."""
    alike: dict[RestingKey, list[Any]] = defaultdict(list)
    for position, row in places:
        param, settings = binding.params[position], binding.settings[binding.group_numbers[position]]
        coefficients, state = averaging.coefficients(settings), binding.state.get(param, {})
        if coefficients[averaging.SWITCH] and holds(state, averaging.AVERAGE) and has_values(param):
            with binding.blaming(param):
                kernel_pass, operands = _checked(binding, param, settings)
            weight = operands[PARAM]
            suits_a_kernel = all(map(is_plain, operands.values())) and is_dense(weight) and not weight.is_neg()
            obstacle = None if suits_a_kernel else "it is no plain tensor without gaps"
            key = RestingKey(binding, kernel_pass, weight.device, obstacle, settings["storage"].offloads(param))
            alike[key].append(((position, row, weight.numel()), coefficients[averaging.SHARE], operands))
    found = {}
    for key, entries in alike.items():
        members, shares, of_each = zip(*entries)
        tensors = {name: [each[name] for each in of_each] for name in of_each[0]}
        found[key._replace(members=members)] = Resting(list(shares), tensors)
    return found


def _checked(binding: Binding, param: Tensor, settings: Group) -> tuple[Pass, dict[str, Tensor]]:
    check_parameter(param)
    weight, state = local(param), as_stored(binding.state[param])
    variant = Variant(binding.method.rule, (), weight.dtype, state_dtype=settings["storage"].dtype_for(param))
    is_compensated = settings["storage"].rounding == "kahan" and holds(state, COMPENSATION)
    names = (averaging.AVERAGE, COMPENSATION) if is_compensated else (averaging.AVERAGE,)
    layouts = {name: layout for name, layout in state_layouts(variant).items() if name in names}
    pinned = Pinned(wanted_on_host(layouts, param, state, settings))
    store(missing_state(layouts, param, state, settings, pinned), param, binding.state)  # should they have to move
    state = as_stored(binding.state[param])
    kernel_pass = resting_pass(weight.dtype, variant.real, variant.state_dtype if is_compensated else None)
    return kernel_pass, {name: weight if name == PARAM else local(state[name]) for name, *_ in kernel_pass.operands}


class RestingJob(Job):
    width = FIRST_FREE + 1

    def __init__(self, key: RestingKey) -> None:
        self._key, self.device = key, key.device
        self._positions, self._ledger_rows, _ = np.array(key.members).T
        self.rows = self._ledger_rows[:0]  # they count in no norm and no record

    def take(self, inputs: Inputs) -> bool:
        self._shares, self._tensors = inputs.resting[self._key]
        return True

    def choose_backend(self, policy: Policy) -> None:
        binding, kernel_pass, device, obstacle, *_ = self._key
        with binding.blaming(binding.params[self._positions[0]]):
            self.backend = choose_backend(binding.method.backend, [kernel_pass, *policy.decisions], device, obstacle)

    def prepare(self, ledger: Ledger, policy: Policy) -> None:
        batch = as_one_row(self._tensors[PARAM])._replace(ledger_rows=self._ledger_rows, one_at_a_time=True)
        self.ledger, self._launch = ledger, self.backend.prepare(self._key.kernel_pass, batch, ledger)

    def fill(self, policy: Policy, borrowed: Mapping[torch.device, Tensor]) -> None:
        self.ledger.numbers[self._ledger_rows, FIRST_FREE] = self._shares
        self._launch.locate(AddressesOf(self._tensors))

    def run(self) -> None:
        self._launch.run(self._tensors)
        if self._key.is_offloaded:
            self._key.binding.in_flight.hold(self._tensors, self.device)

    def release(self) -> None:
        self._tensors = {}
