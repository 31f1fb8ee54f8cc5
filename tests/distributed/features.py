"""Scenarios for what must see more than its own shard: skips, norms, matrices and averages."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor

from optim_hparams import ConfigError, Recipe, optim
from optim_hparams.backends.ledger import Readback
from tests.distributed.models import (
    WITH_NORMS,
    assert_matches_one_process,
    fit,
    my_part,
    network,
    parallelised,
    recipe,
    recipe_with_norms,
    sharded,
    whole,
)
from tests.helpers import assert_identical, noise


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


def rules_with_norms_see_whole_tensors(folder):
    size = dist.get_world_size()
    for key in WITH_NORMS:
        model = sharded()
        optimizer = assert_matches_one_process(model, recipe_with_norms(key))
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / key)
        model = parallelised(init_device_mesh("cpu", (size,)))
        assert_matches_one_process(model, recipe_with_norms(key), part=slice(None))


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


def a_skipped_step_makes_the_same_collectives_whether_a_rank_waits_or_not(folder):
    """Rank 0 learns of the skip only afterwards, as on a GPU. Rank 1 knows at once, as after a fallback."""
    for key in WITH_NORMS:
        model = sharded()
        optimizer, _ = recipe_with_norms(key).build(model)
        optimizer.clip = 1.0
        fit(model, optimizer, steps=range(1), part=my_part())
        before = [weight.clone() for weight in whole(model.parameters())]
        for weight in model.parameters():
            weight.grad = torch.full_like(weight, torch.nan)
        with mock.patch.object(Readback, "needs_waiting", dist.get_rank() == 0):
            optimizer.step()
        assert optimizer.skipped_steps == 1
        assert_identical(whole(model.parameters()), before)
        assert {int(state["step"]) for state in optimizer.state.values()} == {1}
