"""Gloo processes on loopback. They are slow to start, so one launch runs all the scenarios for its size."""

import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from optim_hparams import load_checkpoint
from optim_hparams.params.state import as_floats
from tests.distributed.launch import SCENARIOS
from tests.distributed.models import WITH_NORMS, fit, network, recipe
from tests.distributed.resuming import assert_loads_checkpoints, assert_resumes, wide_layer
from tests.helpers import assert_identical, run_python

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:adamw has no parameter")


def test_four_ranks_then_two_then_one(tmp_path):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    run_python("-m", "tests.distributed.launch", tmp_path, OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME=loopback)
    for size, folder in ((4, tmp_path / "four"), (2, tmp_path)):
        passed = [f"{scenario.__name__}.{rank}" for scenario in SCENARIOS[size] for rank in range(size)]
        assert [name for name in passed if not (folder / name).exists()] == []
    assert_loads_checkpoints(tmp_path / "four", shard=None)
    for key in WITH_NORMS:
        assert_resumes(network(), key, tmp_path / key)
    # One rank's blocks of 8-bit state begin elsewhere, so a value far below its new block's peak may be rounded.
    layer, optimizer = wide_layer(shard=False)
    load_checkpoint(tmp_path / "8bit", layer, optimizer)
    saved = torch.load(tmp_path / "exp_avg_sq.0.pt").float()
    torch.testing.assert_close(
        as_floats("exp_avg_sq", optimizer.state[layer.weight]), saved, rtol=0, atol=1e-8 * saved.max()
    )

    model = network()
    optimizer, scheduler = recipe().build(model)
    model_state, optimizer_state = get_state_dict(model, optimizer)
    dcp.load(
        {"model": model_state, "optimizer": optimizer_state, "scheduler": scheduler}, checkpoint_id=tmp_path / "dcp"
    )
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=optimizer_state)
    fit(model, optimizer, scheduler, steps=range(3, 6))
    alone = network()
    fit(alone, *recipe().build(alone), steps=range(6))
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("optimizer", ["decoupled_adamw", "decoupled_sgdw", "rmsprop_tf", "lion"])
def test_creating_state_at_lr_zero_moves_nothing(optimizer):
    model = network()
    built, scheduler = recipe(optimizer=optimizer).build(model)
    get_state_dict(model, built)
    assert_identical(model.state_dict(), network().state_dict())
    assert (len(built.state), scheduler.last_epoch) == (8, 0)
    assert {(group["lr"], group["decay_lr"]) for group in built.param_groups} == {(0.05, 0.05)}
