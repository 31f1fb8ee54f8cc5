"""What is read from and written to a run's folders, besides what Trainer does."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import load_fsdp_optimizer

from ...migrate.state_dicts import is_our_scheduler
from ...recipe import Recipe

_FROM_ARGUMENTS = re.compile(
    r"^- (learning_rate|optimizer|lr_scheduler_\w+): .*\n(?:(?![-#\n]).*\n)*",  # an entry may run on over more lines
    re.MULTILINE,
)


def has_our_scheduler(checkpoint: str) -> bool:
    """Such a run goes on with a recipe, as it began."""
    return (Path(checkpoint) / "scheduler.pt").is_file() and is_our_scheduler(read_scheduler(checkpoint))


def read_scheduler(checkpoint: str) -> dict[str, Any]:
    return torch.load(Path(checkpoint) / "scheduler.pt", weights_only=True, map_location="cpu")


def loads_on_host(ours: Any, checkpoint: str) -> bool:
    """Whether our optimizer offloads any state, and the checkpoint has it in the usual files."""
    members = ours._fused_members() if ours is not None else ()
    offloads = any(group.get("offload", member.offload) for member in members for group in member.param_groups)
    return offloads and all((Path(checkpoint) / name).is_file() for name in ("optimizer.pt", "scheduler.pt"))


def load_optimizer(trainer: Any, checkpoint: str) -> None:
    if trainer.is_fsdp_enabled:
        accelerator = trainer.accelerator
        load_fsdp_optimizer(accelerator.state.fsdp_plugin, accelerator, trainer.optimizer, trainer.model, checkpoint)
    else:
        saved = torch.load(Path(checkpoint) / "optimizer.pt", weights_only=True, map_location="cpu")
        trainer.optimizer.load_state_dict(saved)


def save_recipe(recipe: Recipe, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "recipe.yaml").write_text(str(recipe), encoding="utf-8")


def describe_recipe(card: Path, recipe: Recipe) -> None:
    """Make a model card say what really ran."""
    name, lr = recipe.optimizer.optimizer_cls.__name__, recipe.optimizer._values().get("lr")
    facts = {"learning_rate": lr, "optimizer": f"{name}, as in the recipe below"}

    def entry(match: re.Match[str]) -> str:
        return f"- {match[1]}: {facts[match[1]]}\n" if match[1] in facts else ""

    text, yaml = _FROM_ARGUMENTS.sub(entry, card.read_text(encoding="utf-8")), str(recipe)
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", yaml)))  # which the user's text cannot close
    card.write_text(f"{text}\n### optim_hparams recipe\n\n{fence}yaml\n{yaml}{fence}\n", encoding="utf-8")
