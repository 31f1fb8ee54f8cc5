"""Binding a parameter: checking it in full, preparing its state, and giving it a bucket and a guard.

This is slow. It happens when a parameter first has a gradient, and again only if the parameter is found changed.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._torch import make_guard
from ..backends.batch import matrix_shape
from ..backends.choice import BackendError
from ..backends.devices import matrix_dtype
from ..backends.memory import overlapping
from ..compiler.coefficients import all_coefficients, signature_of
from ..compiler.program import HALF_DTYPES, Program, Variant
from ..compiler.stages import compile_program
from ..compiler.trace import state_layouts
from ..params.coded_state import as_stored
from ..params.naming import describe_param
from ..params.operands import check_gradient, check_parameter, conformed, kernel_obstacle, local
from ..params.pinned import InFlight, Pinned, Size
from ..params.sharding import is_dtensor
from ..params.state import missing_count, missing_state, state_keys, steps_in, unread_keys, wanted_on_host
from ..rules.rule import Group, Groups, Rule
from .buckets import COUNT, Bucket, BucketKey, NewState

_UNBOUND = -1
_SHARES_MEMORY = "it or its state shares memory with another tensor that the step writes"
_serials = itertools.count()


class Method(NamedTuple):
    """How an optimizer wants its parameters stepped."""

    owner: str  # its name, for messages
    rule: Rule
    backend: str
    takes_sparse_gradients: bool
    shape_problem: Callable[[Group, Sequence[int]], str | None]
    shape_settings: Sequence[str]  # those that `shape_problem` reads

    def program(self, param: Tensor, grad_dtype: torch.dtype, settings: Group, steps: float) -> Program:
        weight, storage = local(param), settings["storage"]
        signature = signature_of(all_coefficients(self.rule, settings, int(steps) + 1))
        formats = weight.dtype, grad_dtype, storage.dtype_for(param), storage.rounding_for(weight.dtype)
        return compile_program(
            Variant(self.rule, signature, *formats, ndim=param.ndim, matrix_dtype=matrix_dtype(weight.device))
        )


class Bound(NamedTuple):
    """What binding has made for one step, by the parameters' positions."""

    new_state: NewState
    grads: dict[int, Tensor]  # local, and in the parameter's order in memory


