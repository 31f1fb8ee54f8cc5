"""Reading saved groups and state for a fused optimizer, its own or another library's."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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
from ..params.eight_bit import check_eight_bit, eight_bit_keys, eight_bit_names
from ..params.operands import local
from ..params.pinned import Pinned, Size
from ..params.state import STORAGE_KEYS, converted, holds, is_on_host, new_count, pinned_size, state_shape, steps_in
from ..schedules.fields import UNSCHEDULED, unscheduled
from ..step.binding import Method
from .format import FORMAT_WITH_8_BITS, Group, is_unsaved
from .restorer import Misfit, Request, Restorer, Source, Staged

# A group may lack these, as older versions do.
_ADDED_LATER = (
    "maximize", "decoupled_weight_decay", "foreach", "fused", "capturable", "differentiable",
    "cautious", "cautious_decay", "ema_decay", "ema_warmup",
)  # fmt: skip
# In a checkpoint without our tag, each of these gives another optimizer away.
_TELLTALE = ("betas", "amsgrad", "nesterov", "centered", "lr_in_momentum")
# Every release has saved these with its tag.
_OURS = ("decay_lr", "rounding_seed", "decay_style", "skipped_steps")


class FusedRestorer(Restorer):
    """`check` gives a group's settings as the step reads them, or raises. All groups agree on `shared`."""

    def __init__(self, optimizer: Any, method: Method, check: Callable[[Group], Group], shared: Sequence[str]) -> None:
        super().__init__(optimizer)
        self._shared = shared
        self._method, self._name, self._check = method, method.owner, check
        self._style_of: Callable[[Group], str] = optimizer.decay_style_of
        self._once_there_is_room: list[tuple[Tensor, str, Callable[[Pinned], Group]]] = []
        self._to_pin: list[tuple[Tensor, str, Callable[[Pinned], Group]]] = []
        self._pinned_sizes: list[Size] = []

    def read_group(self, saved: Group, sample: Mapping[str, Any], current: Group, request: Request) -> Source:
        if saved.get("rule") != current["rule"] and fold(saved.get("rule")) == fold(current["rule"]):
            # The class that this one stands in for, inside a recipe. The tag is its name.
            saved = {key: value for key, value in saved.items() if key != "rule"}
        self.check_tag(saved, current)
        if "rule" in saved:
            source = Source(self._read_tagged(plain(saved), current, request))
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

    def _read_tagged(self, saved: Group, current: Group, request: Request) -> Group:
        expected = [*self.optimizer.defaults, *_OURS]
        if lacking := [key for key in expected if key not in saved and key not in _ADDED_LATER]:
            request.notes.append(f"the checkpoint lacks {', '.join(lacking)}, so the configured values stay")
        for field in saved.get(UNSCHEDULED, ()):
            if field not in saved and (key := "betas" if field.startswith("beta") else field) not in saved:
                raise ValueError(f"the checkpoint's `{UNSCHEDULED}` has {field}, but its group lacks `{key}`")
        return {"lr": current["lr"], **saved}

    def _read_untagged(self, given: Group, sample: Mapping[str, Any], current: Group, request: Request) -> Source:
        defaults, foreign = self.optimizer.defaults, by_checkpoint(self._method.rule.name, given, sample)
        saved = foreign.settings(given) if foreign else dict(given)
        optional = (*_ADDED_LATER, *foreign.attributes, *foreign.unsaved) if foreign else _ADDED_LATER
        lacking = [key for key in defaults if key not in saved and key not in optional]
        odd = [key for key in _TELLTALE if key in saved and key not in defaults]
        if lacking or odd:
            clues = [f"{verb} {', '.join(keys)}" for verb, keys in (("lack", lacking), ("have", odd)) if keys]
            raise Misfit(f"the checkpoint is not from {self._name}: its groups {' and '.join(clues)}")
        if foreign and saved.get("clip") is not None and request.clip is None:
            clip = saved["clip"]
            request.notes.append(f"{foreign.library}'s optimizer also clipped the global norm: set clip={clip} here")
        if saved["lr"] is None:
            raise ValueError("the checkpoint's `lr` is None")
        saved["decay_lr"] = float(saved["lr"] if saved.get("initial_lr") is None else saved["initial_lr"])
        self._read_decay_style(saved, current, request)
        return Source(saved, functools.partial(foreign.state, group=given) if foreign else dict)  # type: ignore[call-arg]

    def _read_decay_style(self, saved: Group, current: Group, request: Request) -> None:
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

    def read_state(self, saved: Mapping[str, Any], param: Tensor, source: Source, request: Request) -> Group:
        method, group = self._method, source.group
        settings = self._check({**self.optimizer.defaults, **group})
        rest = {key: value for key, value in source.respell(saved).items() if not (value is None or is_unsaved(value))}
        if eight_bit_names(rest) and group.get("format_version") != FORMAT_WITH_8_BITS:
            raise ValueError(
                "the checkpoint's `format_version` says that it has no 8-bit codes, so these were not filled from it. "
                "Load it into an optimizer with state_dtype='fp32', and that one's state_dict into this"
            )
        steps = self._steps_in(rest, settings, is_ours="rule" in group)
        program = method.program(param, torch.float32, settings, 0)
        configured = method.program(param, torch.float32, self._check({**group, **self.optimizer.defaults}), 0)
        needed = program.states.keys() & configured.states.keys() & method.rule.states.keys()
        lacking = sorted(name for name in needed if not holds(rest, name))
        if group.get("ema_decay") is not None and AVERAGE in program.states and AVERAGE not in rest:
            request.notes.append(f"the checkpoint has `ema_decay` but no {AVERAGE}, which starts afresh")

        state = {"step": new_count(steps)}
        for name, layout in state_layouts(program.variant).items():
            held = {key: rest.pop(key) for key in (name, *eight_bit_keys(name)) if key in rest}
            is_add_on = name not in method.rule.states
            has_fallen_behind = is_add_on and name == AVERAGE and group.get("ema_decay") is None
            if held and is_add_on and name == COMPENSATION and settings["storage"].rounding != "kahan":
                request.notes.append("the checkpoint's Kahan compensation is dropped, since rounding is not 'kahan'")
            elif held and not has_fallen_behind:
                _check_saved(name, held, param, state_shape(layout, param.shape, settings))
                state |= self._placed(name, layout, param, held, settings)
        for name in rest.keys() - {"step"}:
            if "rule" not in group:
                raise Misfit(f"it holds {name!r}, which {self._name} does not have: it is another optimizer's")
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
        if comes_from_host and not local(param).is_cpu and holds(self.optimizer.state.get(param, {}), name):
            self._once_there_is_room.append((param, name, convert))  # a full device cannot hold the old and the new
            return held
        return convert(Pinned())

    def prepare(self, staged: Staged, checkpoint: Mapping[str, Any]) -> Callable[[], None]:
        def convert_all(waiting: list[tuple[Tensor, str, Callable[[Pinned], Group]]], pinned: Pinned) -> None:
            for param, name, convert in waiting:
                if param in staged.state:
                    new = convert(pinned)
                    for key in (name, *eight_bit_keys(name)):
                        staged.state[param].pop(key, None)
                    staged.state[param].update(new)

        self._keep_settings_that_shapes_need(staged)
        self._share_among_groups(staged)
        convert_all(self._to_pin, Pinned(self._pinned_sizes))
        hand_over = super().prepare(staged, checkpoint)

        def commit() -> None:
            hand_over()
            # The state is whole by now. Should this run out of memory after all, the next step would move the rest.
            convert_all(self._once_there_is_room, Pinned())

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


def _check_saved(name: str, held: Mapping[str, Any], param: Tensor, shape: tuple[int, ...]) -> None:
    key = name if name in held else eight_bit_keys(name)[0]
    value = held.get(key)
    if not isinstance(value, Tensor):
        raise ValueError(f"the saved {key!r} is {brief(value)}, and no tensor")
    if value.shape != shape:
        raise Misfit(f"its shape is {tuple(param.shape)}, but the saved {key!r} has shape {tuple(value.shape)}")
    if name not in held:
        check_eight_bit(name, held)
    elif not (value.is_floating_point() or value.is_complex()) or (value.is_meta and not param.is_meta):
        raise ValueError(f"the saved {key!r} is {value.dtype} on {value.device}, and holds no floats")
