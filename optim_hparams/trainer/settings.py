"""The trainer's own top-level keys."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .._decode import decode
from .._errors import ConfigError, Place, under
from .._nested import map_leaves
from ..config.dialects.view import View
from .task import Task, load_task


@dataclasses.dataclass
class Settings:
    task: str = "optim_hparams.trainer.digits:convnet"
    task_args: dict[str, Any] = dataclasses.field(default_factory=dict)
    batch_size: int = 64  # over all processes
    seed: int = 0
    _places: dict[str, Place | None] = dataclasses.field(default_factory=dict, compare=False)

    @classmethod
    def read(cls, file: View, flags: argparse.Namespace, recorded: Settings | None = None) -> Settings:
        """Flags beat the file, and the file beats what a resumed run has `recorded`."""
        settings = dataclasses.replace(recorded or cls(), _places={})
        for name, kind, least in (("task", str, None), ("batch_size", int, 1), ("seed", int, 0)):
            if (flag := getattr(flags, name, None)) is not None:
                setattr(settings, name, flag)
                settings._places[name] = Place("--" + name.replace("_", "-"))
            elif (node := file.get(name)) is not None:
                setattr(settings, name, node.read(kind, name))
                settings._places[name] = node.place
            if least is not None and not least <= getattr(settings, name) < 2**31:
                raise ConfigError(f"must be from {least} to 2**31 - 1", [name], settings._places[name])
        given = {key: node.plain("task_args", key) for key, node in file.settings("task_args").items()}
        flagged = dict(getattr(flags, "task_arg", None) or ())
        settings.task_args = map_leaves(_typed, {**(given or settings.task_args), **flagged})
        return settings

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load_task(self) -> Task:
        with self._blaming("task"):
            return load_task(self.task, self.task_args)

    def sizes(self, task: Task) -> dict[str, Any]:
        """What `Recipe.build` needs to convert times. An epoch's last, short batch is left out."""
        if self.batch_size > len(task.train_data):
            with self._blaming("batch_size"):
                raise ConfigError(f"{self.batch_size} is more than the task's {len(task.train_data)} samples")
        return {
            "steps_per_epoch": len(task.train_data) // self.batch_size,
            "batch_size": self.batch_size,
            "tokens_per_batch": task.tokens_per_sample and task.tokens_per_sample * self.batch_size,
        }

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            with under(name):
                yield
        except ConfigError as error:
            error.place = error.place or self._places.get(name)
            raise


def _typed(value: Any) -> Any:
    """A task's arguments have no declared types, so text that spells a number or true or false becomes one."""
    with suppress(ConfigError):
        return decode(value, bool | int if str(value).isdigit() else bool | float)
    return value
