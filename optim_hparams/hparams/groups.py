"""The `param_groups` section."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Optional

from .._decode import as_list
from .._errors import ConfigError, brief, choose, fold, under
from ..groups.kinds import NO_DECAY_KINDS, OTHER_TOOLS_KINDS
from ..groups.planner import check_separable_decay
from ..groups.roles import KINDS
from ..groups.spec import GroupsSpec, OptimizerSpec, RuleSpec
from ..optim.options import defaults_of, read_option
from .base import CheckedHparams, annotations_of, described, from_data, read_keys
from .optimizer import FusedHparams, OptimizerHparams
from .registration import optimizer_registry

# ruff: noqa: UP045  # yahp takes no `X | None`

_SELECTORS = ("match", "regex", "type", "ndim", "kind", "exclude")
SELECTION_KEYS = {*_SELECTORS, "first_name_only", "optional"}


@dataclass
class LayerDecayHparams(CheckedHparams):
    """Layer-wise lr decay."""

    rate: float = described("Each block's lr is this times the next one's.")
    layers: list[str] = described("The block list, or several in order. Empty: find it.", [])

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.rate <= 1:
            raise ConfigError(f"must be above 0 and at most 1, got {self.rate:g}", ["rate"])


@dataclass
class RuleHparams(CheckedHparams):
    """A rule's own keys. It may also carry an `optimizer`, and any field of the optimizer."""

    match: list[str] = described("Globs on the whole name.", [])
    regex: Optional[str] = described("A regular expression, searched for in the name.", None)
    type: list[str] = described("Class names of the module that owns the parameter.", [])
    ndim: list[int] = described("Numbers of dimensions.", [])
    lr_mult: Optional[float] = described("Multiplies the lr.", None)
    wd_mult: Optional[float] = described("Multiplies the weight decay.", None)
    freeze: Optional[bool] = described("Leave out of training, and turn requires_grad off.", None)
    kind: list[str] = described("Kinds of parameter: bias, norm, embedding, head or hidden_matrix.", [])
    exclude: list[str] = described("Globs of parameters to leave out.", [])
    first_name_only: Optional[bool] = described("Match a tied parameter only under its first name.", None)
    optional: Optional[bool] = described("Allow the rule to match nothing.", None)
    rounding: Optional[str] = described("In place of the kernel's.", None)
    state_dtype: Optional[str] = described("In place of the kernel's.", None)
    offload: Optional[bool] = described("In place of the kernel's.", None)

    def __post_init__(self) -> None:
        with under("kind"):
            self.kind = [choose("kind", kind, KINDS) for kind in as_list(self.kind, split=True)]
        super().__post_init__()
        self._require_at_least(0, "lr_mult", "wd_mult")
        for name in defaults_of("storage"):
            if getattr(self, name) is not None:
                setattr(self, name, read_option(name, getattr(self, name)))
        if all(getattr(self, key) in (None, []) for key in _SELECTORS):
            raise ConfigError(f"a rule selects its parameters by {', '.join(_SELECTORS)}, and this has none")
        try:
            re.compile(self.regex or "")
        except (re.error, RecursionError, OverflowError) as error:
            raise ConfigError(f"{brief(self.regex)} does not compile: {error}", ["regex"]) from None


@dataclass
class ParamGroupsHparams(CheckedHparams):
    """Which parameter gets which lr and decay."""

    no_decay: list[str] = described("Kinds that do not decay: bias, norm, embedding, 1d, marked, or all.", [])
    layer_decay: Optional[LayerDecayHparams] = described("Layer-wise lr decay.", None)
    first_layer_lr_mult: Optional[float] = described("Multiplies the lr of the first matrix weight.", None)
    last_layer_lr_mult: Optional[float] = described("Multiplies the lr of the last matrix weight.", None)
    bias_lr_mult: Optional[float] = described("Multiplies the lr of every bias.", None)
    apply_lr_mult_to_wd: bool = described("Whether lr multipliers also scale each step's shrink.", True)
    rules: Optional[dict[str, Any]] = described("Named rules. All that match a parameter apply, in order.", None)
    lr_mult: Optional[float] = described("Multiplies the lr of every group of every optimizer.", None)

    def __post_init__(self) -> None:
        with under("no_decay"):
            kinds = set(map(_no_decay_kind, as_list(self.no_decay, split=True)))
        self.no_decay = [kind for kind in NO_DECAY_KINDS if kinds & {kind, "all"}]
        self.no_decay += [kind for kind in OTHER_TOOLS_KINDS if kind in kinds]
        if self.layer_decay is not None and not isinstance(self.layer_decay, LayerDecayHparams):
            with under("layer_decay"):
                data = self.layer_decay if isinstance(self.layer_decay, Mapping) else {"rate": self.layer_decay}
                self.layer_decay = from_data(LayerDecayHparams, data) if data else None
        if not isinstance(self.rules, Mapping | None):
            raise ConfigError("rules are named, as in `head: {match: 'head.*', lr_mult: 10}`", ["rules"])
        self.rules = {str(name): rule for name, rule in (self.rules or {}).items()}
        super().__post_init__()
        self._require_at_least(0, "first_layer_lr_mult", "last_layer_lr_mult", "bias_lr_mult", "lr_mult")


