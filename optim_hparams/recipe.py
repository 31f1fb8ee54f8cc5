"""A recipe: everything about optimisation, from one file."""

from __future__ import annotations

import argparse
import copy
import dataclasses
import functools
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._errors import ConfigError, under
from ._files import write_text
from .checkpoint.restorer import read_resume_policy
from .config import arguments, flat, interpolation, reading, yaml_io
from .config.formats import dump
from .config.node import Node
from .groups import Plan
from .groups.inventory import Modules, as_module
from .groups.planner import make_plan
from .hparams import ClipHparams, KernelHparams, OptimizerHparams, ParamGroupsHparams, SchedulerHparams
from .hparams import optimizer_registry as registry
from .hparams.assembly import as_in_a_rule, assemble, clip_for
from .hparams.base import from_data
from .hparams.catalog import RegistryCatalog
from .hparams.clip import read_clip, write_clip
from .hparams.groups import Grouping, write_groups
from .hparams.memory import precision_of, state_bytes
from .hparams.oversights import warn_if_lr_reaches_few, watch_for_oversights
from .hparams.schedule import standard_time
from .hparams.schedule_registry import read_schedules, timetable, write_schedules
from .hparams.scheduling import Timetable
from .optim import Clip
from .optim.base import ClippingOptimizer
from .optim.combined import Combined
from .optim.options import defaults_of
from .rules.rule import Groups
from .schedules import Scheduler, shapes
from .schedules.time import Clock, parse_time
from .schedules.tracks import EXEMPT, Labels

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_ADAMW_LR_BESIDE_MUON = 0.15  # as a share of Muon's
SHARED_WITH_MUON = ("weight_decay", *defaults_of("add-on"))  # the fields that such an AdamW takes from it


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

    Example:
        >>> recipe = Recipe.load({"optimizer": "adamw", "clip": 1.0, "scheduler": "cosine_decay"}, ["--lr", "3e-4"])
        >>> optimizer, scheduler = recipe.build(model, total_steps=1000)
    """

    optimizer: OptimizerHparams
    param_groups: ParamGroupsHparams = dataclasses.field(default_factory=ParamGroupsHparams)
    clip: ClipHparams | None = None
    scheduler: list[SchedulerHparams] = dataclasses.field(default_factory=list)
    max_duration: str | None = None
    kernel: KernelHparams = dataclasses.field(default_factory=KernelHparams)

    if TYPE_CHECKING:  # the constructor takes plain data too, and turns it into the types above

        def __init__(
            self,
            optimizer: OptimizerHparams | str | Mapping[str, Any],
            param_groups: ParamGroupsHparams | Mapping[str, Any] | None = ...,
            clip: ClipHparams | Clip | float | Mapping[str, Any] | None = ...,
            scheduler: SchedulerHparams | str | Mapping[str, Any] | Sequence[Any] | None = ...,
            max_duration: str | int | None = ...,
            kernel: KernelHparams | Mapping[str, Any] | None = ...,
        ) -> None: ...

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
        source: Recipe | reading.Source,
        overrides: Iterable[str] | Mapping[str, Any] = (),
        *,
        section: str | None = None,
        dialect: str | None = None,
        ignore: Iterable[str] = (),
    ) -> Recipe:
        """Read a recipe, in our own form or another tool's.

        Args:
            source: A YAML, JSON or TOML file, a list of files to merge, YAML text, a mapping (OmegaConf's too, or what
                `to_flat` gave), a `Recipe`, or transformers' `TrainingArguments`.
            overrides: Command-line words such as `["--lr", "1e-4"]`, or dotted keys with values. They beat the source.
            section: The dotted path of the block to read, where there are several.
            dialect: Whose file it is, where its shape leaves a doubt.
            ignore: Keys that are the trainer's own, to be neither read nor warned of. Deeper ones are dotted.

        Raises:
            ConfigError: With the file, line and key of whatever is wrong.
        """
        source = source.to_dict() if isinstance(source, Recipe) else source
        return cls._from_reading(reading.read(source, overrides, RegistryCatalog(), section, dialect, ignore))

    @classmethod
    def _from_reading(cls, read: reading.ParsedSource) -> Recipe:
        with locating_errors(read.sections):
            recipe = cls(**read.sections.plain())
        recipe._written = read.sections
        if read.warning:
            warnings.warn(read.warning, stacklevel=3)
        return recipe

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        """Give `parser` the flags `-f`, `--section` and `--dialect`, and every override."""
        arguments.add_arguments(parser, RegistryCatalog())

    @classmethod
    def from_args(cls, args: argparse.Namespace, *, ignore: Iterable[str] = (), section: str | None = None) -> Recipe:
        """The recipe that the flags from `add_arguments` describe. `section` stands in for that flag."""
        source = args.recipe_file or {}
        overrides = getattr(args, "recipe_overrides", ())
        section = section or args.recipe_section
        return cls.load(source, overrides, section=section, dialect=args.recipe_dialect, ignore=ignore)

    def to_dict(self) -> dict[str, Any]:
        """Plain data with every default written out. Loading it gives an equal recipe."""
        return interpolation.escape(self._sections())

    def _sections(self) -> dict[str, Any]:
        return {
            "optimizer": registry._write(self.optimizer),
            "param_groups": write_groups(self.param_groups),
            "clip": self.clip and write_clip(self.clip),
            "scheduler": write_schedules(self.scheduler),
            "max_duration": self.max_duration,
            "kernel": self.kernel._values(),
        }

    def to_flat(self) -> dict[str, bool | int | float | str]:
        """Dotted keys with plain scalars, for TensorBoard's and W&B's tables of hyperparameters."""
        sections = copy.deepcopy(self._sections())
        rules = sections["param_groups"]["rules"].values()
        for rule in rules:
            rule.update({key: flat.UNSET for key, value in rule.items() if value is None})
        for name, fields in (pair for holder in (sections, *rules) for pair in holder.get("optimizer", {}).items()):
            with_default = (
                key for key, field in RegistryCatalog().fields("optimizer", name).items() if field.default is not None
            )
            fields.update({key: flat.UNSET for key in with_default if fields[key] is None})
        return dict(flat.flattened(sections))

    def to_yaml(self) -> str:
        """`to_dict` as YAML, which is also how a recipe prints."""
        return yaml_io.dump(self.to_dict())

    def __str__(self) -> str:
        try:
            return self.to_yaml()
        except ConfigError:  # it holds a dataclass that is not registered, and so has no name in a file
            return f"# {self!r}\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write YAML, or JSON or TOML to a file with that suffix. The file is replaced whole or not at all."""
        write_text(path, dump(self.to_dict(), Path(path).suffix))

    def plan(self, model: Modules) -> Plan:
        """Each parameter's lr and decay, and why. It changes nothing, and takes a model on the meta device."""
        with locating_errors(self._written):
            return self._plan(model)[0]

    def build(
        self,
        model: Modules,
        total_steps: int | None = None,
        steps_per_epoch: int | None = None,
        batch_size: int | None = None,
        tokens_per_batch: int | None = None,
        *,
        resume: str | None = None,
        across: ProcessGroup | str | None = None,
    ) -> tuple[ClippingOptimizer, Scheduler]:
        """The optimizer and its scheduler. Frozen parameters get `requires_grad` off, once nothing can fail.

        Args:
            model: Bare or wrapped, or a mapping from names to modules and bare parameters.
            total_steps: The run's length; by default `max_duration`.
            steps_per_epoch: For times in `ep`.
            batch_size: Samples per step over all processes, for times in `sp`.
            tokens_per_batch: Likewise, for times in `tok`.
            resume: With `"config"`, this recipe's values win whenever anyone calls the optimizer's `load_state_dict`.
                With `"checkpoint"`, the saved ones do, without a warning.
            across: In place of `clip.across`, which a file cannot set to a process group.

        Returns:
            The optimizer and the scheduler. If the optimizer is another library's, and is neither clipped nor
            combined, it is that library's own object, with `recording` and nothing else of ours.
        """
        clock = Clock(total_steps, steps_per_epoch, batch_size, tokens_per_batch)
        self._warn_if_length_is_replaced(clock, "the given")
        return self._build(model, clock, resume, always_ours=resume is not None, across=across)

    def _build(
        self,
        model: Modules,
        clock: Clock,
        resume: str | None,
        always_ours: bool,
        given_groups: Groups = (),
        across: ProcessGroup | str | None = None,
    ) -> tuple[ClippingOptimizer, Scheduler]:
        with locating_errors(self._written):
            plan, grouping = self._plan(model, given_groups)
            times = self._timetable(self._clock(clock))
            if clock.total_steps is None and self.max_duration is not None:
                times = times._replace(units={parse_time(self.max_duration).unit})
            optimizer: Any = assemble(plan, grouping.optimizers, clip_for(model, plan, self.clip, across), self.kernel)
            if always_ours and not isinstance(optimizer, ClippingOptimizer):
                optimizer = Combined([optimizer], rounding=self.kernel.rounding)
            if resume is not None:
                optimizer._resume_policy = read_resume_policy("resume", resume)
            if isinstance(optimizer, ClippingOptimizer):
                optimizer._attach_model(as_module(model))
                optimizer._rule_optimizers = as_in_a_rule(grouping.optimizers)
            scheduler = times.scheduler(optimizer, labels_of(plan), "scheduler")
        for planned in plan.values():
            if planned.frozen:
                planned.param.requires_grad_(False)
        watch_for_oversights(optimizer, plan)
        return optimizer, scheduler

    def _build_for_trainer(
        self, model: Modules, sizes: Mapping[str, Any], resume: str | None
    ) -> tuple[ClippingOptimizer, Scheduler]:
        """`build`, for a trainer that knows the run's length and logs the gradient norm."""
        self._warn_if_length_is_replaced(Clock(**sizes), "the trainer's")
        optimizer, scheduler = self._build(model, Clock(**sizes), resume, always_ours=True)
        optimizer._reports_norm, optimizer._hparams_keyword = True, "resume"
        return optimizer, scheduler

    def _warn_if_length_is_replaced(self, clock: Clock, whose: str) -> None:
        if clock.total_steps is None or self.max_duration is None:
            return
        with suppress(ConfigError):  # it may need a size that the caller does not know
            configured = self._clock(dataclasses.replace(clock, total_steps=None)).total_steps
            if configured != clock.total_steps:
                message = f"{whose} {clock.total_steps} steps replace the recipe's max_duration"
                warnings.warn(f"{message} of {self.max_duration}, which is {configured} steps", stacklevel=3)

    def _plan(self, model: Modules, given_groups: Groups = ()) -> tuple[Plan, Grouping]:
        with under("param_groups"):
            grouping = Grouping(self.param_groups, self.optimizer)
            plan = make_plan(model, dataclasses.replace(grouping.spec, given_groups=given_groups), grouping.main)
        plan._state_bytes = state_bytes(grouping.optimizers, self.kernel, self.scheduler)
        plan._precision = functools.partial(precision_of, grouping.optimizers, self.kernel)
        place = self._written.locate(["optimizer", grouping.main.name, "lr"]) if self._written else None
        if place is not None and re.split("[-.]", place.source)[-1] == "lr":  # an override's place is its name
            warn_if_lr_reaches_few(place.source, plan, grouping.main)
        return plan, grouping

    def _clock(self, clock: Clock) -> Clock:
        """`clock`, with the run's length from `max_duration` unless it has one."""
        if clock.total_steps is not None or self.max_duration is None:
            return clock
        with under("max_duration"):
            return dataclasses.replace(clock, total_steps=math.ceil(clock.steps(self.max_duration)))

    def _timetable(self, clock: Clock) -> Timetable:
        with under("scheduler"):
            times = timetable(self.scheduler, clock)
        if self.clip is None or self.clip.threshold == 0 or not self.clip.scheduler:
            return times
        with under("clip", "scheduler"):
            factors = [track.schedule for track in timetable(self.clip.scheduler, clock).tracks]
        return times._replace(clip=functools.partial(shapes.product, factors))


