"""Stepping inside backward: gradients are collected as they are completed, and stepped a few megabytes at a time."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .._errors import ConfigError
from .._signals import uninterrupted
from .._torch import STEPPED, hooks_of
from ..params.naming import describe_param
from ..params.operands import local
from ..params.sharding import is_distributed, is_dtensor, is_offloaded
from ..rules.rule import Groups
from ..step.binding import Binding
from ..step.plan import Member
from ..step.policy import Policy
from ..step.stepper import Stepper

# How much gradient may wait for its step. A fixed share of the model gives a fixed number of steps for any size.
_BYTES_PER_PARAMETER, _LEAST_BYTES = 1 / 12, 2**22


@dataclasses.dataclass
class _Waiting:
    """Backward may run on several streams, and a gradient is complete only for the one that brought it."""

    stream: torch.cuda.Stream | None
    grads: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    size: int = 0  # in bytes


class _Collector:
    """Takes gradients from their parameters, and steps them once there are enough."""

    def __init__(self, stepper: Stepper, members: Sequence[Member], groups: Groups, policy: Policy) -> None:
        self._stepper, self._members, self._groups, self._policy = stepper, members, groups, policy
        self.params = dict(enumerate(param for member in members for param in member.params))  # by place
        trained = [param for param in self.params.values() if param.requires_grad]
        # Whole sizes, so that all ranks step the same shards together.
        self._limit = max(sum(map(Tensor.numel, trained)) * _BYTES_PER_PARAMETER, _LEAST_BYTES)
        self._expected = len(trained)
        self._waiting: list[_Waiting] = []
        self.arrived: set[int] = set()
        self.stepped = 0
        self.backends: list[tuple[str, int]] = []

    def take(self, place: int, param: Tensor) -> None:
        if place in self.arrived:
            raise RuntimeError(
                f"{describe_param(self._groups, param)} got a second gradient after it had stepped. Run earlier "
                "micro-batches before the block, and use activation checkpointing with use_reentrant=False"
            )
        if (grad := param.grad) is None:
            return
        stream = torch.cuda.current_stream(param.device) if param.is_cuda else None
        with self._stepper.lock:
            self.arrived.add(place)
            waiting = next((queue for queue in self._waiting if queue.stream == stream), None)
            if waiting is None:
                self._waiting.append(waiting := _Waiting(stream))
            waiting.grads[place], param.grad = grad, None
            waiting.size += grad.numel() * grad.element_size()
            if waiting.size >= self._limit or len(self.arrived) == self._expected:
                self._step(waiting)

    def step_the_rest(self) -> None:
        """Step what is left once backward has ended, by when the current stream waits for the others."""
        for place, param in self.params.items():  # those that only an earlier micro-batch used
            if param.grad is not None and place not in self.arrived:
                self.take(place, param)
        for waiting in self._waiting:
            if waiting.grads:
                self._step(waiting)
        resting = dict.fromkeys(place for place in self.params if place not in self.arrived)
        if resting and any(isinstance(member, Binding) and member.keeps_averages for member in self._members):
            with self._stepper.lock:
                self._stepper.step(self._members, self._groups, self._policy, only=resting)

    def return_unstepped_gradients(self) -> None:
        """Return the gradients that have not stepped."""
        for place, grad in chain.from_iterable(waiting.grads.items() for waiting in self._waiting):
            param = self.params[place]
            param.grad = grad if param.grad is None else grad + param.grad

    def _step(self, waiting: _Waiting) -> None:
        with self._stepper.lock, uninterrupted():  # or Ctrl-C could come between the step and its count
            for grad in (local(grad) for grad in waiting.grads.values() if grad.layout == torch.strided):
                if grad.is_cuda:  # it may have been made on another stream, which would reuse it as soon as it is freed
                    grad.record_stream(torch.cuda.current_stream(grad.device))
            self._stepper.step(self._members, self._groups, self._policy, only=dict(sorted(waiting.grads.items())))
            self.stepped += len(waiting.grads)
            self.backends += self._stepper.backends
            waiting.grads, waiting.size = {}, 0


@contextmanager
def stepping_in_backward(
    optimizer: Optimizer,
    stepper: Stepper,
    get_members: Callable[[], Sequence[Member]],
    get_policy: Callable[[], Policy],
) -> Iterator[Sequence[Member]]:
    """torch's step hooks run once, around the whole block."""
    groups = optimizer.param_groups
    check_can_step_in_backward(get_members(), get_policy(), groups)
    _call_step_hooks(optimizer, "pre")
    members = get_members()  # only now, since a hook may have changed a setting
    collector = _Collector(stepper, members, groups, get_policy()._replace(across="rank"))
    if stepper.record is not None:
        stepper.record.begin_step(groups)
    try:
        with ExitStack() as hooks:
            for place, param in collector.params.items():
                if param.requires_grad:
                    hook = functools.partial(collector.take, place)
                    hooks.callback(param.register_post_accumulate_grad_hook(hook).remove)
            yield members
        collector.step_the_rest()
    except BaseException as error:
        collector.return_unstepped_gradients()
        _report_progress(error, collector.stepped, len(collector.params))
        raise
    finally:
        stepper.backends, stepper.last_plan = collector.backends, None
    setattr(optimizer, STEPPED, True)
    _call_step_hooks(optimizer, "post")


