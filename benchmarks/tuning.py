"""Whether an lr carries across widths, and whether 8-bit state spoils the optimizers that need no tuning."""

import functools
import statistics
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from optim_hparams import Recipe
from optim_hparams.trainer import digits

from .measure import table
from .text import STEPS, Update, held_out_loss

_SEEDS, _BATCH = 3, 64
_MUP = Path(__file__).parent.parent / "yamls" / "mup.yaml"
_WIDTHS, _POWERS = (64, 256, 1024), range(-12, -1)


def _mean_loss(lr: float, width: int, with_mup: bool, seed: int, device: str) -> float:
    """Over the whole run, which is far less noisy than at its end."""
    torch.manual_seed(seed)
    task = (digits.mup_mlp if with_mup else digits.mlp)(width)
    model, (inputs, targets) = task.model.to(device), (tensor.to(device) for tensor in task.train_data.tensors)
    recipe = Recipe.load(_MUP, {"peak": lr, "width": width if with_mup else 64})
    optimizer, scheduler = recipe.build(model, steps_per_epoch=len(inputs) // _BATCH)
    losses = []
    for batch in torch.randint(len(inputs), (scheduler.max_steps, _BATCH)):
        losses.append(task.loss(model(inputs[batch]), targets[batch]))
        optimizer.zero_grad(), losses[-1].backward(), optimizer.step(), scheduler.step()
    return torch.stack(losses).nan_to_num(torch.inf).mean().item()


def widths(device: str) -> str:
    rows = []
    for with_mup in (True, False):
        for width in _WIDTHS:
            runs = (
                [_mean_loss(2.0**power, width, with_mup, seed, device) for seed in range(_SEEDS)] for power in _POWERS
            )
            losses = dict(zip(_POWERS, map(statistics.mean, runs)))
            rows.append(["μP" if with_mup else "plain", width, f"2^{min(losses, key=losses.__getitem__)}"])
            rows[-1] += [f"{loss:.3g}" for loss in losses.values()]
            print(*rows[-1], file=sys.stderr, flush=True)
    return table("Mean training loss by lr", ["", "width", "best lr", *(f"2^{power}" for power in _POWERS)], rows)


def _make_update(recipe: Recipe, built: list, model: nn.Module) -> Update:
    optimizer, scheduler = recipe.build(model, STEPS)
    built.append(optimizer)

    def update(loss: Tensor) -> None:
        loss.backward(), optimizer.step(), optimizer.zero_grad(), scheduler.step()
        if scheduler.last_epoch == STEPS and hasattr(optimizer, "eval"):
            optimizer.eval()

    return update


def untuned(device: str) -> str:
    rows = []
    for optimizer, scheduler in (
        ({"prodigy": {}}, "cosine_decay"),
        ({"adamw_schedule_free": {"lr": 0.01, "warmup_steps": 50}}, None),
    ):
        for state_dtype in ("fp32", "8bit"):
            recipe, built = Recipe(optimizer, scheduler=scheduler, kernel={"state_dtype": state_dtype}), []
            make_update = functools.partial(_make_update, recipe, built)
            losses = [f"{held_out_loss(make_update, torch.float32, seed, device):.3f}" for seed in range(_SEEDS)]
            estimates = [
                f"{optimizer.param_groups[0]['d']:.2e}" for optimizer in built if "d" in optimizer.param_groups[0]
            ]
            rows.append([*optimizer, state_dtype, ", ".join(losses), ", ".join(estimates)])
            print(*rows[-1], file=sys.stderr, flush=True)
    return table("Held-out loss on text, without tuning", ["", "state", "three seeds", "the last d"], rows)
