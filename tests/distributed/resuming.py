"""Scenarios that save shards and resume them, on the same number of ranks or another."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from optim_hparams import Recipe, load_checkpoint, optim, save_checkpoint
from optim_hparams.migrate.distributed import migrate
from tests.checkpoint import ways
from tests.distributed.models import WITH_NORMS, fit, my_part, network, recipe, recipe_with_norms, sharded, whole
from tests.helpers import FIXTURES, assert_identical, train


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
        if ways.torch_can_load(way, kind):
            ways.assert_resumes(way, kind, extra, folder / f"way_{number}", shard)


def shard(model):
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def save_checkpoints(folder):
    for kind in ways.KINDS:
        run = ways.Run(ways.recipe_for(kind, "nothing"), shard=shard).train(range(3), without="0.")
        save_checkpoint(folder / f"ours_{kind}", *run.parts.values())


def assert_loads_checkpoints(folder, shard):
    for kind in ways.KINDS:
        run, alone = (ways.Run(ways.recipe_for(kind, "nothing"), shard=how) for how in (shard, None))
        load_checkpoint(folder / f"ours_{kind}", *run.parts.values())
        assert run.model[0].weight not in run.optimizer.state
        alone.train(range(3), without="0.")
        tolerance = {"rtol": 0, "atol": 2e-3} if kind == "8-bit" else {}  # each layout has its own random bits
        torch.testing.assert_close(*(each.train(range(3, 6)).weights() for each in (run, alone)), **tolerance)


def load_checkpoints_of_four_ranks(folder):
    assert_loads_checkpoints(folder / "four", shard)


def pipeline_stages_save_together(folder):
    def stage(name):
        model = nn.ModuleDict({name: nn.Linear(4, 4)})
        nn.init.constant_(model[name].bias, dist.get_rank())
        return model, *Recipe("adamw", clip={"across": "world"}).build(model)

    saved, resumed = stage(f"layer{dist.get_rank()}"), stage(f"layer{dist.get_rank()}")
    train(saved[1], saved[0].parameters(), 2)
    save_checkpoint(folder / "stages", *saved)
    load_checkpoint(folder / "stages", *resumed)
    assert_identical(*(train(run[1], run[0].parameters(), [2]) for run in (saved, resumed)))
    with pytest.raises(ValueError, match=r"different values under the names 'expert.bias'"):
        save_checkpoint(folder / "stages", *stage("expert"))
    with pytest.raises(ValueError, match=r"lacks the model's 'other|'layer0.bias'.* the model lacks"):
        load_checkpoint(folder / "stages", *stage(["other", "layer1"][dist.get_rank()]))


def shards_of_release_0_3_0_resume(folder):
    fixtures = FIXTURES / "release_0_3_0/sharded_ways"
    if torch.__version__ < "2.13":  # it cannot read a newer torch's metadata
        return
    for name, case in torch.load(fixtures / "cases.pt", weights_only=True).items():
        if dist.get_rank() == 0:
            migrate(fixtures / name, folder / name)
        dist.barrier()
        plain = ways.LOADERS.get(case["way"]) or ways.WAYS[case["way"]][1]
        for load, source in ((plain, folder / name), (ways.WAYS["ours"][1], fixtures / name)):
            load(run := ways.released_run(case, shard), source)
            torch.testing.assert_close(run.train(range(4, 8)).weights(), case["final"])


def collectives_reach_8bit_state(folder):
    weight = torch.zeros(64, 64)
    weight.grad = torch.full_like(weight, 1 + dist.get_rank() * 3)
    optimizer = optim.SGD([weight], lr=1, momentum=0.5, state_dtype="8bit")
    optimizer.step()
    dist.all_reduce(optimizer.state[weight]["momentum_buffer"])
    assert optimizer.state[weight]["momentum_buffer"].unique().tolist() == [5]
    optimizer.step()
    dist.broadcast(optimizer.state[weight]["momentum_buffer"], 0)
    weight.zero_().grad.zero_()
    optimizer.step()
    assert weight.unique().tolist() == [-1.75]
