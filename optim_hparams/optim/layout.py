"""Sorting an optimizer's parameters into bindings, and telling when that must be done again."""

from __future__ import annotations

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, repeat
from operator import is_
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..backends.batch import Batch
from ..backends.memory import overlapping
from ..backends.program import HALF_DTYPES, Program, Variant, build_program
from ..backends.selection import BackendError, layout_obstacle, select
from ..rules.rule import Coefficients
from .binding import Binding, Member, get_grad
from .decay import decay_terms
from .job import Job, Policy
from .naming import describe_param
from .operands import check_operands, fits, local, local_gradient, new_state, real_state_dtype

if TYPE_CHECKING:
    from .fused import FusedOptimizer

Settings = list[dict[str, Any]]


def signature(coefficients: Coefficients) -> tuple[tuple[str, bool | None], ...]:
    """The part of a rule's coefficients that is compiled into its kernel."""
    return tuple([(name, value if type(value) is bool else None) for name, value in coefficients.items()])


def _conditions(optimizer: FusedOptimizer, settings: Settings, policy: Policy) -> tuple[Any, ...]:
    """Whatever a layout depends on besides its tensors."""
    groups = [(len(group["params"]), group.get("lr_mult") == 0) for group in settings]
    return policy, optimizer.backend, optimizer.rounding, optimizer.state_dtype, groups


def _all_params(settings: Settings) -> Iterator[Tensor]:
    return chain.from_iterable([group["params"] for group in settings])


@dataclass
class Layout:
    conditions: tuple[Any, ...]
    params: list[Tensor]
    idle: list[Tensor]  # those without a gradient
    state_owners: list[Tensor]  # state is found by position, since hashing a tensor is slow
    bindings: list[Binding]

    def jobs(self, optimizer: FusedOptimizer, settings: Settings, policy: Policy, threshold: float) -> list[Job] | None:
        """This step's jobs, or None if the layout no longer describes the optimizer."""
        if (
            _conditions(optimizer, settings, policy) != self.conditions
            or not all(map(is_, _all_params(settings), self.params))
            or not all(map(is_, map(get_grad, self.idle), repeat(None)))
            or len(optimizer.state) != len(self.state_owners)
            or not all(map(is_, optimizer.state, self.state_owners))
        ):
            return None
        jobs: list[Job] = []
        states = list(optimizer.state.values())
        for binding in self.bindings:
            columns = binding.current_columns(states)
            rows = None if columns is None else _coefficient_rows(optimizer, binding, settings, threshold)
            if columns is None or rows is None:
                return None
            seeds = [settings[row.group]["rounding_seed"] for row in binding.rows]
            adaptive = threshold if policy.clip == "adaptive" else math.inf
            jobs.append(binding.job(columns, binding.program.scalars(rows), seeds, adaptive))
        return jobs


def _coefficient_rows(
    optimizer: FusedOptimizer, binding: Binding, settings: Settings, threshold: float
) -> list[tuple[float, ...]] | None:
    """Each row's coefficients, those of `Common` first, or None if a switch has flipped."""
    rows = []
    coefficients, style_of = optimizer.rule.coefficients, optimizer.decay_style_of
    steps_of, compiled_in = binding.steps.item, dict(binding.program.variant.coefficients)
    names, switches = list(compiled_in), {name: on for name, on in compiled_in.items() if on is not None}.items()
    for group_number, clipped, example in binding.rows:
        group = settings[group_number]
        own = coefficients(group, int(steps_of(example)) + 1)
        if list(own) != names or not switches <= own.items():
            return None
        direction = -1.0 if group["maximize"] else 1.0
        l2, shrink = decay_terms(style_of(group), group)
        rows.append((threshold if clipped else math.inf, direction, l2, shrink, *own.values()))
    return rows


@dataclass
class _Entry:
    member: Member
    program: Program
    local: Tensor
    obstacle: str | None  # why no kernel can take it
    replacements: dict[str, Tensor]  # new and converted state, not yet handed to the optimizer
    written: list[Tensor]


