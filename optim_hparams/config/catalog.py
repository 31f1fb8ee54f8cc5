"""What this package needs to be told about the registries, which it may not import."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol


class Field(NamedTuple):
    default: Any  # None if it has none
    help: str
    is_keyword_only: bool = False  # as the add-ons are, whose names a trainer may use for its own ends


class Catalog(Protocol):
    """A `kind` is a section's name: `optimizer` or `scheduler`."""

    def key(self, kind: str, name: str) -> str | None:
        """The registered key that `name` spells."""

    def miss(self, name: str) -> str:
        """Why there is no optimizer `name`, with the nearest one."""

    def fields(self, kind: str, name: str | None = None) -> dict[str, Field]:
        """An entry's fields. Without a name: those of all built-in optimizers, or of the section `clip` or `kernel`."""

    def source(self, optimizer: str) -> str:
        """The package that it comes from."""

    def decay_style(self, optimizer: str, settings: Mapping[str, Any]) -> str:
        """How the optimizer decays the weights under these settings, in words."""
