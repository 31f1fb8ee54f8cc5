"""What default settings must get right: 16-bit weights, very long runs, and parameters that start late."""

import copy

import pytest
import torch
from torch import nn

from optim_hparams import ConfigError, Recipe, compat, optim, registry
from optim_hparams.cli import main
from tests.helpers import ROOT, assert_identical, mlp, noise, through_disk, train


def layer_of(value, dtype=torch.bfloat16, size=4000):
    return nn.ParameterDict({"weight": nn.Parameter(torch.full((size,), value, dtype=dtype))})


def descend(optimizer, weight, steps, grad=1.0):
    """How far the weights fall on average."""
    before = weight.double().mean().item()
    weight.grad = torch.full_like(weight, grad)
    for _ in range(steps):
        optimizer.step()
    return before - weight.double().mean().item()


WAYS_IN = {
    "class": lambda model: optim.AdamW(model.parameters(), lr=1e-5),
    "registry": lambda model: registry["adamw"](lr=1e-5).initialize_object(model.parameters()),
    "adopt": lambda model: optim.adopt(torch.optim.AdamW(model.parameters(), lr=1e-5)),
    "recipe": lambda model: Recipe({"adamw": {"lr": 1e-5}}).build(model)[0],
    "dialect": lambda model: Recipe.load({"optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-5}}).build(model)[0],
    "pi-limit": lambda model: compat.InfSGD(model, lr=1e-5),
    "another library's": lambda model: registry["adamax"](lr=1e-5).initialize_object(model.parameters()),
    "another library's, clipped": lambda model: Recipe({"nadam": {"lr": 1e-5}}, clip=1e3).build(model)[0],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("way", WAYS_IN)
def test_small_updates_of_16_bit_weights_add_up(way, dtype):
    model, exact = layer_of(0.03, dtype), layer_of(0.03, torch.float64)
    expected = descend(WAYS_IN[way](exact), exact.weight, 100)
    assert expected == pytest.approx(1e-3, rel=0.05)
    assert descend(WAYS_IN[way](model), model.weight, 100) == pytest.approx(expected, rel=0.03)


def test_the_shipped_recipes_and_the_template_leave_the_rounding_to_auto(capsys):
    assert {Recipe.load(path).kernel.rounding for path in (ROOT / "yamls").glob("*.yaml")} == {"auto"}
    main(["template", "adamw"])
    assert "rounding: auto" in capsys.readouterr().out


@pytest.mark.parametrize("key", ["adamw", "adamax"])
def test_nearest_rounds_as_torch_does(key):
    model = layer_of(0.03)
    optimizer, _ = Recipe({key: {"lr": 1e-5}}, kernel={"rounding": "nearest"}).build(model)
    assert descend(optimizer, model.weight, 20) == 0
    assert key == "adamw" or type(optimizer) is torch.optim.Adamax


@pytest.mark.parametrize("key", ["adamw", "adagrad", "qhm"])
def test_mixed_weights_draw_no_warning_and_resume_exactly(key):
    def started():
        model = mlp(64).bfloat16()
        model[1].float()
        return model, Recipe({key: {"lr": 1e-4}}, {"no_decay": "norm"}).build(model)[0]

    (model, optimizer), (resumed, second) = started(), started()
    train(optimizer, model.parameters(), 3)
    resumed.load_state_dict(model.state_dict())
    second.load_state_dict(through_disk(optimizer.state_dict()))
    train(optimizer, model.parameters(), range(3, 6)), train(second, resumed.parameters(), range(3, 6))
    assert_identical(resumed.state_dict(), model.state_dict())
    assert {value.dtype for state in second.state.values() for value in state.values()} == {torch.float32}


def test_an_optimizer_that_runs_the_model_itself_is_refused_16_bit_weights():
    with pytest.raises(ConfigError, match="rounding='nearest'"):
        Recipe("lbfgs").build(layer_of(1.0))
    assert type(Recipe("lbfgs", kernel={"rounding": "nearest"}).build(layer_of(1.0))[0]) is torch.optim.LBFGS


def test_the_plan_shows_each_rows_dtype_rounding_and_state():
    model = mlp(64).bfloat16()
    model[1].float()
    rules = {"last": {"match": "4.*", "rounding": "kahan"}}
    rows = str(Recipe("adamw", {"rules": rules}, kernel={"state_dtype": "8bit"}).plan(model)).splitlines()
    shown = {row.split()[0]: row.split()[5:8] for row in rows}
    assert shown["2.weight"] == ["bf16", "stochastic", "8bit"]
    assert shown["1.weight"] == ["fp32", "-", "fp32"]
    assert shown["4.weight"] == ["bf16", "kahan", "fp32"]


def test_adafactor_moves_bf16_weights_as_far_as_fp32_ones():
    half, full = (nn.Parameter(torch.ones(64, 64, dtype=dtype)) for dtype in (torch.bfloat16, torch.float32))
    expected = descend(torch.optim.Adafactor([full]), full, 10, grad=1e-4)
    assert descend(optim.Adafactor([half]), half, 10, grad=1e-4) == pytest.approx(expected, rel=0.02)


def test_prodigy_trains_bf16_weights():
    weight, target = nn.Parameter((0.5 + torch.rand(2000)).bfloat16()), noise((2000,), 0)
    optimizer = optim.Prodigy([weight])
    for _ in range(200):
        weight.grad = (weight.detach() - target).bfloat16()
        optimizer.step()
    assert (weight - target).square().mean() < 0.01


@pytest.mark.parametrize("first", [2**24 - 3, 2**24, 2**30])
def test_counts_and_random_bits_go_on_past_what_fp32_counts(first):
    weight = nn.Parameter(torch.ones(1000, dtype=torch.bfloat16))
    optimizer = optim.SGD([weight], lr=2e-4)
    optimizer.state[weight]["step"] = torch.tensor(float(first))
    assert descend(optimizer, weight, 400) == pytest.approx(0.08, rel=0.05)
    assert 0.84 < weight.min() <= weight.max() < 0.99
    optimizer.step()
    optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    assert optimizer.state[weight]["step"].item() == first + 401


@pytest.mark.parametrize("restart", [False, True])
def test_a_late_parameters_first_schedule_free_step_is_one_lr(restart):
    early, late = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.zeros(2))
    optimizer = optim.AdamWScheduleFree([("early", early), ("late", late)], lr=0.01)
    late.grad = torch.ones(2) if restart else None
    descend(optimizer, early, 1000)
    if restart:
        saved, late = optimizer.state_dict(), nn.Parameter(torch.zeros(5))
        optimizer = optim.AdamWScheduleFree([("early", early), ("late", late)], lr=0.01)
        with pytest.warns(UserWarning, match="start fresh"):
            optimizer.load_state_dict(saved, strict=False)
    descend(optimizer, late, 1)
    torch.testing.assert_close(optimizer.state[late]["z"], torch.full_like(late, -0.01))


def test_prodigy_corrects_a_late_parameters_bias_by_its_own_count():
    early, late = (nn.Parameter(torch.zeros(3, dtype=torch.float64)) for _ in range(2))
    optimizer = optim.Prodigy([early, late], use_bias_correction=True, d0=1e-2, d_coef=0)
    descend(optimizer, early, 500)
    assert descend(optimizer, late, 1) == pytest.approx(1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_evaluating_and_saving_a_schedule_free_run_changes_nothing(dtype):
    plain, paused, resumed = (mlp(16).to(dtype) for _ in range(3))
    first, second, third = (optim.AdamWScheduleFree(model.parameters()) for model in (plain, paused, resumed))
    train(first, plain.parameters(), 6), train(second, paused.parameters(), 3)
    second.eval()
    resumed.load_state_dict(paused.state_dict())
    third.load_state_dict(through_disk(second.state_dict()))
    for model, optimizer in (paused, second), (resumed, third):
        optimizer.train()
        train(optimizer, model.parameters(), range(3, 6))
        assert_identical(model.state_dict(), plain.state_dict())


def test_weights_that_are_loaded_in_eval_mode_are_kept():
    model = mlp()
    optimizer = optim.AdamWScheduleFree(model.parameters())
    train(optimizer, model.parameters(), 3)
    optimizer.eval()
    loaded = {name: weight + 1 for name, weight in copy.deepcopy(model.state_dict()).items()}
    model.load_state_dict(loaded)
    optimizer.train(), optimizer.eval()
    torch.testing.assert_close(model.state_dict(), loaded)
