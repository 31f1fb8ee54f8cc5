"""Applying a specification to a model."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from typing import Any, NamedTuple

from .._errors import ConfigError, under, unknown
from .inventory import Entry, Inventory, Modules, take_inventory
from .kinds import Exemptions, is_bias, is_convolution
from .layers import depths, end_layers, find_blocks
from .plan import GroupPlan, ParamPlan, Plan
from .selection import select
from .spec import GroupsSpec, OptimizerSpec, RuleSpec

_END_MULTIPLIERS = ("first_layer_lr_mult", "last_layer_lr_mult", "bias_lr_mult")


class _Causes(NamedTuple):
    """Why a parameter is treated as it is. Groups follow these and not the values, so a sweep keeps its groups."""

    rules: tuple[int, ...]
    depth: int
    multipliers: tuple[str, ...]
    exempt: bool
    matrices: str  # how Muon is to read a tensor of more than two dimensions, if the recipe leaves that open
    given: int  # the number of the trainer's own group that it is in, or -1


def make_plan(model: Modules, spec: GroupsSpec, optimizer: OptimizerSpec) -> Plan:
    inventory = take_inventory(model)
    trainable = [entry for entry in inventory.entries if entry.param.requires_grad]
    if not trainable:
        raise ConfigError("the model has nothing to train: no parameter requires a gradient")

    # Rules see untrainable parameters too, so that one which has frozen its own still matches on a second build.
    rules_of: dict[Entry, list[int]] = defaultdict(list)
    for number, rule in enumerate(spec.rules):
        with under("rules", rule.name):
            for entry in select(inventory, rule):
                rules_of[entry].append(number)
    with under("layer_decay", "layers"):
        blocks = find_blocks(inventory.modules, spec.layers) if spec.layer_rate is not None else []
    depth_of = depths(inventory, blocks) if blocks else {}
    multiplied = _multiplied(inventory, spec)
    exemptions = Exemptions(inventory, spec.no_decay)
    given_group_of = {id(param): n for n, group in enumerate(spec.given_groups) for param in group["params"]}

    groups: dict[_Causes, GroupPlan] = {}
    planned = []
    for entry in trainable:
        exemption = exemptions.reason(entry)
        multipliers = tuple(key for key, entries in multiplied.items() if entry in entries)
        numbers = tuple(rules_of.get(entry, ()))
        rules = [spec.rules[number] for number in numbers]
        matrices = _matrices(entry, rules, optimizer)
        given = given_group_of.get(id(entry.param), -1)
        causes = _Causes(numbers, depth_of.get(entry, 0), multipliers, exemption is not None, matrices, given)
        if causes not in groups:
            groups[causes] = _plan_group(causes, spec, optimizer, len(blocks))
        _check_shape(entry, groups[causes], rules)
        planned.append(ParamPlan(entry, groups[causes], exemption))
    stepped = [groups[causes] for causes in sorted(groups) if not groups[causes].frozen]
    if not stepped:
        raise ConfigError("the model has nothing to train: the rules freeze every parameter", ["rules"])
    taken: set[str] = set()
    for group in stepped:  # a rule may be called "default", say
        while group.settings["name"] in taken:
            group.settings["name"] += "'"
        taken.add(group.settings["name"])
    owners = [optimizer, *(rule.optimizer for rule in spec.rules)]
    return Plan(planned, sorted(stepped, key=lambda group: owners.index(group.optimizer)), inventory.entries)


def _optimizer_of(rules: list[RuleSpec], main: OptimizerSpec) -> OptimizerSpec:
    return next((rule.optimizer for rule in reversed(rules) if rule.optimizer), main)


def _matrices(entry: Entry, rules: list[RuleSpec], main: OptimizerSpec) -> str:
    """A convolution's kernel is one matrix. Any other tensor of more than two dimensions is a stack of them."""
    if entry.param.ndim <= 2:
        return ""
    settings = ChainMap(*(dict(rule.settings) for rule in reversed(rules)), dict(_optimizer_of(rules, main).settings))
    if settings.get("matrices", "absent") is not None:
        return ""
    return "flatten" if is_convolution(entry.aliases[0].owner) else "stack"


def _check_shape(entry: Entry, group: GroupPlan, rules: list[RuleSpec]) -> None:
    optimizer, settings = group.optimizer, {**group.optimizer.settings, **group.settings}
    if not group.frozen and (problem := optimizer.shape_problem(settings, entry.param.shape)):
        path = next((["rules", rule.name] for rule in reversed(rules) if rule.optimizer), [])
        raise ConfigError(f"{optimizer.name} cannot take {entry.name!r}: {problem}", path)


def _multiplied(inventory: Inventory, spec: GroupsSpec) -> dict[str, set[Entry]]:
    """The parameters of each configured multiplier."""
    wanted = [key for key in _END_MULTIPLIERS if getattr(spec, key) is not None]
    if not wanted:
        return {}
    biases = {entry for entry in inventory.entries if any(is_bias(alias, entry.param) for alias in entry.aliases)}
    found = dict(zip(_END_MULTIPLIERS, (*end_layers(inventory), biases)))
    for key in wanted:
        if not found[key] and getattr(spec, key) != 1:
            raise ConfigError(f"the model has no {'bias' if key == 'bias_lr_mult' else 'matrix weight'}", [key])
    return {key: found[key] for key in wanted}


