"""The registry of optimizers: ours, other libraries', users' and plugins'."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
from typing import TYPE_CHECKING, Any, Literal, overload

from torch.optim import Optimizer

from .._errors import fold
from ..optim import FusedOptimizer
from . import optimizers, other_libraries
from .optimizer import FusedHparams, OptimizerHparams
from .plugins import OpenRegistry, require_dataclass
from .registry import RegistryError
from .signature import fields_of

ENTRY_POINT_GROUP = "optim_hparams.optimizers"


class OptimizerRegistry(OpenRegistry[OptimizerHparams]):
    """Each optimizer's dataclass, by name: `registry["adamw"](lr=3e-4).initialize_object(model.parameters())`."""

    def __init__(self) -> None:
        super().__init__("optimizer", ENTRY_POINT_GROUP, optimizers.BUILT_IN)
        for name in other_libraries.TORCH:
            self._add_lazy(name, "torch.optim", "torch")
        for name in other_libraries.TORCH_OPTIMIZER:
            self._add_lazy(name, "torch_optimizer", "torch-optimizer")

    if TYPE_CHECKING:  # so that an editor shows the fields of a built-in key's dataclass
        # fmt: off
        @overload
        def __getitem__(self, name: Literal["adam"]) -> type[optimizers.AdamHparams]: ...
        @overload
        def __getitem__(self, name: Literal["adamw"]) -> type[optimizers.AdamWHparams]: ...
        @overload
        def __getitem__(self, name: Literal["decoupled_adamw"]) -> type[optimizers.DecoupledAdamWHparams]: ...
        @overload
        def __getitem__(self, name: Literal["radam"]) -> type[optimizers.RAdamHparams]: ...
        @overload
        def __getitem__(self, name: Literal["sgd"]) -> type[optimizers.SGDHparams]: ...
        @overload
        def __getitem__(self, name: Literal["decoupled_sgdw"]) -> type[optimizers.DecoupledSGDWHparams]: ...
        @overload
        def __getitem__(self, name: Literal["rmsprop"]) -> type[optimizers.RMSpropHparams]: ...
        @overload
        def __getitem__(self, name: Literal["rmsprop_tf"]) -> type[optimizers.RMSpropTFHparams]: ...
        @overload
        def __getitem__(self, name: Literal["lion"]) -> type[optimizers.LionHparams]: ...
        @overload
        def __getitem__(self, name: Literal["decoupled_lionw"]) -> type[optimizers.DecoupledLionWHparams]: ...
        @overload
        def __getitem__(self, name: Literal["muon"]) -> type[optimizers.MuonHparams]: ...
        @overload
        def __getitem__(self, name: Literal["lamb"]) -> type[optimizers.LambHparams]: ...
        @overload
        def __getitem__(self, name: Literal["lars"]) -> type[optimizers.LARSHparams]: ...
        @overload
        def __getitem__(self, name: Literal["adafactor"]) -> type[optimizers.AdafactorHparams]: ...
        @overload
        def __getitem__(self, name: Literal["adafactor_hf"]) -> type[optimizers.AdafactorHFHparams]: ...
        @overload
        def __getitem__(self, name: Literal["ademamix"]) -> type[optimizers.AdEMAMixHparams]: ...
        @overload
        def __getitem__(self, name: Literal["prodigy"]) -> type[optimizers.ProdigyHparams]: ...
        @overload
        def __getitem__(self, name: Literal["adamw_schedule_free"]) -> type[optimizers.AdamWScheduleFreeHparams]: ...
        @overload
        def __getitem__(self, name: str) -> type[OptimizerHparams]: ...
        def __getitem__(self, name: str) -> type[OptimizerHparams]: ...
        # fmt: on

    def _as_entry(self, key: str, cls: Any) -> type[OptimizerHparams]:
        return _as_hparams(key, cls)

    def _key(self, name: str) -> str:
        if name not in self and fold(name) in other_libraries.LEFT_OUT:
            raise RegistryError(f"{name} is not offered: {other_libraries.LEFT_OUT[fold(name)]}")
        return super()._key(name)

    def _add_lazy(self, name: str, module: str, source: str) -> None:
        key = "sparse_adam" if name == "SparseAdam" else name.lower()
        self._add(key, lambda: _as_hparams(key, getattr(importlib.import_module(module), name)))
        self._sources[key] = source


def _as_hparams(key: str, cls: Any) -> type[OptimizerHparams]:
    if isinstance(cls, type) and issubclass(cls, OptimizerHparams):
        if cls.optimizer_cls is Optimizer:
            raise TypeError(f"{cls.__name__} must set optimizer_cls")
        require_dataclass(cls)
        return cls
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise TypeError(f"expected a subclass of torch.optim.Optimizer or of OptimizerHparams, got {cls!r}")
    namespace = {
        "optimizer_cls": cls,
        "__doc__": f"Settings of `{cls.__module__}.{cls.__name__}`.",
        "__reduce__": lambda self: (_unpickle, (key, self._values())),  # the class has no module to be found in
        # yahp's own would refuse an int in a field that takes any number.
        "validate": lambda self: self.__post_init__(),
    }
    takes_options = any(
        argument.kind == argument.VAR_KEYWORD for argument in inspect.signature(cls).parameters.values()
    )
    base = FusedHparams if issubclass(cls, FusedOptimizer) and takes_options else OptimizerHparams
    return dataclasses.make_dataclass(f"{cls.__name__}Hparams", fields_of(cls), bases=(base,), namespace=namespace)


def _unpickle(key: str, values: dict[str, Any]) -> OptimizerHparams:
    return optimizer_registry[key](**values)


optimizer_registry: OptimizerRegistry = OptimizerRegistry()


def register_optimizer(name: str, cls: type[Optimizer] | type[OptimizerHparams]) -> type[OptimizerHparams]:
    """Make an optimizer available to recipes, flags and templates.

    Args:
        name: Its key. One that is taken, in any spelling, is an error. A built-in one is replaced, with a warning.
        cls: An optimizer class, whose dataclass is made from its signature and docstring, or such a dataclass.

    Returns:
        The dataclass.
    """
    return optimizer_registry._register(name, cls)
