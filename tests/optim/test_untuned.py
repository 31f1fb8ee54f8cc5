"""Prodigy and schedule-free AdamW, step by step beside their own packages."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optim_hparams import ConfigError, Recipe, optim, register_optimizer
from optim_hparams.rules import Rule, UnsupportedOperationError, total
from tests.checkpoint.others import their_class
from tests.helpers import assert_identical, mlp, noise, random_params

SHAPES = [(5, 3), (7,), (70, 64)]
BOTH = [optim.Prodigy, optim.AdamWScheduleFree]


def descend(optimizer, params, steps, scheduler=None):
    """On a noisy bowl, since Prodigy's estimate grows only if the gradients point somewhere."""
    for step in range(steps) if isinstance(steps, int) else steps:
        for index, param in enumerate(params):
            param.grad = param.detach() - 3 + 0.1 * noise(param.shape, 100 * step + index, param.dtype)
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return params


def beside(theirs, ours, arguments, backend="auto", dtype=torch.float64, steps=25):
    runs = []
    for cls, own in ((their_class(theirs), {}), (ours, {"backend": backend})):
        params = random_params(SHAPES, dtype)
        optimizer = cls([{"params": params[:1], "weight_decay": 0.0}, {"params": params[1:]}], **arguments, **own)
        getattr(optimizer, "train", int)()
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 3, 1))
        runs.append((optimizer, descend(optimizer, params, steps, scheduler)))
    return runs


@settings(max_examples=12)
@given(
    st.fixed_dictionaries(
        {"d0": st.sampled_from([1e-6, 1e-2]), "weight_decay": st.sampled_from([0, 0.1])},
        optional={
            **dict.fromkeys(("decouple", "use_bias_correction", "safeguard_warmup"), st.booleans()),
            **{"beta3": st.just(0.9), "d_coef": st.just(2.0), "growth_rate": st.just(1.5), "lr": st.just(0.5)},
            "betas": st.just((0.0, 0.99)),
        },
    )
)
def test_prodigy_is_prodigyopts(arguments):
    (theirs, expected), (ours, params) = beside("prodigyopt.Prodigy", optim.Prodigy, arguments)
    torch.testing.assert_close(params, expected, rtol=1e-9, atol=1e-11)
    for key in ("d", "d_max", "d_numerator", "k"):
        assert [own[key] for own in ours.param_groups] == pytest.approx([own[key] for own in theirs.param_groups])
    assert ours.param_groups[0]["d"] > arguments["d0"]


@pytest.mark.parametrize("arguments", [{}, {"weight_decay": 0.1, "warmup_steps": 7, "r": 0.5, "weight_lr_power": 1.0}])
def test_schedule_free_is_schedulefrees_in_both_modes(arguments):
    (theirs, expected), (ours, params) = beside("schedulefree.AdamWScheduleFree", optim.AdamWScheduleFree, arguments)
    trained = copy.deepcopy(params)
    torch.testing.assert_close(params, expected, rtol=1e-10, atol=1e-12)
    theirs.eval()
    with ours.averaged():
        ours.eval(), ours.train()  # as trainers do
        torch.testing.assert_close(params, expected, rtol=1e-10, atol=1e-12)
    assert_identical(params, trained)
    ours.eval()
    torch.testing.assert_close(params, expected, rtol=1e-10, atol=1e-12)
    with pytest.raises(RuntimeError, match=r"call train\(\)"):
        ours.step()
    ours.train()
    torch.testing.assert_close(params, trained, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    ("theirs", "ours", "arguments"),
    [("prodigyopt.Prodigy", optim.Prodigy, {"d0": 1e-2}), ("schedulefree.AdamWScheduleFree", BOTH[1], {})],
)
def test_each_back_end_agrees_in_fp32(theirs, ours, arguments, backend):
    (_, expected), (_, params) = beside(theirs, ours, arguments, backend, torch.float32, steps=6)
    torch.testing.assert_close(params, expected)


@pytest.mark.parametrize("cls", BOTH)
def test_the_states_that_need_precision_stay_out_of_8_bits(cls):
    options = {"state_dtype": "8bit", "rounding": "stochastic", "clip": 1.0} | ({"d0": 0.01} if cls is BOTH[0] else {})
    whole = cls(params := random_params(SHAPES, torch.bfloat16), **options)
    descend(whole, params, 6)
    exact = {key for key, value in whole.state[params[2]].items() if f"{key}_codes" not in whole.state[params[2]]}
    assert exact & {"s", "p0", "z", "exp_avg", "exp_avg_sq"} == ({"s", "p0"} if cls is BOTH[0] else {"z"})


@pytest.mark.parametrize("cls", BOTH)
def test_a_skipped_step_does_not_count(cls):
    skipping, plain = (cls(random_params(SHAPES), clip=1e9) for _ in "12")
    params = descend(skipping, skipping.param_groups[0]["params"], 3)
    params[0].grad[0, 0] = torch.nan
    with pytest.warns(RuntimeWarning, match="skipped"):
        skipping.step()
    assert_identical(descend(skipping, params, range(3, 6)), descend(plain, plain.param_groups[0]["params"], 6))


