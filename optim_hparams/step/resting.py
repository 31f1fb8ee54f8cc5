"""The job for parameters without a gradient, whose weight averages must advance all the same."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import AddressesOf, Backend, Launch, as_one_row
from ..backends.choice import choose_backend
from ..backends.ledger import Ledger
from ..backends.memory import is_dense, is_plain
from ..compiler import averaging
from ..compiler.columns import FIRST_OWN
from ..compiler.program import PARAM, Pass, Tally, Variant
from ..compiler.rounding import COMPENSATION
from ..compiler.stages import resting_pass
from ..compiler.trace import state_layouts
from ..params.operands import check_parameter, has_values, local
from ..params.pinned import InFlight, Pinned
from ..params.state import holds, missing_state, store, wanted_on_host
from ..rules.rule import Group
from .binding import Binding
from .jobs import Job, Policy


class _Member(NamedTuple):
    slot: int
    share: float
    operands: dict[str, Tensor]


class RestingJob(Job):
    width = FIRST_OWN + 1

    def __init__(self, walk: Pass, backend: Backend, members: Sequence[_Member], in_flight: InFlight | None) -> None:
        self._walk, self._members, self._in_flight = walk, members, in_flight
        self._tensors = {own.name: [member.operands[own.name] for member in members] for own in walk.operands}
        self._batch = as_one_row(self._tensors[PARAM])._replace(slots=np.array([own.slot for own in members]))
        self.backend, self.backend_name, self.device = backend, backend.name, self._batch.device
        self.params, self.slots = [], self._batch.slots[:0]  # they count in no norm and no record
        self.key = walk, backend, self.device, self._batch.slots.tobytes(), self._batch.shapes.tobytes()

    def prepare(self, ledger: Ledger, policy: Policy) -> Launch:
        return self.backend.prepare(self._walk, self._batch._replace(one_at_a_time=True), ledger)

    def fill(self, prepared: Launch, ledger: Ledger, policy: Policy, borrowed: Mapping[torch.device, Tensor]) -> None:
        self._launch = prepared
        ledger.numbers[self._batch.slots, FIRST_OWN] = [own.share for own in self._members]
        prepared.locate(AddressesOf(self._tensors))

    def measure(self) -> None:
        """There is no gradient."""

    def local_weights(self) -> list[Tensor]:
        return []

    def runs(self) -> Sequence[Iterator[None]]:
        return [self._run()]

    def _run(self) -> Iterator[None]:
        self._launch.run(self._tensors)
        if self._in_flight is not None:
            self._in_flight.hold(self._tensors, self.device)
        yield None


def resting_jobs(
    binding: Binding,
    resting: Iterable[tuple[int, int]],
    settings: Sequence[Group],
    state: Mapping[Tensor, dict[str, Any]],
    other_kernels: Sequence[Tally],
    in_flight: InFlight,
) -> list[RestingJob]:
    """`resting` has each one's position and slot. They are few, so they are checked in full at every step."""
    alike: dict[tuple[Pass, Backend, torch.device, bool], list[_Member]] = defaultdict(list)
    for position, slot in resting:
        param, own = binding.everyone.params[position], settings[binding.everyone.groups[position]]
        coefficients = averaging.coefficients(own)
        if coefficients[averaging.SWITCH] and holds(state.get(param, {}), averaging.AVERAGE) and has_values(param):
            with binding.blaming(param):
                walk, operands = _checked(binding, param, state[param], own)
                weight = operands[PARAM]
                is_walkable = all(map(is_plain, operands.values())) and is_dense(weight) and not weight.is_neg()
                obstacle = None if is_walkable else "it is no plain tensor without gaps"
                backend = choose_backend(binding.method.backend, [walk, *other_kernels], weight.device, obstacle)
            kind = walk, backend, weight.device, own["storage"].offloads(param)
            alike[kind].append(_Member(slot, coefficients[averaging.SHARE], operands))
    return [
        RestingJob(walk, backend, members, in_flight if is_offloaded else None)
        for (walk, backend, _, is_offloaded), members in alike.items()
    ]


def _checked(binding: Binding, param: Tensor, state: dict[str, Any], settings: Group) -> tuple[Pass, dict[str, Tensor]]:
    check_parameter(param)
    weight = local(param)
    variant = Variant(binding.method.rule, (), weight.dtype, state_dtype=settings["storage"].dtype_for(param))
    is_compensated = settings["storage"].rounding == "kahan" and holds(state, COMPENSATION)
    names = (averaging.AVERAGE, COMPENSATION) if is_compensated else (averaging.AVERAGE,)
    layouts = {name: layout for name, layout in state_layouts(variant).items() if name in names}
    pinned = Pinned(wanted_on_host(layouts, param, state, settings))
    store(missing_state(layouts, param, state, settings, pinned), state)  # the same values, should they have to move
    walk = resting_pass(weight.dtype, variant.real, variant.state_dtype if is_compensated else None)
    return walk, {own.name: weight if own.name == PARAM else local(state[own.name]) for own in walk.operands}