class Binding:
    """A fused optimizer as the step sees it.

    Attributes:
        params: Those of all groups. A parameter's place here is its position.
        settings: Each group's, as they have been read for this step.
        key: It changes whenever a parameter moves to another bucket.
    """

    def __init__(
        self, method: Method, groups: Groups, settings: Sequence[Group], state: Any, in_flight: InFlight
    ) -> None:
        self.method, self.groups, self.settings, self.state, self.in_flight = method, groups, settings, state, in_flight
        self.params: list[Tensor] = [param for group in groups for param in group["params"]]
        self.group_numbers = np.repeat(np.arange(len(groups)), [len(group["params"]) for group in groups])
        self._outline, self._serial = self._outline_of(settings), next(_serials)
        size = len(self.params)
        # The parameter and the count, then codes and scales for the rule's states, the compensation and the average.
        width = 2 + 2 * (len(method.rule.states) + 2)
        addresses, self._bytes_written = np.zeros((2, size, width), np.int64)  # the bytes from each address on
        self._noted = Bucket(
            key=None,  # type: ignore[arg-type]  # each of its parts gets one
            positions=np.arange(size),
            params=np.fromiter(self.params, object),
            groups=self.group_numbers,
            guards=np.empty(size, object),
            placements=np.empty(size, object),
            shapes=np.zeros((size, 3), np.int64),
            whole_shapes=np.empty(size, object),
            sizes=np.zeros(size, np.int64),
            key_counts=np.zeros(size, np.int64),
            addresses=addresses,
        )
        self._unread: set[Any] = set()  # the keys of the state that have been warned of
        self._numbers: dict[BucketKey, int] = {}
        self._bucket_of = np.full(size, _UNBOUND)
        self.key: Hashable = self._serial

    def _outline_of(self, settings: Sequence[Group]) -> list[Any]:
        """What is assumed of the groups, besides which parameters they hold."""
        outline: list[Any] = [(len(group["params"]), group.get("lr_mult") == 0, group["storage"]) for group in settings]
        for name in self.method.shape_settings:
            outline += [repr(group[name]) for group in settings]
        return outline

    def follow(self, groups: Groups, settings: Sequence[Group], state: Any) -> bool:
        """Take this step's settings and state, unless the groups have changed so much that binding must start over."""
        params = itertools.chain.from_iterable([group["params"] for group in groups])
        if self._outline_of(settings) != self._outline or not all(map(is_, params, self.params)):
            return False
        self.groups, self.settings, self.state = groups, settings, state
        return True

    @property
    def keeps_averages(self) -> bool:
        return any(group.get("ema_decay") is not None for group in self.settings)

    def sample_programs(self) -> list[Program]:
        """A program for each group, to tell beforehand what the rule needs."""
        groups = (group for group in self.settings if group["params"])
        return [self.method.program(group["params"][0], torch.float32, group, 0) for group in groups]

    def are_bound(self, positions: np.ndarray) -> bool:
        return bool((self._bucket_of[positions] != _UNBOUND).all())

    def buckets(self, positions: np.ndarray) -> list[Bucket]:
        """The buckets of the bound parameters at `positions`, in an order that all ranks share."""
        numbers = self._bucket_of[positions]
        members = {key: positions[numbers == number] for key, number in self._numbers.items()}
        buckets = [self._noted.part(rows, key) for key, rows in members.items() if len(rows)]
        return sorted(buckets, key=lambda bucket: bucket.positions[0])

    def update(self, grads: Mapping[int, Any]) -> Bound:
        """Bind what is new or has changed, and follow flipped switches. `grads` are this step's, by position."""
        active, served = np.fromiter(grads, np.int64), []
        try:
            for bucket in self.buckets(active):
                changed = bucket.changed([grads[position] for position in bucket.positions.tolist()], self.state)
                if len(changed) < len(bucket.positions):
                    served += self._switch(bucket.part(~np.isin(bucket.positions, changed)))
            stale = np.setdiff1d(active, served)
            return self._bind(stale, active, grads) if len(stale) else Bound({}, {})
        finally:
            self.key = self._serial, self._bucket_of.tobytes()

    def _switch(self, bucket: Bucket) -> list[int]:
        """Give unchanged parameters the programs for their switches. The result is the positions that need no more."""
        key, served = bucket.key, []
        variant = key.program.variant._replace(ndim=bucket.params[0].ndim, matrix_dtype=matrix_dtype(key.device))
        for index, (group, step) in enumerate(bucket.counts.read()):
            positions = bucket.positions[bucket.counts.distinct_index == index]
            if step is not None:
                signature = signature_of(all_coefficients(self.method.rule, self.settings[group], step))
                with self.blaming(self.params[positions[0]]):
                    program = compile_program(variant._replace(signature=signature))
                if key.can_switch_to(program):
                    self._place(positions, replace(key, program=program))
                    served += positions.tolist()
        return served

    def _bind(self, stale: np.ndarray, active: np.ndarray, grads: Mapping[int, Any]) -> Bound:
        bound, is_first = Bound({}, {}), not self._numbers
        states = {position: as_stored(self.state.get(self.params[position], {})) for position in stale.tolist()}
        found = [(position, self.settings[self.group_numbers[position]], state) for position, state in states.items()]
        try:
            offloaded = (entry for entry in found if entry[1]["storage"].offload)
            pinned = Pinned(size for entry in offloaded for size in self._wanted_on_host(*entry))
            for position, settings, state in found:
                with self.blaming(param := self.params[position]):
                    check_parameter(param)
                    grad = bound.grads[position] = conformed(grads[position], param)
                    bound.new_state[position] = self._bind_one(position, grad, settings, state, pinned)
        except BaseException:
            self._bucket_of[stale], self._bytes_written[stale] = _UNBOUND, 0
            raise
        self._set_apart_overlaps(active)
        if is_first:
            _warn_of_idle_rounding(self.settings)
        return bound

    def _wanted_on_host(self, position: int, settings: Group, state: Group) -> list[Size]:
        with self.blaming(param := self.params[position]):
            check_parameter(param)
            program = self.method.program(param, local(param).dtype, settings, steps_in(state, self.method.rule))
            return wanted_on_host(program.states, param, state, settings)

    def _bind_one(self, position: int, grad: Tensor, settings: Group, state: Group, pinned: Pinned) -> dict[str, Any]:
        """The result is the entries that its state is to get."""
        noted, method, param = self._noted, self.method, self.params[position]
        if problem := method.shape_problem(settings, param.shape):
            raise ValueError(problem)
        check_gradient(grad, weight := local(param), None if method.takes_sparse_gradients else method.owner)
        program = method.program(param, grad.dtype, settings, steps_in(state, method.rule))
        if param.is_complex() and (program.needs_matrix_order or program.has_small_states):
            raise ValueError("it is complex, and a rule that works on rows or matrices takes only real parameters")
        new = missing_count(method.rule, state) | missing_state(program.states, param, state, settings, pinned)
        self._warn_of_unread_keys(param, state, program)

        coming = {name: value for name, value in {**state, **new}.items() if name not in new or value is not None}
        count, moments = coming[COUNT], [local(coming[name]) for name in state_keys(program.states)]
        obstacle = kernel_obstacle(program, grad, [weight, *moments])
        key = BucketKey(
            program=program,
            checked_for=program,
            device=weight.device,
            count_dtype=count.dtype,
            obstacle=obstacle,
            is_guarded=obstacle is None and not param.is_complex(),
            is_sharded=is_dtensor(param),
            is_offloaded=settings["storage"].offloads(param),
            is_held=settings.get("lr_mult") == 0,
        )
        written = [weight, count, *moments]
        noted.guards[position] = make_guard([grad, *written]) if key.is_guarded else None
        noted.key_counts[position], noted.placements[position] = len(coming), getattr(param, "placements", None)
        noted.shapes[position], noted.sizes[position] = matrix_shape(weight.shape), weight.numel()
        noted.whole_shapes[position] = tuple(param.shape if key.is_sharded else weight.shape)
        self._bytes_written[position] = 0
        for column, tensor in enumerate(written):
            if tensor is count or not obstacle:  # the others may have no address
                noted.addresses[position, column] = tensor.data_ptr() if tensor is count else key.locate(tensor)
                self._bytes_written[position, column] = 0 if key.is_held or tensor is count else tensor.nbytes
        self._place(position, key)
        return new

    def _warn_of_unread_keys(self, param: Tensor, state: Group, program: Program) -> None:
        for name in set(unread_keys(state, state_layouts(program.variant))) - self._unread:
            self._unread.add(name)
            where, known = describe_param(self.groups, param), ", ".join(program.states) or "none"
            message = f"the state of {where} holds {name!r}, which {self.method.owner} never reads"
            warnings.warn(f"{message}. Its own states are: {known}", stacklevel=2)

    def _place(self, position: int | np.ndarray, key: BucketKey) -> None:
        self._bucket_of[position] = self._numbers.setdefault(key, len(self._numbers))

    def _set_apart_overlaps(self, active: np.ndarray) -> None:
        """Threads would race on tensors that share memory, so torch operations step those one after another."""

        def shared() -> np.ndarray:
            starts, lengths = self._noted.addresses, self._bytes_written
            return np.flatnonzero(overlapping(starts.ravel(), lengths.ravel()).reshape(starts.shape).any(axis=1))

        # What is noted of a parameter without a gradient may be out of date. It is looked at again when it has one.
        idle = np.setdiff1d(shared(), active)
        self._bucket_of[idle], self._bytes_written[idle] = _UNBOUND, 0
        for position in shared().tolist():
            key = list(self._numbers)[self._bucket_of[position]]
            self._place(position, replace(key, obstacle=_SHARES_MEMORY, is_guarded=False))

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


def _warn_of_idle_rounding(settings: Sequence[Group]) -> None:
    for rounding in {group["storage"].rounding for group in settings} - {"auto", "nearest"}:
        params = (param for group in settings if group["storage"].rounding == rounding for param in group["params"])
        if not any(param.dtype in HALF_DTYPES for param in params):
            warnings.warn(f"rounding={rounding!r} has no effect: no parameter is bf16 or fp16", stacklevel=3)
