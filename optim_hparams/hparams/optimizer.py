"""The base of the optimizers' dataclasses."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Optional

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from .._errors import ConfigError, unknown
from .._numbers import number, plain
from ..checkpoint.saving import keep_group_names
from ..groups.spec import OptimizerSpec
from ..optim import FusedOptimizer, recording
from ..optim.clip import as_clip
from ..optim.combined import Combined, needs_closure
from ..optim.options import KernelOptions, defaults_of, read_option
from ..params.naming import split_named
from ..params.widening import to_widen
from .base import CheckedHparams, default_of
from .oversights import LateCastWatcher
from .signature import option

_ADD_ONS, _OF_THE_OPTIMIZER = defaults_of("add-on"), defaults_of("optimizer", "storage")
KERNEL_OPTIONS = ("backend", *defaults_of("storage"))  # those that each fused member of a combined optimizer gets


@dataclasses.dataclass
class OptimizerHparams(CheckedHparams):
    """An optimizer's settings. A subclass sets `optimizer_cls` and has a field for each argument to pass on."""

    optimizer_cls: ClassVar[type[Optimizer]] = Optimizer

    if TYPE_CHECKING:  # which subclass a name or a file gives is known only when the program runs

        def __init__(self, *args: Any, **fields: Any) -> None: ...
        def __getattr__(self, field: str) -> Any: ...
        def __setattr__(self, field: str, value: Any) -> None: ...

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(self._values())

    def initialize_object(self, param_group: ParamsT, **options: Unpack[KernelOptions]) -> Optimizer:
        """Build the optimizer.

        Args:
            param_group: Tensors, named tensors or group dicts. The dicts are not changed.
            **options: `clip`, `nonfinite`, `max_skips`, `backend`, `rounding`, `state_dtype` and `offload`.

        Example:
            >>> optimizer = registry["adamw"](lr=3e-4).initialize_object(model.named_parameters(), clip=1.0)
        """
        if odd := options.keys() - _OF_THE_OPTIMIZER.keys():
            raise TypeError(unknown("option", odd.pop(), _OF_THE_OPTIMIZER))
        if isinstance(param_group, Tensor | set | torch.nn.Module):
            raise TypeError(f"expected a list of tensors or of groups, got a {type(param_group).__name__}")
        given = [param_group] if isinstance(param_group, Mapping) else list(param_group)
        groups: list[Any] = [dict(item) if isinstance(item, Mapping) else item for item in given]
        self._warn_if_overridden([self._replaced_in(group) for group in groups or [None]])
        if self._is_fused():
            return self._construct(groups, options)
        refuse_kernel_options(self.optimizer_cls.__name__, options)
        optimizer = self._construct(groups, {})
        clip, nonfinite = as_clip(options.get("clip")), read_option("nonfinite", options.get("nonfinite", "auto"))
        is_held = any(group.get("lr_mult") == 0 for group in optimizer.param_groups)
        rounding = read_option("rounding", options.get("rounding", "auto"))
        rounds = bool(to_widen(optimizer, rounding))
        if rounds and needs_closure(optimizer):
            raise ConfigError(
                f"{self.optimizer_cls.__name__} runs the model inside its step, so its small updates of 16-bit weights "
                "would be rounded away. Keep the weights in fp32, or accept that with rounding='nearest'"
            )
        if (clip and clip.is_on) or nonfinite in ("skip", "raise") or is_held or rounds or options.get("max_skips"):
            return Combined([optimizer], clip, nonfinite, max_skips=options.get("max_skips"), rounding=rounding)
        optimizer.recording = functools.partial(_recording, weakref.ref(optimizer))  # type: ignore[attr-defined]
        optimizer.register_load_state_dict_pre_hook(keep_group_names)
        if rounding != "nearest":
            optimizer.register_step_pre_hook(LateCastWatcher())
        return optimizer

    @classmethod
    def _is_fused(cls) -> bool:
        return issubclass(cls.optimizer_cls, FusedOptimizer)

    def _construct(self, groups: list[Any], options: Mapping[str, Any]) -> Optimizer:
        arguments = {**self._arguments(self._values()), **options}
        if self._is_fused():
            return self.optimizer_cls(groups, **arguments)
        # Other classes check their defaults only, and some take no named tensors.
        groups = [_for_foreign_class(g) for g in (groups if _are_dicts(groups) else [{"params": groups}])]
        for group in groups:
            of_ours = {key: value for key, value in group.items() if key not in arguments}
            refuse_kernel_options(self.optimizer_cls.__name__, of_ours)
        try:
            return self.optimizer_cls(groups, **arguments)
        except ValueError as error:
            advice = "A rule's `optimizer` can give it just the ones that it takes"
            raise ConfigError(f"{self.optimizer_cls.__name__} refuses these parameters: {error}. {advice}") from None

    @classmethod
    def _arguments(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Fields as the class takes them. An unset one is left to the class's own default."""
        signature = inspect.signature(cls.optimizer_cls).parameters
        defaults = {name: argument.default for name, argument in signature.items()}
        return {
            name: tuple(value) if isinstance(value, list) and isinstance(defaults.get(name), tuple) else value
            for name, value in values.items()
            if (value is not None or not isinstance(defaults.get(name), tuple))
            and (name in defaults or value is not _ADD_ONS.get(name, dataclasses.MISSING))
        }

    @classmethod
    def _check(cls, values: Mapping[str, Any]) -> None:
        if issubclass(cls.optimizer_cls, FusedOptimizer):
            signature = inspect.signature(cls.optimizer_cls).parameters
            cls.optimizer_cls._validate(
                {**{name: arg.default for name, arg in signature.items()}, **cls._arguments(values)}
            )
            return
        _check_rates(values)
        if (complaint := cls._constructor_error(values)) is not None:
            defaults = {field.name: default_of(field) for field in dataclasses.fields(cls)}
            changed = [name for name in values if defaults[name] not in (dataclasses.MISSING, values[name])]
            to_blame = [name for name in changed if cls._constructor_error({**values, name: defaults[name]}) is None]
            raise ConfigError(f"{cls.optimizer_cls.__name__} refuses this: {complaint}", to_blame[:1])

    @classmethod
    def _constructor_error(cls, values: Mapping[str, Any]) -> str | None:
        """What another library's class objects to, if anything. Only it knows its ranges, so it is tried out."""
        try:
            with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
                warnings.simplefilter("ignore")
                cls.optimizer_cls([torch.zeros(2, 2, requires_grad=True)], **cls._arguments(values))
        except (ValueError, IndexError) as error:
            return str(error)
        except Exception:  # it may need a GPU or a process group; the real construction will tell
            return None
        return None

    def _warn_if_overridden(self, overridden: Sequence[Container[str]]) -> None:
        """`overridden` has, for each group, the fields whose values it replaces."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if default_of(field) not in (dataclasses.MISSING, value) and all(field.name in keys for keys in overridden):
                warnings.warn(f"{field.name}={value} has no effect: every group sets its own", stacklevel=3)

    def _replaced_in(self, group: Any) -> set[str]:
        if not isinstance(group, dict) or "lr_mult" in group:  # a plan's values derive from these very fields
            return set()
        values = {name: plain(group[name]) for name in self._values() if name in group}
        return {
            name
            for name, value in values.items()
            if (list(value) if type(value) is tuple else value) != getattr(self, name)
        }

    def _spec(self, name: str) -> OptimizerSpec:
        cls = self.optimizer_cls
        if not issubclass(cls, FusedOptimizer):
            return OptimizerSpec(name, self._values(), lambda group: None, True)
        style = (lambda group: None) if cls.rule.places_decay else cls.decay_style_of
        return OptimizerSpec(name, self._values(), style, cls._is_adaptive, cls._shape_problem)


@dataclasses.dataclass(kw_only=True)
class FusedHparams(OptimizerHparams):
    """The add-ons, which are fields of every fused optimizer."""

    _listed_last = tuple(_ADD_ONS)

    cautious: bool = option("cautious")
    cautious_decay: bool = option("cautious_decay")
    ema_decay: Optional[float] = option("ema_decay")  # noqa: UP045
    ema_warmup: bool = option("ema_warmup")

    if TYPE_CHECKING:

        def initialize_object(self, param_group: ParamsT, **options: Unpack[KernelOptions]) -> FusedOptimizer: ...


def only_for_fused(options: Mapping[str, Any]) -> list[str]:
    """The names of the options whose values another library's optimizer cannot be given."""
    given = {key: read_option(key, options[key]) for key in KERNEL_OPTIONS if key in options}
    return [key for key, value in given.items() if value not in (_OF_THE_OPTIMIZER[key], "nearest", "stochastic")]


def refuse_kernel_options(name: str, options: Mapping[str, Any]) -> None:
    for key in only_for_fused(options):
        raise ConfigError(f"{name} is not a fused optimizer, so this would have no effect", [key])


def _recording(optimizer: Callable[[], Any]) -> Any:
    """The reference is weak, since a cycle would keep the optimizer's state in memory."""
    return recording(optimizer())


def _are_dicts(groups: list[Any]) -> bool:
    return bool(groups) and all(isinstance(group, dict) for group in groups)


def _check_rates(values: Mapping[str, Any]) -> None:
    for key in ("lr", "weight_decay"):
        if values.get(key) is not None:
            number(key, values[key])


def _for_foreign_class(group: dict[str, Any]) -> dict[str, Any]:
    _check_rates(group)
    params, names = split_named(group["params"])
    group = {**plain({key: value for key, value in group.items() if key != "params"}), "params": params}
    return group if names is None else {**group, "param_names": names}
