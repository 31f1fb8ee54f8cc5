"""Reading saved groups and state for a fused optimizer, its own or another library's."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._errors import under
from ..backends.program import COMPENSATION, Variant, build_program
from .checkpoint import Group, Restorer
from .decay import DECOUPLED, DESCRIPTIONS, L2, SCALED
from .layout import signature
from .operands import new_state
from .options import HINTS
from .settings import plain

if TYPE_CHECKING:
    from .fused import FusedOptimizer

# An untagged checkpoint is known by its groups' keys. These may be absent, as older versions lack them...
_ADDED_LATER = ("maximize", "decoupled_weight_decay", *HINTS)
# ...each of these gives another optimizer away...
_TELLTALE = ("betas", "amsgrad", "nesterov", "centered", "lr_in_momentum")
# ...and these are timm's, for behaviour that is not implemented here.
_MUST_BE_OFF = ("caution", "corrected_weight_decay")


class FusedRestorer(Restorer):
    optimizer: FusedOptimizer

    def read_group(self, saved: Group, current: Group, hparams: str | None) -> Group:
        self.check_tag(saved, current)
        saved = plain(saved) if "rule" in saved else self._read_untagged(plain(saved), current, hparams)
        with under("the checkpoint"):
            self.optimizer._check_settings({**current, **saved})
        theirs = saved.pop("decay_style", None)
        ours = self.optimizer.decay_style_of({**current, **saved})
        if theirs not in (None, ours) and hparams != "config":
            raise ValueError(
                f"the checkpoint was trained with {DESCRIPTIONS.get(theirs, theirs)}, but {self._name} has "
                f"{DESCRIPTIONS[ours]}. Pass hparams='config' to keep its moments under the configured settings"
            )
        return {**saved, "decay_style": ours}

    def _read_untagged(self, saved: Group, current: Group, hparams: str | None) -> Group:
        defaults = self.optimizer.defaults
        lacking = [key for key in defaults if key not in saved and key not in _ADDED_LATER]
        foreign = [key for key in _TELLTALE if key in saved and key not in defaults]
        foreign += [key for key in _MUST_BE_OFF if saved.get(key)]
        if lacking or foreign:
            clues = [f"{verb} {', '.join(keys)}" for verb, keys in (("lack", lacking), ("have", foreign)) if keys]
            raise ValueError(f"the checkpoint is not from {self._name}: its groups {' and '.join(clues)}")
        if saved.pop("buffer", None) is not None:  # torch_optimizer.RAdam's cache; that class scales its decay by lr
            saved["decoupled_weight_decay"] = True
        saved["decay_lr"] = float(saved["initial_lr" if "initial_lr" in saved else "lr"])

        decay = saved.get("weight_decay", 0)
        if self.optimizer.decay_style_of(current) == DECOUPLED:
            if decay != current.get("weight_decay", 0) and hparams is None:
                raise ValueError(
                    f"the checkpoint does not say its decay style, and its weight_decay {decay:g} is not the "
                    f"configured {current['weight_decay']:g}. {self._name} would multiply weights by {1 - decay:g} "
                    "every step. Pass hparams='config' to keep the configured value, or 'checkpoint' to take that one"
                )
        elif decay and "decoupled_weight_decay" in saved:
            saved["decay_style"] = SCALED if saved["decoupled_weight_decay"] else L2
        if "decoupled_weight_decay" not in defaults:
            saved.pop("decoupled_weight_decay", None)
        return saved

    def read_state(self, saved: Mapping[str, Any], param: Tensor, saved_group: Group, notes: list[str]) -> Group:
        optimizer = self.optimizer
        steps = optimizer._steps_in(saved)
        state = {"step": torch.tensor(steps, dtype=torch.float32, device="cpu")}
        for name, value in saved.items():
            if name == "step" or value is None:
                continue
            if name == COMPENSATION and optimizer.rounding != "kahan":
                notes.append("the checkpoint's Kahan compensation is dropped, since rounding is not 'kahan'")
            elif name in optimizer.rule.states or name == COMPENSATION:
                if not isinstance(value, Tensor) or value.shape != param.shape:
                    found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else "is no tensor"
                    raise ValueError(f"its shape is {tuple(param.shape)}, but the saved {name!r} {found}")
                state[name] = new_state(param, optimizer.state_dtype, value)
            elif "rule" in saved_group:  # the user's own addition
                state[name] = copy.deepcopy(value)
            else:
                raise ValueError(f"it holds {name!r}, which {self._name} does not have: it is another optimizer's")
        needed = self._states_used({**optimizer.defaults, **saved_group}) & self._states_used(optimizer.defaults)
        if steps and (lacking := sorted(needed - state.keys())):
            raise ValueError(f"it lacks {', '.join(lacking)}, which {self._name} needs")
        return state

    def _states_used(self, group: Group) -> set[str]:
        rule, real = self.optimizer.rule, torch.float32
        coefficients = signature(rule.coefficients(self.optimizer._checker().read(group), 1))
        return set(build_program(Variant(rule, coefficients, real, real, real)).states)

    @property
    def _name(self) -> str:
        return type(self.optimizer).__name__
