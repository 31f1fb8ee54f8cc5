"""Scenarios that save shards and resume them, on the same number of ranks or another."""

import functools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from optim_hparams import optim
from tests.checkpoint import ways
from tests.distributed.models import WITH_NORMS, fit, my_part, network, recipe, recipe_with_norms, sharded, whole
from tests.helpers import assert_identical


def assert_resumes(model, key, checkpoint, part=slice(None)):
    optimizer, scheduler = recipe_with_norms(key).build(model)
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=checkpoint)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    scheduler.load_state_dict({"last_epoch": 3})
    fit(model, optimizer, scheduler, steps=range(3, 6), part=part)
    alone = network()
    fit(alone, *recipe_with_norms(key).build(alone), steps=range(6))
    torch.testing.assert_close(whole(model.parameters()), list(alone.parameters()), rtol=1e-9, atol=1e-9)


def rules_with_norms_resume_from_four_ranks(folder):
    for key in WITH_NORMS:
        assert_resumes(sharded(), key, folder / "four" / key, my_part())


def wide_layer(shard):
    torch.manual_seed(0)
    model = nn.Linear(3, 1501, bias=False)
    model = fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),))) if shard else model
    return model, optim.AdamW(model.parameters(), state_dtype="8bit")


def load_wide_layer(folder, shard):
    model, optimizer = wide_layer(shard)
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder / "8bit")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return model, optimizer


def eight_bit_state_resumes_exactly(folder):
    model, optimizer = wide_layer(shard=True)
    fit(model, optimizer)
    assert optimizer.state[model.weight]["exp_avg_codes"].dtype == torch.uint8
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "8bit")
    torch.save(moments["state"]["weight"]["exp_avg_sq"].full_tensor(), folder / f"exp_avg_sq.{dist.get_rank()}.pt")
    resumed, twin = load_wide_layer(folder, shard=True)
    fit(model, optimizer, steps=range(3, 6)), fit(resumed, twin, steps=range(3, 6))
    assert_identical(whole(resumed.parameters()), whole(model.parameters()))


def save_for_one_process(folder):
    model = sharded()
    optimizer, scheduler = recipe().build(model)
    fit(model, optimizer, scheduler, part=my_part())
    model_state, optimizer_state = get_state_dict(model, optimizer)
    dcp.save({"model": model_state, "optimizer": optimizer_state, "scheduler": scheduler}, checkpoint_id=folder / "dcp")


def every_way_to_save_resumes_shards(folder):
    for number, (way, kind, extra) in enumerate(ways.PAIRWISE):
        shard = functools.partial(fully_shard, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        ways.assert_resumes(way, kind, extra, folder / f"way_{number}", shard)
