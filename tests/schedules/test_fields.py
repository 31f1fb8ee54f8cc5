"""Schedules of any field and of some groups, and the shapes that go with them."""

import math
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optim_hparams import ConfigError, Recipe, SchedulerHparams, register_scheduler, scheduler_registry
from optim_hparams.backends.cpu import jit
from optim_hparams.cli.schema import recipe_schema
from tests.helpers import ROOT, mlp, random_params, train
from tests.schedules.runs import RULES, Run

ADAMW = {"adamw": {"lr": 0.1, "weight_decay": 0.2}}


def piecewise(**fields):
    return {"piecewise": {"at": [0, 10], **fields}}


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"wsd": {"t_decay": 40, "shape": "sqrt"}}, {60: 1, 70: 0.5, 100: 0, 200: 0}),
        ({"wsd": {"t_decay": 30, "shape": "cosine", "alpha_f": 0.2}}, {0: 1, 80: 0.8, 85: 0.6, 100: 0.2}),
        (piecewise(at=[10, "20%", 40], factors=[1, 3, 2]), {0: 1, 15: 2, 20: 3, 30: 2.5, 99: 2}),
        (piecewise(at=[0, 30], factors=[0, 1], shape="cosine"), {10: 0.25, 15: 0.5, 30: 1}),
        (piecewise(factors=[0, 1], shape="step"), {0: 0, 9: 0, 10: 1}),
        (piecewise(at=[0, 10, 10, 20], factors=[0, 1, 4, 2]), {9: 0.9, 10: 4, 15: 3}),
        (piecewise(at=[10, 20], factors=[2, 4], t_warmup=10), {5: 1, 10: 2, 15: 3}),
        ({"linear_decay": {"t_hold": 10}}, {9: 1, 10: 0.9, 19: 0.9}),
    ],
)
def test_factors(schedule, expected):
    scheduler = Run(schedule).scheduler
    assert {step: scheduler.factor(step) for step in expected} == pytest.approx(expected)


@settings(max_examples=30)
@given(st.dictionaries(st.integers(0, 99), st.floats(0, 10), min_size=1, max_size=6))
def test_piecewise_interpolates_as_numpy_does(points):
    at, factors = map(list, zip(*sorted(points.items())))
    scheduler = Run(piecewise(at=at, factors=factors)).scheduler
    assert list(map(scheduler.factor, range(110))) == pytest.approx(np.interp(range(110), at, factors))


def test_a_factor_multiplies_each_chosen_groups_own_value():
    schedules = [{"linear_decay": {"field": "weight-decay"}}, piecewise(factors=[0, 1], only="head")]
    run = Run(schedules, ADAMW, param_groups=RULES).train(5)
    for name, decay in run.values("weight_decay").items():
        assert decay == pytest.approx(0 if "no_decay" in name else 0.19)
    assert set(run.values().values()) == {0.1}
    run.train(5)
    assert {name for name, lr in run.values().items() if lr == 0.2} == {"head", "head+no_decay"}


def test_values_leave_exemptions_and_multipliers_in_force():
    schedules = [piecewise(field="weight_decay", values=[0, 1]), piecewise(values=[1, 2]), "linear_decay"]
    run = Run(schedules, ADAMW, param_groups={**RULES, "lr_mult": 10}).train(5)
    assert [run.values("weight_decay")[name] for name in ("head", "head+no_decay")] == [0.5, 0]
    assert [run.values()[name] for name in ("default", "head")] == pytest.approx([14.25, 28.5])


@pytest.mark.parametrize("cls", [torch.optim.AdamW, torch.optim.NAdam])
def test_scheduled_betas_step_as_torchs_do_when_set_by_hand(cls):
    schedules = [piecewise(field="beta1", values=[0.5, 0.9]), piecewise(field="beta2", factors=[1, 0.5])]
    run = Run(schedules, {cls.__name__: {"lr": 0.1}}).train(12)
    theirs = cls((model := mlp()).parameters(), lr=0.1)
    for step in range(12):
        done = min(step / 10, 1)
        theirs.param_groups[0]["betas"] = (0.5 + 0.4 * done, 0.999 * (1 - done / 2))
        train(theirs, model.parameters(), range(step, step + 1))
    torch.testing.assert_close(run.model.state_dict(), model.state_dict())