def _plan_group(causes: _Causes, spec: GroupsSpec, optimizer: OptimizerSpec, block_count: int) -> GroupPlan:
    rules = [spec.rules[number] for number in causes.rules]
    given = spec.given_groups[causes.given] if causes.given >= 0 else {}
    main, optimizer = optimizer, _optimizer_of(rules, optimizer)
    lr_mult, wd_mult, frozen, reasons = 1.0, 1.0, bool(spec.given_groups) and not given, []
    name_parts = [rule.name for rule in rules] + [key.removesuffix("_lr_mult") for key in causes.multipliers]
    if spec.layer_rate is not None:
        lr_mult = spec.layer_rate ** (block_count + 1 - causes.depth)
        place = {0: "stem", block_count + 1: "head"}.get(causes.depth, f"block {causes.depth - 1}")
        reasons.append(f"layer_decay: {place}")
        name_parts.insert(0, place.replace(" ", "_"))
    for key in causes.multipliers:
        lr_mult *= getattr(spec, key)
        reasons.append(f"{key} {getattr(spec, key):g}")

    values: dict[str, Any] = {"weight_decay": 0.0} if causes.exempt and "weight_decay" in optimizer.settings else {}
    for rule in rules:
        _check_fields(rule, optimizer)
        values.update({**rule.settings, **rule.storage})
        lr_mult *= 1.0 if rule.lr_mult is None else rule.lr_mult
        wd_mult *= 1.0 if rule.wd_mult is None else rule.wd_mult
        frozen = frozen if rule.freeze is None else rule.freeze
        reasons.append(f"rule {rule.name}")

    replaced = frozenset(values)
    if optimizer is main:
        values = {**{key: value for key, value in given.items() if key != "params"}, **values}
    merged = {**optimizer.settings, **values}
    if causes.matrices:
        values["matrices"] = causes.matrices
        reasons.append(f"matrices: {causes.matrices}")
    # It stands for another base lr, so unlike the other multipliers it leaves every group's decay as it is.
    overall = 1.0 if spec.lr_mult is None else spec.lr_mult
    if merged.get("lr") is not None:
        values["lr"] = merged["lr"] * lr_mult * overall
    elif lr_mult * overall != 1:
        raise ConfigError(f"{optimizer.name} has no lr here for a multiplier to scale ({', '.join(reasons)})")
    if "weight_decay" in merged:
        correction = _decay_correction(optimizer.decay_style(merged), lr_mult, spec.apply_lr_mult_to_wd)
        values["weight_decay"] = merged["weight_decay"] * wd_mult * correction
        wd_mult *= correction
    if not spec.apply_lr_mult_to_wd:
        check_separable_decay(optimizer, merged)
    name = "+".join(filter(None, [*name_parts, causes.matrices, "no_decay" if causes.exempt else ""])) or "default"
    settings = {**values, "lr_mult": lr_mult * overall, "name": name}
    is_exempt = causes.exempt and not values.get("weight_decay")
    set_by = {key: rule.name for rule in rules if rule.optimizer for key in ("lr", "weight_decay")}
    set_by |= {key: rule.name for rule in rules for key in rule.settings}
    return GroupPlan(
        optimizer=optimizer,
        settings=settings,
        frozen=frozen,
        reasons=tuple(reasons),
        replaced=replaced,
        rules=tuple(rule.name for rule in rules),
        is_exempt=is_exempt,
        is_of_main=optimizer is main,
        decay_mult=wd_mult,
        set_by=set_by,
    )


def _check_fields(rule: RuleSpec, optimizer: OptimizerSpec) -> None:
    needed = {key: key for key in rule.settings} | ({} if rule.wd_mult is None else {"wd_mult": "weight_decay"})
    for key, field in needed.items():
        if field not in optimizer.settings:
            problem = unknown(f"field of {optimizer.name}", field, optimizer.settings)
            raise ConfigError(problem, ["rules", rule.name, key])


def _decay_correction(style: str | None, lr_mult: float, follows_lr: bool) -> float:
    """Fully decoupled decay ignores the group's lr, and the other styles follow it; this undoes either."""
    if style == "decoupled":
        return lr_mult if follows_lr else 1.0
    return 1.0 if follows_lr or lr_mult == 0 else 1 / lr_mult


def check_separable_decay(optimizer: OptimizerSpec, settings: dict[str, Any]) -> None:
    """Refuse `apply_lr_mult_to_wd: false` where rescaling weight_decay would not keep the shrink."""
    style = optimizer.decay_style(settings)
    if style is None or (style == "l2" and optimizer.is_adaptive):
        why = "L2 decay passes through its adaptive step" if style else "decay is part of its own update"
        raise ConfigError(
            f"{optimizer.name}'s {why}, so it cannot be kept apart from the lr multiplier. "
            "Use adamw or sgd, or remove this key",
            ["apply_lr_mult_to_wd"],
        )