def as_recipe(given: Recipe | str | os.PathLike[str] | Mapping[str, Any]) -> Recipe:
    return given if isinstance(given, Recipe) else Recipe.load(given)


def muon_on_hidden_matrices(sections: dict[str, Any]) -> dict[str, Any]:
    """Muon takes only matrices. If it is the optimizer of these sections, AdamW gets the rest in those that result."""
    if (muon := sections["optimizer"].get("muon")) is None:
        return sections
    shared = {key: muon[key] for key in SHARED_WITH_MUON if key in muon}
    groups, rule = sections.get("param_groups") or {}, {"kind": "hidden_matrix", "optimizer": {"muon": muon}}
    rules = {"hidden_matrices": rule, **(groups.get("rules") or {})}
    adamw = {"lr": float(f"{muon['lr'] * _ADAMW_LR_BESIDE_MUON:.3g}"), **shared}
    return {**sections, "optimizer": {"adamw": adamw}, "param_groups": {**groups, "rules": rules}}


def labels_of(plan: Plan) -> list[Labels]:
    """For each group, the names by which a schedule's `only` can pick it."""
    return [
        Labels([*group.rules, *[EXEMPT] * group.is_exempt], group.decay_mult, group.set_by) for group in plan._groups
    ]


@contextmanager
def locating_errors(sections: Node | None) -> Iterator[None]:
    """Give a ConfigError that is raised inside the place where its key was written."""
    try:
        yield
    except ConfigError as error:
        if sections is not None and error.place is None:
            error.place = sections.locate(error.path)
        raise
