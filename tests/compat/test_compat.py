import copy
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from optim_hparams import (
    ConfigError,
    can_use_foreach,
    can_use_fused,
    compat,
    optim,
    registry,
    separate_decayable_params,
)
from tests.helpers import mlp, param, set_grads, through_disk, train


def mixed_model():
    layers = {"linear": nn.Linear(2, 2), "embed": nn.Embedding(3, 2), "up": nn.ConvTranspose1d(2, 2, 1, bias=False)}
    model = nn.ModuleDict({"nested": nn.ModuleDict(layers), "batch": nn.BatchNorm1d(2), "layer": nn.LayerNorm((2, 2))})
    model.table = nn.Parameter(torch.zeros(2, 2))
    return model


@pytest.mark.parametrize("default_decay", [True, False])
def test_separate_decayable_params(default_decay):
    model = mixed_model()
    decayed, exempt = groups = separate_decayable_params(model, default_decay)
    assert decayed["param_names"] == ["nested.linear.weight", "nested.up.weight", *["table"] * default_decay]
    assert exempt["param_names"] == sorted({name for name, _ in model.named_parameters()} - set(decayed["param_names"]))
    for optimizer in (
        registry["adamw"](weight_decay=0.3).initialize_object(groups),
        torch.optim.AdamW(groups, weight_decay=0.3),
    ):
        assert [group["weight_decay"] for group in optimizer.param_groups] == [0.3, 0]
    assert separate_decayable_params(model, weight_decay=0.5)[0]["weight_decay"] == 0.5


def test_can_use_torchs_fast_modes():
    counter = nn.Module()
    counter.count = nn.Parameter(torch.zeros(1, dtype=torch.int64), requires_grad=False)
    found = [(can_use_fused(model), can_use_foreach(model)) for model in (mlp(), mlp().to("meta"), counter)]
    assert found == [(False, True), (False, False), (False, False)]


def names_in(model, group):
    return {name for name, tensor in model.named_parameters() if any(tensor is other for other in group["params"])}


def test_super_gradients_split_keeps_extra_keys_and_warns_about_a_home_made_bias():
    model = mixed_model()
    given = [{"named_params": model.named_parameters(), "lr": 0.5}]
    exempt, decayed = compat.separate_zero_wd_params_groups_for_optimizer(model, given, 0.1)
    assert names_in(model, exempt) == {"nested.linear.bias", "batch.weight", "batch.bias", "layer.bias"}
    assert [(group["lr"], group["weight_decay"]) for group in (exempt, decayed)] == [(0.5, 0), (0.5, 0.1)]
    own = nn.Module()
    own.bias = nn.Parameter(torch.zeros(1))
    with pytest.warns(UserWarning, match="no torch primitive"):
        compat.separate_zero_wd_params_groups_for_optimizer(own, [], 0.1)


@pytest.mark.parametrize("wrap", [lambda net: net, nn.DataParallel, lambda net: nn.ModuleDict({"module": net})])
@pytest.mark.parametrize("as_object", [dict, SimpleNamespace])
def test_build_optimizer(wrap, as_object):
    net, given = mlp(), {"nesterov": True}
    net.initialize_param_groups = lambda lr, _: [
        {"named_params": net[0].named_parameters(), "lr": 10 * lr},
        {"named_params": net[4].named_parameters()},
    ]
    params = as_object(optimizer="SGD", optimizer_params=given, zero_weight_decay_on_bias_and_bn=True)
    optimizer = compat.build_optimizer(wrap(net), 0.1, params)
    assert [(g["lr"], g["weight_decay"], g["momentum"]) for g in optimizer.param_groups] == [
        (1, 0, 0.9), (1, 1e-4, 0.9), (0.1, 0, 0.9), (0.1, 1e-4, 0.9),
    ]  # fmt: skip
    assert given == {"nesterov": True}
    (group,) = compat.build_optimizer(wrap(mlp()), 0.1, as_object(optimizer="Adam")).param_groups
    assert (group["weight_decay"], "momentum" in group) == (1e-4, False)


