"""Stopping and resuming gives the same bits: every optimizer, in every precision, with a clip and a schedule."""

import itertools

import pytest
import torch

from optim_hparams import Recipe, registry
from tests.helpers import FUSED, assert_identical, mlp, snapshot, through_disk, train

PRECISIONS = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {"state_dtype": "bf16"}),
    "kahan": (torch.bfloat16, {"rounding": "kahan"}),
    "8bit": (torch.bfloat16, {"state_dtype": "8bit"}),
}
_SO_THAT_ALL_STATE_MATTERS = {"adafactor_hf": {"beta1": 0.9}, "prodigy": {"lr": 1.0, "d0": 0.01}}


def full_recipe(key, **kernel):
    momentum = {"momentum": 0.9} if hasattr(registry[key], "momentum") else {}
    optimizer = {key: {"lr": 0.01, "weight_decay": 1e-4, **momentum, **_SO_THAT_ALL_STATE_MATTERS.get(key, {})}}
    groups = {"no_decay": "all", "last_layer_lr_mult": 2}
    if key == "muon":
        optimizer, groups = "adamw", {"rules": {"hidden": {"match": "2.weight", "optimizer": optimizer}}}
    clip = {"threshold": 2, "scheduler": {"linear_decay": {"alpha_f": 0.1}}}
    scheduler = {"cosine_decay": {"t_warmup": 2}}
    return Recipe(optimizer, param_groups=groups, clip=clip, scheduler=scheduler, max_duration=8, kernel=kernel)


def assert_resumes_exactly(recipe, dtype):
    model = mlp(64).to(dtype)
    optimizer, scheduler = recipe.build(model)
    train(optimizer, model.parameters(), 4, scheduler)
    saved = through_disk([part.state_dict() for part in (model, optimizer, scheduler)])
    train(optimizer, model.parameters(), range(4, 8), scheduler)

    for order, hparams in ((0, 1, 2), "config"), ((0, 2, 1), None):
        resumed = mlp(64).to(dtype)
        parts = [resumed, *recipe.build(resumed, resume=hparams)]
        for index in order:
            parts[index].load_state_dict(saved[index])
        train(parts[1], resumed.parameters(), range(4, 8), parts[2])
        assert_identical(snapshot(parts[1]), snapshot(optimizer))


@pytest.mark.parametrize(("key", "precision"), itertools.product(FUSED, PRECISIONS))
def test_fused_optimizers(key, precision):
    dtype, kernel = PRECISIONS[precision]
    assert_resumes_exactly(full_recipe(key, backend="torch", **kernel), dtype)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_on_the_kernel(precision):
    dtype, kernel = PRECISIONS[precision]
    assert_resumes_exactly(full_recipe("adamw", backend="cpu", **kernel), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("key", ["yogi", "adagrad", "nadam", "novograd", "madgrad"])
def test_other_libraries_optimizers(key, dtype):
    assert_resumes_exactly(full_recipe(key), dtype)
