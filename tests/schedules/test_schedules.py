import contextlib
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optim_hparams import ConfigError, Recipe, optim, scheduler_registry
from optim_hparams.schedules.time import Clock
from tests.helpers import ON_ANY_SHAPE, make, mlp, param, random_params, through_disk, train

CLOCK = {"total_steps": 100, "steps_per_epoch": 10, "batch_size": 32, "tokens_per_batch": 1000}


def scheduler_for(schedule, **clock):
    return Recipe({"sgd": {"lr": 1}}, scheduler=schedule).build(mlp(), **(clock or CLOCK))[1]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"constant": {"alpha": 0.5, "t_max": 10, "t_warmup": 4}}, {0: 0, 2: 0.25, 9: 0.5, 10: 1}),
        ({"constant_with_warmup": {"alpha": 0.5, "t_warmup": 4}}, {2: 0.25, 500: 0.5}),
        ({"linear_decay": {"alpha_i": 2, "alpha_f": 1, "t_warmup": "2ep"}}, {10: 1, 20: 2, 60: 1.5, 200: 1}),
        ({"cosine_with_warmup": {"t_warmup": "20%", "alpha_warmup": 0.5}}, {0: 0.5, 10: 0.75, 60: 0.5, 100: 0}),
        ({"polynomial": {"alpha_f": 0.2}}, {50: 0.4, 100: 0.2}),
        ({"step": {"step_size": "3ep", "t_warmup": 10}}, {5: 0.5, 29: 1, 30: 0.1, 60: 0.01}),
        ({"multistep": {"milestones": [10, "0.5dur"], "gamma": 0.5}}, {9: 1, 10: 0.5, 50: 0.25}),
        ({"exponential": {"gamma": 0.25, "t_warmup": 10}}, {10: 1, 15: 0.5, 30: 0.0625}),
        ({"cosine_warmrestart": {"t_0": 10, "t_mult": 2}}, {5: 0.5, 10: 1, 20: 0.5, 30: 1, 50: 0.5}),
        ({"cosine_warmrestart": {"t_0": 10, "alpha_f": 0.5}}, {10**9 + 5: 0.75}),
        ({"inv_sqrt": {"t_warmup": 4}}, {2: 0.5, 4: 1, 16: 0.5}),
        ("inv_sqrt", {0: 1, 1: 1, 4: 0.5}),
        ({"wsd": {"t_decay": "20%", "alpha_f": 0.5}}, {80: 1, 90: 0.75, 150: 0.5}),
        (["linear_decay", {"multistep": {"milestones": 50}}], {49: 0.51, 50: 0.05}),
        (None, {0: 1, 999: 1}),
    ],
)
def test_factors(schedule, expected):
    scheduler = scheduler_for(schedule)
    assert {step: scheduler.factor(step) for step in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"cosine_decay": {"t_max": 30}}, lambda s, o: s.CosineAnnealingLR(o, 30)),
        ({"cosine_warmrestart": {"t_0": 4, "t_mult": 2}}, lambda s, o: s.CosineAnnealingWarmRestarts(o, 4, 2)),
        ({"polynomial": {"t_max": 20, "power": 0.9}}, lambda s, o: s.PolynomialLR(o, 20, 0.9)),
        ({"step": {"step_size": 7}}, lambda s, o: s.StepLR(o, 7)),
    ],
)
def test_equals_torchs_scheduler(ours, theirs):
    schedulers = scheduler_for(ours), theirs(torch.optim.lr_scheduler, torch.optim.SGD(random_params(), lr=1))
    for _ in range(30):
        assert schedulers[0].get_last_lr() == pytest.approx(schedulers[1].get_last_lr(), abs=1e-12)
        for scheduler in schedulers:
            scheduler.optimizer.step(), scheduler.step()


@pytest.mark.parametrize(
    ("time", "steps"),
    [
        (100, 100),
        ("100ba", 100),
        ("1.5ep", 15),
        ("4096sp", 128),
        ("1e6tok", 1000),
        ("0.29dur", 29),
        ("7%", 7),
        ("1_000 BA", 1000),
    ],
)
def test_times(time, steps):
    assert Clock(**CLOCK).steps(time) == steps


@pytest.mark.parametrize(
    ("time", "message"),
    [("1ep", "steps_per_epoch"), ("1sp", "batch_size"), ("1tok", "tokens_per_batch"), ("5%", "total_steps"),
     ("0.1", "needs a unit"), ("5epochs", "unknown time unit"), ("-1", "expected a time"), ("0,5ep", "comma"),
     ("010", "expected a time"), ("1:30", "expected a time"), (True, "expected a time")],
)  # fmt: skip
def test_a_time_that_cannot_be_converted_says_why(time, message):
    with pytest.raises(ConfigError, match=message):
        Clock().steps(time)


@given(st.text() | st.text("0123456789.e-+_% bapdurtoks", max_size=12) | st.floats() | st.integers())
def test_any_time_gives_steps_or_a_config_error(time):
    with contextlib.suppress(ConfigError):
        assert 0 <= Clock(**CLOCK).steps(time) < math.inf


