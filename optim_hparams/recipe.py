"""A recipe: everything about optimisation, from one file."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ._errors import ConfigError, under
from ._files import atomic_write
from .config import arguments, interpolation, reading, yaml_io
from .config.node import Node
from .groups import Plan
from .groups.planner import make_plan
from .hparams import ClipHparams, KernelHparams, OptimizerHparams, ParamGroupsHparams, SchedulerHparams
from .hparams import optimizer_registry as registry
from .hparams.assembly import assemble, clip_for
from .hparams.base import from_data
from .hparams.clip import read_clip, write_clip
from .hparams.groups import Grouping, write_groups
from .hparams.lookup import Lookup
from .hparams.memory import state_bytes
from .hparams.optimizers import BUILT_IN
from .hparams.schedulers import multiply, read_schedules, standard_time, write_schedules
from .schedules import Scheduler
from .schedules.shapes import Schedule
from .schedules.time import Clock, parse_time


@dataclasses.dataclass
class Recipe:
    """An optimizer with its parameter groups, clipping and schedule. Only `optimizer` is required.

    Attributes:
        optimizer: The optimizer's hparams.
        param_groups: Who gets which lr and decay.
        clip: The clipping, or None.
        scheduler: The schedules, whose factors multiply.
        max_duration: The run's length, as a time such as `10000ba`.
        kernel: How the step is carried out.
    """

    optimizer: OptimizerHparams
    param_groups: ParamGroupsHparams = dataclasses.field(default_factory=ParamGroupsHparams)
    clip: ClipHparams | None = None
    scheduler: list[SchedulerHparams] = dataclasses.field(default_factory=list)
    max_duration: str | None = None
    kernel: KernelHparams = dataclasses.field(default_factory=KernelHparams)

    def __post_init__(self) -> None:
        """Each section may also be given as the plain data that a file would hold."""
        self._written: Node | None = None
        with under("optimizer"):
            self.optimizer = registry._read(self.optimizer)
        with under("param_groups"):
            groups = from_data(ParamGroupsHparams, self.param_groups)
            self.param_groups = dataclasses.replace(groups, rules=Grouping(groups, self.optimizer).rules)
        with under("clip"):
            self.clip = read_clip(self.clip)
        with under("scheduler"):
            self.scheduler = read_schedules(self.scheduler)
        with under("max_duration"):
            if self.max_duration is not None:
                self.max_duration = standard_time(self.max_duration)
                if (length := parse_time(self.max_duration)).unit == "dur" or length.amount == 0:
                    raise ConfigError(f"{self.max_duration} is no length for a run: write steps, or such as 90ep")
        with under("kernel"):
            self.kernel = from_data(KernelHparams, self.kernel)

    @classmethod
    def load(
        cls,
        source: str | os.PathLike[str] | Mapping[Any, Any],
        overrides: Iterable[str] | Mapping[str, Any] = (),
        *,
        section: str | None = None,
        dialect: str | None = None,
        ignore: Iterable[str] = (),
    ) -> Recipe:
        """Read a recipe, in our own form or another tool's.

        Args:
            source: A YAML or JSON file, or a mapping (OmegaConf's too).
            overrides: Command-line words such as `["--lr", "1e-4"]`, or dotted keys with values. They beat the source.
            section: The dotted path of the block to read, where there are several.
            dialect: Whose file it is, where its shape leaves a doubt.
            ignore: Top-level keys that are the trainer's own.

        Raises:
            ConfigError: With the file, line and key of whatever is wrong.
        """
        return cls._from_reading(reading.read(source, overrides, Lookup(), section, dialect, ignore))

    @classmethod
    def _from_reading(cls, read: reading.Reading) -> Recipe:
        with _placed(read.sections):
            recipe = cls(**read.sections.plain())
        recipe._written = read.sections
        if read.warning:
            warnings.warn(read.warning, stacklevel=3)
        return recipe

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        """Give `parser` the flags `-f`, `--section` and `--dialect`, and every override."""
        arguments.add_arguments(parser, _fields_for_flags)

    @classmethod
    def from_args(cls, args: argparse.Namespace, *, ignore: Iterable[str] = ()) -> Recipe:
        """The recipe that the flags from `add_arguments` describe."""
        source = args.recipe_file or {}
        overrides = getattr(args, "recipe_overrides", ())
        return cls.load(source, overrides, section=args.recipe_section, dialect=args.recipe_dialect, ignore=ignore)

    def to_dict(self) -> dict[str, Any]:
        """Plain data with every default written out. Loading it gives an equal recipe."""
        sections = {
            "optimizer": registry._write(self.optimizer),
            "param_groups": write_groups(self.param_groups),
            "clip": self.clip and write_clip(self.clip),
            "scheduler": write_schedules(self.scheduler),
            "max_duration": self.max_duration,
            "kernel": self.kernel._values(),
        }
        return interpolation.escape(sections)

    def to_yaml(self) -> str:
        return yaml_io.dump(self.to_dict())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write YAML, or JSON to a `.json` file. The file is replaced whole or not at all."""
        is_json = os.fspath(path).lower().endswith(".json")
        with atomic_write(path) as stream:
            stream.write((json.dumps(self.to_dict(), indent=2) + "\n" if is_json else self.to_yaml()).encode())

    def plan(self, model: nn.Module) -> Plan:
        """Each parameter's lr and decay, and why. It changes nothing, and takes a model on the meta device."""
        with _placed(self._written):
            return self._plan(model)[0]

    def build(
        self,
        model: nn.Module,
        total_steps: int | None = None,
        steps_per_epoch: int | None = None,
        batch_size: int | None = None,
        tokens_per_batch: int | None = None,
    ) -> tuple[Optimizer, Scheduler]:
        """The optimizer and its scheduler. Frozen parameters get `requires_grad` off, once nothing can fail.

        Args:
            model: Bare or wrapped.
            total_steps: The run's length; by default `max_duration`.
            steps_per_epoch: For times in `ep`.
            batch_size: Samples per step over all processes, for times in `sp`.
            tokens_per_batch: Likewise, for times in `tok`.
        """
        with _placed(self._written):
            plan, grouping = self._plan(model)
            clock = self._clock(Clock(total_steps, steps_per_epoch, batch_size, tokens_per_batch))
            schedule, clip_schedule = self._schedules(clock)
            optimizer = assemble(plan, grouping.optimizers, clip_for(model, plan, self.clip), self.kernel)
        scheduler = Scheduler(optimizer, schedule, clip_schedule, clock.total_steps)
        for planned in plan.values():
            if planned.frozen:
                planned.param.requires_grad_(False)
        return optimizer, scheduler

    def _plan(self, model: nn.Module) -> tuple[Plan, Grouping]:
        with under("param_groups"):
            grouping = Grouping(self.param_groups, self.optimizer)
            plan = make_plan(model, grouping.spec, grouping.main)
        plan._state_bytes = state_bytes(grouping.optimizers, self.kernel)
        return plan, grouping

    def _clock(self, clock: Clock) -> Clock:
        """`clock`, with the run's length from `max_duration` unless it has one."""
        if clock.total_steps is not None or self.max_duration is None:
            return clock
        with under("max_duration"):
            return dataclasses.replace(clock, total_steps=math.ceil(clock.steps(self.max_duration)))

    def _schedules(self, clock: Clock) -> tuple[Schedule | None, Schedule | None]:
        """Of the lr, and of the clip threshold."""
        with under("scheduler"):
            schedule = multiply(self.scheduler, clock)
        with under("clip", "scheduler"):
            is_clipping = self.clip is not None and self.clip.threshold > 0
            return schedule, multiply(self.clip.scheduler or (), clock) if self.clip and is_clipping else None


@contextmanager
def _placed(sections: Node | None) -> Iterator[None]:
    """Give a ConfigError that is raised inside the place where its key was written."""
    try:
        yield
    except ConfigError as error:
        if sections is not None and error.place is None:
            error.place = sections.locate(error.path)
        raise


def _fields_for_flags(
    file: str | None, section: str | None, dialect: str | None, optimizer: str | None
) -> tuple[str | None, dict[str, arguments.Field]]:
    """The chosen optimizer's fields. Until one is known, those of all built-in ones."""
    lookup = Lookup()

    def fields_of(name: str) -> dict[str, arguments.Field]:
        return {key: arguments.Field(default, lookup.help(name)[key]) for key, default in lookup.defaults(name).items()}

    with suppress(ConfigError):  # it is reported when the recipe is loaded
        if optimizer is None and file is not None:
            chosen = reading.read(file, (), lookup, section, dialect).sections.children["optimizer"]
            optimizer = chosen.value if isinstance(chosen.value, str) else next(iter(chosen.children), None)
        if optimizer is not None:
            return optimizer, fields_of(optimizer)
    return None, {key: field for name in BUILT_IN for key, field in fields_of(name).items()}
