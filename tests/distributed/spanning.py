"""Scenarios in which ranks hold different parameters: pipeline stages, experts, or a model each."""

import contextlib
import copy
import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.functional import mse_loss

from optim_hparams import Clip, ConfigError, Recipe, optim
from optim_hparams.params import replicas
from tests.distributed.models import fit, my_part, network, sharded, whole
from tests.helpers import assert_identical, noise, param, snapshot

EXACTLY = {"rtol": 1e-9, "atol": 1e-9}


def recipe(optimizer="sgd", **clip):
    settings = {"d0": 1e-2} if optimizer == "prodigy" else {"lr": 0.1}
    return Recipe({optimizer: settings}, clip={"threshold": 0.05, **clip})


def batch(step):
    return noise((8, 3), step, torch.float64), noise((8, 1), 50 + step, torch.float64)


def stages_of(model):
    return [model[:2], model[2:]]


def train_alone(model, plan, loss_of):
    optimizer, _ = plan.build(model)
    for step in range(4):
        optimizer.zero_grad()
        loss_of(step).backward()
        optimizer.step()
    return optimizer


def assert_pipeline_matches_one_process(schedule_class, key, across, pipeline_group=None, shard_mesh=None):
    index = dist.get_rank(pipeline_group)
    stage = stages_of(network())[index]
    if shard_mesh is not None:
        fully_shard(stage, mesh=shard_mesh)
    optimizer, _ = recipe(key).build(stage, across=across)
    piped = PipelineStage(stage, index, 2, torch.device("cpu"), group=pipeline_group)
    schedule = schedule_class(piped, 2, loss_fn=mse_loss)
    part = slice(None) if shard_mesh is None else slice(shard_mesh.get_local_rank(), None, 2)
    for step in range(4):
        inputs, targets = (tensor[part].contiguous() for tensor in batch(step))
        optimizer.zero_grad()
        schedule.step(inputs) if index == 0 else schedule.step(target=targets)
        optimizer.step()
    alone = network()
    reference = train_alone(alone, recipe(key), lambda step: mse_loss(alone(batch(step)[0]), batch(step)[1]))
    torch.testing.assert_close(whole(stage.parameters()), list(stages_of(alone)[index].parameters()), **EXACTLY)
    torch.testing.assert_close(optimizer.grad_norm, reference.grad_norm)


def pipeline_stages(folder):
    for schedule_class, key in (ScheduleGPipe, "sgd"), (Schedule1F1B, "adamax"), (Schedule1F1B, "prodigy"):
        assert_pipeline_matches_one_process(schedule_class, key, "world")