def test_a_count_can_be_scheduled_in_whole_steps():
    groups = {"rules": {"hidden": {"kind": "hidden_matrix", "optimizer": "muon"}}}
    run = Run(piecewise(field="ns_steps", values=[5, 3], shape="step"), param_groups=groups).train(11)
    assert run.values("ns_steps") == {"default": None, "hidden": 3}
    with pytest.raises(ConfigError, match=r"ns_steps to 4\.8 at step 1"):
        Run(piecewise(field="ns_steps", values=[5, 3]), param_groups=groups)


def test_without_a_recipe_only_picks_groups_by_name():
    first, *rest = random_params()
    optimizer = torch.optim.SGD([{"params": [first], "name": "body"}, {"params": rest}], momentum=0.8)
    scheduler_registry["constant_with_warmup"](alpha=0.5, field="momentum", only=["body"]).initialize_object(optimizer)
    assert [group["momentum"] for group in optimizer.param_groups] == [0.4, 0.8]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (piecewise(field="beta1", values=[0.9, 1]), "takes beta1 to 1 at step 10"),
        ({"linear_decay": {"field": "beta2", "alpha_f": 2, "t_max": 50}}, "takes beta2 to 1.998 at step 50"),
        (piecewise(field="weight_decay", values=[0.1, -1]), "takes weight_decay to -1"),
        (piecewise(field="momentum", values=[0, 0.5]), "unknown field 'momentum'"),
        (piecewise(field="amsgrad", values=[0, 1]), "unknown field 'amsgrad'"),
        (piecewise(field="ema_decay", values=[0.9, 0.99]), "ema_decay is not set"),
        (piecewise(only=["haed"], factors=[0, 1]), "did you mean 'head'"),
        (piecewise(), "either `factors` or `values`"),
        (piecewise(factors=[1, 1], values=[1, 1]), "either `factors` or `values`"),
        (piecewise(factors=[1]), "each of the 2 times"),
        (piecewise(values=[1, -1]), "at least 0"),
        (piecewise(at=[10, 5], factors=[1, 2]), "in order"),
        ([piecewise(values=[1, 2]), piecewise(values=[1, 2], only="head")], "already gives `values`"),
        ({"wsd": {"t_decay": 5, "shape": "step"}}, "unknown shape"),
        ({"plateau": {"factor": 1}}, "below 1"),
    ],
)
@pytest.mark.parametrize("sizes", [{}, {"total_steps": 100}], ids=["endless", "100 steps"])
def test_a_schedule_that_cannot_work_fails_before_the_first_step(schedule, message, sizes):
    with pytest.raises(ConfigError, match=message):
        Run(schedule, ADAMW, sizes=sizes, param_groups=RULES)


@pytest.mark.parametrize("optimizer", ["sgd", "rprop"])
def test_the_error_names_the_files_line(optimizer, write):
    text = f"optimizer: {optimizer}\nscheduler:\n  - inv_sqrt\n  - piecewise: {{field: momentum, at: [0], values: [1]}}"
    with pytest.raises(ConfigError, match=r"run\.yaml:4.*momentum"):
        Recipe.load(write(text)).build(mlp())


@pytest.mark.parametrize("name", ["gpt_pretraining", "self_supervised_vision"])
def test_changing_values_neither_compile_nor_bind_again(name, bound, no_kernels_yet, monkeypatch):
    recipe = Recipe.load(ROOT / "yamls" / f"{name}.yaml", ["--max_duration=50"])
    optimizer, scheduler = recipe.build(model := mlp(), steps_per_epoch=5)
    sources, address_of = set(), jit.address_of
    monkeypatch.setattr(jit, "address_of", lambda source: sources.add(source) or address_of(source))
    train(optimizer, model.parameters(), 1, scheduler)
    first = set(sources)
    train(optimizer, model.parameters(), 50, scheduler)  # lr leaves 0, and the decay comes to it
    assert sources == first != set()
    assert len(bound) == len(list(model.parameters()))


