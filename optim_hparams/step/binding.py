"""Binding a parameter: checking it in full, preparing its state, and giving it a bucket and a guard.

This is slow, and happens when a parameter first has a gradient. It happens again only if `gather` finds it changed.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import matrix_shape
from ..backends.choice import BackendError
from ..backends.memory import overlapping
from ..compiler.coefficients import all_coefficients, signature_of
from ..compiler.program import HALF_DTYPES, Program, Variant
from ..compiler.stages import compile_program
from ..compiler.trace import state_layouts
from ..params.naming import describe_param
from ..params.operands import check_gradient, check_parameter, conformed, kernel_obstacle, local
from ..params.pinned import Pinned, Size
from ..params.sharding import is_dtensor
from ..params.state import missing_count, missing_state, state_keys, steps_in, unread_keys, wanted_on_host
from ..rules.rule import Group, Rule
from .guards import make_guard
from .numbers import Cohorts
from .recent import Recent
from .roster import COUNT_COLUMN, PARAM_COLUMN, Roster

# By position: the entries that a parameter's state is to get once the step is applied. None removes an entry.
NewState = dict[int, dict[str, Any]]

# By position: each parameter's gradient, or None.
Gradients = list[Any] | dict[int, Any]

_UNBOUND = -1
_SHARES_MEMORY = "it or its state shares memory with another tensor that the step writes"


class Method(NamedTuple):
    """How an optimizer wants its parameters stepped."""

    owner: str  # its name, for messages
    rule: Rule
    backend: str
    takes_sparse_gradients: bool
    shape_problem: Callable[[Group, Sequence[int]], str | None]

    def program(self, param: Tensor, grad_dtype: torch.dtype, settings: Group, steps: float) -> Program:
        weight, storage = local(param), settings["storage"]
        dtype = weight.dtype
        signature = signature_of(all_coefficients(self.rule, settings, int(steps) + 1))
        dtypes = dtype, grad_dtype, storage.dtype_for(param)
        rounding = storage.rounding_for(dtype)
        return compile_program(Variant(self.rule, signature, *dtypes, rounding, ndim=param.ndim, is_cpu=weight.is_cpu))


@dataclass(frozen=True)
class Bucket:
    """What parameters have in common if one call of a back end can take them together."""

    program: Program
    checked_for: Program  # the one that they were bound with, before any switch flipped
    state_keys: tuple[str, ...]
    device: torch.device
    obstacle: str | None  # why no kernel can take them
    is_guarded: bool  # if not, they are bound anew at every step
    is_sharded: bool
    is_offloaded: bool
    is_held: bool  # at lr_mult 0, a parameter gets its state and no update
    count_dtype: torch.dtype

    @functools.cached_property
    def eight_bit_names(self) -> list[str]:
        return [name for name, layout in self.checked_for.states.items() if layout.dtype == torch.uint8]

    def can_switch_to(self, program: Program) -> bool:
        """Whether what was checked at binding is enough for `program` too."""
        known = self.checked_for
        return (
            set(state_keys(program.states)) <= set(self.state_keys)
            and (program.variant.ndim is None or known.variant.ndim is not None)
            and (known.needs_matrix_order or not program.needs_matrix_order)
        )


class Binding:
    """What is known of each of an optimizer's parameters, by position."""

    def __init__(self, method: Method, groups: Sequence[Group], settings: Sequence[Group]) -> None:
        self.method, self.groups, self.outline = method, groups, outline_of(settings)
        params = np.fromiter((param for group in groups for param in group["params"]), object)
        numbers = np.repeat(np.arange(len(groups)), [len(group["params"]) for group in groups])
        size = len(params)
        # The count and the parameter, then codes and scales for the rule's states, the compensation and the average.
        width = 2 + 2 * (len(method.rule.states) + 2)
        sizes, key_counts = np.zeros((2, size), np.int64)
        guards, counts, placements, whole_shapes = np.empty((4, size), object)
        shapes = np.zeros((size, 3), np.int64)
        addresses, self._bytes_written = np.zeros((2, size, width), np.int64)  # the bytes from each address on
        self.everyone = Roster(
            np.arange(size),
            params,
            numbers,
            guards,
            counts,
            placements,
            shapes,
            whole_shapes,
            sizes,
            key_counts,
            addresses,
        )
        self._unread: set[Any] = set()  # the keys of the state that have been warned of
        self._buckets: dict[Bucket, int] = {}  # each with its number
        self._bucket_of = np.full(size, _UNBOUND)
        self._rosters: Recent[list[tuple[Bucket, Roster]]] = Recent()

    def rosters(self, active: np.ndarray) -> list[tuple[Bucket, Roster]]:
        """Each bucket with its parameters at the `active` positions, in an order that all ranks share."""
        bucket_of = self._bucket_of[active]

        def make() -> list[tuple[Bucket, Roster]]:
            members = {bucket: active[bucket_of == number] for bucket, number in self._buckets.items()}
            rosters = [(bucket, self.everyone.only(rows)) for bucket, rows in members.items() if len(rows)]
            for bucket, roster in rosters:
                roster.addresses = roster.addresses[:, : PARAM_COLUMN + 1 + len(bucket.state_keys)]
            return sorted(rosters, key=lambda pair: pair[1].positions[0])

        return self._rosters.get((active.tobytes(), bucket_of.tobytes()), make, len(active), len(self._bucket_of))

    def switch(self, bucket: Bucket, roster: Roster, cohorts: Cohorts) -> list[int]:
        """Give unchanged parameters the programs for their switches. The result is the positions that need no more."""
        variant = bucket.program.variant._replace(ndim=roster.params[0].ndim, is_cpu=bucket.device.type == "cpu")
        served: list[int] = []
        for number, signature in enumerate(cohorts.signatures):
            positions = roster.positions[cohorts.of_tensor == number]
            with self.blaming(self.everyone.params[positions[0]]):
                program = compile_program(variant._replace(signature=signature))
            if bucket.can_switch_to(program):
                self._place(positions, replace(bucket, program=program))
                served += positions.tolist()
        return served

    def bind(
        self, stale: np.ndarray, active: np.ndarray, grads: Gradients, settings: Sequence[Group], state: Mapping
    ) -> NewState:
        """Bind the `stale` positions, and put gradients that a back end can take into `grads`."""
        new_state, is_first, params = {}, not self._buckets, self.everyone.params
        found = [(n, settings[self.everyone.groups[n]], state.get(params[n], {})) for n in stale.tolist()]
        self._rosters = Recent()
        try:
            pinned = Pinned(size for own in found if own[1]["storage"].offload for size in self._wanted_on_host(*own))
            for position, own_settings, own_state in found:
                with self.blaming(params[position]):
                    new_state[position] = self._bind_one(position, grads, own_settings, own_state, pinned)
        except BaseException:
            self._bucket_of[stale], self._bytes_written[stale] = _UNBOUND, 0
            raise
        self._set_apart_overlaps(active)
        if is_first:
            _warn_of_idle_rounding(settings)
        return {position: entries for position, entries in new_state.items() if entries}

    def _wanted_on_host(self, position: int, settings: Group, state: Group) -> list[Size]:
        with self.blaming(param := self.everyone.params[position]):
            check_parameter(param)
            program = self.method.program(param, local(param).dtype, settings, steps_in(state, self.method.rule))
            return wanted_on_host(program.states, param, state, settings)

    def _bind_one(
        self, position: int, grads: Gradients, settings: Group, state: Group, pinned: Pinned
    ) -> dict[str, Any]:
        noted, method = self.everyone, self.method
        check_parameter(param := noted.params[position])
        if problem := method.shape_problem(settings, param.shape):
            raise ValueError(problem)
        weight, grad = local(param), conformed(grads[position], param)
        check_gradient(grad, weight, None if method.takes_sparse_gradients else method.owner)
        program = method.program(param, grad.dtype, settings, steps_in(state, method.rule))
        if param.is_complex() and (program.needs_matrix_order or program.has_small_states):
            raise ValueError("it is complex, and a rule that works on rows or matrices takes only real parameters")

        new = missing_count(method.rule, state) | missing_state(program.states, param, state, settings, pinned)
        for key in set(unread_keys(state, state_layouts(program.variant))) - self._unread:
            self._unread.add(key)
            where, own = describe_param(self.groups, param), ", ".join(program.states) or "none"
            message = f"the state of {where} holds {key!r}, which {method.owner} never reads. Its own states are: {own}"
            warnings.warn(message, stacklevel=2)
        noted.key_counts[position] = len({**state, **new}) - sum(value is None for value in new.values())
        count = new["step"] if "step" in new else state["step"]
        keys = tuple(state_keys(program.states))
        written = [weight, *(local(new.get(key, state.get(key))) for key in keys)]
        obstacle, is_held = kernel_obstacle(program, grad, written), settings.get("lr_mult") == 0
        is_guarded = obstacle is None and not param.is_complex()

        grads[position] = grad
        noted.guards[position] = make_guard([grad, *written]) if is_guarded else None
        noted.counts[position], noted.placements[position] = count, getattr(param, "placements", None)
        noted.shapes[position], noted.sizes[position] = matrix_shape(weight.shape), weight.numel()
        noted.whole_shapes[position] = tuple(param.shape if is_dtensor(param) else weight.shape)
        noted.addresses[position, COUNT_COLUMN], self._bytes_written[position] = count.data_ptr(), 0
        for column, tensor in enumerate(() if obstacle else written, PARAM_COLUMN):
            noted.addresses[position, column] = tensor.data_ptr()
            self._bytes_written[position, column] = 0 if is_held else tensor.nbytes
        flags = is_guarded, is_dtensor(param), settings["storage"].offloads(param), is_held, count.dtype
        self._place(position, Bucket(program, program, keys, weight.device, obstacle, *flags))
        return new

    def _place(self, position: int | np.ndarray, bucket: Bucket) -> None:
        self._bucket_of[position] = self._buckets.setdefault(bucket, len(self._buckets))

    def _set_apart_overlaps(self, active: np.ndarray) -> None:
        """Threads would race on tensors that share memory, so torch operations step those one after another."""

        def shared() -> np.ndarray:
            starts, lengths = self.everyone.addresses, self._bytes_written
            return np.flatnonzero(overlapping(starts.ravel(), lengths.ravel()).reshape(starts.shape).any(axis=1))

        # What is noted of an inactive parameter may be out of date. It is looked at again when it has a gradient.
        resting = np.setdiff1d(shared(), active)
        self._bucket_of[resting], self._bytes_written[resting] = _UNBOUND, 0
        for position in shared().tolist():
            old = list(self._buckets)[self._bucket_of[position]]
            self._place(position, replace(old, obstacle=_SHARES_MEMORY, is_guarded=False))

    @contextmanager
    def blaming(self, param: Tensor) -> Iterator[None]:
        """Name the parameter in what is raised inside."""
        try:
            yield
        except (ValueError, RuntimeError) as error:
            if type(error) in (ValueError, RuntimeError, BackendError):
                who = f"backend={self.method.backend!r} " if isinstance(error, BackendError) else ""
                error.args = (f"{who}cannot step {describe_param(self.groups, param)}: {error}",)
            raise


def outline_of(settings: Sequence[Group]) -> list[tuple[Any, ...]]:
    """What a binding assumes of the groups, besides which parameters they hold."""
    return [(len(group["params"]), group.get("lr_mult") == 0, group["storage"]) for group in settings]


def _warn_of_idle_rounding(settings: Sequence[Group]) -> None:
    for rounding in {group["storage"].rounding for group in settings} - {"auto", "nearest"}:
        params = (param for group in settings if group["storage"].rounding == rounding for param in group["params"])
        if not any(param.dtype in HALF_DTYPES for param in params):
            warnings.warn(f"rounding={rounding!r} has no effect: no parameter is bf16 or fp16", stacklevel=3)
