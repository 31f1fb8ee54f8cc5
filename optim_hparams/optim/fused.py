"""The base of every optimizer that runs a `Rule`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from .._callers import is_built_inside_zero
from .._errors import ConfigError, brief, nearest, unknown
from .._numbers import plain
from .._torch import TAKES_LOSS_SCALE
from ..checkpoint.format import tags_for
from ..checkpoint.fused import FusedRestorer
from ..checkpoint.restorer import Restorer
from ..checkpoint.saving import fused_checkpoint
from ..compiler import averaging
from ..compiler.decay import DECOUPLED, L2, STYLES
from ..params.naming import PLANNED_FOR, placeholder_names, split_named
from ..params.pinned import InFlight
from ..params.state import IN_FP32, Storage
from ..rules import Rule
from ..step.binding import Binding, Method
from ..step.plan import Member
from .added_groups import member_for
from .averaging import Average
from .base import ClippingOptimizer
from .decay import DecayAdvisor
from .options import OPTIONS, TorchOptions, defaults_of, read_option, with_options_described
from .settings import Checker, Ranges

_ADD_ONS, _OF_STORAGE, _OPTIMIZER_WIDE = map(defaults_of, ("add-on", "storage", "optimizer"))  # type: ignore[arg-type]
# The keys of a group that are neither hyperparameters nor options.
_BOOKKEEPING = (
    "params", "param_names", "name", "lr_mult", "decay_lr", "rounding_seed", IN_FP32,
    "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum",
)  # fmt: skip


class FusedOptimizer(ClippingOptimizer):
    """An optimizer that runs `rule` as a kernel over all its tensors.

    A subclass sets `rule` and `decay_style`, and passes its hyperparameters to `__init__` as `defaults`.

    Args:
        params: Tensors, named tensors or group dicts. The dicts are not changed.
        defaults: Each group's settings unless it has its own; `lr` is required.
        **options: Any of `Options`, such as `clip` and `state_dtype`.
    """

    rule: ClassVar[Rule]
    decay_style: ClassVar[str] = L2
    _ranges: ClassVar[Ranges] = {}  # besides those of lr, weight_decay, eps and betas
    _takes_sparse_gradients: ClassVar[bool] = False
    _is_adaptive: ClassVar[bool] = True  # whether the step is not proportional to the gradient
    _needs_more_than_8_bits: ClassVar[Mapping[str, str]] = {}  # switches, each with the reason
    _same_in_all_groups: ClassVar[Sequence[str]] = ()  # the settings that `Rule.once` depends on
    _shape_settings: ClassVar[Sequence[str]] = ()  # those that `_shape_problem` reads
    _exact_arguments: ClassVar[Mapping[str, Any]] = {}  # with these, all of its arithmetic is in fp32

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.__doc__ = cls.__doc__ and with_options_described(cls.__doc__)

    def __init__(self, params: ParamsT, defaults: Mapping[str, Any], **options: Unpack[TorchOptions]) -> None:
        if taken := [name for name in defaults if name in OPTIONS and OPTIONS[name].scope != "torch"]:
            raise TypeError(f"{type(self).__name__}: {taken[0]!r} is an option of every fused optimizer. Rename yours")
        given = {name: defaults.get(name, option.default) for name, option in OPTIONS.items()}
        for name, value in options.items():
            if name not in given and name not in defaults:
                raise TypeError(f"{type(self).__name__}: {unknown('argument', name, [*defaults, *given])}")
            if name not in given and value != defaults[name]:  # a choice in the class that this one stands in for
                self._validate({**defaults, name: value})  # which may know a better reason
                raise ConfigError(f"{type(self).__name__} always has {defaults[name]}", [name])
        given.update(options)
        if self.decay_style not in STYLES:
            raise TypeError(f"{type(self).__name__}: {unknown('decay_style', self.decay_style, STYLES)}")
        self._options = {name: read_option(name, given[name]) for name in ("backend", *_OF_STORAGE)}
        self._advisor = DecayAdvisor()
        self._binding: Binding | None = None
        self._in_flight = InFlight()
        if given["fused"]:  # as torch's fused optimizers, take a GradScaler's scale inside the step
            setattr(self, TAKES_LOSS_SCALE, True)
        defaults = self._normalised({**defaults, **{name: given[name] for name in defaults_of("torch", "add-on")}})
        # Skip the version of torch.optim.AdamW and its like, whose checks and keys vary with torch's release.
        Optimizer.__init__(self, params, defaults)
        for group in self.param_groups:
            self._check_agreement(self.param_groups[0], group)
        self._start(given["clip"], given["nonfinite"], given["max_skips"])
        warms_up = [group for group in self.param_groups if group["ema_warmup"]]
        if warms_up and all(group["ema_decay"] is None for group in warms_up):
            warnings.warn("ema_warmup has no effect without ema_decay", stacklevel=3)

    @property
    def state(self) -> Any:
        """Each parameter's state. If that is offloaded, this waits until the device has finished with it."""
        self._in_flight.wait()
        if "state" not in vars(self):  # a trainer's proxy, whose `__getattr__` will find it
            raise AttributeError("state")
        return vars(self)["state"]

    @state.setter
    def state(self, state: Any) -> None:
        vars(self)["state"] = state

    @property
    def backend(self) -> str:
        return self._options["backend"]

    @property
    def rounding(self) -> str:
        return self._options["rounding"]

    @property
    def state_dtype(self) -> str:
        return self._options["state_dtype"]

    @property
    def offload(self) -> bool:
        return self._options["offload"]

    @classmethod
    def decay_style_of(cls, group: Mapping[str, Any]) -> str:
        """`l2`, `scaled` or `decoupled`. Override it where a setting chooses the style."""
        return cls.decay_style

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a copy of `param_group`. Its tensors need no names even if the other groups' have them."""
        group = self._completed(param_group)
        if hasattr(self, "_stepper"):  # the constructor's groups are the user's own choice
            member_for(param_group, [self])
        # torch wants names on every group or on none.
        everything = [*self.param_groups, group]
        unnamed = [(number, other) for number, other in enumerate(everything) if "param_names" not in other]
        unnamed = unnamed if len(unnamed) < len(everything) else []
        for group_number, other in unnamed:
            other["param_names"] = placeholder_names(group_number, len(other["params"]))
        try:
            Optimizer.add_param_group(self, group)
        except Exception:
            for _, other in unnamed:
                del other["param_names"]
            raise
        if hasattr(self, "_flat_shards"):  # `_start` notes the first groups
            self._flat_shards.note([group])

    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        """A checked copy of a group, with the defaults and our own keys."""
        if not isinstance(given, dict) or "params" not in given:
            raise TypeError(f"a parameter group is a dict with the key 'params', got {brief(given)}")
        settings = {key: value for key, value in given.items() if key not in ("params", PLANNED_FOR)}
        self._check_keys(settings)
        settings |= {name: read_option(name, settings[name]) for name in _OF_STORAGE if name in settings}
        group = self._normalised({**self.defaults, **{k: v for k, v in settings.items() if k not in _OPTIMIZER_WIDE}})
        group.setdefault("decay_lr", float(group["lr"]))
        group.setdefault("rounding_seed", 0)
        for name, start in self.rule.kept.items():
            first = group[start] if isinstance(start, str) else start
            is_shared = name in self.rule.once and self.param_groups
            group.setdefault(name, self.param_groups[0].get(name, first) if is_shared else first)
        style = self.decay_style_of(group)
        group.update(tags_for(self.rule.name), decay_style=style)
        group.update(_checked_params(given["params"], group.get("param_names")))
        for index, param in enumerate(group["params"]):
            if isinstance(param, Tensor) and (problem := self._shape_problem(group, param.shape)):
                name = repr(group["param_names"][index]) if "param_names" in group else f"{index} of its group"
                raise ConfigError(f"{type(self).__name__} cannot take parameter {name}: {problem}")
        if style == DECOUPLED:
            self._advisor.review(group)
        return group

    def _groups(self) -> list[dict[str, Any]]:
        """`param_groups`, once any that were appended or assigned by hand have been completed."""
        for group in self.param_groups:
            if "rule" not in group:
                group.update(self._completed(group))
        return self.param_groups

    def _method(self) -> Method:
        name, shapes = type(self).__name__, (self._shape_problem, self._shape_settings)
        return Method(name, self.rule, self.backend, self._takes_sparse_gradients, *shapes)

    def _settings(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """A group as the step reads it: checked, and with what the optimizer's options add."""
        settings, options = self._read(group), self._options
        storage = _read_storage(*map(group.get, _OF_STORAGE, map(options.get, _OF_STORAGE)))
        if IN_FP32 in group and "params" in group:
            exempt = (param for position, param in enumerate(group["params"]) if position in group[IN_FP32])
            storage = storage._replace(in_fp32=frozenset(map(id, exempt)))
        settings["storage"], settings["backend"] = storage, options["backend"]
        settings["decay_style"] = self.decay_style_of(settings)
        for name, start in self.rule.kept.items():
            settings.setdefault(name, settings[start] if isinstance(start, str) else start)
        for switch, reason in self._needs_more_than_8_bits.items():
            if settings[switch] and storage.state_dtype == "8bit":
                raise ConfigError(
                    f"8-bit state cannot be trusted here: {reason}. Use state_dtype bf16 or fp32", [switch]
                )
        return settings

    def _step_members(self) -> list[Member]:
        groups, binding = self._groups(), self._binding
        settings, latest_step = list(map(self._settings, groups)), 0.0
        for group in settings:
            if group["decay_style"] == DECOUPLED:
                self._advisor.review(group)
            if group.get("ema_warmup") and group["ema_decay"] is not None:
                latest_step = latest_step or self._latest_step()
                group["ema_decay"] = averaging.warmed_up(group["ema_decay"], latest_step)
        if self.rule.once:
            self._share_first_groups_numbers(settings)
        if binding is None or binding.method.rule is not self.rule or not binding.follow(groups, settings, self.state):
            binding = self._binding = Binding(self._method(), groups, settings, self.state, self._in_flight)
        return [binding]

    def _share_first_groups_numbers(self, settings: Sequence[dict[str, Any]]) -> None:
        for group in settings[1:]:
            group.update({name: settings[0][name] for name in self.rule.once})
            self._check_agreement(settings[0], group)

    def _check_agreement(self, first: Mapping[str, Any], other: Mapping[str, Any]) -> None:
        for key in self._same_in_all_groups:
            if other[key] != first[key]:
                found = f"{brief(first[key])} and {brief(other[key])}"
                raise ConfigError(f"{type(self).__name__} has one for all its groups, but they have {found}", [key])

    def _latest_step(self) -> float:
        """The coming step of the parameter that has taken most. All averages warm up by it, so they span the same."""
        states = (self.state.get(param, {}) for group in self.param_groups for param in group["params"])
        return max((float(state.get("step", 0)) for state in states), default=0) + 1

    def _averages(self) -> list[Average]:
        groups = (group for group in self.param_groups if group.get("ema_decay") is not None)
        return [Average(group, lambda param: self.state.get(param, {}).get(averaging.AVERAGE)) for group in groups]

    def _fused_members(self) -> list[FusedOptimizer]:
        return [self]

    def _restorers(self) -> list[Restorer]:
        self._groups()
        check = lambda group: self._settings(self._validate(group))  # noqa: E731
        return [FusedRestorer(self, self._method(), check, self._same_in_all_groups, _ADD_ONS)]

    def _checkpoint(self) -> dict[str, Any]:
        for group in self._groups():
            group["decay_style"] = self.decay_style_of(group)
        return fused_checkpoint(self)

    @classmethod
    def _shape_problem(cls, group: Mapping[str, Any], shape: Sequence[int]) -> str | None:
        """Why a parameter of this shape cannot be stepped, if it cannot."""
        return None

    @classmethod
    @functools.cache
    def _checker(cls) -> Checker:
        return Checker(cls, cls._ranges)

    @classmethod
    def _validate(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        """A checked copy of a group that is new or loaded. It needs no instance, so a dataclass calls it too."""
        cls._checker().validate(group)
        return cls._read(group)

    @classmethod
    def _read(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        """A checked copy of what may be edited between steps. It runs at every step, so it must be quick."""
        return cls._checker().read(group)

    def _normalised(self, group: dict[str, Any]) -> dict[str, Any]:
        checked = self._validate(plain(group))
        self._settings(checked)
        # A tensor lr stays that very tensor, which its owner may fill with new values.
        return {**checked, "lr": group["lr"]} if isinstance(group["lr"], Tensor) else checked

    def _check_keys(self, group: dict[str, Any]) -> None:
        """Groups may carry keys of the user's own, but a setting must not go unheard."""
        known = (*self.defaults, *_BOOKKEEPING, *_OF_STORAGE, *self.rule.kept)
        for key in group:
            if key in _OPTIMIZER_WIDE:
                # ZeroRedundancyOptimizer copies its arguments into the groups that it passes on.
                if not is_built_inside_zero():
                    raise ConfigError("it applies to the whole optimizer: pass it to the constructor", [key])
            elif key not in known and (meant := nearest(key, self.defaults, 0.8)):
                warnings.warn(f"the group key {key!r} has no effect; did you mean {meant!r}?", stacklevel=4)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._binding, self._in_flight = None, InFlight()


@functools.cache
def _read_storage(*values: Any) -> Storage:
    return Storage(*map(read_option, _OF_STORAGE, values))


def _checked_params(params: Any, names: list[str] | None) -> dict[str, Any]:
    """A group's `params`, and its `param_names` if it has any."""
    if isinstance(params, set):
        raise TypeError("parameters must come in an ordered collection: a set's order changes between runs")
    params, paired_names = split_named(params)
    names = paired_names or names
    if len(set(map(id, params))) < len(params):
        raise ValueError("a parameter is listed twice in one group, which would double its step; is it a tied weight?")
    if names is not None and len(names) != len(params):
        raise ValueError(f"a group has {len(params)} parameters but {len(names)} param_names")
    return {"params": params} if names is None else {"params": params, "param_names": list(names)}
