"""The models and recipes that the scenarios train, and the comparison with one process."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from optim_hparams import Recipe
from tests.helpers import noise

# torch 2.6 lacks two no-ops that FSDP2 calls on the CPU, and its second gather there upsets autograd.
FSDP2_KNOWS_CPU = hasattr(torch.cpu.Stream, "record_event")


WITH_NORMS = {
    "muon": {"row_beta": 0.9},
    "lamb": {"weight_decay": 0.1},
    "lars": {"weight_decay": 0.1, "momentum": 0.9},
    "adafactor": {"cautious": True},
    "adafactor_hf": {"beta1": 0.9, "scale_parameter": True},
    "ademamix": {"ema_decay": 0.9},
}


def network():
    """With two ranks, 5 rows shard unevenly and 1 row leaves a shard empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 5), nn.LayerNorm(5), nn.Linear(5, 1)).double()


def sharded(mesh=None):
    model = network()
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **{} if FSDP2_KNOWS_CPU else {"reshard_after_forward": False})
    return model


def parallelised(mesh):
    return parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def recipe(clip="norm", optimizer="decoupled_adamw"):
    return Recipe({optimizer: {"lr": 0.05}}, {"no_decay": "all"}, {"type": clip, "threshold": 0.05}, "linear_decay", 9)


def recipe_with_norms(key):
    rules = {"own": {"ndim": [2] if key == "muon" else [1, 2], "optimizer": {key: {"lr": 0.05, **WITH_NORMS[key]}}}}
    return Recipe("adamw", {"rules": rules}, 0.05, "linear_decay", 9)


def fit(model, optimizer, scheduler=None, steps=range(3), part=slice(None)):
    for step in steps:
        optimizer.zero_grad()
        model(noise((8, 3), step, next(model.parameters()).dtype)[part]).square().mean().backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


def my_part():
    return slice(dist.get_rank(), None, dist.get_world_size())


def whole(tensors):
    return [tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in tensors]


def assert_matches_one_process(model, plan, part=None):
    optimizer, scheduler = plan.build(model)
    fit(model, optimizer, scheduler, part=part or my_part())
    alone = network()
    reference, reference_scheduler = plan.build(alone)
    fit(alone, reference, reference_scheduler)
    torch.testing.assert_close(whole(model.parameters()), list(alone.parameters()), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(optimizer.grad_norm, reference.grad_norm)
    assert optimizer.backends == reference.backends
    return optimizer
