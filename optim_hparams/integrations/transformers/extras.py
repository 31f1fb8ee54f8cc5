"""What a trainer trains besides its model, as sentence-transformers does the classifier of a loss."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ...groups.inventory import Modules, WithExtras, join


def with_extras(trainer: Any, model: nn.Module, build_hosts_optimizer: Callable[[], Optimizer]) -> Modules:
    """The model, with whatever else the trainer's own optimizer would have stepped."""
    in_model = set(map(id, model.parameters()))
    owners = {path: owner for path, owner in _modules_of(trainer) if _has_others(owner, in_model)}
    if owners:  # some may be a teacher's, or a reference model's
        stepped = {id(param) for group in build_hosts_optimizer().param_groups for param in group["params"]}
        owners = {path: owner for path, owner in owners.items() if _has_any(owner, stepped - in_model)}
    return WithExtras(model, owners) if owners else model


def _modules_of(trainer: Any) -> Iterator[tuple[str, nn.Module]]:
    """The modules in the trainer's attributes, each with its path from the trainer."""
    for name, value in vars(trainer).items():
        if isinstance(value, nn.Parameter):
            yield name, nn.ParameterDict({"weight": value})
        items = value.items() if type(value) is dict else enumerate(value) if type(value) is list else [("", value)]
        for key, module in items:
            if isinstance(module, nn.Module):
                yield from module.named_modules(prefix=join(name, str(key)).removesuffix("."))


def _has_others(module: nn.Module, known: Container[int]) -> bool:
    return any(param.requires_grad and id(param) not in known for param in module.parameters(recurse=False))


def _has_any(module: nn.Module, wanted: Container[int]) -> bool:
    return any(id(param) in wanted for param in module.parameters(recurse=False))
