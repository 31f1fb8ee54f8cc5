"""The planner's result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .._errors import nearest
from .inventory import Entry
from .report import Line, in_units, render
from .spec import OptimizerSpec


@dataclass(frozen=True, eq=False)
class GroupPlan:
    """What one parameter group gets, and why."""

    optimizer: OptimizerSpec
    settings: dict[str, Any]  # the group's dict, without its parameters
    frozen: bool
    reasons: tuple[str, ...]
    replaced: frozenset[str]  # the fields whose configured value it does not use
    rules: tuple[str, ...]  # the names of those that made it
    is_exempt: bool  # from decay
    is_of_main: bool  # whether its optimizer is the recipe's main one
    decay_mult: float
    set_by: Mapping[str, str]  # each field that a rule gives a value of its own, with that rule's name


class _Bytes(NamedTuple):
    weights: int
    gradients: int
    state: int | None


class Memory(_Bytes):
    """Bytes, over all processes: `weights`, `gradients` and `state`, which are on the device, and `host_state`.

    `state` is None if another library's optimizer does not tell.
    """

    host_state: int = 0  # what `offload` moves. It is no item of the tuple, which programs unpack into three

    def __str__(self) -> str:
        text = "memory: " + ", ".join(f"{name} {in_units(size)}" for name, size in self._asdict().items())
        return f"{text} on the device; state {in_units(self.host_state)} on the host" if self.host_state else text

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, host_state={self.host_state})"


class ParamPlan:
    """What one parameter gets.

    Attributes:
        name: Its name without wrappers; the first, if it is tied.
        param: The tensor.
        lr: Its lr before any schedule; 0 if it is frozen.
        weight_decay: The value in its group, in that optimizer's style of decay.
        frozen: Whether a rule freezes it.
        optimizer: The registry key of the optimizer that steps it.
        why: The settings that reached it.
    """

    def __init__(self, entry: Entry, group: GroupPlan, exemption: str | None) -> None:
        self._entry, self._group = entry, group
        self.name: str = entry.name
        self.param: Tensor = entry.param
        self.frozen: bool = group.frozen
        self.lr: float | None = 0.0 if group.frozen else group.settings.get("lr")
        self.weight_decay: float = 0.0 if group.frozen else group.settings.get("weight_decay", 0.0)
        self.optimizer: str = group.optimizer.name
        reasons = [*([f"no_decay: {exemption}"] if exemption else []), *group.reasons]
        reasons += [f"tied to {alias.name}" for alias in entry.aliases[1:]]
        self.why: str = ", ".join(reasons) or "default"

    def __repr__(self) -> str:
        fields = ("name", "lr", "weight_decay", "frozen", "why")
        return f"ParamPlan({', '.join(f'{field}={getattr(self, field)!r}' for field in fields)})"


class Plan(Mapping[str, ParamPlan]):
    """Each trainable parameter's treatment, by name. A tied one is listed once and found under any of its names."""

    def __init__(self, params: Sequence[ParamPlan], groups: Sequence[GroupPlan], everything: Sequence[Entry]) -> None:
        self._everything = everything  # the untrainable parameters too
        # On the device and on the host. A recipe knows better.
        self._state_bytes: Callable[[ParamPlan], tuple[int | None, int]] = lambda planned: (None, 0)
        self._precision: Callable[[ParamPlan], tuple[str, str, str]] = lambda planned: ("", "", "")
        self._params, self._groups = list(params), list(groups)
        self._by_alias = {alias.name: planned for planned in params for alias in planned._entry.aliases}

    def __getitem__(self, name: str) -> ParamPlan:
        if name not in self._by_alias:
            raise KeyError(f"no trainable parameter is named {name!r}; the nearest is {nearest(name, self, 0.0)!r}")
        return self._by_alias[name]

    def __contains__(self, name: object) -> bool:
        return name in self._by_alias

    def __iter__(self) -> Iterator[str]:
        return (planned.name for planned in self._params)

    def __len__(self) -> int:
        return len(self._params)

    def param_groups(self) -> list[dict[str, Any]]:
        """New dicts for an optimizer, with `param_names`. Frozen parameters are in none.

        A group that a rule gives to another optimizer has that one's name under `planned_for`.
        """
        dicts = {group: {"params": [], "param_names": [], **group.settings} for group in self._groups}
        for group in (group for group in self._groups if not group.is_of_main):
            dicts[group]["planned_for"] = group.optimizer.name
        for planned in self._params:
            if not planned.frozen:
                dicts[planned._group]["params"].append(planned.param)
                dicts[planned._group]["param_names"].append(planned.name)
        return list(dicts.values())

    def memory(self) -> Memory:
        """What training will allocate for the parameters. Buffers and activations are not counted."""
        trained = [planned for planned in self._params if not planned.frozen]
        states, on_host = zip(*map(self._state_bytes, trained))
        memory = Memory(
            sum(_bytes(entry.param) for entry in self._everything),
            sum(_bytes(planned.param) for planned in trained),
            None if None in states else sum(states),
        )
        memory.host_state = sum(on_host)
        return memory

    def __str__(self) -> str:
        lines = [
            Line(p.name, p.param.numel(), p.lr, p.weight_decay, p.frozen, p.optimizer, p.why, self._precision(p))
            for p in self._params
        ]
        return render(lines, len(self._groups))

    __repr__ = __str__


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
