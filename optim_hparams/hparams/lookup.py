"""The registries as `config` sees them (its `Catalog`), since it may not import them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from .._decode import decode
from .._errors import ConfigError, fold
from ..compiler.decay import DESCRIPTIONS
from .base import default_of
from .optimizer import OptimizerHparams
from .registration import optimizer_registry
from .registry import RegistryError
from .schedule_registry import scheduler_registry


class Lookup:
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

    def defaults(self, optimizer: str) -> dict[str, Any]:
        defaults = {field.name: default_of(field) for field in dataclasses.fields(self.hparams_class(optimizer))}
        return {name: None if value is dataclasses.MISSING else value for name, value in defaults.items()}

    def positional_fields(self, optimizer: str) -> list[str]:
        return [field.name for field in dataclasses.fields(self.hparams_class(optimizer)) if not field.kw_only]

    def schedule_fields(self, schedule: str) -> list[str]:
        return [field.name for field in dataclasses.fields(scheduler_registry[schedule])]

    def help(self, optimizer: str) -> dict[str, str]:
        return {
            field.name: field.metadata.get("doc", "") for field in dataclasses.fields(self.hparams_class(optimizer))
        }

    def source(self, optimizer: str) -> str:
        return optimizer_registry._sources[optimizer_registry._key(optimizer)]

    def decay_style(self, optimizer: str, settings: Mapping[str, Any]) -> str:
        cls: Any = self.hparams_class(optimizer)
        if not cls._is_fused():
            return f"{optimizer}'s own decay"
        given, values = {fold(key): value for key, value in settings.items()}, self.defaults(optimizer)
        for name, default in values.items():
            if isinstance(default, bool):
                values[name] = decode(given.get(fold(name), default), bool)
        return DESCRIPTIONS[cls.optimizer_cls.decay_style_of(values)]
