"""The training loop."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from torch import Tensor, nn
from torch.utils.data import default_collate

from .._errors import ConfigError
from .._numbers import lr_in_effect
from ..optim import averaged, recording
from ..optim.base import ClippingOptimizer
from ..optim.combined import needs_closure
from ..params.record import Record
from ..recipe import Recipe
from . import folder as files
from .processes import World
from .settings import Settings

DEFAULT_DURATION = "15ep"
_MOST_SKIPPED_LOSSES = 20  # in a row. A bad batch passes, but a model that has diverged gives NaN for all


class DivergedError(FloatingPointError):
    """The loss is no longer finite."""


class Trainer:
    """Data order and randomness depend only on the seed and the step, so a resumed run repeats exactly."""

    def __init__(self, recipe: Recipe, settings: Settings, world: World) -> None:
        if settings.batch_size % world.size:
            raise ConfigError(f"{settings.batch_size} cannot be shared among {world.size} processes", ["batch_size"])
        torch.manual_seed(settings.seed)
        self.settings, self.world = settings, world
        self.task = settings.load_task()
        self.model = self.task.model.to(world.device)
        sizes = settings.sizes(self.task)
        self.steps_per_epoch: int = sizes["steps_per_epoch"]
        recipe.max_duration = recipe.max_duration or DEFAULT_DURATION
        self.optimizer, self.scheduler = recipe.build(self.model, **sizes)
        self.total_steps = self.scheduler.max_steps or 0
        self.history: dict[str, Any] = {"loss": [], "lr": []}
        self._records = True
        self._order: tuple[int, Tensor] | None = None  # of the data, in one epoch

    def resume(self, folder: Path) -> None:
        checkpoint = files.load_checkpoint(folder)
        configured = [dict(group) for group in self.optimizer.param_groups]
        try:
            self.model.load_state_dict(checkpoint["model"])
            self.optimizer.load_state_dict(**self._load_arguments(checkpoint["optimizer"], configured))
            self.scheduler.load_state_dict(checkpoint["scheduler"])
            self.history = checkpoint["history"]
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise ConfigError(f"the checkpoint in {folder} does not fit this run: {error}") from None

    def _load_arguments(self, saved: dict[str, Any], configured: list[dict[str, Any]]) -> dict[str, Any]:
        """The recipe decides the hyperparameters, so that an override beside --resume takes effect."""
        if isinstance(self.optimizer, ClippingOptimizer):
            return {"state_dict": saved, "hparams": "config"}
        groups = [{**old, **new, "params": old["params"]} for old, new in zip(saved["param_groups"], configured)]
        for group, old in zip(groups, saved["param_groups"]):
            if old.get("initial_lr"):  # the same point of the schedule, on the new base
                group["lr"] = old["lr"] * (group["initial_lr"] / old["initial_lr"])
        return {"state_dict": {**saved, "param_groups": groups}}

    def run(self, folder: Path | None, save_every: int | None) -> dict[str, Any]:
        """Train to the end and return the metrics. Only the process that has a folder saves and shows progress."""
        started = time.perf_counter()
        model = nn.parallel.DistributedDataParallel(self.model) if self.world.size > 1 else self.model
        model.train()
        columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("loss {task.fields[loss]:.4f}")
        with Progress(*columns, console=Console(stderr=True), disable=folder is None) as progress:
            bar = progress.add_task("training", total=self.total_steps, completed=self.scheduler.last_epoch, loss=0)
            self._save(folder)
            for step in range(self.scheduler.last_epoch, self.total_steps):
                self._step(model, step)
                progress.update(bar, advance=1, loss=self.history["loss"][-1])
                if (step + 1) % (save_every or self.steps_per_epoch) == 0 or step + 1 == self.total_steps:
                    self._save(folder)
        held_out = self._evaluate()
        if not math.isfinite(held_out.get("held_out_loss", 0)):
            raise self._diverged("held-out loss", held_out["held_out_loss"])
        return {
            "steps": len(self.history["loss"]),
            "seconds": time.perf_counter() - started,
            "backends": getattr(self.optimizer, "backends", {}),
            "skipped_steps": getattr(self.optimizer, "skipped_steps", 0),
            **held_out,
            **self._evaluate_averages(),
            "history": self.history,
        }

    def losses(self) -> Iterator[float]:
        """Train with nothing recorded or saved, and yield each epoch's held-out loss: the average's, if one is kept."""
        self._records = False
        self.model.train()
        for step in range(self.total_steps):
            self._step(self.model, step)
            if self._ends_epoch(step):
                yield self._evaluate_averages().get("averaged_held_out_loss", self._epoch_loss)
                self.model.train()

    def _ends_epoch(self, step: int) -> bool:
        return (step + 1) % self.steps_per_epoch == 0 or step + 1 == self.total_steps

    def _stop_if_diverged(self, was_skipped: bool) -> None:
        losses = self.history["loss"]
        recent = losses[-_MOST_SKIPPED_LOSSES:] if was_skipped else losses[-1:]
        if not any(map(math.isfinite, recent)) and (not was_skipped or len(recent) == _MOST_SKIPPED_LOSSES):
            raise self._diverged("loss", losses[-1])

    def _diverged(self, what: str, value: float) -> DivergedError:
        steps, lr = len(self.history["loss"]), self.history["lr"][-1]
        return DivergedError(
            f"the run diverged: after {steps} steps the {what} is {value}, at an lr of {lr:g}. "
            "Lower the lr, or add a warm-up or clipping"
        )

    def _step(self, model: nn.Module, step: int) -> None:
        epoch, position = divmod(step, self.steps_per_epoch)
        size, world = self.settings.batch_size, self.world
        if self._order is None or self._order[0] != epoch:
            shuffle = torch.Generator().manual_seed(hash((self.settings.seed, epoch)))
            self._order = epoch, torch.randperm(len(self.task.train_data), generator=shuffle)
        order = self._order[1]
        inputs, targets = self._batch(
            self.task.train_data, order[position * size :][world.rank : size : world.size].tolist()
        )
        torch.manual_seed(hash((self.settings.seed, step, world.rank)))
        self._set_mode("train")

        def closure() -> Any:
            self.optimizer.zero_grad()
            loss = self.task.loss(model(inputs), targets)
            loss.backward()
            return loss

        self.history["lr"].append(max(map(lr_in_effect, self.optimizer.param_groups)))
        skipped_before = getattr(self.optimizer, "skipped_steps", 0)
        if needs_closure(self.optimizer):
            loss: Any = self.optimizer.step(closure)
        else:  # some classes ignore a closure
            loss = closure()
            with recording(self.optimizer) if self._records else nullcontext() as record:
                self.optimizer.step()
            if record is not None:
                self._note(record)
        self.history["loss"].append(world.mean(loss.detach()))
        self.scheduler.step()
        self._stop_if_diverged(getattr(self.optimizer, "skipped_steps", 0) > skipped_before)
        if self._ends_epoch(step):
            self._end_epoch(step)

    def _end_epoch(self, step: int) -> None:
        """Without held-out data, the epoch's mean training loss stands in."""
        held_out = self._evaluate().get("held_out_loss")
        self.model.train()
        if held_out is not None:
            self.history.setdefault("held_out", []).append([step + 1, held_out])
        self._epoch_loss = (
            statistics.fmean(self.history["loss"][-self.steps_per_epoch :]) if held_out is None else held_out
        )
        if self.scheduler.needs_metric and (step + 1) % self.steps_per_epoch == 0:
            self.scheduler.observe(self._epoch_loss)

    def _set_mode(self, mode: str) -> None:
        """A schedule-free optimizer trains other weights than those to evaluate and save."""
        if hasattr(self.optimizer, mode):
            getattr(self.optimizer, mode)()

    def _note(self, record: Record) -> None:
        """Keep the record's summary, and the gradient norm of each module that owns parameters."""
        layers: dict[str, float] = {}
        for name, norms in record.items():
            layer = name.rpartition(".")[0] or name
            layers[layer] = math.hypot(layers.get(layer, 0.0), norms.grad_norm)
        steps = len(self.history.setdefault("figures", {}).get("grad_norm", ()))
        for key, new in (("figures", record.flat()), ("layers", layers)):
            series = self.history.setdefault(key, {})
            for name in dict.fromkeys([*series, *new]):
                series.setdefault(name, [0.0] * steps).append(new.get(name, 0.0))

    def _batch(self, data: Any, indices: Iterable[int]) -> list[Any]:
        parts = default_collate([data[index] for index in indices])
        return [part.to(self.world.device) if isinstance(part, Tensor) else part for part in parts]

    @torch.no_grad()
    def _evaluate(self) -> dict[str, float]:
        data, size = self.task.held_out_data, self.settings.batch_size
        if data is None or len(data) == 0:
            return {}
        self.model.eval()
        self._set_mode("eval")
        loss, hits = 0.0, []
        for start in range(0, len(data), size):
            indices = range(start, min(start + size, len(data)))
            inputs, targets = self._batch(data, indices)
            outputs = self.model(inputs)
            loss += self.task.loss(outputs, targets).item() * len(indices) / len(data)
            if isinstance(outputs, Tensor) and outputs.shape[:-1] == targets.shape and not targets.is_floating_point():
                hits.append((outputs.argmax(-1) == targets).flatten())
        return {"held_out_loss": loss, **({"held_out_accuracy": torch.cat(hits).float().mean().item()} if hits else {})}

    def _evaluate_averages(self) -> dict[str, float]:
        if not any(group.get("ema_decay") for group in self.optimizer.param_groups):
            return {}
        with averaged(self.optimizer, self.model):
            return {f"averaged_{name}": value for name, value in self._evaluate().items()}

    def _save(self, folder: Path | None) -> None:
        self._set_mode("eval")
        if folder is not None:
            parts: dict[str, Any] = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
            files.save_checkpoint(
                folder, {**{key: part.state_dict() for key, part in parts.items()}, "history": self.history}
            )
