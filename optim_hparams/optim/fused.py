"""The base of every optimizer that runs a `Rule`."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from .._errors import ConfigError, brief, nearest, unknown
from ..rules import Rule
from .base import ClippingOptimizer
from .checkpoint import FORMAT_VERSION, Restorer
from .decay import DECOUPLED, L2, STYLES, DecayAdvisor
from .job import Policy, Work
from .layout import Layout, build_layout
from .naming import placeholder_names, split_named
from .options import DEFAULTS, HINTS, OPTIMIZER_WIDE, TorchOptions, read_option
from .restore import FusedRestorer
from .settings import Checker, number, plain
from .sharding import built_inside_zero

if TYPE_CHECKING:
    from typing_extensions import Unpack

_CANNOT_HONOUR = {
    "capturable": "the step computes its coefficients on the host, so it cannot be captured in a CUDA graph",
    "differentiable": "the kernels record nothing for autograd",
}
_BOOKKEEPING = ("params", "param_names", "lr_mult", "decay_lr", "initial_lr", "max_lr", "min_lr", "rounding_seed")


class FusedOptimizer(ClippingOptimizer):
    """An optimizer that runs `rule` as one kernel over all its tensors.

    A subclass sets `rule` and `decay_style`, and passes its hyperparameters to `__init__` as `defaults`.

    Args:
        params: Tensors, named tensors or group dicts. The dicts are not changed.
        defaults: Each group's settings unless it has its own; `lr` is required.
        clip: A `Clip`, or a number for the global norm.
        nonfinite: `skip`, `raise` or `propagate`; `auto` skips when clipping and propagates otherwise.
        backend: `cpu`, `triton` or `torch`; `auto` takes the device's kernel, and `torch` where that cannot serve.
        rounding: `nearest`, `stochastic` or `kahan`, for bf16 and fp16 weights.
        state_dtype: `fp32` or `bf16`; `auto` is the parameter's dtype, and fp32 for 16-bit parameters.
        maximize: Ascend instead of descending.
    """

    rule: ClassVar[Rule]
    decay_style: ClassVar[str] = L2
    _limits: ClassVar[Mapping[str, float]] = {}  # settings that must lie between 0 and this
    _takes_sparse_gradients: ClassVar[bool] = False
    _is_adaptive: ClassVar[bool] = True  # whether the step is not proportional to the gradient

    def __init__(self, params: ParamsT, defaults: Mapping[str, Any], **options: Unpack[TorchOptions]) -> None:
        given: dict[str, Any] = {"maximize": False, "clip": None, **HINTS, **DEFAULTS}
        for name in options.keys() - given.keys():
            raise TypeError(f"{type(self).__name__}: {unknown('argument', name, [*defaults, *given])}")
        given.update(options)
        if self.decay_style not in STYLES:
            raise TypeError(f"{type(self).__name__}: {unknown('decay_style', self.decay_style, STYLES)}")
        self._options = {name: read_option(name, given[name]) for name in DEFAULTS}
        self._advisor = DecayAdvisor()
        self._layout: Layout | None = None
        defaults = self._normalised({**defaults, **{name: given[name] for name in ("maximize", *HINTS)}})
        Optimizer.__init__(self, params, defaults)  # not the namesake's, whose checks and keys vary by version
        self._start(given["clip"], given["nonfinite"])

    @property
    def backend(self) -> str:
        return self._options["backend"]

    @property
    def rounding(self) -> str:
        return self._options["rounding"]

    @property
    def state_dtype(self) -> str:
        return self._options["state_dtype"]

    @classmethod
    def decay_style_of(cls, group: Mapping[str, Any]) -> str:
        """`l2`, `scaled` or `decoupled`. Override it where a setting chooses the style."""
        return cls.decay_style

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a copy of `param_group`. Its tensors need no names even if the other groups' have them."""
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise TypeError(f"a parameter group is a dict with the key 'params', got {brief(param_group)}")
        own = {key: value for key, value in param_group.items() if key != "params"}
        self._check_keys(own)
        group = self._normalised({**self.defaults, **{k: v for k, v in own.items() if k not in OPTIMIZER_WIDE}})
        group.setdefault("decay_lr", float(group["lr"]))
        group.setdefault("rounding_seed", 0)
        style = self.decay_style_of(group)
        group.update(format_version=FORMAT_VERSION, rule=self.rule.name, decay_style=style, skipped_steps=0)
        group.update(_checked_params(param_group["params"], group.get("param_names")))
        if style == DECOUPLED:
            self._advisor.review(group)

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

    def state_dict(self) -> dict[str, Any]:
        for group in self.param_groups:
            group["decay_style"] = self.decay_style_of(group)
        return super().state_dict()

    def _prepare(self, work: Work, policy: Policy, threshold: float) -> None:
        settings = list(map(self._checker().read, self.param_groups))
        if self.decay_style == DECOUPLED:
            for group in settings:
                self._advisor.review(group)
        jobs = self._layout.jobs(self, settings, policy, threshold) if self._layout else None
        if self._layout is None or jobs is None:
            self._layout = None
            self._layout = build_layout(self, settings, policy, work.undo)
            jobs = self._layout.jobs(self, settings, policy, threshold)
            if jobs is None:
                raise RuntimeError(f"rule {self.rule.name!r} gave different switches for the same group and step")
        work.jobs += jobs
        work.undo += [binding.undo_count for binding in self._layout.bindings]

    def _restorers(self) -> list[Restorer]:
        return [FusedRestorer(self)]

    def _steps_in(self, state: Mapping[str, Any]) -> float:
        """How many steps a parameter has taken. torch's SGD keeps no count, and needs only to know if it began."""
        if state.get("step") is None:
            return float(any(state.get(name) is not None for name in self.rule.states))
        steps = float(state["step"])
        if not 0 <= steps < math.inf:
            raise ValueError(f"its step count is {steps}")
        return steps

    @classmethod
    @functools.cache
    def _checker(cls) -> Checker:
        return Checker(cls, cls._limits)

    @classmethod
    def _check_settings(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        cls._checker().check_switches(group)
        for key in group.keys() & {"lr_mult", "decay_lr"}:
            number(key, group[key])
        seed = group.get("rounding_seed", 0)
        if not isinstance(seed, int) or not 0 <= seed < 2**63:
            raise ConfigError(f"expected a whole number from 0 to 2**63 - 1, got {brief(seed)}", ["rounding_seed"])
        return cls._checker().read(group)

    def _normalised(self, group: dict[str, Any]) -> dict[str, Any]:
        for name, reason in _CANNOT_HONOUR.items():
            if group[name]:
                raise ConfigError(f"not supported: {reason}", [name])
        checked = self._check_settings(plain(group))
        # A tensor lr stays that very tensor, which its owner may fill with new values.
        return {**checked, "lr": group["lr"]} if isinstance(group["lr"], Tensor) else checked

    def _check_keys(self, group: dict[str, Any]) -> None:
        """Groups may carry keys of the user's own, but a setting must not go unheard."""
        for key in group:
            if key in OPTIMIZER_WIDE:
                # ZeroRedundancyOptimizer copies its arguments into the groups that it passes on.
                if not built_inside_zero():
                    raise ConfigError("it applies to the whole optimizer: pass it to the constructor", [key])
            elif key not in self.defaults and key not in _BOOKKEEPING and (meant := nearest(key, self.defaults, 0.8)):
                warnings.warn(f"the group key {key!r} has no effect; did you mean {meant!r}?", stacklevel=4)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._layout = None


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
