import copy
import itertools
import pickle

import pytest
import torch

from optim_hparams import ConfigError, Recipe, optim, register_optimizer, registry
from optim_hparams.rules import Rule, sqrt
from tests.helpers import (
    FUSED,
    assert_identical,
    make,
    mlp,
    noise,
    pairwise,
    random_params,
    through_disk,
    train,
    with_all_on_the_cpu_kernel,
)

MATRICES = [(5, 3), (4, 6)]


def released_update(param, grad, state, c):
    state.square = state.square + grad * grad
    return param - c.lr * (grad + 0.5) / sqrt(state.square)


class Released(optim.FusedOptimizer):
    """As a user of 0.1.0 wrote it."""

    rule = Rule("mine", {"square": 1.0}, lambda group, step: {"lr": group["lr"]}, released_update)
    decay_style = "scaled"

    def __init__(self, params, lr=0.01, weight_decay=0.0, **options):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay}, **options)


def one_step(cls, warm, backend, **arguments):
    """The weights before and after a step from the state of `warm`, and the gradient."""
    params = copy.deepcopy(warm.param_groups[0]["params"])
    optimizer = cls(params, backend=backend, **{"lr": 0.01, **arguments})
    optimizer.load_state_dict(warm.state_dict(), hparams="config")
    before = params[0].detach().clone()
    train(optimizer, params, range(3, 4))
    return before, params[0].detach(), params[0].grad


@pytest.mark.parametrize(
    ("cls", "switches", "backend"),
    with_all_on_the_cpu_kernel(
        pairwise(
            [Released, optim.AdamW, optim.Lion, optim.Muon, optim.Adafactor, optim.AdafactorHF],
            [(True, False), (False, True), (True, True)],
            ["torch", "cpu", "triton"],
        ),
        at=2,
    ),
    indirect=["backend"],
)
def test_the_cautious_add_ons_wrap_any_rules_direction(cls, switches, backend):
    cautious, cautious_decay = switches
    params = random_params([(12, 9)], torch.float64)
    warm = cls(params, lr=0.01, weight_decay=0, backend="torch")
    train(warm, params, 3)
    before, undecayed, grad = one_step(cls, warm, "torch", weight_decay=0)
    direction = before - undecayed
    agrees = (direction * grad > 0).double()
    update = direction * agrees / agrees.mean() if cautious else direction
    decay = 0.01 * 0.5 * before * (direction * before >= 0 if cautious_decay else 1)
    actual = one_step(cls, warm, backend, weight_decay=0.5, cautious=cautious, cautious_decay=cautious_decay)[1]
    torch.testing.assert_close(actual, before - decay - update, rtol=0, atol=1e-12)


def test_a_step_that_disagrees_everywhere_does_nothing(backend):
    weight = torch.zeros(3)
    optimizer = optim.SGD([weight], lr=1, momentum=0.9, cautious=True, backend=backend)
    for size in (10.0, -1.0):
        weight.grad = torch.full((3,), size)
        optimizer.step()
    assert weight.tolist() == [-10] * 3


@pytest.mark.parametrize("key", ["adam", "sgd", "lars"])
def test_cautious_decay_is_refused_with_l2_decay(key):
    with pytest.raises(ConfigError, match=r"cautious_decay.*L2 decay"):
        registry[key](cautious_decay=True)


@pytest.mark.parametrize(
    ("key", "backend"),
    [*((key, "torch") for key in FUSED), *zip(FUSED, itertools.cycle(["cpu", "triton", "triton"]))],
    indirect=["backend"],
)
def test_the_average_starts_from_the_first_weights_and_changes_no_update(key, backend):
    ours, plain = random_params(MATRICES, torch.float64), random_params(MATRICES, torch.float64)
    optimizer, reference = make(key, ours, ema_decay=0.75, backend=backend), make(key, plain, backend=backend)
    expected = [weight.detach().clone() for weight in plain]
    for step in range(3):
        train(optimizer, ours, [step]), train(reference, plain, [step])
        expected = [average.lerp(weight.detach(), 0.25) for average, weight in zip(expected, plain)]
    with optimizer.averaged():
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-14)
    assert_identical(ours, plain)


def test_the_average_of_16_bit_weights_has_more_bits_and_leaves_their_rounding_alone():
    runs = []
    for ema_decay in (None, 0.999):
        weight = noise((64, 64), 0, torch.bfloat16)
        optimizer = optim.AdamW([weight], ema_decay=ema_decay, rounding="stochastic", state_dtype="8bit")
        runs.append(train(optimizer, [weight], 3))
    assert_identical(*runs)
    assert optimizer.state[weight]["weight_average"].dtype == torch.float32


