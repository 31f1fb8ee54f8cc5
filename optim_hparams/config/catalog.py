"""What this package needs to be told about the registries, which it may not import."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol


class Catalog(Protocol):
    def key(self, kind: str, name: str) -> str | None:
        """The registered key of the `optimizer` or `scheduler` that `name` spells."""

    def miss(self, name: str) -> str:
        """Why there is no optimizer `name`, with the nearest one."""

    def defaults(self, optimizer: str) -> dict[str, Any]:
        """Each field's default; None where it has none."""

    def positional_fields(self, optimizer: str) -> list[str]:
        """Its main fields, without the add-ons and their like, whose names a trainer may use for its own ends."""

    def schedule_fields(self, schedule: str) -> list[str]:
        """All of them."""

    def source(self, optimizer: str) -> str:
        """The package that it comes from."""

    def decay_style(self, optimizer: str, settings: Mapping[str, Any]) -> str:
        """In words."""
