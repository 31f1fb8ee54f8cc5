"""Checkpoints, and changes that others make to a scheduled field."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import assert_identical, param
from tests.schedules.runs import ORDERS, RULES, Run

pytestmark = pytest.mark.filterwarnings("error")

EVERYTHING = [
    {"wsd": {"t_warmup": 3, "t_decay": 90, "shape": "sqrt"}},
    {"linear_decay": {"field": "weight_decay"}},
    {"piecewise": {"field": "beta1", "at": [0, 20], "values": [0.5, 0.9]}},
    {"piecewise": {"only": "stem", "at": [0, 6], "factors": [0, 1], "shape": "step"}},
    {"plateau": {"patience": 2, "factor": 0.5, "cooldown": 1}},
]
SETUPS = {
    "fused": {"optimizer": {"adamw": {"weight_decay": 0.1}}},
    "unfused": {"optimizer": {"adamax": {"weight_decay": 0.1}}},
    "clipped": {"optimizer": {"adamax": {"weight_decay": 0.1}}, "clip": 1},
    "combined": {
        "optimizer": "adamw",
        "param_groups": {"rules": {**RULES["rules"], "middle": {"match": "2.*", "optimizer": "lion"}}},
    },
}


def observing(run, steps):
    for _ in range(steps):
        run.train(1).scheduler.observe(1.0)
    return run


@pytest.mark.parametrize("setup", SETUPS)
@settings(max_examples=6)
@given(st.sampled_from(ORDERS), st.integers(0, 11), st.sampled_from([None, "lr", "weight_decay"]))
def test_a_resumed_run_ends_on_the_same_bits(setup, order, stop, edited):
    def start():
        sizes = {"total_steps": 100, "resume": "checkpoint" if edited else None}  # an edit is a changed setting
        return Run(EVERYTHING, sizes=sizes, **{"param_groups": RULES, **SETUPS[setup]})

    whole = observing(start(), stop)
    if edited:
        whole.optimizer.param_groups[0][edited] *= 0.3
    resumed = start().load(whole.save(), order)
    assert_identical(*(observing(run, 12 - stop).model.state_dict() for run in (resumed, whole)))


def test_a_pickled_run_goes_on_by_itself():
    whole = observing(Run(EVERYTHING, param_groups=RULES, **SETUPS["fused"]), 5)
    copied = pickle.loads(pickle.dumps(whole))
    assert_identical(*(observing(run, 7).model.state_dict() for run in (copied, whole)))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("setup", ["fused", "unfused"])
def test_a_field_whose_schedule_is_gone_returns_to_its_base(setup, order):
    saved = Run({"linear_decay": {"field": "weight_decay"}}, **SETUPS[setup]).train(50).save()
    assert Run(**SETUPS[setup]).load(saved, order).values("weight_decay") == {"default": 0.1}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("unit", "size"), [("tok", "tokens_per_batch"), ("sp", "batch_size")])
def test_another_batch_size_goes_on_from_the_same_point(unit, size, order):
    def start(batch):
        return Run("linear_decay", sizes={size: batch}, max_duration=f"1000{unit}")

    run, seen = start(10), 0
    for steps, batch, following in ((50, 10, 20), (5, 20, 40), (1, 40, 25), (2, 25, 10)):
        saved, seen = run.train(steps).save(), seen + steps * batch
        assert dict(saved[2]["progress"])[{"tok": "tokens", "sp": "samples"}[unit]] == seen
        run = start(following).load(saved, order)
        assert run.lr == pytest.approx(0.1 * (1 - seen / 1000))
    assert run.scheduler.max_steps - run.scheduler.last_epoch == 31


def test_a_run_in_steps_keeps_its_step_under_another_batch_size():
    saved = Run("linear_decay", sizes={"batch_size": 8}, max_duration=100).train(10).save()
    assert Run("linear_decay", sizes={"batch_size": 16}, max_duration=100).load(saved).scheduler.last_epoch == 10


@pytest.mark.parametrize("order", ORDERS)
def test_a_cooldown_branches_from_a_checkpoint_by_overrides(order):
    def start(*overrides):
        return Run({"wsd": {"t_warmup": 5, "t_decay": "10%"}}, "adamw", overrides, {}, max_duration=1000)

    cooldown = ["--max_duration=30", "--scheduler.t_decay=10", "--scheduler.shape=sqrt"]
    branch = start(*cooldown).load(start().train(20).save(), order).train(10)
    assert branch.lr == 0
    assert_identical(branch.model.state_dict(), start(*cooldown).train(30).model.state_dict())


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("length", "lr"), [(200, "0.08536"), (40, "0:")])
def test_a_resume_that_moves_lr_warns_with_both_values(length, lr, order):
    saved = Run("cosine_decay").train(50).save()
    with pytest.warns(UserWarning, match=f"saved at lr 0.05, but step 50 has {lr}"):
        Run("cosine_decay", sizes={"total_steps": length}).load(saved, order)


def test_loading_the_optimizer_alone_warns():
    schedule = {"constant_with_warmup": {"t_warmup": 10}}
    run = Run(schedule)
    run.optimizer.load_state_dict(Run(schedule).train(20).save()[1])
    with pytest.warns(UserWarning, match=r"saved at lr 0\.1, but step 0 has 0: .* without the scheduler"):
        run.train(1)


def test_torchs_plateau_acts_after_our_warm_up():
    run, lrs = Run({"constant_with_warmup": {"t_warmup": 2}}).train(2), []
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(run.optimizer, factor=0.5, patience=0)
    for _ in range(4):
        lrs.append(run.lr)
        plateau.step(1.0)
        run.train(1)
    assert lrs == [0.1, 0.1, 0.05, 0.025]


@pytest.mark.parametrize("order", ORDERS)
def test_an_outside_change_is_kept_in_proportion_across_a_resume(order):
    sizes = {"total_steps": 100, "resume": "checkpoint"}
    run = Run("linear_decay").train(20)
    run.optimizer.param_groups[0]["lr"] /= 2
    assert Run("linear_decay", sizes=sizes).load(run.save(), order).train(30).lr == pytest.approx(0.025)
    assert run.train(30).lr == pytest.approx(0.025)


@pytest.mark.parametrize("order", ORDERS)
def test_a_group_without_a_schedule_keeps_its_lr_across_a_resume(order):
    def start():
        return Run({"linear_decay": {"only": "head"}}, param_groups=RULES)

    run = start().train(2)
    run.optimizer.param_groups[0]["lr"] = 0.03
    assert start().load(run.save(), order).train(1).lr == 0.03


def test_an_lr_finders_result_becomes_the_peak_of_a_warm_up():
    run = Run({"constant_with_warmup": {"t_warmup": 4}})
    run.optimizer.param_groups[0]["lr"] = 0.8
    assert [run.train(2).lr for _ in range(2)] == [0.4, 0.8]


def test_an_outside_change_that_values_replace_is_a_warning():
    run = Run({"piecewise": {"at": [0], "values": [0.5]}})
    run.optimizer.param_groups[0]["lr"] = 0.8
    with pytest.warns(UserWarning, match="lr was changed from outside"):
        assert run.train(1).lr == 0.5


def test_an_added_group_gets_each_factor_once():
    schedules = ["linear_decay", {"linear_decay": {"field": "weight_decay"}}]
    run = Run(schedules, {"sgd": {"lr": 0.1, "weight_decay": 0.2}}).train(50)
    run.optimizer.add_param_group({"params": [late := param([1.0], 1.0)], "lr": 1.0})
    run.train(1)
    assert late.item() == pytest.approx(1 - 0.5 * (1 + 0.1))
    assert run.train(9).scheduler.get_last_lr() == pytest.approx([0.04, 0.4])
