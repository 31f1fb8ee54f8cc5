"""What the table says of one kind of optimizer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._errors import brief
from .objects import StateOptions

Group = Mapping[str, Any]
State = Mapping[str, Any]


@dataclass(frozen=True)
class Foreign:
    """Settings that both sides spell alike are not listed.

    Attributes:
        library: Its top-level package.
        classes: A pattern for its classes' names.
        key: Our optimizer in the registry.
        rule: That optimizer's rule, whose state it has.
        saved_by_it: Tells its checkpoints, from a group and the state of one of the group's parameters. It is left out
            where they look like ours.
        renamed: Its names for settings, with ours.
        implied: Settings of ours that it has no choice in, or a function from its group to them.
        lacking: Settings of its own that we lack, each with the value at which it equals us.
        unused: Keys of its groups that change no result, or that `implied` or `state` reads.
        attributes: Settings of ours that it keeps on the object, and does not save.
        unsaved: Settings of ours that it lacks, and that may have any value when its state is loaded.
        first_beta: The setting of ours that it keeps as `betas[0]`, if we have no `betas`.
        in_trainer: A pattern for its names in transformers' `optim`, without `paged_` and the bits.
        held: From the optimizer itself to how it holds its state.
        state: From a parameter's state and its group to our state, in floats.
    """

    library: str
    classes: str
    key: str
    rule: str
    saved_by_it: Callable[[Group, State], bool] | None = None
    renamed: Mapping[str, str] = field(default_factory=dict)
    implied: Group | Callable[[Group], Group] = field(default_factory=dict)
    lacking: Group = field(default_factory=dict)
    unused: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()
    unsaved: tuple[str, ...] = ()
    first_beta: str | None = None
    in_trainer: str | None = None
    held: Callable[[Any], StateOptions] = lambda optimizer: StateOptions({})
    state: Callable[[State, Group], State] = lambda state, group: state

    def settings(self, group: Group) -> dict[str, Any]:
        """The group in our terms, or a ValueError that names what we lack."""
        if differing := [key for key, same in self.lacking.items() if group.get(key, same) not in (same, None)]:
            found = ", ".join(f"{key}={brief(group[key])}" for key in differing)
            raise ValueError(f"{self.library}'s optimizer has {found}, which our {self.key} lacks")
        left_out = (*self.lacking, *self.unused)
        settings = {self.renamed.get(key, key): value for key, value in group.items() if key not in left_out}
        return {**settings, **(self.implied(group) if callable(self.implied) else self.implied)}
