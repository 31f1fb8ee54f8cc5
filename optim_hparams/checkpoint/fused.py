"""Reading saved groups and state for a fused optimizer, its own or another library's."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import brief, fold, under
from .._numbers import plain
from ..compiler.averaging import AVERAGE
from ..compiler.coefficients import all_coefficients
from ..compiler.decay import DECOUPLED, DESCRIPTIONS, L2, SCALED
from ..compiler.program import StateLayout
from ..compiler.rounding import COMPENSATION
from ..compiler.trace import state_layouts
from ..foreign.table import by_checkpoint
from ..migrate.state_dicts import is_not_saved
from ..params.coded_state import as_stored
from ..params.eight_bit import check_eight_bit, eight_bit_keys
from ..params.operands import local
from ..params.pinned import Pinned, Size
from ..params.state import (
    STORAGE_KEYS,
    converted,
    holds,
    is_on_host,
    new_count,
    pinned_size,
    state_shape,
    steps_in,
    store,
)
from ..schedules.fields import UNSCHEDULED, unscheduled
from ..step.binding import Method
from .format import CODE_ORDERS, Group
from .restorer import LoadRequest, Restorer, SavedGroup, Staged, StateMismatch

# Another library's groups may lack these, and the add-ons.
_OPTIONAL = ("maximize", "decoupled_weight_decay", "foreach", "fused", "capturable", "differentiable")
# In a checkpoint without our tag, each of these gives another optimizer away.
_TELLTALE = ("betas", "amsgrad", "nesterov", "centered", "lr_in_momentum")
# A checkpoint with our tag has these.
_OURS = ("decay_lr", "rounding_seed", "decay_style", "skipped_steps")


class _Expected(NamedTuple):
    """What is the same for the like parameters of one saved group."""

    settings: Group
    layouts: Mapping[str, StateLayout]
    needed: list[str]  # the states that a parameter which has stepped must have
    is_averaged: bool


class FusedRestorer(Restorer):
    """Checks and converts a checkpoint for one fused optimizer.

    Args:
        check: Gives a group's settings as the step reads them, or raises.
        shared: The settings that all groups agree on.
        add_ons: With the values that leave them off. Those are not restored, so that a resumed run can turn one on.
    """

    def __init__(
        self, optimizer: Any, method: Method, check: Callable[[Group], Group], shared: Sequence[str], add_ons: Group
    ) -> None:
        super().__init__(optimizer)
        self._shared, self._add_ons, self._optional = shared, add_ons, (*_OPTIONAL, *add_ons)
        self._settings: dict[
            int, tuple[SavedGroup, Group]
        ] = {}  # by the source's id, which stays its own while it is here
        self._expected: dict[Hashable, _Expected] = {}
        self._method, self._name, self._check = method, method.owner, check
        self._style_of: Callable[[Group], str] = optimizer.decay_style_of
        self._once_there_is_room: list[tuple[Tensor, str, Callable[[Pinned], Group]]] = []
        self._to_pin: list[tuple[Tensor, str, Callable[[Pinned], Group]]] = []
        self._pinned_sizes: list[Size] = []

    def read_group(self, saved: Group, sample: Mapping[str, Any], current: Group, request: LoadRequest) -> SavedGroup:
        if saved.get("rule") != current["rule"] and fold(saved.get("rule")) == fold(current["rule"]):
            # The class that this one stands in for, inside a recipe. The tag is its name.
            saved = {key: value for key, value in saved.items() if key != "rule"}
        self.check_tag(saved, current)
        off = {key for key, value in saved.items() if value is self._add_ons.get(key, ...)}
        saved = {key: value for key, value in saved.items() if key not in off}
        if UNSCHEDULED in saved:
            saved[UNSCHEDULED] = {field: base for field, base in saved[UNSCHEDULED].items() if field not in off}
        if "rule" in saved:
            source = SavedGroup(self._read_tagged(plain(saved), current, request))
        else:
            source = self._read_untagged(plain(saved), sample, current, request)
        storage = {key: current[key] for key in ("params", *STORAGE_KEYS) if key in current}
        saved = {key: value for key, value in source.group.items() if key not in STORAGE_KEYS} | storage
        progress = {name: saved.pop(name, None) for name in self._method.rule.kept}
        for name, value in progress.items():
            if not isinstance(value, int | float) or not math.isfinite(value):
                raise ValueError(f"the checkpoint's `{name}` is {brief(value)}, and {self._name} needs a number")
        with under("the checkpoint"):
            self._check({**current, **saved, **progress})
        theirs, ours = saved.pop("decay_style", None), self._style_of({**current, **saved})
        if theirs not in (None, ours) and request.hparams != "config":
            raise ValueError(
                f"the checkpoint's `decay_style` is {DESCRIPTIONS.get(theirs, brief(theirs))}, but {self._name} has "
                f"{DESCRIPTIONS[ours]}"
                + request.advice("Pass {0}='config' to keep its moments under the configured settings")
            )
        return source._replace(group={**saved, "decay_style": ours}, progress=progress)

    def _read_tagged(self, saved: Group, current: Group, request: LoadRequest) -> Group:
        expected = [*self.optimizer.defaults, *_OURS]
        if lacking := [key for key in expected if key not in saved and key not in self._optional]:
            request.notes.append(f"the checkpoint lacks {', '.join(lacking)}, so the configured values stay")
        for field in saved.get(UNSCHEDULED, ()):
            if field not in saved and (key := "betas" if field.startswith("beta") else field) not in saved:
                raise ValueError(f"the checkpoint's `{UNSCHEDULED}` has {field}, but its group lacks `{key}`")
        return {"lr": current["lr"], **saved}

    def _read_untagged(
        self, given: Group, sample: Mapping[str, Any], current: Group, request: LoadRequest
    ) -> SavedGroup:
        defaults, foreign = self.optimizer.defaults, by_checkpoint(self._method.rule.name, given, sample)
        saved = foreign.settings(given) if foreign else dict(given)
        optional = (*self._optional, *foreign.attributes, *foreign.unsaved) if foreign else self._optional
        lacking = [key for key in defaults if key not in saved and key not in optional]
        odd = [key for key in _TELLTALE if key in saved and key not in defaults]
        if lacking or odd:
            clues = [f"{verb} {', '.join(keys)}" for verb, keys in (("lack", lacking), ("have", odd)) if keys]
            raise StateMismatch(f"the checkpoint is not from {self._name}: its groups {' and '.join(clues)}")
        if foreign and saved.get("clip") is not None and request.clip is None:
            clip = saved["clip"]
            request.notes.append(f"{foreign.library}'s optimizer also clipped the global norm: set clip={clip} here")
        if saved["lr"] is None:
            raise ValueError("the checkpoint's `lr` is None")
        saved["decay_lr"] = float(saved["lr"] if saved.get("initial_lr") is None else saved["initial_lr"])
        self._read_decay_style(saved, current, request)
        return SavedGroup(saved, functools.partial(foreign.state, group=given) if foreign else dict)  # type: ignore[call-arg]

    def _read_decay_style(self, saved: Group, current: Group, request: LoadRequest) -> None:
        decay = unscheduled(saved).get("weight_decay", 0)
        if self._style_of(current) == DECOUPLED:
            if decay != unscheduled(current).get("weight_decay", 0) and request.hparams is None:
                raise ValueError(
                    f"the checkpoint does not say its decay style, and its weight_decay {decay:g} is not the "
                    f"configured {current['weight_decay']:g}. {self._name} would multiply weights by {1 - decay:g} "
                    "every step"
                    + request.advice("Pass {0}='config' to keep the configured value, or 'checkpoint' to take that one")
                )
        elif decay and "decoupled_weight_decay" in saved:
            saved["decay_style"] = SCALED if saved["decoupled_weight_decay"] else L2
        if len({self._style_of({**current, "decoupled_weight_decay": on}) for on in (True, False)}) == 1:
            saved.pop("decoupled_weight_decay", None)  # it is no switch here

    def _expected_of(self, param: Tensor, source: SavedGroup) -> _Expected:
        method, group, defaults = self._method, source.group, self.optimizer.defaults
        if id(source) not in self._settings:
            self._settings[id(source)] = source, self._check({**defaults, **group})
        settings = self._settings[id(source)][1]
        kind = id(source), param.dtype, param.ndim, param.device, settings["storage"].dtype_for(param)
        if kind not in self._expected:
            program = method.program(param, torch.float32, settings, 0)
            configured = method.program(param, torch.float32, self._check({**group, **defaults}), 0)
            needed = sorted(program.states.keys() & configured.states.keys() & method.rule.states.keys())
            is_averaged = group.get("ema_decay") is not None and AVERAGE in program.states
            self._expected[kind] = _Expected(settings, state_layouts(program.variant), needed, is_averaged)
        return self._expected[kind]

    def read_state(self, saved: Mapping[str, Any], param: Tensor, source: SavedGroup, request: LoadRequest) -> Group:
        method, group = self._method, source.group
        settings, layouts, needed, is_averaged = self._expected_of(param, source)
        entries = source.respell(as_stored(saved)).items()
        rest = {key: v for key, v in entries if isinstance(v, Tensor) or not (v is None or is_not_saved(v))}
        steps = self._steps_in(rest, settings, is_ours="rule" in group)
        lacking = [name for name in needed if not holds(rest, name)]
        if is_averaged and AVERAGE not in rest:
            request.notes.append(f"the checkpoint has `ema_decay` but no {AVERAGE}, which starts afresh")

        state = {"step": new_count(steps)}
        for name, layout in layouts.items():
            held = {key: rest.pop(key) for key in (name, *eight_bit_keys(name)) if key in rest}
            is_add_on = name not in method.rule.states
            has_fallen_behind = is_add_on and name == AVERAGE and group.get("ema_decay") is None
            if held and is_add_on and name == COMPENSATION and settings["storage"].rounding != "kahan":
                request.notes.append("the checkpoint's Kahan compensation is dropped, since rounding is not 'kahan'")
            elif held and not has_fallen_behind:
                held = _with_saved_order(name, held, group)
                _check_saved(name, held, param, state_shape(layout, param.shape, settings))
                state |= self._placed(name, layout, param, held, settings)
        for name in rest.keys() - {"step"}:
            if "rule" not in group:
                raise StateMismatch(f"it holds {name!r}, which {self._name} does not have: it is another optimizer's")
            state[name] = copy.deepcopy(rest[name])  # the user's own addition
        if steps and lacking:
            raise ValueError(f"it lacks {', '.join(lacking)}, which {self._name} needs")
        return state

    def _steps_in(self, saved: Mapping[str, Any], settings: Group, is_ours: bool) -> float:
        rule = self._method.rule
        if "step" not in saved:  # some libraries keep no count where all steps but the first are alike
            if is_ours or all_coefficients(rule, settings, 2) != all_coefficients(rule, settings, 1000):
                raise ValueError(f"it lacks its count `step`, which {self._name} needs")
        elif not isinstance(saved["step"], int | float | Tensor) or torch.as_tensor(saved["step"]).numel() != 1:
            raise ValueError(f"its count `step` is {brief(saved['step'])}")
        return steps_in(saved, rule)

    def _placed(self, name: str, layout: StateLayout, param: Tensor, held: Group, settings: Group) -> Group:
        """The state's entries, in memory of their own."""
        convert = functools.partial(converted, name, layout, param, held, settings)
        if is_on_host(layout, param, settings):  # all of these are allocated together
            self._to_pin.append((param, name, convert))
            self._pinned_sizes.append(pinned_size(layout, param))
            return held
        comes_from_host = all(local(value).is_cpu for value in held.values())
        if comes_from_host and not local(param).is_cpu and name in self.optimizer.state.get(param, {}):
            self._once_there_is_room.append((param, name, convert))  # a full device cannot hold the old and the new
            return held
        return convert(Pinned())

    def prepare(self, staged: Staged, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        def convert_all(
            waiting: list[tuple[Tensor, str, Callable[[Pinned], Group]]], pinned: Pinned, states: Any
        ) -> None:
            for param, name, convert in waiting:
                if param in staged.state:
                    store(dict.fromkeys([name, *eight_bit_keys(name)]) | convert(pinned), param, states)

        self._keep_settings_that_shapes_need(staged)
        self._share_among_groups(staged)
        convert_all(self._to_pin, Pinned(self._pinned_sizes), staged.state)
        hand_over = super().prepare(staged, checkpoint)

        def commit() -> None:
            hand_over()
            # The state is whole by now. Should this run out of memory after all, the next step would move the rest.
            convert_all(self._once_there_is_room, Pinned(), self.optimizer.state)

        return commit

    def _keep_settings_that_shapes_need(self, staged: Staged) -> None:
        """A saved setting may not suit a tensor that has grown, as with Muon's `split`."""

        def suits(group: Group) -> bool:
            return not any(self._method.shape_problem(group, param.shape) for param in group["params"])

        for group, new in zip(self.optimizer.param_groups, staged.groups):
            if not suits(group | new):
                for key in [key for key in new if not suits(group | {key: new[key]})]:
                    del new[key]

    def _share_among_groups(self, staged: Staged) -> None:
        """What the optimizer has once also goes to the groups that the checkpoint has nothing for."""
        once = self._method.rule.once
        pairs = zip(self.optimizer.param_groups, staged.groups)
        if restored := next((group | new for group, new in pairs if once.keys() & new.keys()), None):
            for new in staged.groups:
                new.update({key: restored[key] for key in (*once, *self._shared)})


def _with_saved_order(name: str, held: Group, group: Group) -> Group:
    """Lay the codes out in memory as they were saved, so that each block meets its own scale."""
    key = eight_bit_keys(name)[0]
    if CODE_ORDERS not in group or type(codes := held.get(key)) is not Tensor:
        return held
    orders = (order for shape, order in group[CODE_ORDERS] if tuple(shape) == codes.shape)
    order = tuple(next(orders, range(codes.ndim)))
    if codes.permute(order).is_contiguous():
        return held
    return {**held, key: torch.empty_permuted(codes.shape, order, dtype=codes.dtype, device=codes.device).copy_(codes)}


def _check_saved(name: str, held: Mapping[str, Any], param: Tensor, shape: tuple[int, ...]) -> None:
    key = name if name in held else eight_bit_keys(name)[0]
    value = held.get(key)
    if not isinstance(value, Tensor):
        raise ValueError(f"the saved {key!r} is {brief(value)}, and no tensor")
    if value.shape != shape:
        raise StateMismatch(f"its shape is {tuple(param.shape)}, but the saved {key!r} has shape {tuple(value.shape)}")
    if name not in held:
        check_eight_bit(name, held)
    elif not (value.is_floating_point() or value.is_complex()) or (value.is_meta and not param.is_meta):
        raise ValueError(f"the saved {key!r} is {value.dtype} on {value.device}, and holds no floats")
