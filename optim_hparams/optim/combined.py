"""One optimizer made of others, of any class, under one clip, one schedule and one checkpoint."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._errors import ConfigError
from .base import ClippingOptimizer, copyable_attributes
from .checkpoint import FORMAT_VERSION, Restorer
from .clip import Clip
from .foreign import ForeignRestorer, foreign_jobs
from .fused import FusedOptimizer
from .job import Policy, Work
from .naming import placeholder_names


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its step evaluates the model itself, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class Combined(ClippingOptimizer):
    """Its groups and state are its members' own.

    Args:
        members: Optimizers over different parameters. The first takes groups that are added later.
        clip: Applied across all members.
        nonfinite: Likewise.
        fuse: Whether fused members clip inside their kernels, which bypasses their own `step` and its hooks.
    """

    def __init__(
        self, members: Sequence[Optimizer], clip: Clip | float | None = None, nonfinite: str = "auto", fuse: bool = True
    ) -> None:
        for member in members:
            if needs_closure(member):
                raise ConfigError(
                    f"{type(member).__name__} computes gradients inside its own step, so it cannot be clipped, "
                    "checked for non-finite gradients, or combined with another optimizer"
                )
        # Only what all members have: torch's cyclic schedulers write to every group what they find here.
        shared = {key: value for key, value in members[0].defaults.items() if all(key in m.defaults for m in members)}
        # Optimizer.__init__ would make groups of its own; this sets up only the hooks.
        Optimizer.__setstate__(self, {"defaults": shared})
        self._members, self._fuse = list(members), fuse
        self._after_load()
        self._start(clip, nonfinite)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        if len(self._members) == 1:
            return self._members[0].param_groups
        return [group for member in self._members for group in member.param_groups]

    @property
    def state(self) -> defaultdict[Tensor, Any]:  # type: ignore[override]
        return self._members[0].state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        params = param_group["params"]
        params = [params] if isinstance(params, Tensor) else params if isinstance(params, set) else list(params)
        group = {**param_group, "params": params}
        taken = {id(param) for other in self.param_groups for param in other["params"]}
        if any(id(item[1] if isinstance(item, tuple) else item) in taken for item in params):
            raise ValueError("some parameters appear in more than one parameter group")
        if "param_names" in self.param_groups[0] and not any(isinstance(item, tuple) for item in params):
            group.setdefault("param_names", placeholder_names(len(self.param_groups), len(params)))
        self._members[0].add_param_group(group)
        self._after_load()

    def _prepare(self, work: Work, policy: Policy, threshold: float) -> None:
        fused = [member for member in self._members if self._fuse and isinstance(member, FusedOptimizer)]
        # The others go first: they check their input only as they step, and may yet refuse.
        work.jobs += foreign_jobs([member for member in self._members if member not in fused], policy, threshold)
        for member in fused:
            member._prepare(work, policy, threshold)

    def _restorers(self) -> list[Restorer]:
        self._after_load()
        own = (m._restorers() if isinstance(m, ClippingOptimizer) else [ForeignRestorer(m)] for m in self._members)
        return [restorer for restorers in own for restorer in restorers]

    def __getstate__(self) -> dict[str, Any]:
        # torch copies only an optimizer's defaults, groups and state, but some classes keep settings elsewhere.
        return {**super().__getstate__(), "attributes": list(map(copyable_attributes, self._members))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "attributes"})
        for member, attributes in zip(self._members, state["attributes"]):
            vars(member).update({**attributes, **vars(member)})

    def _after_load(self) -> None:
        """Tag the groups and pool the state, both of which a member's own load replaces."""
        for member in self._members:
            for group in member.param_groups:
                group.setdefault("rule", type(member).__name__)
                group.setdefault("format_version", FORMAT_VERSION)
                group.setdefault("skipped_steps", 0)
            if member.state is not self.state:
                self.state.update(member.state)
                member.state = self.state