@pytest.mark.parametrize("order", ["optimizer first", "scheduler first", "optimizer before the scheduler exists"])
def test_resuming_in_any_order(order):
    hparams = scheduler_registry["cosine_decay"](t_warmup=5, t_max=25)
    params = random_params()
    optimizer = optim.SGD(params, lr=1)
    scheduler = hparams.initialize_object(optimizer)
    train(optimizer, params, 10, scheduler)
    saved_optimizer, saved_scheduler = through_disk([optimizer.state_dict(), scheduler.state_dict()])

    optimizer = optim.SGD(params, lr=1)
    if "exists" in order:
        optimizer.load_state_dict(saved_optimizer)
    scheduler = hparams.initialize_object(optimizer)
    if order == "optimizer first":
        optimizer.load_state_dict(saved_optimizer)
    scheduler.load_state_dict(saved_scheduler)
    if order == "scheduler first":
        optimizer.load_state_dict(saved_optimizer)
    for expected in (0.8536, 0.7939, 0.7270):
        assert optimizer.param_groups[0]["lr"] == pytest.approx(expected, abs=1e-4)
        train(optimizer, params, 1, scheduler)


def test_each_group_ends_at_its_own_share_and_stays_there():
    params = random_params()
    optimizer = optim.AdamW([{"params": [tensor], "lr": lr} for tensor, lr in zip(params, (1e-3, 1e-5, 0))])
    scheduler = scheduler_registry["cosine_decay"](alpha_f=0.1, t_warmup=0).initialize_object(optimizer, total_steps=4)
    for _ in range(2):
        train(optimizer, params, 4, scheduler)
        assert scheduler.get_last_lr() == pytest.approx([1e-4, 1e-6, 0])


@pytest.mark.parametrize("lr", [1.0, torch.tensor(1.0)])
def test_a_group_added_later_follows_from_its_first_update(lr):
    optimizer = optim.SGD([param([0.0], 1.0)], lr=lr.clone() if torch.is_tensor(lr) else lr)
    scheduler = scheduler_registry["linear_decay"]().initialize_object(optimizer, total_steps=4)
    for expected in (-0.75, -0.5):
        optimizer.step(), scheduler.step()
        optimizer.add_param_group({"params": [late := param([0.0], 1.0)]})
        optimizer.step()
        assert late.item() == expected


def test_a_warm_up_longer_than_the_run_is_a_warning():
    with pytest.warns(UserWarning, match="longer than the run"):
        scheduler = scheduler_for({"cosine_decay": {"t_warmup": 100, "alpha_f": 0.1}}, total_steps=10)
    assert (scheduler.factor(5), scheduler.factor(100)) == (0.05, 0.1)


def test_the_clip_threshold_follows_its_schedule():
    model = torch.nn.PReLU(init=0)
    clip = {"type": "value", "threshold": 4, "scheduler": {"multistep": {"milestones": [1, 2], "gamma": 0.5}}}
    optimizer, scheduler = Recipe({"sgd": {"lr": 1}}, clip=clip).build(model)
    model.weight.grad = torch.tensor([9.0])
    for expected in (-4, -6, -7):
        optimizer.step(), scheduler.step()
        assert model.weight.item() == expected


@pytest.mark.parametrize("key", [key for key in ON_ANY_SHAPE if not key.startswith("adafactor")])  # no momentum
def test_one_cycle_drives_ours_as_it_drives_torchs(key):
    params = random_params()
    optimizers = make(key, params), torch.optim.SGD(random_params(), momentum=0.9)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6) for optimizer in optimizers]
    for optimizer, scheduler in zip(optimizers, schedulers):
        train(optimizer, optimizer.param_groups[0]["params"], 4, scheduler)
    ours, theirs = (optimizer.param_groups[0] for optimizer in optimizers)
    assert (ours["lr"], ours["betas"][0] if "betas" in ours else ours["momentum"]) == (theirs["lr"], theirs["momentum"])


def test_without_a_schedule_ours_leaves_lr_to_reduce_on_plateau():
    optimizer, ours = Recipe({"decoupled_sgdw": {"lr": 1}}).build(mlp())
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for loss in (1, 2):
        optimizer.step(), plateau.step(loss), ours.step()
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize(
    ("saved", "message"), [({"format_version": 4, "last_epoch": 3}, "version 4"), ({}, "last_epoch")]
)
def test_a_wrong_checkpoint_is_refused(saved, message):
    scheduler = scheduler_for("linear_decay")
    with pytest.raises(ValueError, match=message):
        scheduler.load_state_dict(saved)
    assert scheduler.last_epoch == 0


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)], ids=["optimizer first", "scheduler first"])
def test_a_run_resumed_without_its_schedule_takes_the_base_lr(order):
    ended = scheduler_for("cosine_decay", total_steps=3)
    for _ in range(3):
        ended.optimizer.step()
        ended.step()
    optimizer, scheduler = Recipe({"sgd": {"lr": 0.5}}).build(mlp())
    loads = [
        lambda: optimizer.load_state_dict(ended.optimizer.state_dict(), hparams="config"),
        lambda: scheduler.load_state_dict(ended.state_dict()),
    ]
    with pytest.warns(UserWarning, match="saved at lr 0, but step 3 has 0.5"):
        for load in loads[order]:
            load()
    assert optimizer.param_groups[0]["lr"] == 0.5
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize("total_steps", [None, 4])
def test_a_scheduler_that_accelerate_prepared_keeps_stepping(total_steps):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    scheduler = scheduler_for("inv_sqrt", total_steps=total_steps)
    optimizer, scheduler = accelerator.prepare(scheduler.optimizer, scheduler)
    for _ in range(16):
        optimizer.step()
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.25