@pytest.mark.parametrize(("per_param", "exclude_last"), [(False, False), (True, False), (False, True)])
def test_gclip_wrapper_equals_clipping_by_hand(per_param, exclude_last):
    ours, theirs = mlp(), mlp()
    wrapper = compat.GClipWrapper(torch.optim.Adam(ours.parameters()), ours, 0, per_param, exclude_last)
    reference = torch.optim.Adam(theirs.parameters())
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1) for optimizer in (wrapper, reference)]
    clipped = [tensor for tensor in theirs.parameters() if not (exclude_last and tensor is theirs[4].weight)]
    for step, threshold in enumerate((2.0, 0.5, 0)):
        wrapper.gclip = threshold
        wrapper.load_state_dict(through_disk(wrapper.state_dict()))
        train(wrapper, ours.parameters(), [step], schedulers[0])
        set_grads(theirs.parameters(), step)
        for tensors in (clipped if per_param else [clipped]) if threshold else ():
            nn.utils.clip_grad_norm_(tensors, threshold)
        reference.step(), schedulers[1].step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_inf_sgd_on_an_ordinary_module():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    optimizer = compat.InfSGD(model, 1, bias_lr_mult=2, first_layer_lr_mult=3, last_layer_lr_mult=0, gclip=9)
    assert isinstance(optimizer, optim.SGD) and isinstance(optimizer, compat.InfSGD)
    optimizer.lr, optimizer.gclip = 0.5, math.sqrt(3) / 2
    for tensor in model.parameters():
        tensor.data.zero_()
        tensor.grad = torch.ones_like(tensor)
    optimizer.step()
    assert [tensor.item() for tensor in model.parameters()] == pytest.approx([-0.75, -0.5, -0.25, 0], rel=1e-5)
    assert (copy.deepcopy(optimizer).lr, optimizer.lr) == (0.5, 0.5)


def test_inf_sgd_on_a_model_that_steps_itself():
    model = mock.Mock()
    optimizer = compat.InfSGD(model, 0.1, wd=0.01, momentum=0.9, last_layer_lr_mult=0, gclip_per_param=True)
    optimizer.step()
    optimizer.lr, optimizer.gclip = 0.2, 3
    optimizer.step(buffer="b")
    optimizer.zero_grad()
    shared = {
        "wd": 0.01,
        "momentum": 0.9,
        "bias_lr_mult": 1,
        "first_layer_lr_mult": 1,
        "last_layer_lr_mult": 0,
        "apply_lr_mult_to_wd": True,
    }
    assert model.method_calls == [
        mock.call.step(0.1, buffer=None, **shared),
        mock.call.gclip(3, buffer="b", per_param=True, exclude_last_layer=True),
        mock.call.step(0.2, buffer="b", **shared),
        mock.call.zero_grad(),
    ]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda o: compat.InfLinearLR(o, 4, 1), [1, 0.75, 0.5, 0.25, 0, 0]),
        (lambda o: compat.InfCosineAnnealingLR(o, 4, 1), [1, 0.85355, 0.5, 0.14645, 0, 0]),
        (lambda o: compat.InfExpAnnealingLR(o, math.log(0.5), 1), [1, 0.5, 0.25, 0.125, 0.0625, 0.03125]),
        (lambda o: compat.InfMultiStepLR(o, [2, 4], 0.1), [1, 1, 0.1, 0.1, 0.01, 0.01]),
    ],
)
def test_pi_limits_schedules(make, expected):
    holder = SimpleNamespace(lr=1)
    optimizer = torch.optim.SGD([{"params": [param([0.0])], "lr": 0.1}, {"params": [param([0.0])]}], lr=1)
    schedules = make(holder), make(optimizer)
    for value in expected:
        assert schedules[0].getlr() == pytest.approx(value, abs=1e-5)
        for schedule in schedules:
            schedule.step()
        assert [holder.lr, *(group["lr"] for group in optimizer.param_groups)] == pytest.approx(
            [value, value / 10, value], abs=1e-5
        )


