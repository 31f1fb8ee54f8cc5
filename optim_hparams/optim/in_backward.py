"""Stepping inside backward: a step for each parameter, as soon as its gradient is complete."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .._errors import ConfigError
from ..params.naming import describe_param
from ..params.sharding import is_distributed, is_dtensor
from ..step.gather import FusedPart
from ..step.jobs import Groups, Part, Policy
from ..step.stepper import Stepper


@contextmanager
def stepping_in_backward(
    optimizer: Optimizer, stepper: Stepper, get_parts: Callable[[], Sequence[Part]], get_policy: Callable[[], Policy]
) -> Iterator[None]:
    """torch's step hooks run once, around the whole block."""
    groups = optimizer.param_groups
    _check(get_parts(), get_policy(), groups)
    _call_step_hooks(optimizer, "pre")
    parts: Any = get_parts()  # only now, since a hook may have changed a setting
    policy, used, stepped = get_policy(), list[tuple[str, int]](), set[int]()

    if stepper.record is not None:
        stepper.record.begin_step(groups)

    def step(part: FusedPart, position: int, param: Tensor) -> None:
        if id(param) in stepped:
            raise RuntimeError(
                f"{describe_param(groups, param)} got a second gradient after it had stepped. Run earlier "
                "micro-batches before the block, and use activation checkpointing with use_reentrant=False"
            )
        stepper.step([dataclasses.replace(part, only=position)], groups, policy)
        used.extend(stepper.backends)
        stepped.add(id(param))
        param.grad = None

    members = [(part, position, param) for part in parts for position, param in enumerate(part.params)]
    try:
        with ExitStack() as hooks:
            for part, position, param in members:
                if param.requires_grad:
                    hook = functools.partial(step, part, position)
                    hooks.callback(param.register_post_accumulate_grad_hook(hook).remove)
            yield
        for part, position, param in members:  # those that only an earlier micro-batch used
            if param.grad is not None and id(param) not in stepped:
                step(part, position, param)
    except Exception as error:
        if not stepped:
            raise
        raise RuntimeError(
            f"stepping_in_backward() was cut short when {len(stepped)} of {len(members)} parameters had stepped, so "
            f"the model is halfway through a step. The cause was {type(error).__name__}: {error}"
        ) from error
    finally:
        stepper.backends, stepper.grad_norm = used, None
    optimizer._opt_called = True  # type: ignore[attr-defined]  # torch's schedulers warn without it
    _call_step_hooks(optimizer, "post")


def _check(parts: Sequence[Part], policy: Policy, groups: Groups) -> None:
    """Refuse what needs all gradients before the first update."""
    if not all(isinstance(part, FusedPart) for part in parts):
        raise ConfigError("another library's optimizer cannot step one parameter at a time. Use a fused one, or step()")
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
    if is_distributed() and dist.get_world_size() > 1:
        for param in (param for part in parts for param in part.params if not is_dtensor(param)):
            raise ConfigError(
                f"{describe_param(groups, param)} is not sharded, so inside backward it would step before DDP has "
                "averaged its gradient over the ranks. Shard the model with FSDP2 (fully_shard), or use step()"
            )


def _call_step_hooks(optimizer: Optimizer, when: str) -> None:
    """In torch's order: the global ones outermost."""
    of_all = getattr(sys.modules["torch.optim.optimizer"], f"_global_optimizer_{when}_hooks")
    own = getattr(optimizer, f"_optimizer_step_{when}_hooks")
    for hook in list(chain(of_all.values(), own.values()) if when == "pre" else chain(own.values(), of_all.values())):
        hook(optimizer, (optimizer,), {})
