"""A small GPT that learns Python's language reference, byte by byte, with each way of holding state, and with Muon."""

import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from optim_hparams import Recipe

from .gpt import GPT
from .measure import table
from .peers import TextbookMuon
from .setups import SETUPS, Setup

_SEEDS, STEPS, _BATCH, _CONTEXT = 3, 1000, 8, 32
_MUON_RECIPE = Path(__file__).parent.parent / "yamls" / "muon.yaml"

Update = Callable[[Tensor], None]  # takes a loss through backward, the step and the schedule


def held_out_loss(make_update: Callable[[nn.Module], Update], weights: torch.dtype, seed: int, device: str) -> float:
    text = "".join(dict.fromkeys(topics.values())).encode()  # some topics are listed twice
    pieces = torch.tensor(list(text), device=device).unfold(0, _CONTEXT + 1, _CONTEXT + 1)
    is_held_out = torch.arange(len(pieces), device=device) % 20 == 0
    training = pieces[~is_held_out]

    torch.manual_seed(seed)
    model = GPT(256, _CONTEXT, width=64, depth=2).to(device, weights)
    update = make_update(model)

    def loss(batch: Tensor) -> Tensor:
        # Most processors multiply bf16 slowly. The gradients still arrive in the weights' dtype.
        return torch.func.functional_call(model, {name: p.float() for name, p in model.named_parameters()}, batch)

    for batch in torch.randint(len(training), (STEPS, _BATCH)):
        update(loss(training[batch]))
    with torch.no_grad():
        return loss(pieces[is_held_out]).item()


def _warm_stable_decay(step: int) -> float:
    return min(step / (0.05 * STEPS), 1.0, (STEPS - step) / (0.4 * STEPS))


def _adamw(setup: Setup) -> Callable[[nn.Module], Update]:
    def make_update(model: nn.Module) -> Update:
        optimizer = setup.optimizer(model, lr=3e-3, weight_decay=0.01)
        scheduler = LambdaLR(optimizer, _warm_stable_decay)

        def update(loss: Tensor) -> None:
            setup.backward_and_step(optimizer, loss)
            scheduler.step()

        return update

    return make_update


def _muon_recipe(model: nn.Module) -> Update:
    recipe = Recipe.load(_MUON_RECIPE, overrides={"max_duration": STEPS})
    optimizer, scheduler = recipe.build(model)

    def update(loss: Tensor) -> None:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    return update


def _muon_by_hand(model: GPT) -> Update:
    hidden = [param for param in model.blocks.parameters() if param.ndim == 2]
    others = [param for param in model.parameters() if all(param is not matrix for matrix in hidden)]
    optimizers = [TextbookMuon(hidden, lr=0.02, weight_decay=0.01), torch.optim.AdamW(others, 3e-3, weight_decay=0)]
    schedulers = [LambdaLR(optimizer, _warm_stable_decay) for optimizer in optimizers]

    def update(loss: Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, scheduler in zip(optimizers, schedulers):
            optimizer.step()
            scheduler.step()
        model.zero_grad()

    return update


def losses(device: str) -> str:
    runs = {name: (_adamw(setup), setup.weights) for name, setup in SETUPS.items()}
    runs["yamls/muon.yaml"] = _muon_recipe, torch.float32
    runs["the same by hand, with Muon in fp32"] = _muon_by_hand, torch.float32
    rows = []
    for name, run in runs.items():
        each = [held_out_loss(*run, seed, device) for seed in range(_SEEDS)]
        rows.append([name, *(f"{loss:.3f}" for loss in (*each, statistics.mean(each)))])
        print(*rows[-1], file=sys.stderr, flush=True)
    return table("Held-out loss on text", ["", *(f"seed {seed}" for seed in range(_SEEDS)), "mean"], rows)
