"""The weight average, against float64 arithmetic, and storage that differs between groups."""

import copy

import pytest
import torch
from torch import nn

from optim_hparams import ConfigError, Recipe, optim
from tests.helpers import assert_identical, mlp, noise, random_params, set_grads, through_disk, train


@pytest.mark.parametrize("state_dtype", ["8bit", "bf16"])
def test_it_is_exact_beside_state_of_few_bits(state_dtype):
    weight = 0.02 * noise((64, 64), 0)
    optimizer = optim.AdamW([weight], lr=1e-5, ema_decay=0.999, state_dtype=state_dtype)
    start = exact = weight.double()
    for step in range(500):
        exact = exact.lerp(train(optimizer, [weight], [step])[0].double(), 0.001)
    assert (optimizer.state[weight]["weight_average"] - exact).norm() < 0.01 * (exact - start).norm()


@pytest.mark.parametrize("warms_up", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_it_advances_without_a_gradient(dtype, warms_up, backend):
    params = random_params([(70,), (3, 2)], dtype)
    optimizer = optim.SGD(params, lr=0.5, ema_decay=0.6, ema_warmup=warms_up, clip=100.0, backend=backend)
    exact = [own.detach().double().clone() for own in params]
    for step in range(14):
        set_grads(params, step)
        params[0].grad = params[0].grad if step in (0, 9) else None
        optimizer.step()
        decay = min(0.6, (2 + step) / (11 + step)) if warms_up else 0.6
        exact = [old.lerp(new.double(), 1 - decay) for old, new in zip(exact, params)]
    averages = [optimizer.state[own]["weight_average"] for own in params]
    assert averages[0].dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    torch.testing.assert_close(averages, exact, check_dtype=False)
    assert optimizer.state[params[0]]["step"] == 2


def test_it_advances_when_nothing_has_a_gradient_and_inside_backward_but_not_in_a_skipped_step():
    weight, other = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizer = optim.SGD([weight, other], lr=1, ema_decay=0.5)
    weight.sum().backward(), optimizer.step(), optimizer.zero_grad()
    optimizer.step()
    with optimizer.stepping_in_backward():
        other.sum().backward()
    optimizer.clip, other.grad = 1.0, torch.tensor([torch.nan])
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert optimizer.state[weight]["weight_average"].item() == -0.875


def test_a_checkpoint_with_a_16_bit_average_loads():
    source = optim.AdamW(params := random_params(), ema_decay=0.9)
    train(source, params, 2)
    saved = through_disk(source.state_dict())
    old = saved["state"][0]["weight_average"] = saved["state"][0]["weight_average"].bfloat16()
    source.load_state_dict(saved)
    assert_identical(source.state[params[0]]["weight_average"], old.float())


def test_a_warm_up_without_an_average_is_named():
    with pytest.warns(UserWarning, match="ema_warmup has no effect"):
        optim.AdamW(random_params(), ema_warmup=True)


RULES = {"exact": {"match": "4.*", "state_dtype": "fp32", "rounding": "kahan"}}
MIXED = {
    "optimizer": {"adamw": {"ema_decay": 0.9}},
    "param_groups": {"rules": RULES},
    "kernel": {"state_dtype": "8bit", "rounding": "stochastic"},
}


def test_a_rule_gives_its_parameters_what_an_optimizer_of_their_own_would():
    model = nn.Sequential(*mlp(64)[:4], nn.Linear(64, 64)).bfloat16()
    alone, recipe = copy.deepcopy(model[4]), Recipe.load(MIXED)
    optimizer, _ = recipe.build(model)
    separate = optim.AdamW(alone.parameters(), state_dtype="fp32", rounding="kahan")
    for step in range(3):
        set_grads(list(model.parameters()), step)
        for own, twin in zip(model[4].parameters(), alone.parameters()):
            twin.grad = own.grad
        optimizer.step(), separate.step()
        optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    assert_identical(model[4].state_dict(), alone.state_dict())
    assert ["exp_avg_codes" in optimizer.state[model[n].weight] for n in (2, 4)] == [True, False]
    held = sum(value.nbytes for state in optimizer.state.values() for value in dict.values(state))
    assert recipe.plan(model).memory().state == held
    assert Recipe.load(recipe.to_dict()) == recipe


def test_a_groups_storage_may_change_between_steps_and_never_comes_from_a_checkpoint():
    (weight,) = random_params([(64, 64)])
    optimizer = optim.AdamW([{"params": [weight], "state_dtype": torch.bfloat16}])
    train(optimizer, [weight], 1)
    assert optimizer.state[weight]["exp_avg"].dtype == torch.bfloat16
    saved, optimizer.param_groups[0]["state_dtype"] = through_disk(optimizer.state_dict()), "8bit"
    train(optimizer, [weight], 1)
    assert "exp_avg_codes" in optimizer.state[weight]
    optimizer.load_state_dict(saved)
    assert "exp_avg_codes" in optimizer.state[weight]


def test_storage_for_an_unfused_optimizer_or_a_wrong_one_is_refused():
    with pytest.raises(ConfigError, match="not a fused optimizer"):
        Recipe("nadam", {"rules": RULES}).build(mlp())
    with pytest.raises(ConfigError, match=r"rules.x.state_dtype: unknown"):
        Recipe("adamw", {"rules": {"x": {"ndim": 2, "state_dtype": "4bit"}}})


def test_the_plan_counts_a_momentum_that_is_scheduled_from_0():
    schedule = {"piecewise": {"field": "momentum", "at": [0, 10], "values": [0, 0.9]}}
    assert Recipe({"sgd": {"lr": 0.1}}, scheduler=schedule).plan(nn.Linear(100, 100)).memory().state == 40_408


def test_amsgrad_with_8bit_state_keeps_the_size_of_its_updates():
    weight = torch.zeros(4096)
    optimizer = optim.Adam([weight], lr=1, amsgrad=True, state_dtype="8bit")
    m, v, most = torch.zeros(3, 4096, dtype=torch.float64)
    for _ in range(10_000):
        weight.zero_().grad = grad = torch.randn(4096)
        optimizer.step()
        m, v = m.lerp_(grad.double(), 0.1), v.lerp_(grad.double() ** 2, 0.001)
        most = most.maximum(v)
    assert weight.norm().item() == pytest.approx((m / most.sqrt()).norm().item(), rel=0.1)
