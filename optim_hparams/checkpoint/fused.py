"""Reading saved groups and state for a fused optimizer, its own or another library's."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import fold, under
from .._numbers import plain
from ..compiler.decay import DECOUPLED, DESCRIPTIONS, L2, SCALED
from ..compiler.rounding import COMPENSATION
from ..compiler.trace import state_layouts
from ..params.sharding import is_dtensor
from ..params.state import check_eight_bit, converted, eight_bit_keys, fits, holds, new_count, state_shape, steps_in
from ..schedules.fields import unscheduled
from ..step.binding import Method
from .loading import Group, Restorer

# An untagged checkpoint is known by its groups' keys. These may be absent, as older versions lack them...
_ADDED_LATER = (
    "maximize", "decoupled_weight_decay", "foreach", "fused", "capturable", "differentiable",
    "cautious", "cautious_decay", "ema_decay",
)  # fmt: skip
# ...each of these gives another optimizer away...
_TELLTALE = ("betas", "amsgrad", "nesterov", "centered", "lr_in_momentum")
# ...and these stand for behaviour of timm's or transformers' that is not implemented here.
_MUST_BE_OFF = ("caution", "corrected_weight_decay", "relative_step", "grad_averaging")


class Upstream(NamedTuple):
    """How the checkpoints of the class that an optimizer stands in for differ from its own."""

    lacks_settings: tuple[str, ...] = ()
    has_extra_state: tuple[str, ...] = ()  # that no step reads


class FusedRestorer(Restorer):
    """`check` gives a group's settings as the step reads them, or raises."""

    def __init__(self, optimizer: Any, method: Method, check: Callable[[Group], Group], upstream: Upstream) -> None:
        super().__init__(optimizer)
        self._method, self._name, self._check, self._upstream = method, method.owner, check, upstream
        self._style_of: Callable[[Group], str] = optimizer.decay_style_of

    def read_group(self, saved: Group, current: Group, hparams: str | None) -> Group:
        if saved.get("rule") != current["rule"] and fold(saved.get("rule")) == fold(current["rule"]):
            # The class that this one stands in for, inside a recipe. The tag is its name.
            saved = {key: value for key, value in saved.items() if key != "rule"}
        self.check_tag(saved, current)
        saved = plain(saved) if "rule" in saved else self._read_untagged(plain(saved), current, hparams)
        with under("the checkpoint"):
            self._check({**current, **saved})
        theirs = saved.pop("decay_style", None)
        ours = self._style_of({**current, **saved})
        if theirs not in (None, ours) and hparams != "config":
            raise ValueError(
                f"the checkpoint was trained with {DESCRIPTIONS.get(theirs, theirs)}, but {self._name} has "
                f"{DESCRIPTIONS[ours]}. Pass hparams='config' to keep its moments under the configured settings"
            )
        return {**saved, "decay_style": ours}

    def _read_untagged(self, saved: Group, current: Group, hparams: str | None) -> Group:
        defaults = self.optimizer.defaults
        lacking = [key for key in defaults if key not in (*saved, *_ADDED_LATER, *self._upstream.lacks_settings)]
        foreign = [key for key in _TELLTALE if key in saved and key not in defaults]
        foreign += [key for key in _MUST_BE_OFF if saved.get(key)]
        if lacking or foreign:
            clues = [f"{verb} {', '.join(keys)}" for verb, keys in (("lack", lacking), ("have", foreign)) if keys]
            raise ValueError(f"the checkpoint is not from {self._name}: its groups {' and '.join(clues)}")
        if saved.pop("buffer", None) is not None:  # torch_optimizer.RAdam's cache; that class scales its decay by lr
            saved["decoupled_weight_decay"] = True
        saved["decay_lr"] = float(saved["initial_lr" if "initial_lr" in saved else "lr"])

        decay = unscheduled(saved).get("weight_decay", 0)
        if self._style_of(current) == DECOUPLED:
            if decay != unscheduled(current).get("weight_decay", 0) and hparams is None:
                raise ValueError(
                    f"the checkpoint does not say its decay style, and its weight_decay {decay:g} is not the "
                    f"configured {current['weight_decay']:g}. {self._name} would multiply weights by {1 - decay:g} "
                    "every step. Pass hparams='config' to keep the configured value, or 'checkpoint' to take that one"
                )
        elif decay and "decoupled_weight_decay" in saved:
            saved["decay_style"] = SCALED if saved["decoupled_weight_decay"] else L2
        if len({self._style_of({**current, "decoupled_weight_decay": on}) for on in (True, False)}) == 1:
            saved.pop("decoupled_weight_decay", None)  # it is no switch here
        return saved

    def read_state(self, saved: Mapping[str, Any], param: Tensor, group: Group, notes: list[str]) -> Group:
        method, defaults = self._method, self.optimizer.defaults
        settings, steps = self._check({**defaults, **group}), steps_in(saved, method.rule)
        program = method.program(param, torch.float32, settings, 0)
        state, rest = {"step": new_count(steps)}, {key: value for key, value in saved.items() if value is not None}
        for name, layout in state_layouts(program.variant).items():
            held = {key: rest.pop(key) for key in (name, *eight_bit_keys(name)) if key in rest}
            if held and name == COMPENSATION and name not in method.rule.states and method.rounding != "kahan":
                notes.append("the checkpoint's Kahan compensation is dropped, since rounding is not 'kahan'")
            elif held:
                _check_saved(name, held, param, state_shape(layout, param.shape, settings))
                if layout.dtype == torch.uint8 and not is_dtensor(param) and fits(name, layout, param, held):
                    state |= {key: value.clone() for key, value in held.items()}
                else:
                    state |= converted(name, layout, param, held, settings)
        for name in rest.keys() - {"step", *self._upstream.has_extra_state}:
            if "rule" not in group:
                raise ValueError(f"it holds {name!r}, which {self._name} does not have: it is another optimizer's")
            state[name] = copy.deepcopy(rest[name])  # the user's own addition

        configured = method.program(param, torch.float32, self._check({**group, **defaults}), 0)
        needed = program.states.keys() & configured.states.keys() & method.rule.states.keys()
        if steps and (lacking := sorted(name for name in needed if not holds(state, name))):
            raise ValueError(f"it lacks {', '.join(lacking)}, which {self._name} needs")
        return state


def _check_saved(name: str, held: Mapping[str, Any], param: Tensor, shape: tuple[int, ...]) -> None:
    value = held.get(name, held.get(eight_bit_keys(name)[0]))
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else "is no tensor"
        raise ValueError(f"its shape is {tuple(param.shape)}, but the saved {name!r} {found}")
    if name not in held:
        check_eight_bit(name, held)
