"""The registries as `config` sees them: its `Catalog`, which says what each method gives."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from .._decode import decode
from .._errors import ConfigError, fold
from ..compiler.decay import DESCRIPTIONS
from ..config.catalog import Field
from .base import default_of
from .clip import ClipHparams
from .kernel import KernelHparams
from .optimizer import OptimizerHparams
from .optimizers import BUILT_IN
from .registration import optimizer_registry
from .registry import RegistryError
from .schedule_registry import scheduler_registry


class RegistryCatalog:
    def key(self, kind: str, name: str) -> str | None:
        registry: Any = optimizer_registry if kind == "optimizer" else scheduler_registry
        return registry._key(name) if name in registry else None

    def miss(self, name: str) -> str:
        try:
            return optimizer_registry._key(name)
        except RegistryError as error:
            return str(error)

    def hparams_class(self, optimizer: str) -> type[OptimizerHparams]:
        try:
            return optimizer_registry[optimizer]
        except RegistryError as error:
            raise ConfigError(str(error)) from None

    def fields(self, kind: str, name: str | None = None) -> dict[str, Field]:
        if name is not None:
            return _fields_of(self.hparams_class(name) if kind == "optimizer" else scheduler_registry[name])
        classes = {"optimizer": list(BUILT_IN.values()), "clip": [ClipHparams], "kernel": [KernelHparams]}[kind]
        return {key: field for cls in classes for key, field in _fields_of(cls).items()}  # type: ignore[attr-defined]

    def source(self, optimizer: str) -> str:
        return optimizer_registry._sources[optimizer_registry._key(optimizer)]

    def decay_style(self, optimizer: str, settings: Mapping[str, Any]) -> str:
        cls: Any = self.hparams_class(optimizer)
        if not cls._is_fused():
            return f"{optimizer}'s own decay"
        given = {fold(key): value for key, value in settings.items()}
        switches = {name: field.default for name, field in _fields_of(cls).items() if isinstance(field.default, bool)}
        values = {name: decode(given.get(fold(name), default), bool) for name, default in switches.items()}
        return DESCRIPTIONS[cls.optimizer_cls.decay_style_of(values)]


def _fields_of(cls: Any) -> dict[str, Field]:
    return {
        field.name: Field(default_of(field, None), field.metadata.get("doc", ""), field.kw_only is True)
        for field in dataclasses.fields(cls)
    }
