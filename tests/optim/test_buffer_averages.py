"""`ema_decay` covers a model's buffers, and an average that was paused starts afresh."""

import copy
import pickle

import pytest
import torch
from torch import nn

from optim_hparams import Recipe, optim
from tests.checkpoint.ways import WAYS, Run
from tests.helpers import ROOT, assert_identical, convnet, noise, through_disk

RECIPE = {"optimizer": {"adamw": {"lr": 0.01, "ema_decay": 0.8}}, "clip": 1.0}


def fit(model, optimizer, steps, after=lambda: None):
    for step in steps:
        model(noise((4, 3, 5, 5), step) + step).square().mean().backward()
        optimizer.step(), optimizer.zero_grad(), after()


def averages(model, optimizer):
    with optimizer.averaged(model):
        return copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("way", ["recipe", "two optimizers", "by hand", "in backward"])
def test_they_follow_the_formula_and_the_live_values_come_back(way):
    model = convnet()
    if way == "two optimizers":
        optimizer, _ = Recipe.load(ROOT / "yamls/muon.yaml", "--ema_decay 0.8 --scheduler null").build(model, 5)
    elif way == "recipe":
        optimizer, _ = Recipe.load(RECIPE).build(model)
    else:
        (optimizer := optim.AdamW(model.parameters(), ema_decay=0.8)).average_buffers(model)
    expected = {name: weight.detach().double() for name, weight in model.named_parameters()}
    for step in range(5):
        if way == "in backward":
            with optimizer.stepping_in_backward():
                model(noise((4, 3, 5, 5), step)).square().mean().backward()
        else:
            fit(model, optimizer, [step])
        live = copy.deepcopy(model.state_dict())
        expected = {name: 0.8 * expected.get(name, now.double()) + 0.2 * now.double() for name, now in live.items()}
    expected["1.num_batches_tracked"] = live["1.num_batches_tracked"]
    torch.testing.assert_close(averages(model, optimizer), expected, check_dtype=False, rtol=1e-5, atol=1e-6)
    assert_identical(model.state_dict(), live)


def test_masks_and_caches_are_left_as_they_are():
    model = convnet()
    model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    optimizer, _ = Recipe.load(RECIPE).build(model)
    fit(model, optimizer, range(3), after=lambda: model.cache.add_(1))
    with optimizer.averaged():
        assert (model.mask.tolist(), model.cache.tolist()) == ([0, -torch.inf], [3, 3])


def test_a_skipped_step_leaves_them():
    optimizer, _ = Recipe.load(RECIPE).build(model := convnet())
    fit(model, optimizer, range(2))
    before = copy.deepcopy(optimizer.state_dict()["state"])
    model(torch.full((4, 3, 5, 5), torch.nan)).sum().backward()
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert_identical(optimizer.state_dict()["state"], before)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_save_keeps_them(way, tmp_path):
    whole, resumed = (Run(RECIPE, 6, model=convnet) for _ in range(2))
    fit(whole.model, whole.optimizer, range(3))
    WAYS[way][0](whole, tmp_path), WAYS[way][1](resumed, tmp_path)
    for run in (whole, resumed):
        fit(run.model, run.optimizer, range(3, 5))
    assert_identical(*(averages(run.model, run.optimizer) for run in (resumed, whole)))


def test_they_follow_a_pickle_a_wrapper_and_a_change_of_dtype():
    optimizer, _ = Recipe.load(RECIPE).build(model := convnet())
    fit(model, optimizer, range(3))
    expected = averages(model, optimizer)
    assert_identical(averages(*pickle.loads(pickle.dumps((model, optimizer)))), expected)
    wider = copy.deepcopy(model)
    second, _ = Recipe.load(RECIPE).build({"net": wider})
    second.load_state_dict(through_disk(optimizer.state_dict()))
    torch.testing.assert_close(averages(wider.double(), second), expected, check_dtype=False)


def test_statistics_that_are_not_averaged_are_warned_of():
    model = convnet()
    fit(model, optimizer := optim.AdamW(model.parameters(), ema_decay=0.8), range(2))
    with pytest.warns(UserWarning, match=r"average_buffers\(model\)"):
        averages(model, optimizer)
    with pytest.warns(UserWarning, match="no average of the buffers '1.running_mean'"):
        Recipe.load(RECIPE).build(model)[0].load_state_dict(optimizer.state_dict(), hparams="config")


@pytest.mark.parametrize("through_a_checkpoint", [False, True])
def test_an_average_that_was_paused_starts_afresh(through_a_checkpoint):
    model = nn.ParameterDict({"weight": torch.zeros(())})
    model.register_buffer("count", torch.zeros(()))
    optimizer, _ = Recipe({"sgd": {"lr": 1, "ema_decay": 0.99}}).build(model)
    model.weight.grad = torch.ones(())
    for decay, steps in (0.99, 1), (None, 100), (0.99, 1):
        if through_a_checkpoint:
            optimizer.load_state_dict(optimizer.state_dict())
        optimizer.param_groups[0]["ema_decay"] = decay
        for _ in range(steps):
            model.count.add_(1), optimizer.step()
    with optimizer.averaged():
        assert (model.weight.item(), model.count.item()) == pytest.approx((-101.01, 102))


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_the_vectors_of_spectral_norm_stay_live(norm):
    model = nn.Sequential(norm(nn.Conv2d(3, 8, 3)), nn.BatchNorm2d(8))
    fit(model, optimizer := Recipe.load(RECIPE).build(model)[0], range(5))
    averaged = averages(model, optimizer)
    is_live = {name[-2:]: torch.equal(averaged[name], live) for name, live in model.named_buffers()}
    assert (is_live["_u"], is_live["_v"], is_live["an"]) == (True, True, False)


def test_a_module_that_keeps_its_live_weights_keeps_its_live_statistics():
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.BatchNorm2d(3))
    rules = {"live": {"match": "1.*", "ema_decay": 0}}
    fit(model, optimizer := Recipe.load({**RECIPE, "param_groups": {"rules": rules}}).build(model)[0], range(5))
    averaged = averages(model, optimizer)
    assert [torch.equal(averaged[f"{n}.running_var"], model[n].running_var) for n in (1, 2)] == [True, False]


def test_a_buffer_that_starts_at_infinity_is_averaged_once_it_is_finite():
    model = convnet()
    model.register_buffer("least", torch.tensor(torch.inf))
    values = iter([4.0, 9.0, 9.0])
    fit(model, optimizer := Recipe.load(RECIPE).build(model)[0], range(3), lambda: model.least.fill_(next(values)))
    assert averages(model, optimizer)["least"] == pytest.approx(0.8 * 4 + 0.2 * 9)