def test_flags_reach_the_new_fields():
    flags = ["--scheduler.0.shape=cosine", "--scheduler.1.values=[0.5,0.7]", "--param_groups.lr_mult", "2"]
    flags += ["--scheduler.2.only", "hidden", "--scheduler.2.field", "momentum", "--max_duration=100"]
    optimizer, scheduler = Recipe.load(ROOT / "yamls" / "gpt_pretraining.yaml", flags).build(model := mlp())
    train(optimizer, model.parameters(), 80, scheduler)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([3e-3, 3e-3, 0.02])
    assert [optimizer.param_groups[2][key] for key in ("momentum", "weight_decay")] == pytest.approx([0.14, 0.2])


def test_a_decay_that_starts_inside_the_warm_up_is_a_warning():
    with pytest.warns(UserWarning, match=r"jumps to 0\.45"):
        Run({"wsd": {"t_warmup": 10, "t_decay": 200}})


def test_a_huge_time_saves_a_file_that_loads(tmp_path):
    recipe = Recipe.load({"optimizer": "sgd", "scheduler": {"inv_sqrt": {"t_warmup": 1e99}}})
    recipe.save(tmp_path / "run.yaml")
    assert Recipe.load(tmp_path / "run.yaml") == recipe


@settings(max_examples=40)
@given(
    st.fixed_dictionaries(
        {
            "mode": st.sampled_from(["min", "max"]),
            "factor": st.sampled_from([0.5, 0.8]),
            "patience": st.integers(0, 3),
            "threshold": st.sampled_from([0, 0.2]),
            "cooldown": st.integers(0, 2),
        }
    ),
    st.sampled_from([0, 0.3]),
    st.lists(st.integers(-3, 9) | st.just(math.nan), min_size=8, max_size=20),
)
def test_plateau_equals_torchs(fields, floor, metrics):
    run = Run({"plateau": {**fields, "alpha_f": floor}})
    optimizer = torch.optim.SGD(random_params(), lr=0.1)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **fields, min_lr=0.1 * floor, eps=0)
    for metric in metrics:
        run.scheduler.observe(metric), theirs.step(metric)
        assert run.lr == pytest.approx(optimizer.param_groups[0]["lr"])


def test_plateau_waits_for_the_end_of_its_warm_up():
    run, lrs = Run({"plateau": {"t_warmup": 4, "patience": 0, "factor": 0.5}}), []
    for _ in range(6):
        run.train(1).scheduler.observe(torch.tensor(1.0))
        lrs.append(run.lr)
    assert lrs == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.05, 0.025])


def test_a_metric_that_nothing_reads_is_refused():
    with pytest.raises(RuntimeError, match="no `plateau`"):
        Run("linear_decay").scheduler.observe(1.0)


