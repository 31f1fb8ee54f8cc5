"""The settings that a run really has, once a checkpoint or the user's optimizer has replaced the configured ones."""

from __future__ import annotations

import glob
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ...groups.inventory import Modules
from ...groups.plan import GroupPlan
from ...recipe import Recipe
from ...rules.rule import Groups
from ...schedules.fields import unscheduled


class _Difference(NamedTuple):
    """A field of a group that does not have its planned value."""

    group: dict[str, Any]
    plan: GroupPlan
    rule: str | None  # the one that names the group's optimizer, unless that is the main one
    field: str
    planned: Any
    actual: Any

    def corrected(self, configured: Any) -> Any:
        """What to configure in place of the value that led to the planned one, by way of any multipliers."""
        if self.field in ("lr", "weight_decay") and self.planned and self.actual:
            return float(f"{configured * self.actual / self.planned:.12g}")
        return self.actual


def base_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's settings as they are before any schedule."""
    settings = {**unscheduled(group), "lr": group.get("initial_lr", group.get("lr"))}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in settings.items()}


def as_run(recipe: Recipe, model: Modules, groups: Groups) -> Recipe:
    """A recipe that builds these groups. What its optimizers' own fields cannot say, further rules do."""
    for found in reversed(list(_differences(recipe, model, groups))):  # so that the first group has the last word
        if found.field not in found.plan.replaced:
            value = found.corrected(found.plan.optimizer.settings[found.field])
            recipe = _with_field(recipe, found.rule, found.field, value)

    rules: dict[str, dict[str, Any]] = {}
    for _ in range(2):  # the second time, for the multipliers that act on what the first has set
        for found in _differences(_with_rules(recipe, rules), model, groups):
            names = list(map(glob.escape, found.group["param_names"]))
            rule = rules.setdefault(f"resumed {found.group['name']}", {"match": names})
            rule[found.field] = found.corrected(rule[found.field]) if found.field in rule else found.actual
    return _with_rules(recipe, rules)


def _differences(recipe: Recipe, model: Modules, groups: Groups) -> Iterator[_Difference]:
    plan, grouping = recipe._plan(model)
    rule_of = {rule.optimizer: rule.name for rule in grouping.spec.rules}
    for group in groups:
        group_plan, settings = plan[group["param_names"][0]]._group, base_settings(group)
        for field, configured in grouping.optimizers[group_plan.optimizer]._values().items():
            planned = group_plan.settings.get(field, configured)
            actual = settings.get(field, planned)
            is_the_default = planned is None and isinstance(actual, list)  # an unset list is left to the class
            are_floats = isinstance(planned, float) and isinstance(actual, float)
            if not (is_the_default or (math.isclose(planned, actual) if are_floats else planned == actual)):
                yield _Difference(group, group_plan, rule_of.get(group_plan.optimizer), field, planned, actual)


def _with_field(recipe: Recipe, rule: str | None, field: str, value: Any) -> Recipe:
    if rule is None:
        return replace(recipe, optimizer=replace(recipe.optimizer, **{field: value}))
    data = (recipe.param_groups.rules or {})[rule]
    optimizer = {key: {**fields, field: value} for key, fields in data["optimizer"].items()}
    return _with_rules(recipe, {rule: {**data, "optimizer": optimizer}})


def _with_rules(recipe: Recipe, rules: Mapping[str, Any]) -> Recipe:
    return replace(
        recipe, param_groups=replace(recipe.param_groups, rules={**(recipe.param_groups.rules or {}), **rules})
    )


def arguments_of(groups: Groups, args: Any) -> dict[str, float]:
    """The trainer's arguments that no group has, each with the largest value that one does have."""
    found: dict[str, list[float]] = {}
    for group in map(base_settings, groups):
        fields = {
            "learning_rate": group["lr"],
            "weight_decay": group.get("weight_decay"),
            "adam_epsilon": group.get("eps"),
        }
        for name, value in (fields | dict(zip(("adam_beta1", "adam_beta2"), group.get("betas", ())))).items():
            if isinstance(value, float):
                found.setdefault(name, []).append(value)
    return {name: max(values) for name, values in found.items() if getattr(args, name) not in values}
