"""Loading for another library's optimizer, which knows best how to load its own state."""

from __future__ import annotations

import copy
import inspect
import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._numbers import plain
from .._torch import holds_hooks
from ..migrate.state_dicts import is_not_saved
from ..params.widening import to_widen, widened
from .format import MEMBER_EXTRAS, Group
from .restorer import LoadRequest, Restorer, SavedGroup, Staged, StateMismatch
from .saving import alone


class UnfusedRestorer(Restorer):
    def __init__(self, optimizer: Optimizer, member_number: int, rounding: str) -> None:
        super().__init__(optimizer)
        self._member_number, self._rounding = member_number, rounding
        self._progress: dict[int, Group] = {}  # by the id of the group that is to get it

    def read_group(self, saved: Group, sample: Mapping[str, Any], current: Group, request: LoadRequest) -> SavedGroup:
        self.check_tag(saved, current)
        if "rule" not in saved:
            # Switches that are off may be newer than the checkpoint.
            lacking = [key for key, default in self.optimizer.defaults.items() if default and key not in saved]
            if lacking:
                name = type(self.optimizer).__name__
                raise StateMismatch(f"the checkpoint is not from {name}: its groups lack {', '.join(lacking)}")
        # Some classes count their steps in the groups. That is state, so it loads whoever's hparams win.
        settings = {*_arguments(type(self.optimizer)), "base_lr"}  # Apollo's copy of its lr
        counters = (self.optimizer.defaults.keys() - settings) & saved.keys()
        self._progress.setdefault(id(current), copy.deepcopy({key: saved[key] for key in counters}))
        return SavedGroup(plain(saved))

    def read_state(self, saved: Mapping[str, Any], param: Tensor, source: SavedGroup, request: LoadRequest) -> Group:
        saved = {key: value for key, value in saved.items() if not is_not_saved(value) or isinstance(value, Mapping)}
        shapes = _shapes(saved)
        if shapes and param.shape not in shapes.values():  # it is factored or packed, or else another parameter's
            for name, shape in self._shapes_after_a_step(param, source.group).items():
                if shapes.get(name, shape) != shape:
                    found = tuple(shapes[name])
                    raise StateMismatch(f"its shape is {tuple(param.shape)}, but the saved {name!r} has shape {found}")
        try:
            return copy.deepcopy(dict(saved))
        except NotImplementedError:  # torchao's quantised tensors can be saved, but not cloned
            return pickle.loads(pickle.dumps(dict(saved)))

    def _shapes_after_a_step(self, param: Tensor, group: Group) -> dict[str, torch.Size]:
        """The shapes of the state, found by stepping a scratch tensor. If that fails, those of the present state."""
        scratch = torch.ones_like(param).requires_grad_()
        scratch.grad = torch.ones_like(param)
        twin = object.__new__(type(self.optimizer))
        attributes = {
            key: copy.copy(v) for key, v in vars(self.optimizer).items() if key != "step" and not holds_hooks(key)
        }
        groups = [{**copy.deepcopy(group), "params": [scratch]}]
        try:
            with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
                warnings.simplefilter("ignore")
                Optimizer.__setstate__(twin, {**attributes, "state": defaultdict(dict), "param_groups": []})
                twin.add_param_group(groups[0])
                twin.step()
                return _shapes(twin.state_dict()["state"][0])
        except Exception:  # it may need a closure, sparse gradients, or state that its constructor makes
            return _shapes(self.optimizer.state.get(param, {}))

    def prepare(self, staged: Staged, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        """Load through the class's own method, which places and converts state as that class needs."""
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        packed = {**checkpoint.get(MEMBER_EXTRAS, {}).get(self._member_number, {}), "param_groups": []}
        packed["state"], position = dict(staged.other_state), 0
        for group, new in zip(groups, staged.groups):
            numbered = dict(enumerate(group["params"], position))
            packed["state"].update({n: staged.state[param] for n, param in numbered.items() if param in staged.state})
            progress = self._progress.get(id(group), {})
            packed["param_groups"].append({**group, **progress, **new, "params": list(numbered)})
            position += len(numbered)

        before = dict(vars(optimizer))
        try:
            with alone(optimizer):
                optimizer.param_groups = [dict(group) for group in groups]
                with widened(optimizer, to_widen(optimizer, self._rounding)):  # or torch would round the state
                    optimizer.load_state_dict(packed)
                loaded = dict(vars(optimizer))
        finally:  # nothing shows until every member has loaded
            vars(optimizer).clear()
            vars(optimizer).update(before)

        def commit() -> None:
            vars(optimizer).update({**loaded, "param_groups": groups, "state": before["state"]})
            super(UnfusedRestorer, self).prepare(Staged(loaded["param_groups"], loaded["state"], {}), checkpoint)()

        return commit


def _arguments(cls: type) -> set[str]:
    """The names that its constructor takes, with those of its bases, to which it may pass keywords on."""
    constructors = (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base))
    return {name for constructor in constructors for name in inspect.signature(constructor).parameters}


def _shapes(state: Mapping[str, Any]) -> dict[str, torch.Size]:
    shapes = {name: value.shape for name, value in state.items() if isinstance(value, Tensor) and value.ndim}
    for inner in (value for value in state.values() if isinstance(value, Mapping)):
        shapes |= _shapes(inner)
    return shapes
