"""Binding a parameter: checking it in full, preparing its state, and giving it a bucket and a guard.

This is slow, and happens when a parameter first has a gradient. It happens again only if `gather` finds it changed.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.batch import matrix_shape
from ..backends.choice import BackendError
from ..backends.memory import is_plain, overlapping
from ..compiler.coefficients import all_coefficients, signature_of
from ..compiler.program import HALF_DTYPES, Program, Variant
from ..compiler.stages import compile_program
from ..rules.rule import Group, Rule
from .guards import Guards
from .naming import describe_param
from .operands import check_gradient, check_parameter, conformed, kernel_obstacle, local
from .sharding import FSDP1_HIDES_THE_WHOLE, is_dtensor, is_fsdp1_shard
from .state import missing_state, state_dtype_for, state_keys, steps_in

# By position: the entries that a parameter's state is to get once the step is applied. None removes an entry.
NewState = dict[int, dict[str, Any]]

_UNBOUND = -1
_SHARES_MEMORY = "it or its state shares memory with another tensor that the step writes"


class Method(NamedTuple):
    """How an optimizer wants its parameters stepped."""

    owner: str  # its name, for messages
    rule: Rule
    backend: str
    rounding: str
    state_dtype: str
    takes_sparse_gradients: bool
    shape_problem: Callable[[Group, Sequence[int]], str | None]

    def program(self, param: Tensor, grad_dtype: torch.dtype, settings: Group, steps: float) -> Program:
        dtype = local(param).dtype
        signature = signature_of(all_coefficients(self.rule, settings, int(steps) + 1))
        dtypes = dtype, grad_dtype, state_dtype_for(self.state_dtype, param)
        rounding = self.rounding if dtype in HALF_DTYPES else "nearest"
        return compile_program(Variant(self.rule, signature, *dtypes, rounding, ndim=param.ndim))


@dataclass
class Bucket:
    """Parameters that one call of a back end can take together."""

    program: Program
    device: torch.device
    obstacle: str | None  # why no kernel can take them
    is_guarded: bool  # if not, they are bound anew at every step
    is_sharded: bool
    is_held: bool  # at lr_mult 0, a parameter gets its state and no update

    def allocate(self, positions: int) -> None:
        self.state_keys = state_keys(self.program.states)
        self.guards = Guards(positions)
        self.grad_itemsize = self.program.variant.grad_dtype.itemsize
        # For each position: the addresses of the parameter, of its states and of its step count.
        self.addresses = np.zeros((len(self.state_keys) + 2, positions), np.int64)


class Binding:
    """What is known of each parameter, in arrays by position. It keeps no gradient or moment alive."""

    def __init__(self, method: Method, groups: Sequence[Mapping[str, Any]]) -> None:
        self.method, self.groups, self.outline = method, groups, outline_of(groups)
        self.param_list: list[Tensor] = [param for group in groups for param in group["params"]]
        size = len(self.param_list)
        self.params = np.fromiter(self.param_list, object, size)
        self.group_of = np.repeat(np.arange(len(groups)), [len(group["params"]) for group in groups])
        self.buckets: list[Bucket] = []
        self.bucket_of = np.full(size, _UNBOUND)
        self.placements, self.counts = np.empty((2, size), object)
        self.shapes, self.whole_shapes = np.zeros((2, size, 3), np.int64)
        self.sizes, self.count_addresses = np.zeros((2, size), np.int64)
        self._written = np.zeros((2, size, 1), np.int64)  # the starts and the lengths of the bytes that a step writes

    def bind(
        self, stale: np.ndarray, active: np.ndarray, grads: np.ndarray, settings: Sequence[Group], state: Mapping
    ) -> NewState:
        """Bind the `stale` positions, and put gradients that a back end can take into `grads`."""
        new_state, is_first = {}, not self.buckets
        try:
            for position in stale.tolist():
                own = state.get(self.params[position], {})
                with self.blaming(position):
                    new_state[position] = self._bind_one(position, grads, settings[self.group_of[position]], own)
        except BaseException:
            self.bucket_of[stale] = _UNBOUND
            raise
        self._set_apart_overlaps(active)
        if is_first and self.method.rounding != "nearest" and not any(p.dtype in HALF_DTYPES for p in self.params):
            warnings.warn(
                f"rounding={self.method.rounding!r} has no effect: no parameter is bf16 or fp16", stacklevel=2
            )
        return {position: entries for position, entries in new_state.items() if entries}

    def _bind_one(self, position: int, grads: np.ndarray, settings: Group, state: Mapping[str, Any]) -> dict[str, Any]:
        param, method = self.params[position], self.method
        check_parameter(param)
        if problem := method.shape_problem(settings, param.shape):
            raise ValueError(problem)
        given, weight = grads[position], local(param)
        grad = grads[position] = conformed(given, param)
        check_gradient(grad, weight, None if method.takes_sparse_gradients else method.owner)
        program = method.program(param, grad.dtype, settings, steps_in(state, method.rule))
        if len(program.stages) > 1 and is_fsdp1_shard(param):
            raise ValueError(f"{method.owner} needs norms of the whole tensor, but {FSDP1_HIDES_THE_WHOLE}")

        new = missing_state(program, param, state, settings)
        count = new["step"] if "step" in new else state["step"]
        written = [weight, *(local(new.get(key, state.get(key))) for key in state_keys(program.states))]
        obstacle = kernel_obstacle(program, grad, written)
        is_guarded = obstacle is None and not param.is_complex()
        self.counts[position], self.count_addresses[position] = count, count.data_ptr()
        self.placements[position] = getattr(param, "placements", None)
        self.shapes[position], self.sizes[position] = matrix_shape(weight.shape), weight.numel()
        self.whole_shapes[position] = matrix_shape(param.shape if is_dtensor(param) else weight.shape)
        is_held = settings.get("lr_mult") == 0
        self._note_written(position, [] if is_held or obstacle else written)
        bucket = self._place(position, Bucket(program, weight.device, obstacle, is_guarded, is_dtensor(param), is_held))
        if is_guarded:
            bucket.guards.watch(position, [grad, *written])
        return new

    def _place(self, position: int, bucket: Bucket) -> Bucket:
        if bucket not in self.buckets:
            bucket.allocate(len(self.params))
            self.buckets.append(bucket)
        self.bucket_of[position] = self.buckets.index(bucket)
        return self.buckets[self.bucket_of[position]]

    def _note_written(self, position: int, tensors: list[Tensor]) -> None:
        if (more := len(tensors) - self._written.shape[2]) > 0:
            self._written = np.pad(self._written, ((0, 0), (0, 0), (0, more)))
        self._written[:, position] = 0
        for column, tensor in enumerate(filter(is_plain, tensors)):
            self._written[:, position, column] = tensor.data_ptr(), tensor.nbytes

    def _set_apart_overlaps(self, active: np.ndarray) -> None:
        """Threads would race on tensors that share memory, so torch operations step those one after another."""

        def shared() -> np.ndarray:
            starts, lengths = self._written
            return np.flatnonzero(overlapping(starts.ravel(), lengths.ravel()).reshape(starts.shape).any(axis=1))

        # What is noted of an inactive parameter may be out of date. It is looked at again when it has a gradient.
        resting = np.setdiff1d(shared(), active)
        self.bucket_of[resting], self._written[:, resting] = _UNBOUND, 0
        for position in shared().tolist():
            old = self.buckets[self.bucket_of[position]]
            self._place(position, Bucket(old.program, old.device, _SHARES_MEMORY, False, old.is_sharded, old.is_held))

    @contextmanager
    def blaming(self, position: int) -> Iterator[None]:
        """Name the parameter in what is raised inside."""
        try:
            yield
        except (ValueError, RuntimeError) as error:
            if type(error) in (ValueError, RuntimeError, BackendError):
                who = f"backend={self.method.backend!r} " if isinstance(error, BackendError) else ""
                error.args = (f"{who}cannot step {describe_param(self.groups, self.params[position])}: {error}",)
            raise


def outline_of(groups: Sequence[Mapping[str, Any]]) -> list[tuple[int, bool]]:
    """What a binding assumes of the groups, besides which parameters they hold."""
    return [(len(group["params"]), group.get("lr_mult") == 0) for group in groups]
