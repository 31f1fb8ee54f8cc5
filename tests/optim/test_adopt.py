"""`adopt`, against each real library."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR

from optim_hparams import ConfigError, optim
from tests.checkpoint.others import EXACT, OTHERS, SHAPES, make_theirs, share_of_the_move, their_class
from tests.helpers import assert_identical, random_params, set_grads, through_disk, train


def started(path, arguments, steps):
    params = random_params(SHAPES)
    optimizer = make_theirs(path, params, **arguments)
    scheduler = CosineAnnealingLR(optimizer, 12)
    return optimizer, train(optimizer, params, steps, scheduler), scheduler


@pytest.fixture(autouse=True)
def _uncompiled():
    """torchao compiles its step, which takes far longer than all these tests."""
    with torch.compiler.set_stance(force_backend="eager"):
        yield


@pytest.mark.parametrize("before", [0, 5])
@pytest.mark.parametrize(("path", "arguments", "ours", "tolerance"), OTHERS)
def test_it_goes_on_as_the_original_would_under_the_originals_scheduler(path, arguments, ours, tolerance, before):
    (kept, expected, its_scheduler), (original, params, scheduler) = (started(path, arguments, before) for _ in "12")
    start, groups, later = copy.deepcopy(params), list(original.param_groups), range(before, before + 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        adopted = optim.adopt(original)
        train(adopted, params, later, scheduler)
    assert share_of_the_move(params, train(kept, expected, later, its_scheduler), start) < tolerance
    assert type(adopted) is ours and all(new is old for new, old in zip(adopted.param_groups, groups, strict=True))
    assert ("exp_avg_codes" in adopted.state[params[0]]) == path.endswith(("8bit", "Fp8"))
    with pytest.raises(RuntimeError, match="has been adopted"):
        original.step()


def test_options_hooks_and_a_cycling_momentum_all_act():
    params, expected = random_params(), random_params()
    original, kept = (torch.optim.SGD(own, lr=0.1, momentum=0.9) for own in (params, expected))
    schedulers, calls = [OneCycleLR(own, 0.1, 6) for own in (original, kept)], []
    original.register_step_post_hook(lambda *args: calls.append(1))
    adopted = optim.adopt(original, clip=0.5, ema_decay=0.9)
    train(adopted, params, 5, schedulers[0])
    for step in range(5):
        set_grads(expected, step), nn.utils.clip_grad_norm_(expected, 0.5), kept.step(), schedulers[1].step()
    torch.testing.assert_close(params, expected)
    assert len(calls) == 5 and "weight_average" in adopted.state[params[0]]


def test_a_scheduler_still_drives_it_after_a_load():
    original, params, scheduler = started("torch.optim.AdamW", {}, 3)
    adopted = optim.adopt(original)
    adopted.load_state_dict(through_disk(adopted.state_dict()))
    train(adopted, params, 9, scheduler)
    assert adopted.param_groups[0]["lr"] == pytest.approx(0)


def test_the_clipping_inside_timms_lamb_comes_along():
    (kept, expected, _), (original, params, _) = (started("timm.optim.lamb.Lamb", {}, 2) for _ in "12")
    start = copy.deepcopy(params)
    assert share_of_the_move(train(optim.adopt(original), params, [2]), train(kept, expected, [2]), start) < EXACT


def test_what_bitsandbytes_keeps_in_32_bits_stays_so_and_paging_is_named(monkeypatch):
    manager = their_class("bitsandbytes.optim.GlobalOptimManager").get_instance()
    model = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64, bias=False))
    monkeypatch.setattr(manager, "module_weight_config_triple", [(model[0], "weight", {"optim_bits": 32})])
    with pytest.warns(UserWarning, match="offload"):
        adopted = optim.adopt(make_theirs("bitsandbytes.optim.PagedAdamW8bit", model.parameters()))
    train(adopted, model.parameters(), 1)
    adopted.load_state_dict(through_disk(adopted.state_dict()))
    assert ["exp_avg_codes" in adopted.state[param] for param in model.parameters()] == [False, True]


class Noisy(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


class Preset(torch.optim.AdamW):
    def __init__(self, params, nudge=0):
        super().__init__(params, lr=0.5)
        self.defaults["nudge"] = self.param_groups[0]["nudge"] = nudge


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (torch.optim.NAdam, "NAdam: it has no equivalent"),
        (Noisy, "overrides step"),
        (lambda params: Preset(params, nudge=2), "nudge=2"),
        (lambda params: torch.optim.AdamW(params, differentiable=True), "differentiable"),
        (lambda params: make_theirs("timm.optim.lamb.Lamb", params, grad_averaging=False), "grad_averaging"),
        (lambda params: make_theirs("bitsandbytes.optim.AdamW8bit", params, min_8bit_size=1), "min_8bit_size"),
        (lambda params: make_theirs("prodigyopt.Prodigy", params, slice_p=11), "slice_p=11"),
    ],
)
def test_what_we_lack_is_refused_by_name_and_the_original_is_unchanged(make, message):
    original = make(random_params())
    before = repr(original.state_dict())
    with pytest.raises(ConfigError, match=message):
        optim.adopt(original)
    assert repr(original.state_dict()) == before and original.step() is None


def test_a_subclass_that_only_sets_defaults_is_its_base():
    assert optim.adopt(Preset(random_params())).defaults["lr"] == 0.5


def test_one_of_ours_comes_back_as_it_is():
    ours = optim.AdamW(random_params())
    assert optim.adopt(ours) is optim.adopt(ours, clip=2.0) is ours and ours.clip.threshold == 2
    with pytest.raises(ConfigError, match="state_dtype"):
        optim.adopt(ours, state_dtype="8bit")


def test_the_blocks_reach_through_accelerates_wrapper():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model = nn.Linear(2, 1)
    wrapped = accelerator.prepare(optim.SGD(model.parameters(), lr=1, ema_decay=0.5))
    start = model.bias.detach().clone()
    with optim.stepping_in_backward(wrapped):
        model(torch.ones(2)).backward()
    with optim.averaged(wrapped, model):
        torch.testing.assert_close(model.bias, start - 0.5)
    assert_identical(model.bias, start - 1)
    foreign = accelerator.prepare(torch.optim.SGD(model.parameters()))
    for call in (optim.adopt, optim.averaged):
        with pytest.raises(ConfigError, match="before a trainer wraps it"):
            call(foreign)


def test_a_matched_pair_of_hooks_leaves_the_state_as_it_was():
    def scaled(factor):
        def hook(optimizer, saved):
            states = {key: {**state, "exp_avg": state["exp_avg"] * factor} for key, state in saved["state"].items()}
            return {**saved, "state": states}

        return hook

    train(theirs := torch.optim.AdamW(params := random_params()), params, 2)
    expected = theirs.state[params[0]]["exp_avg"].clone()
    theirs.register_state_dict_post_hook(scaled(2)), theirs.register_load_state_dict_pre_hook(scaled(0.5))
    ours = optim.adopt(theirs)
    assert torch.equal(ours.state[params[0]]["exp_avg"], expected)
    assert torch.equal(ours.state_dict()["state"][0]["exp_avg"], 2 * expected)


def test_a_tensor_lr_stays_the_same_tensor_under_a_scheduler():
    theirs = torch.optim.AdamW(params := random_params(), lr=(lr := torch.tensor(0.1)))
    train(theirs, params, 2, torch.optim.lr_scheduler.ExponentialLR(theirs, 0.5))
    ours, before = optim.adopt(theirs), [weight.detach().clone() for weight in params]
    assert ours.param_groups[0]["lr"] is lr and lr == pytest.approx(0.025)
    lr.fill_(0)
    assert all(map(torch.equal, train(ours, params, 1), before))


@pytest.mark.parametrize(("name", "arguments"), [("SGD", {"momentum": 0.9}), ("RMSprop", {})])
def test_one_cycle_goes_on_after_adopting_bitsandbytes(name, arguments):
    runs = []
    for adopts in (False, True):
        optimizer = getattr(pytest.importorskip("bitsandbytes").optim, name)(
            params := random_params(), 0.01, **arguments
        )
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        train(optimizer, params, 2, scheduler)
        runs.append(train(optim.adopt(optimizer) if adopts else optimizer, params, range(2, 8), scheduler))
    torch.testing.assert_close(*runs)


@pytest.mark.filterwarnings("error")
def test_adopting_in_a_warm_up_keeps_the_base_lr():
    def warming_up():
        optimizer = torch.optim.AdamW([torch.ones(2, requires_grad=True)], lr=0.01)
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
        return optimizer

    (adopted := optim.adopt(warming_up())).load_state_dict(warming_up().state_dict())
    assert adopted.param_groups[0]["decay_lr"] == 0.01