def _report_progress(error: BaseException, stepped: int, everyone: int) -> None:
    progress = f"stepping_in_backward() was cut short when {stepped} of {everyone} parameters had stepped"
    if 0 < stepped < everyone:
        progress += ", so the model is halfway through a step"
    if isinstance(error, KeyboardInterrupt):  # it must stay what it is, to stop the program
        error.args = (*error.args, progress)
    elif stepped and isinstance(error, Exception):
        raise RuntimeError(f"{progress}. The cause was {type(error).__name__}: {error}") from error
    elif stepped:  # SystemExit, whose arguments are its status
        warnings.warn(progress, stacklevel=2)


def check_can_step_in_backward(members: Sequence[Member], policy: Policy, groups: Groups) -> None:
    """Refuse what needs all gradients before the first update."""
    bindings = [member for member in members if isinstance(member, Binding)]
    if len(bindings) < len(members):
        raise ConfigError(
            "another library's optimizer cannot step a few parameters at a time. Use a fused one, or step()"
        )
    for binding in bindings:
        if any(program.pools for program in binding.sample_programs()):
            raise ConfigError(
                f"{binding.method.owner} sums over all gradients before the first update, so it cannot step "
                "inside backward"
            )
    if policy.clip == "norm":
        raise ConfigError(
            "the global norm is known only after backward, so it cannot clip inside it. Use per_param, value or "
            "adaptive clipping with nonfinite='propagate', or step()",
            ["clip"],
        )
    if policy.spike_sigma is not None:
        raise ConfigError("a spike shows only after backward, so it cannot be skipped inside it. Use step()", ["clip"])
    if policy.nonfinite != "propagate":
        raise ConfigError(
            f"{policy.nonfinite} needs all gradients before the first update, which stepping inside backward does not "
            "wait for. Set nonfinite='propagate', or use step()",
            ["nonfinite"],
        )
    if not is_distributed():
        return
    for param in chain.from_iterable(binding.params for binding in bindings):
        if dist.get_world_size() > 1 and not is_dtensor(param):
            raise ConfigError(
                f"{describe_param(groups, param)} is not sharded, so inside backward it would step before DDP has "
                "averaged its gradient over the ranks. Shard the model with FSDP2 (fully_shard), or use step()"
            )
        if is_offloaded(param) and torch.__version__ < "2.13":  # which waits for the copy if there is a hook
            raise ConfigError(
                f"FSDP2 has offloaded {describe_param(groups, param)} to the CPU, so inside backward it would step "
                "while its gradient is still being copied there. Use step(), or torch 2.13 or later"
            )


def _call_step_hooks(optimizer: Optimizer, when: str) -> None:
    for hook in hooks_of(optimizer, f"step_{when}"):
        hook(optimizer, (optimizer,), {})
