"""Each mistake on the page of common errors gives the message that the page quotes."""

import warnings

import pytest
import torch
from torch import nn

from optim_hparams import Recipe
from tests.manual.pages import tables, text_of

ROWS = {row[0].removesuffix(" (a warning)"): row[0] for rows in tables(text_of("errors")) for row in rows}
# These need several processes or an old release's checkpoint, so other tests provoke them.
TESTED_ELSEWHERE = {"do not hold replicas of one model", "Missing key in checkpoint state_dict"}


def build(text, model=None):
    return Recipe.load(f"{text}\n").build(model or nn.ModuleDict({"head": nn.Linear(2, 2)}))


def step(optimizer, value=1.0):
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = torch.full_like(param, value)
    optimizer.step()


def train(text, steps):
    optimizer, scheduler = build(text)
    for _ in range(steps):
        step(optimizer)
        scheduler.step()


def never_step_the_scheduler():
    optimizer, _scheduler = build("{optimizer: sgd, scheduler: cosine_decay, max_duration: 1000}")
    for _ in range(200):
        step(optimizer)


def unfreeze_late():
    model = nn.Linear(2, 2)
    optimizer, _ = build("{optimizer: sgd, param_groups: {rules: {still: {match: bias, freeze: true}}}}", model)
    model.bias.requires_grad_().grad = torch.ones(2)
    step(optimizer)


def load_only_the_optimizer(saved_by, loaded_by):
    optimizer, scheduler = build(saved_by)
    step(optimizer)
    scheduler.step()
    resumed, _scheduler = build(loaded_by)
    resumed.load_state_dict(optimizer.state_dict())
    step(resumed)


COSINE = "{optimizer: adamw, scheduler: cosine_decay, max_duration: 4}"
MISTAKES = {
    "unknown key": lambda: build("optimizer: {adamw: {momentum: 0.9}}"),
    "unknown kind": lambda: build("{optimizer: sgd, param_groups: {no_decay: [head.weight]}}"),
    "unknown schedule": lambda: build("{optimizer: sgd, scheduler: CosineAnnealingLR}"),
    "indent it under it": lambda: build("optimizer:\n  adamw:\n  lr: 1e-3"),
    "write a decimal point, not a comma": lambda: build("optimizer:\n  sgd:\n    momentum: 0,9"),
    "quote a glob that starts with *": lambda: build("optimizer: sgd\nclip:\n  exclude: *.bias"),
    "not read:": lambda: build("{optimizer: sgd, train: {warmup_steps: 10}}"),
    "needs the run's length": lambda: build("{optimizer: sgd, scheduler: cosine_decay}"),
    "cannot be converted to steps without steps_per_epoch": lambda: build("{optimizer: sgd, max_duration: 3ep}"),
    "matches no parameter": lambda: build("{optimizer: sgd, param_groups: {rules: {a: {match: head, lr_mult: 2}}}}"),
    "list of blocks": lambda: build("{optimizer: sgd, param_groups: {layer_decay: {rate: 0.5}}}"),
    "replace the recipe's max_duration": lambda: Recipe.load(f"{COSINE}\n").build(nn.Linear(2, 2), total_steps=9),
    "Muon takes only matrices": lambda: build("optimizer: muon"),
    "is fully decoupled here": lambda: build("optimizer: {decoupled_adamw: {weight_decay: 0.1}}"),
    "skipped a step": lambda: step(build("{optimizer: sgd, clip: 1}")[0], torch.nan),
    "and the scheduler only": never_step_the_scheduler,
    "further steps train nothing": lambda: train(COSINE, 6),
    "has had no metric": lambda: train("{optimizer: sgd, scheduler: plateau, max_duration: 4}", 4),
    "were frozen when the optimizer was built": unfreeze_late,
    "replaces the configured": lambda: load_only_the_optimizer("optimizer: adamw", "optimizer: {adamw: {lr: 0.1}}"),
    "the optimizer was loaded without the scheduler": lambda: load_only_the_optimizer(COSINE, COSINE),
    "the checkpoint holds the state of": lambda: load_only_the_optimizer("optimizer: adamw", "optimizer: lion"),
}


def test_every_row_is_provoked():
    assert set(ROWS) == set(MISTAKES) | TESTED_ELSEWHERE


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_gives_the_quoted_words(words):
    with warnings.catch_warnings(), pytest.raises(ValueError if ROWS[words] == words else Warning) as caught:
        warnings.simplefilter("error")
        MISTAKES[words]()
    assert words in str(caught.value)