def build_layout(
    optimizer: FusedOptimizer, settings: Settings, policy: Policy, undo: list[Callable[[], None]]
) -> Layout:
    """Check every parameter and choose its back end; only then create state, noting in `undo` how to remove it."""
    entries, idle = _inspect_all(optimizer, settings, policy)
    stepped = [entry for entry in entries if settings[entry.member.group].get("lr_mult") != 0]
    _mark_overlaps([entry for entry in stepped if entry.obstacle is None])
    batches: dict[tuple[type[Batch], Program, torch.device], list[Member]] = defaultdict(list)
    for entry in stepped:
        with _blaming(optimizer, entry.member.param):
            backend = select(optimizer.backend, entry.program, entry.local.device, entry.obstacle)
        batches[backend, entry.program, entry.local.device].append(entry.member)
    if optimizer.rounding != "nearest" and stepped and not any(p.dtype in HALF_DTYPES for p in _all_params(settings)):
        warnings.warn(f"rounding={optimizer.rounding!r} has no effect: no parameter is bf16 or fp16", stacklevel=2)

    created = []
    for entry in entries:
        state = optimizer.state[entry.member.param]
        if new_names := [name for name in ("step", *entry.replacements) if state.get(name) is None]:
            created.append((entry.member.param, new_names))
        if "step" in new_names:
            state["step"] = torch.tensor(entry.member.steps, dtype=torch.float32, device="cpu")
        state.update(entry.replacements)
    undo.append(functools.partial(_remove_state, optimizer.state, created))
    bindings = [
        Binding(backend, program, members, optimizer.state) for (backend, program, _), members in batches.items()
    ]
    conditions = _conditions(optimizer, settings, policy)
    return Layout(conditions, list(_all_params(settings)), idle, list(optimizer.state), bindings)


def _inspect_all(optimizer: FusedOptimizer, settings: Settings, policy: Policy) -> tuple[list[_Entry], list[Tensor]]:
    @functools.cache
    def program_for(group: int, steps: float, param_dtype: torch.dtype, grad_dtype: torch.dtype) -> Program:
        coefficients = signature(optimizer.rule.coefficients(settings[group], int(steps) + 1))
        dtypes = param_dtype, grad_dtype, real_state_dtype(optimizer.state_dtype, param_dtype)
        rounding = optimizer.rounding if param_dtype in HALF_DTYPES else "nearest"
        clip = None if policy.clip == "adaptive" else policy.clip
        return build_program(Variant(optimizer.rule, coefficients, *dtypes, rounding, clip, policy.skip_nonfinite))

    entries, idle = [], []
    numbered = ((number, param) for number, group in enumerate(settings) for param in group["params"])
    for position, (group, param) in enumerate(numbered):
        if param.grad is None:
            idle.append(param)
            continue
        with _blaming(optimizer, param):
            state = optimizer.state.get(param, {})
            member = Member(param, position, group, id(param) not in policy.excluded, optimizer._steps_in(state))
            entries.append(_inspect(optimizer, member, state, functools.partial(program_for, group, member.steps)))
    return entries, idle


def _inspect(
    optimizer: FusedOptimizer, member: Member, state: dict[str, Any], program_for: Callable[..., Program]
) -> _Entry:
    param = local(member.param)
    grad = local_gradient(member.param.grad, member.param)
    if grad.layout != torch.strided and not (grad.is_sparse and optimizer._takes_sparse_gradients):
        raise RuntimeError(f"its gradient is sparse, which {type(optimizer).__name__} does not take; SGD does")
    program = program_for(param.dtype, grad.dtype)
    check_operands(param, grad, state, list(program.states))
    replacements = {}
    for name, start in program.states.items():
        found = state.get(name)
        if found is None or not fits(local(found), param, program.variant.state_dtype):
            replacements[name] = new_state(member.param, optimizer.state_dtype, start if found is None else found)
    written = [param, *(local(state[name]) for name in program.states if name not in replacements)]
    return _Entry(member, program, param, layout_obstacle(param, grad), replacements, written)


def _mark_overlaps(entries: list[_Entry]) -> None:
    owners = [entry for entry in entries for _ in entry.written]
    for owner, shared in zip(owners, overlapping([tensor for entry in entries for tensor in entry.written])):
        if shared:
            owner.obstacle = "it or its state shares memory with another tensor that the step writes"


def _remove_state(states: dict[Tensor, Any], created: list[tuple[Tensor, list[str]]]) -> None:
    for param, names in created:
        state = states.get(param, {})
        for name in names:
            state.pop(name, None)
        if not state:
            states.pop(param, None)


@contextmanager
def _blaming(optimizer: FusedOptimizer, param: Tensor) -> Iterator[None]:
    """Name the parameter in what is raised inside."""
    try:
        yield
    except (ValueError, RuntimeError) as error:
        if type(error) in (ValueError, RuntimeError, BackendError):
            who = f"backend={optimizer.backend!r} " if isinstance(error, BackendError) else ""
            error.args = (f"{who}cannot step {describe_param(optimizer.param_groups, param)}: {error}",)
        raise