@pytest.mark.parametrize(
    "action",
    [
        lambda optimizer: optimizer.step(),
        lambda optimizer: optimizer.state_dict(),
        lambda optimizer: optimizer.load_state_dict({}),
        lambda optimizer: pickle.dumps(optimizer),
        lambda optimizer: optimizer.averaged().__enter__(),
        lambda optimizer: optimizer.stepping_in_backward().__enter__(),
    ],
)
@pytest.mark.filterwarnings("ignore:parameter '4.weight' keeps its live value")
def test_nothing_inside_averaged_can_lose_the_live_weights(action):
    model = mlp()
    recipe = Recipe({"adamw": {"ema_decay": 0.9}}, {"rules": {"last": {"match": "4.*", "optimizer": "nadam"}}})
    optimizer, _ = recipe.build(model)
    train(optimizer, model.parameters(), 2)
    live = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"inside `averaged\(\)`"), optimizer.averaged():
        assert not model[0].bias.equal(live["0.bias"])
        action(optimizer)
    assert_identical(model.state_dict(), live)


def test_averaged_without_an_average_says_so():
    with pytest.raises(RuntimeError, match="set ema_decay"), optim.AdamW(random_params()).averaged():
        pass


def test_an_average_resumes_exactly_and_may_begin_at_a_resume():
    params = random_params()
    source = optim.AdamW(params)
    train(source, params, 2)
    first = optim.AdamW(params, ema_decay=0.5)
    first.load_state_dict(through_disk(source.state_dict()))
    before = params[0].detach().clone()
    train(first, params, 1)
    torch.testing.assert_close(first.state[params[0]]["weight_average"], (before + params[0]) / 2)
    second = optim.AdamW(copy.deepcopy(params))
    second.load_state_dict(through_disk(first.state_dict()))
    assert_identical(second.state_dict()["state"], first.state_dict()["state"])


def test_flags_and_rules_reach_the_add_ons_of_a_users_optimizer(scratch_registry):
    register_optimizer("mine", Released)
    rules = {"head": {"match": "4.*", "cautious": False}}
    recipe = Recipe.load({"optimizer": "mine", "param_groups": {"rules": rules}}, "--cautious --ema-decay 0.9")
    groups = recipe.build(mlp())[0].param_groups
    assert [(group["cautious"], group["ema_decay"]) for group in groups] == [(True, 0.9), (False, 0.9)]


def test_a_users_own_setting_under_an_options_name_is_refused():
    with pytest.raises(TypeError, match="'ema_decay' is an option of every fused optimizer"):
        optim.FusedOptimizer.__init__(Released.__new__(Released), random_params(), {"lr": 0.1, "ema_decay": 0.5})


def test_averaging_only_some_groups_is_pointed_out():
    params = random_params()
    optimizer = optim.AdamW([{"params": params[:1], "ema_decay": 0.5}, {"params": params[1:]}])
    train(optimizer, params, 1)
    with pytest.warns(UserWarning, match="parameter 0 of group 1 keeps its live value"), optimizer.averaged():
        pass


def own_optimizer(name, weight, **options):
    def direction(param, grad, state, c):
        return getattr(state, name) * grad

    own = type("Own", (optim.FusedOptimizer,), {"rule": Rule("own", {name: 3.0}, lambda *_: {}, direction=direction)})
    weight.grad = torch.ones_like(weight)
    return own([weight], {"lr": 1.0}, **options)


@pytest.mark.parametrize(
    ("name", "options"), [("step", {}), ("weight_average", {"ema_decay": 0.5}), ("compensation", {"rounding": "kahan"})]
)
def test_a_rule_may_use_the_name_of_a_state_that_is_not_in_use(name, options):
    weight = torch.ones(2, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=f"'{name}' itself"):
        own_optimizer(name, weight, **options).step()
    if options:
        own_optimizer(name, weight).step()
        assert weight.tolist() == [-2, -2]


def test_averaged_restores_parameters_that_share_memory():
    weight = torch.zeros(2)
    alias = weight.view(2)
    weight.grad, alias.grad = torch.ones(2), torch.ones(2)
    optimizer = optim.SGD([weight, alias], lr=1, ema_decay=0.5, backend="torch")
    optimizer.step()
    live = weight.clone()
    with optimizer.averaged():
        assert not torch.equal(weight, live)
    assert torch.equal(weight, live)
