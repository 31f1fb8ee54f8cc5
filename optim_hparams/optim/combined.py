"""One optimizer made of others, of any class, under one clip, one schedule and one checkpoint."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._errors import ConfigError
from ..checkpoint.format import tags_for
from ..checkpoint.restorer import Restorer
from ..checkpoint.saving import joined_checkpoint
from ..checkpoint.unfused import UnfusedRestorer
from ..params.naming import PLANNED_FOR, placeholder_names
from ..params.widening import to_widen, widened
from ..step.plan import Member
from ..step.unfused import Unfused
from .added_groups import member_for
from .base import ClippingOptimizer, copyable_attributes
from .clip import ClipLike
from .fused import FusedOptimizer


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its step evaluates the model itself, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _tag_of(optimizer: Optimizer) -> str:
    return optimizer.rule.name if isinstance(optimizer, FusedOptimizer) else type(optimizer).__name__


class Combined(ClippingOptimizer):
    """Several optimizers as one. It shares their groups and state, and offers their methods, such as `eval`.

    Args:
        members: Optimizers over different parameters. The first takes groups that are added later.
        clip: Applied across all members.
        nonfinite: Likewise.
        fuse: Whether fused members clip inside their kernels, which bypasses their own `step` and its hooks.
        max_skips: As for a fused optimizer.
        rounding: For the 16-bit weights of other libraries' optimizers. `nearest` leaves it to them.
    """

    rounding = "nearest"

    def __init__(
        self,
        members: Sequence[Optimizer],
        clip: ClipLike = None,
        nonfinite: str = "auto",
        fuse: bool = True,
        max_skips: int | None = None,
        rounding: str = "nearest",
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
        self._members, self._fuse, self.rounding = list(members), fuse, rounding
        self._groups = [group for member in members for group in member.param_groups]
        self._sync_members()
        self._start(clip, nonfinite, max_skips)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """A lone member may be used directly too, so its list is shared."""
        return self._members[0].param_groups if len(self._members) == 1 else self._groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._groups = groups
        if len(self._members) == 1:
            self._members[0].param_groups = groups

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        for member in self._fused_members():
            member._in_flight.wait()
        return self._members[0].state

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        for member in self._members:
            member.state = state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        params = param_group["params"]
        params = [params] if isinstance(params, Tensor) else params if isinstance(params, set) else list(params)
        group = {**param_group, "params": params}
        taken = {id(param) for other in self.param_groups for param in other["params"]}
        if any(id(item[1] if isinstance(item, tuple) else item) in taken for item in params):
            raise ValueError("some parameters appear in more than one parameter group")
        if "param_names" in self.param_groups[0] and not any(isinstance(item, tuple) for item in params):
            group.setdefault("param_names", placeholder_names(len(self.param_groups), len(params)))
        member = member_for(group, self._sync_members())
        group.pop(PLANNED_FOR, None)
        member.add_param_group(group)
        if len(self._members) > 1:
            self._groups.append(member.param_groups[-1])
        self._sync_members()

    def _sync_members(self) -> list[Optimizer]:
        """Bring the members up to date with edits of `param_groups`, tag their groups and pool their state."""
        members, groups = self._members, self.param_groups
        if len(members) > 1:
            owners = {id(group): member for member in members for group in member.param_groups}
            if owners.keys() != set(map(id, groups)):
                self._assign_groups(groups, owners)
        for member in members:
            if member.state is not self.state:  # its own load_state_dict makes a new one
                self.state.update(member.state)
                member.state = self.state
            for group in member.param_groups:
                if "rule" not in group and not isinstance(member, FusedOptimizer):
                    group.update({**member.defaults, **tags_for(_tag_of(member)), **group})
        return members

    def _assign_groups(self, groups: list[dict[str, Any]], owners: dict[int, Optimizer]) -> None:
        """A new dict goes to the member that had its parameters, or else to the one that it is tagged for."""
        had = {id(param): member for member in self._members for g in member.param_groups for param in g["params"]}
        tagged = {_tag_of(member): member for member in reversed(self._members)}
        for group in groups:
            candidates = (had[id(param)] for param in group["params"] if id(param) in had)
            owners.setdefault(id(group), next(candidates, tagged.get(group.get("rule", ""), self._members[0])))
        for member in self._members:
            member.param_groups = [group for group in groups if owners[id(group)] is member]

    def _step_members(self) -> list[Member]:
        return [
            member._step_members()[0]
            if self._fuse and isinstance(member, FusedOptimizer)
            else Unfused(member, self.rounding)
            for member in self._sync_members()
        ]

    def _fused_members(self) -> list[FusedOptimizer]:
        return [member for member in self._members if isinstance(member, FusedOptimizer)]

    def _restorers(self) -> list[Restorer]:
        restorers: list[Restorer] = []
        for number, member in enumerate(self._sync_members()):
            is_ours = isinstance(member, ClippingOptimizer)
            restorers += member._restorers() if is_ours else [UnfusedRestorer(member, number, self.rounding)]  # type: ignore[attr-defined]
        return restorers

    def _checkpoint(self) -> dict[str, Any]:
        return joined_checkpoint(self._sync_members(), self.param_groups)

    def __getattr__(self, name: str) -> Any:
        members = () if name.startswith("_") else self._members
        owners = [member for member in members if callable(getattr(member, name, None))]
        if not owners:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def call_each(*args: Any, **kwargs: Any) -> Any:
            results = [self._call(owner, name, args, kwargs) for owner in owners]
            return results[0] if len(results) == 1 else results

        return call_each

    def _call(self, member: Optimizer, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A method such as `eval` may change the weights, and must find them in the dtype of their state."""
        params = [] if isinstance(member, FusedOptimizer) else to_widen(member, self.rounding)
        with widened(member, params) as copies:
            result = getattr(member, name)(*args, **kwargs)
        for param, copy in zip(params, copies):
            param.detach().copy_(copy.detach())
        return result

    def __getstate__(self) -> dict[str, Any]:
        # torch copies only an optimizer's defaults, groups and state, but some classes keep settings elsewhere.
        return {**super().__getstate__(), "attributes": list(map(copyable_attributes, self._sync_members()))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "attributes"})
        for member, attributes in zip(self._members, state["attributes"]):
            if not isinstance(member, ClippingOptimizer):
                vars(member).update({**attributes, **vars(member)})
