"""A model's parameters and modules, under the names they would have without wrappers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from .._errors import ConfigError, brief
from .._torch import WRAPPERS, child_table, is_flattened_by_fsdp1, parameter_table


class WithExtras(NamedTuple):
    """A model that keeps its names, and some modules outside it. Only their own parameters count, not their parts'."""

    model: nn.Module
    extras: Mapping[str, nn.Module]  # by path


Modules = nn.Module | Mapping[str, nn.Module | nn.Parameter] | WithExtras


class Alias(NamedTuple):
    """One name of a parameter, and the module that directly owns it under that name."""

    name: str
    owner: nn.Module
    attribute: str


@dataclass(eq=False)
class Entry:
    """A tensor. Tied ones have several aliases."""

    param: Tensor
    aliases: list[Alias] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.aliases[0].name


class Inventory(NamedTuple):
    entries: list[Entry]  # in order of registration, trainable or not
    modules: dict[str, nn.Module]


def class_names(module: nn.Module) -> list[str]:
    return [cls.__name__ for cls in type(module).__mro__]


def unwrap(module: nn.Module) -> nn.Module:
    for name in class_names(module):
        if name in WRAPPERS:
            return unwrap(getattr(module, WRAPPERS[name]))
    return module


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _walk(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    module = unwrap(module)
    yield path, module
    for name, child in child_table(module).items():
        if child is not None:
            yield from _walk(child, join(path, name))


def as_module(model: Modules) -> nn.Module:
    """A mapping's modules and bare parameters go under its names."""
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, WithExtras):
        return model.model
    if not isinstance(model, Mapping):
        raise TypeError(f"expected a torch.nn.Module, or a mapping from names to them, got {type(model).__name__}")
    holder = nn.Module()
    for name, module in model.items():
        if not isinstance(name, str) or not name or "." in name:
            raise TypeError(f"a module's name is text without a dot, got {brief(name)}")
        if isinstance(module, nn.Parameter):
            parameter_table(holder)[name] = module
        else:
            child_table(holder)[name] = as_module(module)  # add_module would refuse such names as `training`
    return holder


def take_inventory(model: Modules) -> Inventory:
    modules = dict(_walk(as_module(model), ""))
    modules.update(model.extras if isinstance(model, WithExtras) else {})
    entries: dict[int, Entry] = {}
    for path, module in modules.items():
        for attribute, param in parameter_table(module).items():
            if param is None:
                continue
            alias = Alias(join(path, attribute), module, attribute)
            _refuse_shapeless(alias.name, param)
            if isinstance(module, nn.utils.parametrize.ParametrizationList):  # `<owner>.parametrizations.<attribute>`
                *owner_path, _, parametrized = path.split(".")
                alias = Alias(alias.name, modules[".".join(owner_path)], parametrized)
            entries.setdefault(id(param), Entry(param)).aliases.append(alias)
    return Inventory(list(entries.values()), modules)


def _refuse_shapeless(name: str, param: Tensor) -> None:
    if nn.parameter.is_lazy(param):
        raise ConfigError(f"{name!r} belongs to a lazy module and has no shape yet: run one forward pass first")
    if is_flattened_by_fsdp1(param):
        raise ConfigError(
            f"FSDP1 has flattened {name!r}, so its shape no longer tells what it is. Use FSDP2 (fully_shard), or "
            "plan before wrapping with use_orig_params=True and build the optimizer from plan.param_groups()"
        )