def test_prodigys_sums_span_dtypes_and_groups_with_multipliers():
    """In float64 by hand, from the paper's algorithm with a factor on each group's step."""
    params = [*random_params([(9,)]), *random_params([(4, 2)], torch.float64)]
    optimizer = optim.Prodigy([{"params": params[:1]}, {"params": params[1:], "lr": 0.25}], d0=0.01)
    x0 = torch.cat([own.detach().double().flatten() for own in params])
    x, lr, d, r = x0.clone(), torch.tensor([1.0] * 9 + [0.25] * 8), 0.01, 0.0
    m, v, s = torch.zeros(3, 17, dtype=torch.float64)
    for step in range(15):
        descend(optimizer, params, [step])
        g = torch.cat([own.grad.double().flatten() for own in params])
        m, v = 0.9 * m + 0.1 * d * g, 0.999 * v + 0.001 * (d * g) ** 2
        r, s = 0.999**0.5 * r + (d * d * lr * g * (x0 - x)).sum(), 0.999**0.5 * s + d * d * lr * g
        d, old = max(d, (r / s.abs().sum()).item()), d
        x -= old * lr * m / (v.sqrt() + d * 1e-8)
    assert optimizer.param_groups[1]["d"] == pytest.approx(d, rel=1e-4) and d > 0.1
    torch.testing.assert_close(params[1].flatten(), x[9:], rtol=1e-4, atol=1e-5)
    optimizer.add_param_group({"params": random_params([(2,)])})
    assert optimizer.param_groups[2]["d"] == optimizer.param_groups[0]["d"]


def test_logs_and_records_give_d_times_lr():
    model = mlp()
    optimizer, scheduler = Recipe({"prodigy": {"lr": 0.5, "d0": 1e-3}}).build(model)
    descend(optimizer, list(model.parameters()), 10)
    expected = 0.5 * optimizer.param_groups[0]["d"]
    assert scheduler.main_lr == expected > 1e-3
    with optimizer.recording() as record:
        optimizer.step()
    assert record.flat()["lr/default"] == expected


def test_schedule_free_steps_inside_backward_and_prodigy_says_why_not(monkeypatch):
    monkeypatch.setattr("optim_hparams.optim.in_backward._LEAST_BYTES", 1)
    inside, after = mlp(), mlp()
    first, second = (optim.AdamWScheduleFree(own.parameters(), warmup_steps=2) for own in (inside, after))
    for step in range(3):
        with first.stepping_in_backward():
            inside(noise((2, 4), step)).sum().backward()
        after(noise((2, 4), step)).sum().backward(), second.step(), second.zero_grad()
    assert_identical(inside.state_dict(), after.state_dict())
    with (
        pytest.raises(ConfigError, match="sums over all gradients"),
        optim.Prodigy(mlp().parameters()).stepping_in_backward(),
    ):
        pytest.fail("the block was entered")


def test_what_prodigy_cannot_do_is_refused():
    with pytest.raises(ConfigError, match="slice_p"):
        Recipe({"prodigy": {"slice_p": 11}})
    first, second = random_params([(2,), (2,)])
    with pytest.raises(ConfigError, match="d_coef: Prodigy has one for all its groups"):
        descend(optim.Prodigy([{"params": [first]}, {"params": [second], "d_coef": 2}]), [first, second], 1)


def test_a_number_that_is_kept_once_cannot_depend_on_one_tensor():
    def direction(param, grad, state, c):
        state.size = total(grad)
        return grad

    class Own(optim.FusedOptimizer):
        rule = Rule("own", {}, lambda group, step: {}, direction=direction, once={"size": 0.0})

    with pytest.raises(UnsupportedOperationError, match=r'state.size can be made only of .* per="optimizer"'):
        descend(Own(params := random_params(), {"lr": 1}), params, 1)


def test_a_registration_takes_over_a_key_that_is_new_but_only_once(scratch_registry):
    with pytest.warns(UserWarning, match="replaces the built-in 'prodigy'"):
        register_optimizer("Prodigy", theirs := their_class("prodigyopt.Prodigy"))
    assert type(Recipe("prodigy").build(mlp())[0]) is theirs
    for taken in ("prodigy", "adamax"):
        with pytest.raises(ValueError, match="already taken"):
            register_optimizer(taken, theirs)


@pytest.mark.parametrize("new_shapes", [[], [(4,)]])
@pytest.mark.filterwarnings("ignore:the checkpoint has no state")
def test_prodigy_keeps_its_estimate_when_the_first_group_was_not_saved(new_shapes):
    params, new = random_params(SHAPES), random_params(new_shapes)
    named = [(str(number), param) for number, param in enumerate(params)]
    saved = optim.Prodigy(named, betas=(0.8, 0.9))
    descend(saved, params, 20)
    resumed = optim.Prodigy([{"params": [("new", param) for param in new]}, {"params": named}])
    resumed.load_state_dict(saved.state_dict())
    descend(resumed, params, range(20, 21))
    for group in resumed.param_groups:
        assert (group["k"], group["betas"]) == (21, (0.8, 0.9))
        assert group["d"] >= saved.param_groups[0]["d"] > 1e-4


@pytest.mark.parametrize(("cls", "key", "value"), [(optim.Prodigy, "d", 0.0), (optim.AdamWScheduleFree, "k", -1)])
def test_progress_that_no_run_can_reach_is_not_loaded(cls, key, value):
    params = random_params(SHAPES)
    optimizer = cls(params)
    descend(optimizer, params, 2)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=f"{key}: "):
        optimizer.load_state_dict({**before, "param_groups": [{**before["param_groups"][0], key: value}]})
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


def test_schedule_free_refuses_caution_that_would_do_nothing():
    with pytest.raises(ConfigError, match="cautious: it would have no effect"):
        optim.AdamWScheduleFree(random_params(SHAPES), cautious=True)
