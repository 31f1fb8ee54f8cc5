"""Scenarios in which `save_checkpoint` and `load_checkpoint` meet ranks that differ, or weights that are gathered."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from optim_hparams import Clip, Recipe, load_checkpoint, optim, save_checkpoint
from tests.distributed.models import fit, my_part, network, sharded, whole
from tests.helpers import assert_identical, noise, snapshot, train

AVERAGING = Recipe({"adamw": {"ema_decay": 0.9}})


def with_statistics():
    """Its buffers have the shape of its first parameter."""
    torch.manual_seed(0)
    return nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))


def averages(model, optimizer):
    with optimizer.averaged(model):
        return copy.deepcopy(dict(model.named_buffers()))


def stage(seed=0):
    torch.manual_seed(seed + dist.get_rank())
    return nn.ModuleDict({f"stage{dist.get_rank()}": nn.Linear(4, 4)})


def stages_with_the_same_names_are_refused(folder):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stages", "shards"))
    for is_sharded, across in (False, None), (True, None), (True, "world"):
        torch.manual_seed(dist.get_rank() if across is None else 0)
        model = fully_shard(nn.Linear(4, 4), mesh=mesh["shards"]) if is_sharded else nn.Linear(4, 4)
        with pytest.raises(ValueError, match="different values under the names 'bias', 'weight'"):
            save_checkpoint(folder / "clash", model, Recipe("adamw").build(model, across=across)[0])


def a_sharded_run_saves_after_an_evaluation_and_resumes_its_averages(folder):
    def parts():
        fully_shard(model := with_statistics(), mesh=init_device_mesh("cpu", (2,)))
        return model, AVERAGING.build(model)[0]

    fit(*(saved := parts()))
    with torch.no_grad():
        saved[0](noise((8, 3), 9))
    save_checkpoint(folder / "evaluated", *saved)
    load_checkpoint(folder / "evaluated", *(resumed := parts()))
    fit(*saved), fit(*resumed)
    assert_identical(averages(*resumed), averages(*saved))


def replicas_resume_with_the_first_ranks_buffers(folder):
    def parts():
        return (model := nn.parallel.DistributedDataParallel(with_statistics())), AVERAGING.build(model)[0]

    fit(*(saved := parts()), part=my_part())
    save_checkpoint(folder / "replicas", *saved)
    load_checkpoint(folder / "replicas", *(resumed := parts()))
    fit(*saved, part=my_part()), fit(*resumed, part=my_part())
    assert_identical(resumed[0].state_dict(), saved[0].state_dict())


def stages_get_their_own_averages_of_one_models_buffers(folder):
    fit(model := with_statistics(), optimizer := AVERAGING.build(model)[0])
    save_checkpoint(folder / "unsplit", model, optimizer)
    mine = with_statistics()[2 * dist.get_rank() :][:2]
    load_checkpoint(folder / "unsplit", mine, its_optimizer := AVERAGING.build(mine, across="world")[0])
    found, expected = averages(mine, its_optimizer), averages(model, optimizer)
    assert_identical(found, {name: expected[name] for name in found})


def each_stage_gets_its_own_torch_scheduler_back(folder):
    def parts():
        optimizer = optim.AdamW((model := stage()).parameters(), lr=[0.1, 0.001][dist.get_rank()])
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)

    saved, resumed = parts(), parts()
    train(saved[1], saved[0].parameters(), 1, saved[2])
    save_checkpoint(folder / "schedulers", *saved)
    load_checkpoint(folder / "schedulers", *resumed)
    train(resumed[1], resumed[0].parameters(), 1, resumed[2])
    assert resumed[1].param_groups[0]["lr"] == [0.1, 0.001][dist.get_rank()] / 4


def frozen_quantised_weights_are_saved(folder):
    model = nn.ParameterList([torch.ones(2), nn.Parameter(torch.ones(2, dtype=torch.uint8), requires_grad=False)])
    save_checkpoint(folder / "quantised", model, optimizer := optim.AdamW(model.parameters()))
    model[1].zero_()
    load_checkpoint(folder / "quantised", model, optimizer)
    assert model[1].tolist() == [1, 1]


def all_ranks_raise_if_one_fails(folder):
    rank, model = dist.get_rank(), stage()
    with pytest.raises(ValueError, match="not the model's"):
        save_checkpoint(folder / "failing", model, optim.AdamW([*model.parameters(), *[torch.ones(1)] * rank]))
    train(optimizer := optim.AdamW(model.named_parameters(), clip=Clip(across="world")), model.parameters(), 2)
    save_checkpoint(folder / "failing", model, optimizer)
    before = snapshot(other := [optim.AdamW, optim.Lion][rank]((model := stage(seed=5)).named_parameters()))
    with pytest.raises(ValueError, match="holds the state of 'adam'"):
        load_checkpoint(folder / "failing", model, other)
    assert_identical(snapshot(other), before)


def evaluating_a_sharded_schedule_free_run_changes_nothing(folder):
    def trained(model, by_hand=False):
        recipe, given = Recipe({"adamw_schedule_free": {"lr": 0.1}}), [model] * by_hand
        optimizer = optim.AdamWScheduleFree(model.parameters(), lr=0.1) if by_hand else recipe.build(model)[0]
        for _ in range(2):
            fit(model, optimizer)
            optimizer.eval(*given)
            with torch.no_grad():
                model(noise((8, 3), 9, torch.float64))
            optimizer.train(*given)
        return whole(model.parameters())

    for by_hand in (False, True):
        torch.testing.assert_close(trained(sharded(), by_hand), trained(network()), rtol=1e-9, atol=1e-9)
    with pytest.warns(UserWarning, match="give this optimizer's eval"):
        Recipe("adamw_schedule_free").build(sharded()[4])[0].eval()