class Grouping:
    """A `param_groups` section, checked against the optimizer that its rules' fields belong to."""

    def __init__(self, hparams: ParamGroupsHparams, optimizer: OptimizerHparams) -> None:
        self.optimizers: dict[OptimizerSpec, OptimizerHparams] = {}
        self.main = self._add(optimizer)
        rules = hparams.rules or {}
        optimizer_of = {name: self._optimizer_in_rule(name, rule) for name, rule in rules.items()}
        specs, self.rules = [], {}
        for name, data in rules.items():
            with under("rules", name):
                spec, self.rules[name] = self._read_rule(name, data, optimizer_of[name])
            specs.append(spec)
        if isinstance(optimizer, FusedHparams) and optimizer.ema_decay is not None:
            averaging = {"ema_decay": optimizer.ema_decay, "ema_warmup": optimizer.ema_warmup}
            for other_spec, other in self.optimizers.items():  # the average is of the whole model
                if isinstance(other, FusedHparams) and other.ema_decay is None:
                    self.optimizers[other_spec] = replace(other, **averaging)  # type: ignore[arg-type]
        if not hparams.apply_lr_mult_to_wd:
            for optimizer_spec in self.optimizers:
                check_separable_decay(optimizer_spec, dict(optimizer_spec.settings))
        shared = {k: v for k, v in hparams._values().items() if k not in ("layer_decay", "rules")}
        if hparams.layer_decay is not None:
            shared.update(layer_rate=hparams.layer_decay.rate, layers=hparams.layer_decay.layers)
        self.spec = GroupsSpec(rules=specs, **shared)

    def _add(self, optimizer: OptimizerHparams) -> OptimizerSpec:
        known = type(optimizer) in optimizer_registry._loaded.values()
        spec = optimizer._spec(optimizer_registry._key_of(optimizer) if known else optimizer.optimizer_cls.__name__)
        self.optimizers[spec] = optimizer
        return spec

    def _optimizer_in_rule(self, name: str, rule: Any) -> OptimizerSpec | None:
        if not isinstance(rule, Mapping):
            return None  # `_read_rule` refuses it
        for key, value in rule.items():
            if fold(key) == "optimizer" and value is not None:
                with under("rules", name, key):
                    return self._add(optimizer_registry._read(value))
        return None

    def _read_rule(self, name: str, data: Any, rule_optimizer: OptimizerSpec | None) -> tuple[RuleSpec, dict[str, Any]]:
        """The rule for the planner, and as it is saved."""
        # Without an optimizer of its own, which one a rule meets is known only once there is a model.
        candidates = [self.optimizers[rule_optimizer]] if rule_optimizer else list(self.optimizers.values())
        owner_of = {field: hparams for hparams in reversed(candidates) for field in annotations_of(type(hparams))}
        rule_keys = list(annotations_of(RuleHparams))
        values = read_keys(data, [*rule_keys, "optimizer", *owner_of])
        rule = RuleHparams(**{key: values[key] for key in rule_keys if key in values})
        settings = {}
        for key in (key for key in values if key in owner_of and key not in rule_keys):
            with under(key):
                settings[key] = owner_of[key]._decode(key, values[key])
        for hparams in candidates:
            if mine := {key: value for key, value in settings.items() if owner_of[key] is hparams}:
                hparams._check({**hparams._values(), **mine})
        saved = {key: value for key, value in rule._values().items() if value not in (None, [])} | settings
        if rule_optimizer:
            saved["optimizer"] = optimizer_registry._write(self.optimizers[rule_optimizer])
        if saved.keys() <= SELECTION_KEYS:
            raise ConfigError(
                "the rule sets nothing: give it lr_mult, wd_mult, freeze or a field of the optimizer. "
                "If it only names parameters for a schedule's `only`, give it `lr_mult: 1`"
            )
        selection = rule._values()
        storage = {key: value for key in defaults_of("storage") if (value := selection.pop(key)) is not None}
        return RuleSpec(name, **selection, optimizer=rule_optimizer, settings=settings, storage=storage), saved


def write_groups(groups: ParamGroupsHparams) -> dict[str, Any]:
    return {**groups._values(), "layer_decay": groups.layer_decay and groups.layer_decay._values()}


def _no_decay_kind(name: object) -> str:
    try:
        return choose("kind", name, (*NO_DECAY_KINDS, "all", *OTHER_TOOLS_KINDS))
    except ConfigError as error:
        error.problem += ". To exempt a parameter by its name, add a rule with `match` and `weight_decay: 0`"
        raise
