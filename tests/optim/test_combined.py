import copy

import pytest
import torch

from optim_hparams import ConfigError, Recipe
from tests.helpers import assert_identical, mlp, set_grads, snapshot, through_disk, train

OTHERS = ["nadam", "adafactor", "sgd"]


def two_optimizers(other, **sections):
    rule = {"match": "[02].*", "ndim": 2, "optimizer": {other: {"lr": 0.02}}}
    return Recipe({"adamw": {"lr": 0.01}}, {"rules": {"hidden": rule}}, clip=1.0, scheduler="linear_decay", **sections)


@pytest.mark.parametrize("other", OTHERS)
def test_equals_two_torch_optimizers_under_one_clip_and_schedule(other):
    ours, theirs = mlp().double(), mlp().double()
    optimizer, scheduler = two_optimizers(other).build(ours, 5)
    train(optimizer, ours.parameters(), 4, scheduler)

    hidden = [theirs[0].weight, theirs[2].weight]
    rest = [tensor for tensor in theirs.parameters() if not any(tensor is matrix for matrix in hidden)]
    other_class = {name.lower(): cls for name, cls in vars(torch.optim).items()}[other]
    references = torch.optim.AdamW(rest, lr=0.01), other_class(hidden, lr=0.02)
    for step in range(4):
        set_grads(theirs.parameters(), step)
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        for reference in references:
            reference.param_groups[0]["lr"] = reference.defaults["lr"] * (1 - step / 5)
            reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-12)
    torch.testing.assert_close(optimizer.grad_norm, norm)
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.backends == ({"cpu": 8} if other != "nadam" else {"cpu": 6, "unfused": 2})


@pytest.mark.parametrize("other", OTHERS)
def test_one_checkpoint_holds_both(other):
    model = mlp()
    optimizer, scheduler = two_optimizers(other).build(model, 9)
    train(optimizer, model.parameters(), 3, scheduler)
    resumed = copy.deepcopy(model)
    twin, twin_scheduler = two_optimizers(other).build(resumed, 9)
    train(twin, resumed.parameters(), 1)
    resumed.load_state_dict(model.state_dict())
    twin.load_state_dict(through_disk(optimizer.state_dict()))
    twin_scheduler.load_state_dict(scheduler.state_dict())
    train(optimizer, model.parameters(), range(3, 6), scheduler)
    train(twin, resumed.parameters(), range(3, 6), twin_scheduler)
    assert_identical(snapshot(twin), snapshot(optimizer))


def test_a_checkpoint_with_another_member_is_refused():
    optimizer, _ = two_optimizers("nadam").build(mlp(), 9)
    with pytest.raises(ValueError, match=r"'Adamax'.*NAdam"):
        optimizer.load_state_dict(two_optimizers("adamax").build(mlp(), 9)[0].state_dict())


def test_all_members_skip_together():
    model = mlp()
    optimizer, _ = two_optimizers("nadam").build(model, 9)
    train(optimizer, model.parameters(), 1)
    before = snapshot(optimizer)
    model[4].bias.grad[0] = float("inf")
    with pytest.warns(match="'4.bias'"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_a_group_added_later_goes_to_the_main_optimizer():
    model, extra = mlp(), torch.zeros(2, requires_grad=True)
    optimizer, _ = two_optimizers("nadam").build(model, 9)
    optimizer.add_param_group({"params": [extra]})
    train(optimizer, [extra], 1)
    assert optimizer.backends == {"cpu": 1}
    with pytest.raises(ValueError, match="more than one"):
        optimizer.add_param_group({"params": [model[0].weight]})


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"optimizer": "lbfgs", "clip": 1}, "LBFGS computes gradients inside"),
        ({"optimizer": "yogi", "kernel": {"rounding": "kahan"}}, "kernel.rounding: yogi is not a fused"),
    ],
)
def test_what_another_librarys_class_cannot_do_is_refused(sections, message):
    with pytest.raises(ConfigError, match=message):
        Recipe(**sections).build(mlp())


def test_one_cycle_refuses_to_cycle_a_momentum_that_only_some_members_have():
    optimizer, _ = two_optimizers("sgd").build(mlp(), 10)
    with pytest.raises(ValueError, match="cycle_momentum"):
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)


def test_an_unfused_member_that_ignores_the_kernels_precision_is_named():
    with pytest.warns(UserWarning, match="nadam is not fused.*rounding or state_dtype"):
        two_optimizers("nadam", kernel={"rounding": "kahan", "state_dtype": "bf16"}).build(mlp().bfloat16(), 9)


def test_small_fp16_gradients_survive_clipping_for_another_librarys_optimizer():
    def moved(dtype):
        weight = torch.zeros(2, dtype=dtype, requires_grad=True)
        optimizer, _ = Recipe({"adamax": {"lr": 1.0}}, clip=1.0).build({"weight": torch.nn.Parameter(weight)})
        (param,) = optimizer.param_groups[0]["params"]
        param.grad = torch.tensor([2.0**14, 2.0**-12], dtype=dtype)
        optimizer.step()
        return param.detach().float()

    torch.testing.assert_close(moved(torch.float16), moved(torch.float32), rtol=2e-3, atol=0)
