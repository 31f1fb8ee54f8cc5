"""What differs between optimizers in loading."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .._errors import choose, under
from ..params.coded_state import for_users
from .format import Group


class StateMismatch(ValueError):
    """The saved state is sound, but not for this parameter or this optimizer."""


def read_resume_policy(keyword: str, value: str | None) -> str | None:
    """Whose hyperparameters win in a load. `keyword` is the argument that the user has given it as."""
    with under(keyword):
        return None if value is None else choose("source of hyperparameters", value, ("checkpoint", "config"))


@dataclass
class LoadRequest:
    """How one load was asked for, and what it has to tell the user."""

    hparams: str | None
    strict: bool
    rename: Callable[[str], str] | None
    clip: float | None  # the global norm that the optimizer clips at
    keyword: str | None  # the argument by which the user can set `hparams`, if there is one
    buffers: Mapping[str, Tensor]  # those of the model that are averaged, by name
    rule_optimizers: Mapping[str, str]  # by a group's `rule`, how a recipe's group rule would name that optimizer
    notes: list[str] = field(default_factory=list)

    def advice(self, text: str) -> str:
        """`text`, which has {0} for that argument, as a further sentence."""
        return f". {text.format(self.keyword)}" if self.keyword else ""


class SavedGroup(NamedTuple):
    """A saved group."""

    group: Group  # in this optimizer's terms
    respell: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict  # puts its parameters' state in those terms too
    progress: Mapping[str, Any] = {}  # its keys that are state, and so load whoever's hyperparameters win


class Staged(NamedTuple):
    """What one optimizer is to get."""

    groups: list[Group]  # the values to set in each of its groups
    state: dict[Tensor, Group]
    other_state: dict[Any, Any]  # under keys that are no parameters


class Restorer(ABC):
    """Loads one optimizer's part of a checkpoint. `read_group` and `read_state` check it, and `prepare` applies it."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer: Optimizer = optimizer

    @abstractmethod
    def read_group(self, saved: Group, sample: Mapping[str, Any], current: Group, request: LoadRequest) -> SavedGroup:
        """`sample` is the state of one of the saved group's parameters, or empty."""

    @abstractmethod
    def read_state(self, saved: Mapping[str, Any], param: Tensor, source: SavedGroup, request: LoadRequest) -> Group:
        """One parameter's state, checked."""

    def prepare(self, staged: Staged, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        """The last call that may fail. It gives the function that makes the change, which cannot."""

        def commit() -> None:
            for group, new in zip(self.optimizer.param_groups, staged.groups):
                group.update(new)
            self.optimizer.state.update(staged.other_state)
            self.optimizer.state.update({param: for_users(state, param) for param, state in staged.state.items()})

        return commit

    def check_tag(self, saved: Group, current: Group) -> None:
        if saved.get("rule", current["rule"]) != current["rule"]:
            raise StateMismatch(
                f"the checkpoint holds the state of {saved['rule']!r}, "
                f"but {type(self.optimizer).__name__} runs the rule {current['rule']!r}"
            )