@dataclass
class Halving(SchedulerHparams):
    every: str | int = "10%"

    def factor(self, step, run):
        return 0.5 ** ((step - run.warmup) // run.steps(self.every))


def test_a_registered_schedule_works_as_a_built_in_one(scratch_registry):
    register_scheduler("halving", Halving)
    run = Run({"halving": {"t_warmup": 4, "field": "weight_decay"}}, ADAMW, ["--scheduler.every", "3"])
    assert [run.train(steps).values("weight_decay")["default"] for steps in (2, 2, 6)] == [0.1, 0.2, 0.05]
    recipe = Recipe("sgd", scheduler="halving")
    assert Recipe.load(recipe.to_dict()) == recipe
    assert "every" in recipe_schema()["definitions"]["schedule"]["anyOf"][0]["properties"]["halving"]["properties"]


@pytest.mark.parametrize(
    ("name", "cls", "message"),
    [
        ("2nd", Halving, "a name is a letter"),
        ("mine", dict, "subclass"),
        ("mine", SchedulerHparams, "must define factor"),
    ],
)
def test_a_wrong_registration_is_refused(name, cls, message, scratch_registry):
    with pytest.raises((TypeError, ValueError), match=message):
        register_scheduler(name, cls)


def test_an_installed_package_adds_a_schedule(scratch_registry, write, tmp_path, monkeypatch):
    write("Name: halves\nVersion: 1\n", "halves-1.dist-info/METADATA")
    write(f"[optim_hparams.schedulers]\nhalves = {__name__}:Halving\n", "halves-1.dist-info/entry_points.txt")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    scheduler_registry._plugins = None  # as in a new process
    assert Run("halves").scheduler.factor(25) == 0.25


def with_rule(settings, schedule, optimizer=ADAMW, **groups):
    rules = {"first": {"match": "0.*", **settings}}
    recipe = Recipe(optimizer, {"rules": rules, **groups}, scheduler=schedule)
    optimizer, scheduler = recipe.build(mlp(), 20)
    return {group["name"]: group for group in optimizer.param_groups}, optimizer, scheduler


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("settings", "groups", "expected"),
    [
        ({"wd_mult": 0.1}, {}, 0.04),
        ({"lr_mult": 10}, {"apply_lr_mult_to_wd": False}, 0.04),
        ({"weight_decay": 0}, {}, 0),
        ({"optimizer": {"lion": {"weight_decay": 0}}}, {}, 0),
    ],
)
def test_values_for_the_decay_respect_a_rules_multiplier_and_its_zero(settings, groups, expected):
    found, *_ = with_rule(settings, piecewise(field="weight_decay", values=[0.4, 0.8]), **groups)
    assert (found["first"]["weight_decay"], found["default"]["weight_decay"]) == pytest.approx((expected, 0.4))


@pytest.mark.parametrize("settings", [{"lr": 0.5}, {"optimizer": {"sgd": {"lr": 0.5}}}])
def test_values_that_replace_a_rules_own_are_warned_of_unless_they_name_it(settings, recwarn):
    found, *_ = with_rule(settings, piecewise(values=[0.3, 0.1], only=["first"]))
    assert found["first"]["lr"] == 0.3 and not recwarn
    with pytest.warns(UserWarning, match="`values` replace the lr that the rule 'first' has set"):
        with_rule(settings, piecewise(values=[0.3, 0.1]))


def test_a_scheduled_average_can_be_paused_saved_and_turned_on_again():
    def run():
        return with_rule({"lr_mult": 1}, piecewise(field="ema_decay", factors=[1, 1]), {"adamw": {"ema_decay": 0.9}})

    (groups, optimizer, scheduler), (_, resumed, _scheduler) = run(), run()
    params = [param for group in groups.values() for param in group["params"]]
    for decay in (0.9, None, 0.5):
        groups["first"]["ema_decay"] = decay
        train(optimizer, params, 2, scheduler)
        resumed.load_state_dict(optimizer.state_dict())
        assert groups["first"]["ema_decay"] == decay
        assert ("weight_average" in optimizer.state[groups["first"]["params"][0]]) == (decay is not None)


def test_a_plans_group_that_is_added_later_keeps_its_rule_and_its_exemption():
    schedules = [piecewise(field="weight_decay", values=[0.4, 0.8]), piecewise(only=["first"], factors=[0.5, 0.5])]
    groups = {"no_decay": "bias", "rules": {"first": {"match": "[02].*", "wd_mult": 0.5}}}
    recipe, model = Recipe(ADAMW, groups, scheduler=schedules), mlp()
    model[0].requires_grad_(False)
    optimizer, scheduler = recipe.build(model, 20)
    for group in recipe.plan(model[:1].requires_grad_(True)).param_groups():
        optimizer.add_param_group(group)
    train(optimizer, model.parameters(), 1)
    assert [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups[-2:]] == [(0.05, 0.2), (0.05, 0)]
    assert scheduler.last_epoch == 0


def test_a_schedule_for_rprop_is_warned_of():
    with pytest.warns(UserWarning, match="Rprop reads its lr only at the first step"):
        Recipe("rprop", scheduler="cosine_decay").build(mlp(), 10)
