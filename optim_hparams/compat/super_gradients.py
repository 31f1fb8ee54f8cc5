"""super-gradients' two optimizer functions."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._errors import ConfigError, fold, under, unknown
from .._torch import BatchNormBase, child_table, parameter_table
from ..config.dialects.super_gradients import DECOUPLED_DECAY_DIFFERS, HOUSE_DEFAULTS, ZERO_DECAY_FLAG
from ..groups.inventory import unwrap
from ..hparams import optimizer_registry
from ..hparams.catalog import RegistryCatalog


def separate_zero_wd_params_groups_for_optimizer(
    module: nn.Module, net_named_params: Iterable[Mapping[str, Any]], weight_decay: float
) -> list[dict[str, Any]]:
    """Split each group into one that does not decay and then one that does. Both keep the group's other keys.

    BatchNorm's parameters and every parameter named `bias` are exempt.

    Args:
        module: The model.
        net_named_params: Groups, each with `named_params`.
        weight_decay: For the groups that decay.
    """
    exempt = _exempt_ids(module)
    groups = []
    for given in net_named_params:
        extra, params = _extra_keys(given), _params(given)
        groups.append({**extra, "params": [param for param in params if id(param) in exempt], "weight_decay": 0.0})
        groups.append({"weight_decay": weight_decay, **extra, "params": [p for p in params if id(p) not in exempt]})
    return groups


def _exempt_ids(model: nn.Module) -> set[int]:
    exempt = set()
    for path, module in model.named_modules():
        for name, param in module.named_parameters(recurse=False):
            if name == "bias" or isinstance(module, BatchNormBase):
                exempt.add(id(param))
            is_primitive = any(
                cls.__module__.startswith("torch.nn.") for cls in type(module).__mro__ if cls is not nn.Module
            )
            if name == "bias" and not is_primitive:
                where = f"{path or 'the model'} ({type(module).__name__})"
                warnings.warn(f"{where} is no torch primitive, but its `bias` is left without decay", stacklevel=3)
    return exempt


def build_optimizer(net: nn.Module, lr: float | Mapping[str, float], training_params: Any) -> Optimizer:
    """The optimizer that super-gradients' training parameters describe. No input is changed.

    Args:
        net: The model, bare or wrapped. Its `initialize_param_groups(lr, training_params)` is used if it has one.
        lr: The learning rate, or a mapping from prefixes of names to their own, with a `default`. 0 freezes.
        training_params: An object or mapping with `optimizer` (a name), `optimizer_params` and
            `zero_weight_decay_on_bias_and_bn`.
    """

    def setting(name: str) -> Any:
        is_mapping = isinstance(training_params, Mapping)
        return training_params.get(name) if is_mapping else getattr(training_params, name, None)

    if isinstance(lr, Mapping) and "default" not in lr:
        raise ConfigError("a mapping of prefixes needs a `default`", ["lr"])
    name = setting("optimizer") or "sgd"
    if not isinstance(name, str):
        raise ConfigError(f"expected an optimizer's name, got {name!r}", ["optimizer"])
    key = RegistryCatalog().key("optimizer", name) or name
    given = {field: value for field, value in (setting("optimizer_params") or {}).items() if fold(field) != "lr"}
    house = {
        field: value for field, value in HOUSE_DEFAULTS.get(key, {}).items() if fold(field) not in map(fold, given)
    }
    with under("optimizer_params"):
        hparams = optimizer_registry._read(
            {key: {**house, **given, "lr": lr["default"] if isinstance(lr, Mapping) else lr}}
        )
    if getattr(hparams, "decoupled_decay", False):
        raise ConfigError(DECOUPLED_DECAY_DIFFERS, ["optimizer_params", "decoupled_decay"])

    model = _bare(net)
    initialize = getattr(model, "initialize_param_groups", None)
    if isinstance(lr, Mapping):
        named = _groups_by_prefix(model, lr)
    else:
        named = initialize(lr, training_params) if initialize else [{"named_params": model.named_parameters()}]
    if not setting(ZERO_DECAY_FLAG):
        return hparams.initialize_object([{**_extra_keys(group), "params": _params(group)} for group in named])
    # With the flag there is no decay unless one is given, whatever the class's default.
    decay = hparams._values()["weight_decay"] if "weightdecay" in map(fold, {**house, **given}) else 0.0
    return hparams.initialize_object(separate_zero_wd_params_groups_for_optimizer(model, named, decay))


def _groups_by_prefix(model: nn.Module, rates: Mapping[str, float]) -> list[dict[str, Any]]:
    """The first prefix that fits a name wins."""
    prefixes = [prefix for prefix in rates if prefix != "default"]
    members: dict[str, list[tuple[str, nn.Parameter]]] = {prefix: [] for prefix in (*prefixes, "default")}
    for name, param in model.named_parameters():
        members[next(filter(name.startswith, prefixes), "default")].append((name, param))
    for prefix in prefixes:
        if not any(name.startswith(prefix) for name, _ in model.named_parameters()):
            raise ConfigError(unknown("prefix of a parameter's name", prefix, child_table(model)), ["lr"])
    for _, param in (pair for prefix, named in members.items() if rates[prefix] == 0 for pair in named):
        param.requires_grad_(False)
    return [
        {"named_params": named, "lr": rates[key], "name": key} for key, named in members.items() if named and rates[key]
    ]


def _bare(net: nn.Module) -> nn.Module:
    """super-gradients' own wrapper is known by its shape: nothing but a child called `module`."""
    model = unwrap(net)
    is_wrapper = list(child_table(model)) == ["module"] and not parameter_table(model)
    if is_wrapper and not hasattr(model, "initialize_param_groups"):
        return _bare(model.get_submodule("module"))
    return model


def _extra_keys(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "named_params"}


def _params(group: Mapping[str, Any]) -> list[nn.Parameter]:
    return [param for _, param in group["named_params"]]
