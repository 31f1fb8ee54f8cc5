"""Scenarios for each way to spread a model over ranks: it trains as in one process, or is refused."""

import copy
import functools
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from optim_hparams import Clip, ConfigError, Recipe, optim
from tests.distributed.models import (
    assert_matches_one_process,
    fit,
    my_part,
    network,
    recipe,
    sharded,
    whole,
)
from tests.helpers import assert_identical, noise


def ddp(folder):
    for views in (False, True):
        model = nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=views)
        assert str(recipe().plan(model)) == str(recipe().plan(network()))
        assert assert_matches_one_process(model, recipe()).backends == {"cpu": 8}


def replicas_round_alike(folder):
    model = nn.parallel.DistributedDataParallel(network().bfloat16())
    torch.manual_seed(dist.get_rank())
    fit(model, optim.AdamW(model.parameters(), state_dtype="bf16"), part=my_part())
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, model.state_dict())
    assert_identical(*gathered)


def fsdp2(folder):
    for clip in ("norm", "per_param", "value", "adaptive"):
        assert assert_matches_one_process(sharded(), recipe(clip)).backends == {"cpu": 8}
    assert_matches_one_process(sharded(), recipe(optimizer="nadam"))
    for backend in (
        ("torch", "triton") if os.environ.get("TRITON_INTERPRET") and sys.platform == "linux" else ("torch",)
    ):
        assert_matches_one_process(sharded(), Recipe.load(recipe().to_dict(), {"kernel.backend": backend}))


def tensor_parallel(folder):
    for clip in ("norm", "adaptive"):
        model = parallelize_module(
            network(), init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
        )
        assert_matches_one_process(model, recipe(clip), part=slice(None))


def hybrid_sharding(folder):
    assert_matches_one_process(
        sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))), recipe()
    )


def mixed_meshes(folder):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    placed = [
        None, (grid, [Shard(0), Shard(1)]), (grid, [Replicate(), Shard(0)]), (grid["rows"], [Shard(0)]),
        (grid["columns"], [Shard(1)]), (grid["columns"], [Replicate()]),
    ]  # fmt: skip
    grads = [noise((5, 3), seed, torch.float64) for seed in range(len(placed))]
    params = []
    for grad, how in zip(grads, placed):
        params.append(distribute_tensor(torch.zeros_like(grad), *how) if how else torch.zeros_like(grad))
        params[-1].grad = distribute_tensor(grad, *how) if how else grad.clone()
    params[-1].grad = DTensor.from_local(grads[-1] / 2, grid["columns"], [Partial()])
    optimizer = optim.SGD(params, lr=1, clip=1.0)
    optimizer.step()
    norm = torch.stack(grads).norm()
    torch.testing.assert_close(optimizer.grad_norm, norm)
    torch.testing.assert_close(whole(params), [-grad / norm for grad in grads])
    if dist.get_rank() == 3:
        params[0].grad[0] = float("inf")
    with pytest.warns(match="skipped"):
        optimizer.step()
    torch.testing.assert_close(whole(params), [-grad / norm for grad in grads])


def zero(folder):
    for options in ({}, {"clip": Clip("per_param", 0.05), "nonfinite": "propagate", "backend": "cpu"}):
        model, alone = nn.parallel.DistributedDataParallel(network()), network()
        build = functools.partial(ZeroRedundancyOptimizer, optimizer_class=optim.DecoupledAdamW, lr=0.05, **options)
        optimizer = build(model.parameters())
        fit(model, optimizer, steps=range(2), part=my_part())
        saved = []
        for rank in range(2):
            optimizer.consolidate_state_dict(rank)
            saved += [copy.deepcopy(optimizer.state_dict())] if rank == dist.get_rank() else []
        optimizer = build(model.parameters())
        optimizer.load_state_dict(saved[0])
        fit(model, optimizer, steps=range(2, 4), part=my_part())
        fit(alone, optim.DecoupledAdamW(alone.parameters(), lr=0.05, **options), steps=range(4))
        torch.testing.assert_close(list(model.parameters()), list(alone.parameters()), rtol=1e-9, atol=1e-9)
    for arguments in (
        {"optimizer_class": optim.AdamW, "clip": 1.0},
        {"optimizer_class": functools.partial(optim.AdamW, clip=1.0)},
    ):
        with pytest.raises(ConfigError, match="ZeroRedundancyOptimizer"):
            ZeroRedundancyOptimizer(network().parameters(), **arguments)


def fsdp1_is_refused(folder):
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        for build in (recipe().plan, lambda model: optim.AdamW(model.parameters(), clip=1.0)):
            with pytest.raises(ConfigError, match="FSDP1"):
                build(model)


def fsdp1_is_refused_when_it_wraps_after_the_optimizer_was_built(folder):
    for build in (functools.partial(optim.SGD, clip=1.0), optim.Lamb):
        model = network()
        optimizer = build(model.parameters())
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        with pytest.raises(ValueError, match="FSDP1"):
            optimizer.step()