def sharded_pipeline_stages(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stages", "shards"))
    for across in (mesh.get_group("stages"), "world"):
        assert_pipeline_matches_one_process(Schedule1F1B, "sgd", across, mesh.get_group("stages"), mesh["shards"])


def expert(rank):
    """The second rank has one tensor more."""
    torch.manual_seed(10 + rank)
    return nn.Linear(1, 1, bias=rank == 1).double()


def experts_beside_shared_weights(folder):
    """Each rank's part of the batch goes through its own expert."""
    rank, plan = dist.get_rank(), recipe(across="world", split=["expert.*"])
    alone = nn.ModuleDict({"shared": network(), "experts": nn.ModuleList(map(expert, range(2)))})

    def loss_of(shared, chosen, step, rank):
        inputs, targets = (tensor[rank::2] for tensor in batch(step))
        return mse_loss(chosen(shared(inputs)), targets)

    def mean_loss(step):
        return sum(loss_of(alone["shared"], alone["experts"][n], step, n) for n in range(2)) / 2

    reference = train_alone(alone, recipe(), mean_loss)
    for shared in (nn.parallel.DistributedDataParallel(network()), sharded()):
        optimizer, _ = plan.build({"expert": (mine := expert(rank)), "shared": shared})
        for step in range(4):
            optimizer.zero_grad()
            loss_of(shared, mine, step, rank).backward()
            for weight in mine.parameters():
                weight.grad /= 2  # as the shared gradients are averaged
            optimizer.step()
        expected = [*alone["shared"].parameters(), *alone["experts"][rank].parameters()]
        torch.testing.assert_close(whole([*shared.parameters(), *mine.parameters()]), expected, **EXACTLY)
        torch.testing.assert_close(optimizer.grad_norm, reference.grad_norm)


def worked_examples(folder):
    rank = dist.get_rank()
    stage = param([0.0], 3.0 + rank)
    optim.SGD([stage], lr=1, clip=Clip(across="world")).step()
    assert stage.item() == pytest.approx([-0.6, -0.8][rank])

    shared, own, left_out = param([0.0], 12.0), param([0.0], 3.0 + rank), param([0.0], 100.0)
    clip = Clip(exclude=[left_out], across=dist.new_group([0, 1]), split=[own])
    optimizer = optim.SGD([shared, own, left_out], lr=1, clip=clip)
    optimizer.step()
    assert (optimizer.grad_norm.item(), left_out.item()) == pytest.approx((13, -100))
    twin = copy.deepcopy(optimizer)
    twin.clip = 2.0  # a number keeps the ranks
    assert (twin.clip.across, len(twin.clip.split)) == (clip.across, 1)


def shared_bf16_weights_round_alike_beside_any_number_of_experts(folder):
    shared = nn.Parameter(torch.ones(500, dtype=torch.bfloat16))
    experts = [param([1.0], 1.0, torch.bfloat16) for _ in range(1 + dist.get_rank())]
    shared.grad = torch.ones_like(shared)
    optim.SGD([*experts, shared], lr=0.05, clip=Clip(across="world", split=experts)).step()
    dist.all_gather_object(gathered := [None, None], shared.detach())
    assert_identical(*gathered)
    assert len(shared.unique()) == 2


def shared_weights_round_alike_for_other_libraries_and_without_a_clip(folder):
    for key, clip in ("adamax", {"across": "world", "split": ["experts.*"]}), ("adamax", None), ("adamw", None):
        torch.manual_seed(0)
        shared = nn.parallel.DistributedDataParallel(nn.Linear(32, 32).bfloat16())
        experts = nn.Sequential(*(nn.Linear(32, 32).bfloat16() for _ in range(1 + dist.get_rank())))
        optimizer, _ = Recipe(key, clip=clip).build({"experts": experts, "shared": shared})
        experts(shared(noise((4, 32), dist.get_rank(), torch.bfloat16))).sum().backward()
        optimizer.step()
        dist.all_gather_object(gathered := [None, None], shared.module.weight.detach())
        assert_identical(*gathered)


def experts_whose_first_gradient_is_zero_are_found(folder):
    optimizer = optim.SGD([expert := param([0.0], 0.0), param([0.0], 21.0)], lr=1, clip=1.0)
    steps_in_time(optimizer, 1)
    expert.grad.fill_(5.0 + dist.get_rank())
    with contextlib.suppress(ConfigError):
        steps_in_time(optimizer, 1)
    with pytest.raises(ConfigError, match="do not hold replicas"):
        steps_in_time(optimizer, 1)


def stages_skip_together(folder):
    rank = dist.get_rank()
    for clip, nonfinite in (Clip(across="world"), "auto"), (Clip(threshold=0, across="world"), "skip"):
        weight = param([0.0], [1.0, torch.inf][rank])
        optimizer = optim.SGD([weight], lr=1, clip=clip, nonfinite=nonfinite)
        optimizer.step()
        assert (weight.item(), optimizer.skipped_steps) == (0, 1)
        weight.grad = torch.ones(1) if rank == 0 else None  # a rank with nothing to do takes part all the same
        optimizer.step()
        assert (weight.item(), optimizer.skipped_steps) == (pytest.approx(rank - 1, abs=1e-5), 1)


def steps_in_time(optimizer, count):
    """Training keeps ranks within a step of each other, and here the barrier does."""
    for _ in range(count):
        dist.barrier()
        optimizer.step()


def replicas_raise_no_alarm(folder):
    if dist.get_rank() == 0:  # an extra optimizer, with a head start
        extra = optim.SGD([param([0.0], 7.0)], lr=1, clip=1.0)
        for _ in range(20):
            extra.step()
    ahead = optim.SGD([weight := param([0.0], 31.0)], lr=1, clip=1.0)
    steps_in_time(ahead, 1)
    weight.grad.fill_(32.0)
    for rank in (1, 0):  # the first to have its second norm sees only the other's first
        dist.barrier()
        if dist.get_rank() == rank:
            ahead.step()
    for model in (nn.parallel.DistributedDataParallel(network()), sharded()):
        weights = list(model.parameters())
        optimizers = [optim.SGD(half, lr=0.1, clip=0.05) for half in (weights[:4], weights[4:])]
        for step in range(5):
            fit(model, optimizers[0], steps=[step], part=my_part())
            optimizers[1].step(), optimizers[1].zero_grad()
        with mock.patch.object(
            replicas, "store_of_the_world", side_effect=AssertionError("a steady step asks nothing")
        ):
            fit(model, optimizers[0], part=my_part()), optimizers[1].step()


def the_check_never_waits_for_another_rank(folder):
    """The other rank is held at a barrier meanwhile, so a collective or a blocking read would never return."""
    if dist.get_rank() == 0:
        optimizer = optim.SGD([param([0.0], 9.0)], lr=1, clip=1.0)
        with mock.patch.object(replicas, "_read", wraps=replicas._read) as read:
            for _ in range(3000):
                optimizer.step()
        assert read.call_count == 2 * len([*range(2, 9), 16, 32, 64, 128, 256, 512, 1024])
    dist.barrier()


def different_parameters_are_refused_until_across_is_set(folder):
    rank = dist.get_rank()
    for shared in ([], [param([0.0], 12.0)]):
        optimizer = optim.SGD([param([0.0], 3.0 + rank), *shared], lr=1, clip=1.0)
        steps_in_time(optimizer, 1)
        with contextlib.suppress(ConfigError):  # the rank that comes second knows by now
            steps_in_time(optimizer, 1)
        before = snapshot(optimizer)
        with pytest.raises(ConfigError, match=r"ranks \d and \d do not hold replicas.*'world'.*`split`.*'rank'"):
            steps_in_time(optimizer, 1)
        assert_identical(snapshot(optimizer), before)
        optimizer.clip = dataclasses.replace(optimizer.clip, across="rank")
        steps_in_time(optimizer, 3)
        assert optimizer.grad_norm.item() == pytest.approx(((3 + rank) ** 2 + 144 * len(shared)) ** 0.5)
