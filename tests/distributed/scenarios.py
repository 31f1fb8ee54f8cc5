"""What each rank runs. Every scenario compares itself with the same training in one process."""

import copy
import datetime
import functools
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from filelock import FileLock
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from optim_hparams import Clip, ConfigError, Recipe, optim
from optim_hparams.backends.cpu import cache
from tests.checkpoint import ways
from tests.helpers import assert_identical, noise

# torch 2.6 lacks two no-ops that FSDP2 calls on the CPU, and its second gather there upsets autograd.
FSDP2_KNOWS_CPU = hasattr(torch.cpu.Stream, "record_event")


def network():
    """With two ranks, 5 rows shard unevenly and 1 row leaves a shard empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 5), nn.LayerNorm(5), nn.Linear(5, 1)).double()


def recipe(clip="norm", optimizer="decoupled_adamw"):
    return Recipe({optimizer: {"lr": 0.05}}, {"no_decay": "all"}, {"type": clip, "threshold": 0.05}, "linear_decay", 9)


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


def sharded(mesh=None):
    model = network()
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **{} if FSDP2_KNOWS_CPU else {"reshard_after_forward": False})
    return model


def ddp(folder):
    for views in (False, True):
        model = nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=views)
        assert str(recipe().plan(model)) == str(recipe().plan(network()))
        assert assert_matches_one_process(model, recipe()).backends == {"cpu": 8}


def replicas_round_alike(folder):
    model = nn.parallel.DistributedDataParallel(network().bfloat16())
    torch.manual_seed(dist.get_rank())
    fit(model, optim.AdamW(model.parameters(), rounding="stochastic", state_dtype="bf16"), part=my_part())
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


def all_ranks_skip_together_after_one_collective(folder):
    model = sharded()
    optimizer, _ = recipe().build(model)
    fit(model, optimizer, part=my_part())
    before = [tensor.detach().clone() for tensor in whole(model.parameters())]
    if dist.get_rank() == 1:
        model[2].weight.grad.to_local()[0, 0] = float("nan")
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce, pytest.warns(match="'2.weight'"):
        optimizer.step()
    assert_identical(whole(model.parameters()), before)
    assert (optimizer.skipped_steps, reduce.call_count) == (1, 1)


def all_ranks_skip_a_spike_that_one_of_them_sees(folder):
    model = sharded()
    plan = Recipe("adamw", clip={"threshold": 1, "spike_sigma": 6, "spike_window": 8}, kernel={"max_skips": 2})
    optimizer, _ = plan.build(model)
    fit(model, optimizer, steps=range(6), part=my_part())
    before = [tensor.detach().clone() for tensor in whole(model.parameters())]
    if dist.get_rank() == 1:
        model[2].weight.grad.to_local()[0, 0] = 1e4
    with pytest.warns(match="'2.weight'"):
        optimizer.step()
    if dist.get_rank() == 0:
        model[0].weight.grad.to_local()[0, 0] = float("nan")
    with pytest.raises(optim.TooManySkipsError):
        optimizer.step()
    assert_identical(whole(model.parameters()), before)


def recorded_norms_are_of_whole_tensors(folder):
    for key in ("adamw", "lamb", "nadam"):
        model = sharded()
        optimizer, _ = recipe(optimizer=key).build(model)
        before = [tensor.detach().clone() for tensor in whole(model.parameters())]
        model(noise((8, 3), 0, torch.float64)[my_part()]).square().mean().backward()
        grads = [grad.clone() for grad in whole(param.grad for param in model.parameters())]
        with optimizer.recording() as record:
            optimizer.step()
        for (name, _), grad, old, new in zip(model.named_parameters(), grads, before, whole(model.parameters())):
            assert record[name] == pytest.approx([float(x.detach().norm()) for x in (grad, old, new - old)])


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


WITH_NORMS = {
    "muon": {"row_beta": 0.9},
    "lamb": {"weight_decay": 0.1},
    "lars": {"weight_decay": 0.1, "momentum": 0.9},
    "adafactor": {"cautious": True},
    "adafactor_hf": {"beta1": 0.9, "scale_parameter": True},
    "ademamix": {"ema_decay": 0.9},
}


def recipe_with_norms(key):
    rules = {"own": {"ndim": [2] if key == "muon" else [1, 2], "optimizer": {key: {"lr": 0.05, **WITH_NORMS[key]}}}}
    return Recipe("adamw", {"rules": rules}, 0.05, "linear_decay", 9)


def parallelised(mesh):
    return parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def rules_with_norms_see_whole_tensors(folder):
    size = dist.get_world_size()
    for key in WITH_NORMS:
        model = sharded()
        optimizer = assert_matches_one_process(model, recipe_with_norms(key))
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / key)
        model = parallelised(init_device_mesh("cpu", (size,)))
        assert_matches_one_process(model, recipe_with_norms(key), part=slice(None))


def rules_with_norms_resume_from_four_ranks(folder):
    for key in WITH_NORMS:
        assert_resumes(sharded(), key, folder / "four" / key, my_part())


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


def rules_with_norms_on_a_grid(folder):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    for key in WITH_NORMS:
        model = fully_shard(parallelised(grid["tensor"]), mesh=grid["data"], reshard_after_forward=False)
        assert_matches_one_process(model, recipe_with_norms(key), part=slice(grid["data"].get_local_rank(), None, 2))


def one_message_a_stage_and_each_matrix_once(folder):
    model = sharded()
    for cls, messages in ((optim.Lamb, 1), (optim.Adafactor, 3)):
        optimizer = cls(model.parameters())
        fit(model, optimizer, part=my_part())
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            optimizer.step()
        assert reduce.call_count == messages
    mesh = init_device_mesh("cpu", (2,))
    params = [distribute_tensor(noise((5, 3), seed), mesh, [Shard(0)]) for seed in range(6)]
    for weight in params:
        weight.grad = weight.clone()
    with mock.patch.object(optim.muon, "orthogonalised", wraps=optim.muon.orthogonalised) as iterate:
        optim.Muon(params).step()
    assert [call.args[0].shape for call in iterate.call_args_list] == [(1, 5, 3)] * 3


def stepping_in_backward(folder):
    for key in ("muon", "adafactor", "ademamix"):
        plan = Recipe.load(
            recipe_with_norms(key).to_dict(), {"clip.type": "per_param", "kernel.nonfinite": "propagate"}
        )
        model, ordinary = sharded(), sharded()
        (optimizer, _), (reference, _) = plan.build(model), plan.build(ordinary)
        for step in range(3):
            with optimizer.stepping_in_backward():
                model(noise((8, 3), step, torch.float64)[my_part()]).square().mean().backward()
        fit(ordinary, reference, part=my_part())
        assert_identical(whole(model.parameters()), whole(ordinary.parameters()))
    replicated = optim.AdamW(nn.parallel.DistributedDataParallel(network()).parameters())
    with pytest.raises(ConfigError, match="before DDP has averaged"), replicated.stepping_in_backward():
        pass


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


def averages_of_sharded_weights(folder):
    model, alone = sharded(), network()
    optimizer, reference = (optim.AdamW(own.parameters(), ema_decay=0.5) for own in (model, alone))
    fit(model, optimizer, part=my_part()), fit(alone, reference)
    with pytest.raises(ValueError, match=r"averaged\(model\)"), optimizer.averaged():
        pass

    @torch.no_grad()
    def assert_same_outputs():
        inputs = noise((8, 3), 0, torch.float64)
        torch.testing.assert_close(model(inputs), alone(inputs), rtol=1e-9, atol=1e-9)

    assert_same_outputs()
    with optimizer.averaged(model), reference.averaged():
        assert_same_outputs()
    assert_same_outputs()


def save_for_one_process(folder):
    model = sharded()
    optimizer, scheduler = recipe().build(model)
    fit(model, optimizer, scheduler, part=my_part())
    model_state, optimizer_state = get_state_dict(model, optimizer)
    dcp.save({"model": model_state, "optimizer": optimizer_state, "scheduler": scheduler}, checkpoint_id=folder / "dcp")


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


def hybrid_sharding(folder):
    assert_matches_one_process(
        sharded(init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))), recipe()
    )


def every_way_to_save_resumes_shards(folder):
    for number, (way, kind, extra) in enumerate(ways.PAIRWISE):
        shard = functools.partial(fully_shard, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        ways.assert_resumes(way, kind, extra, folder / f"way_{number}", shard)


def prodigy_and_schedule_free_see_all_shards(folder):
    for key, fields in {"prodigy": {"d0": 1e-4}, "adamw_schedule_free": {"lr": 0.05}}.items():
        plan, alone = Recipe({key: fields}, clip=0.05), network()
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
        (optimizer, _), (reference, _) = plan.build(model), plan.build(alone)
        fit(model, optimizer, steps=range(4), part=my_part())
        weights, moments = get_state_dict(model, optimizer)
        optimizer, _ = plan.build(model)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        fit(model, optimizer, steps=range(4, 8), part=my_part()), fit(alone, reference, steps=range(8))
        torch.testing.assert_close(whole(model.parameters()), list(alone.parameters()))
        assert optimizer.param_groups[0].get("d", 1) > 1e-4
    with optimizer.averaged(model), reference.averaged():
        torch.testing.assert_close(whole(model.parameters()), list(alone.parameters()))
    with pytest.raises(ConfigError, match="ZeroRedundancyOptimizer"):
        fit(alone, ZeroRedundancyOptimizer(alone.parameters(), optim.Prodigy))


SCENARIOS = {
    2: [ddp, replicas_round_alike, fsdp2, tensor_parallel, all_ranks_skip_together_after_one_collective, zero,
        fsdp1_is_refused, fsdp1_is_refused_when_it_wraps_after_the_optimizer_was_built, save_for_one_process,
        rules_with_norms_see_whole_tensors, rules_with_norms_resume_from_four_ranks,
        one_message_a_stage_and_each_matrix_once, stepping_in_backward, eight_bit_state_resumes_exactly,
        averages_of_sharded_weights, all_ranks_skip_a_spike_that_one_of_them_sees, recorded_norms_are_of_whole_tensors,
        every_way_to_save_resumes_shards, prodigy_and_schedule_free_see_all_shards],
    4: [mixed_meshes, hybrid_sharding, rules_with_norms_see_whole_tensors, rules_with_norms_on_a_grid],
}  # fmt: skip


def run_rank(rank, size, folder):
    warnings.simplefilter("ignore")
    if not FSDP2_KNOWS_CPU:
        torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: torch.cpu.Event()
    cache._read_or_compile = FileLock(folder / "compiling")(cache._read_or_compile)  # one rank compiles for all
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size, timeout=timeout)
    for scenario in SCENARIOS[size]:
        scenario(folder)
        (folder / f"{scenario.__name__}.{rank}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked, so that the libraries are imported once. The two ranks load what the four have saved.
    for size, folder in ((4, Path(sys.argv[1], "four")), (2, Path(sys.argv[1]))):
        folder.mkdir(exist_ok=True)
        torch.multiprocessing.start_processes(run_rank, (size, folder), size, start_method="fork")
