"""The registry of optimizers: ours, other libraries', users' and plugins'."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import re
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from .._errors import fold
from ..optim import FusedOptimizer
from . import other_libraries
from .optimizer import FusedHparams, OptimizerHparams
from .optimizers import BUILT_IN
from .registry import Registry, RegistryError
from .signature import fields_of

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "optim_hparams.optimizers"


class OptimizerRegistry(Registry[OptimizerHparams]):
    def __init__(self) -> None:
        super().__init__("optimizer")
        self._sources: dict[str, str] = {}
        self._plugins: list[str] | None = None  # until the entry points have been read
        self._broken: dict[str, str] = {}
        for key, hparams_class in BUILT_IN.items():
            self._add_class(key, hparams_class, "optim_hparams")
        for name in other_libraries.TORCH:
            self._add_lazy(name, "torch.optim", "torch")
        for name in other_libraries.TORCH_OPTIMIZER:
            self._add_lazy(name, "torch_optimizer", "torch-optimizer")

    def __iter__(self) -> Iterator[str]:
        """Broken plugins are left out with a warning, so that what is listed can be looked up."""
        keys = list(self._known().values())
        for key in self._plugins or ():
            if key not in self._broken:
                try:
                    self[key]
                except RegistryError as error:
                    self._broken[key] = str(error)
                    warnings.warn(str(error), stacklevel=2)
        return (key for key in keys if key not in self._broken)

    def _key(self, name: str) -> str:
        if name not in self and fold(name) in other_libraries.LEFT_OUT:
            raise RegistryError(f"{name} is not offered: {other_libraries.LEFT_OUT[fold(name)]}")
        return super()._key(name)

    def _known(self) -> dict[str, str]:
        if self._plugins is None:
            from importlib.metadata import entry_points

            self._plugins = []
            for entry_point in entry_points(group=ENTRY_POINT_GROUP):
                self._add_plugin(entry_point, self._plugins)
        return self._keys

    def _add_class(self, key: str, hparams_class: type[OptimizerHparams], source: str) -> None:
        self._add(key, lambda: hparams_class)
        self._loaded[key], self._sources[key] = hparams_class, source

    def _add_lazy(self, name: str, module: str, source: str) -> None:
        key = "sparse_adam" if name == "SparseAdam" else name.lower()
        self._add(key, lambda: _as_hparams(key, getattr(importlib.import_module(module), name)))
        self._sources[key] = source

    def _add_plugin(self, entry_point: EntryPoint, plugins: list[str]) -> None:
        key = entry_point.name
        if fold(key) not in self._keys:
            self._add(key, functools.partial(_load_plugin, entry_point))
            self._sources[key] = entry_point.dist.name if entry_point.dist else entry_point.module
            plugins.append(key)
            return
        # Raising here would break every look-up over one plugin's mistake.
        taken = self._keys[fold(key)]
        clash = f"the plugin {entry_point.value} is not loaded: {self._clash(taken)}"
        if taken in plugins:
            self._loaders[taken] = functools.partial(_refuse, clash)
        else:
            warnings.warn(clash, stacklevel=2)

    def _clash(self, key: str) -> str:
        return f"the name {key!r} is already taken by {self._sources[key]}"


def _refuse(reason: str) -> Any:
    raise RegistryError(reason)


def _load_plugin(entry_point: EntryPoint) -> type[OptimizerHparams]:
    try:
        return _as_hparams(entry_point.name, entry_point.load())
    except Exception as error:  # importing a stranger's package can raise anything
        problem = f"{type(error).__name__}: {error}"
        raise RegistryError(f"the plugin {entry_point.name} = {entry_point.value} is broken: {problem}") from error


def _as_hparams(key: str, cls: Any) -> type[OptimizerHparams]:
    if isinstance(cls, type) and issubclass(cls, OptimizerHparams):
        if cls.optimizer_cls is Optimizer:
            raise TypeError(f"{cls.__name__} must set optimizer_cls")
        if vars(cls).get("__annotations__", {}).keys() - {"optimizer_cls"} and "__dataclass_fields__" not in vars(cls):
            raise TypeError(f"{cls.__name__} needs the @dataclass decorator")
        return cls
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise TypeError(f"expected a subclass of torch.optim.Optimizer or of OptimizerHparams, got {cls!r}")
    namespace = {
        "optimizer_cls": cls,
        "__doc__": f"Settings of `{cls.__module__}.{cls.__name__}`.",
        "__reduce__": lambda self: (_unpickle, (key, self._values())),  # the class has no module to be found in
    }
    takes_options = any(own.kind == own.VAR_KEYWORD for own in inspect.signature(cls).parameters.values())
    base = FusedHparams if issubclass(cls, FusedOptimizer) and takes_options else OptimizerHparams
    return dataclasses.make_dataclass(f"{cls.__name__}Hparams", fields_of(cls), bases=(base,), namespace=namespace)


def _unpickle(key: str, values: dict[str, Any]) -> OptimizerHparams:
    return optimizer_registry[key](**values)


optimizer_registry = OptimizerRegistry()


def register_optimizer(name: str, cls: type[Optimizer] | type[OptimizerHparams]) -> type[OptimizerHparams]:
    """Make an optimizer available to recipes, flags and templates.

    Args:
        name: Its key. One that is taken, in any spelling, is an error.
        cls: An optimizer class, whose dataclass is made from its signature and docstring, or such a dataclass.

    Returns:
        The dataclass.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name):
        raise ValueError(f"an optimizer's name is a letter and then letters, digits, _ or -; got {name!r}")
    if name in optimizer_registry:
        raise ValueError(optimizer_registry._clash(optimizer_registry._key(name)))
    hparams_class = _as_hparams(name, cls)
    optimizer_registry._add_class(name, hparams_class, cls.__module__.partition(".")[0])
    return hparams_class