def test_a_schedule_sets_the_starting_lr_and_the_clip_threshold_steps():
    holder = SimpleNamespace(lr=9)
    compat.InfLinearLR(holder, 4, 0.5)
    schedule = compat.MultiStepGClip(8, [2, 4], 0.5)
    assert [holder.lr, *((schedule.step(), schedule.gclip)[1] for _ in range(6))] == [0.5, 8, 8, 4, 4, 2, 2]
    with pytest.raises(ConfigError, match="totalsteps"):
        compat.InfLinearLR(holder, 0, 1)


@pytest.mark.parametrize("off", [-1, 0])
def test_a_threshold_of_zero_or_less_is_off(off):
    model, twin = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    wrapper = compat.GClipWrapper(torch.optim.SGD(twin.parameters(), lr=1), twin, off, False)
    for own, optimizer in ((model, compat.InfSGD(model, lr=1, gclip=off)), (twin, wrapper)):
        nn.init.zeros_(own.weight).grad = torch.full((1, 1), 100.0)
        optimizer.step()
        assert own.weight.item() == -100


def test_inf_sgds_arguments_can_be_assigned():
    settings = {"wd": 0.1, "momentum": 0.9, "bias_lr_mult": 2, "first_layer_lr_mult": 3, "last_layer_lr_mult": 0.5}
    model, twin = mlp(), mlp()
    assigned, given = compat.InfSGD(mlp(), lr=0.1), compat.InfSGD(twin, lr=0.1, **settings)
    for name, value in {"model": model, **settings}.items():
        setattr(assigned, name, value)
        assert getattr(assigned, name) == value
    for own, optimizer in ((model, assigned), (twin, given)) * 2:
        optimizer.zero_grad()
        own(torch.ones(2, 4)).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert not torch.equal(model[0].weight, mlp()[0].weight)


def test_the_wrapped_optimizer_can_be_replaced():
    model = nn.Linear(1, 1, bias=False)
    wrapper = compat.GClipWrapper(torch.optim.SGD(model.parameters(), lr=1), model, 2, False)
    wrapper.optimizer = other = torch.optim.SGD(model.parameters(), lr=0.25)
    nn.init.zeros_(model.weight).grad = torch.full((1, 1), 100.0)
    wrapper.step()
    assert (wrapper.optimizer, model.weight.item()) == (other, pytest.approx(-0.5))


def test_inf_sgd_refuses_layers_that_keep_their_gradients_elsewhere():
    model = mlp()
    model[2].weight.pi = SimpleNamespace(grad=None)
    with pytest.raises(ConfigError, match=r"'2\.weight'.*never be trained"):
        compat.InfSGD(model, lr=0.1)


def test_multistep_multiplies_the_current_lr_once_and_only_in_step():
    optimizer = SimpleNamespace(lr=1.0)
    scheduler = compat.InfMultiStepLR(optimizer, [0, 2, 2], 0.5)
    found = [optimizer.lr]
    for outside_factor in (1, 8, 1, 1):
        optimizer.lr *= outside_factor
        scheduler.step()
        found.append(optimizer.lr)
    assert found == [1, 0.5, 4, 2, 2]


def test_build_optimizer_takes_rates_by_prefix():
    model = mlp()
    optimizer = compat.build_optimizer(model, {"0.": 0, "4.bias": 0.5, "4": 0.25, "default": 0.1}, {})
    assert [(group["lr"], len(group["params"])) for group in optimizer.param_groups] == [(0.5, 1), (0.25, 1), (0.1, 4)]
    assert not model[0].weight.requires_grad
    with pytest.raises(ConfigError, match="prefix"):
        compat.build_optimizer(model, {"head": 1, "default": 0.1}, {})


def test_the_split_follows_version_2_and_a_groups_own_decay_wins():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.LayerNorm(2))
    given = [{"named_params": model.named_parameters(), "weight_decay": 0.5}]
    exempt, decayed = compat.separate_zero_wd_params_groups_for_optimizer(model, given, 0.1)
    assert (len(exempt["params"]), exempt["weight_decay"], decayed["weight_decay"]) == (3, 0, 0.5)
    assert decayed["params"] == [model[1].weight]
