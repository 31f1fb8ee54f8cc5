"""Reading a `search` section, and the recipes that it gives."""

import math
import re
import warnings

import jsonschema
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from optim_hparams import ConfigError, Recipe, register_optimizer
from optim_hparams.cli import main
from optim_hparams.cli.schema import recipe_schema
from optim_hparams.tuning.runs import _choices_due
from optim_hparams.tuning.search import read_search
from optim_hparams.tuning.section import SearchRange
from tests.helpers import FUSED, ROOT, mlp

DESIGNED = """
optimizer: adamw
scheduler: {cosine_decay: {t_warmup: 5%}}
search:
  optimizers: [adamw, lion, muon, sgd]
  space:
    lr: auto
    weight_decay: auto
    beta2: [0.95, 0.999]
    scheduler.t_warmup: {range: [0%, 10%]}
    clip: {log_range: [0.1, 10]}
  trials: 12
  seeds: 3
"""


def candidates(source, **search):
    return {candidate.name: candidate for candidate in read_search(source, changes=search).candidates}


def test_a_recipe_passes_over_it_and_the_schema_knows_it(write):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Recipe.load(write(DESIGNED)) == Recipe("adamw", scheduler={"cosine_decay": {"t_warmup": "5%"}})
    jsonschema.validate(data := yaml.safe_load(DESIGNED), recipe_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**data, "search": {"trails": 3}}, recipe_schema())


def test_each_setting_reaches_the_recipe_of_each_optimizer_that_has_it(write):
    found = candidates(write(DESIGNED))
    assert {name: "beta2" in each.space for name, each in found.items()} == {
        "adamw": True, "lion": True, "muon": False, "sgd": False,
    }  # fmt: skip
    recipe = found["lion"].recipe({"lr": 1e-3, "shrink": 1e-4, "beta2": "0.95", "scheduler.t_warmup": "7%", "clip": 2})
    lion = {"lion": {"lr": 1e-3, "weight_decay": 0.1, "betas": [0.9, 0.95]}}
    assert recipe == Recipe(lion, clip=2, scheduler={"cosine_decay": {"t_warmup": "7%"}})
    assert found["sgd"].recipe({}).optimizer.momentum == 0.9


def test_toml_nests_a_dotted_key(write):
    text = 'optimizer = "adamw"\nscheduler = "linear_decay"\n[search.space]\nscheduler.t_warmup = {range = [0, 20]}\n'
    assert candidates(write(text, "run.toml"))["adamw"].space == {
        "scheduler.t_warmup": SearchRange(0, 20, False, "", True)
    }


@pytest.mark.parametrize("key", ["adamw", "decoupled_adamw", "lion", "decoupled_lionw", "sgd", "decoupled_sgdw"])
def test_a_shrink_means_the_same_in_all_three_styles(key):
    """With no gradient, the weights fall by that share at each step, once the momentum has built up."""
    recipe = candidates({}, optimizers=[key], space={"lr": "auto", "weight_decay": "auto"})[key]
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    optimizer, _ = recipe.recipe({"lr": 0.02, "shrink": 1e-4}).build(model)
    model.weight.grad = torch.zeros_like(model.weight)
    for _ in range(100):
        before = model.weight.item()
        optimizer.step()
    assert 1 - model.weight.item() / before == pytest.approx(1e-4, rel=0.01)


@pytest.mark.parametrize("key", FUSED)
def test_every_built_in_optimizer_has_ranges_that_build(key):
    candidate = candidates({}, optimizers=[key], space={"lr": "auto", "weight_decay": "auto"})[key]
    assert list(candidate.space) == ["lr", "shrink"][key == "prodigy" :]
    for end in (0, 1):
        recipe = candidate.recipe({name: values[end] for name, values in candidate.space.items()})
        assert recipe.build(mlp(), 10)[0].param_groups
    assert key != "prodigy" or recipe.optimizer.lr == 1


def test_a_registered_class_is_searched_around_its_default(scratch_registry):
    class Mine(torch.optim.SGD):
        def __init__(self, params, lr: float = 0.5):
            super().__init__(params, lr)

    register_optimizer("mine", Mine)
    assert candidates({"optimizer": "mine"})["mine"].space == {"lr": SearchRange(0.05, 5, True)}


def test_lr_scales_all_optimizers_of_a_recipe_and_muon_has_adamw_beside_it():
    def lrs(recipe):
        plan = recipe.plan(mlp())
        return plan["2.weight"].lr, plan["2.bias"].lr

    assert lrs(candidates(ROOT / "yamls/muon.yaml")["adamw+muon"].recipe({"lr": 0.03})) == (0.2, 0.03)
    for source in (ROOT / "yamls/muon.yaml", {"optimizer": "lion"}):
        found = candidates(source, optimizers=["muon", "adamw"])
        assert lrs(found["muon"].recipe({"lr": 0.2})) == (0.2, 0.03)
        assert lrs(found["adamw"].recipe({"lr": 0.2})) == (0.2, 0.2)


def test_a_decay_that_is_not_searched_keeps_its_shrink():
    found = candidates(
        {"optimizer": {"adamw": {"lr": 1e-3, "weight_decay": 0.1}}}, optimizers="adamw, lion, decoupled_adamw"
    )
    decays = [candidate.recipe({"lr": 1e-4}).optimizer.weight_decay for candidate in found.values()]
    assert decays == [1.0, 1.0, 1e-4]
    for search in ({}, {"optimizers": ["adamw"]}):
        alone = candidates({"optimizer": {"adamw": {"lr": 1e-3, "weight_decay": 0.1}}}, **search)["adamw"]
        assert alone.recipe({"lr": 1e-4}).optimizer.weight_decay == 0.1


def optimizers_of(candidate):
    return {name: planned.optimizer for name, planned in candidate.recipe({}).plan(mlp()).items()}


@pytest.mark.parametrize("source", [{"optimizer": "muon"}, ROOT / "yamls/muon.yaml"])
def test_muon_has_no_part_in_the_other_optimizers_runs(source):
    for name, candidate in candidates(source, optimizers=["adamw", "lion"]).items():
        assert set(optimizers_of(candidate).values()) == {name}


def test_an_optimizer_that_a_rule_names_becomes_the_main_one_too():
    rules = {"first": {"match": "0.*", "optimizer": {"sgd": {"lr": 0.1}}}}
    found = candidates({"optimizer": "adamw", "param_groups": {"rules": rules}}, optimizers=["adamw", "sgd"])
    for name, candidate in found.items():
        assert (optimizers_of(candidate)["0.weight"], optimizers_of(candidate)["2.weight"]) == ("sgd", name)


@pytest.mark.parametrize(("key", "multiplier"), [("lr", "lr_mult"), ("weight_decay", "wd_mult")])
def test_a_rules_own_value_is_refused_for_another_optimizer_and_a_multiplier_serves(key, multiplier):
    def source(**settings):
        return {"optimizer": "adamw", "param_groups": {"rules": {"first": {"match": "0.*", **settings}}}}

    with pytest.raises(ConfigError, match=f"rule 'first' suits adamw, and would not suit lion.*`{multiplier}`"):
        candidates(source(**{key: 0.1}), optimizers=["adamw", "lion"])
    plan = candidates(source(**{multiplier: 10}), optimizers=["adamw", "lion"])["lion"].recipe({}).plan(mlp())
    assert getattr(plan["0.weight"], key) == pytest.approx(10 * getattr(plan["2.weight"], key))


def test_a_fixed_field_is_not_searched():
    optimizers = ["adamw", {"sgd": {"lr": 0.05}}, {"lion": {"weight_decay": 0, "betas": [0.8, 0.9]}}]
    found = candidates({}, optimizers=optimizers, space={"lr": "auto", "weight_decay": "auto", "beta2": [0.95, 0.99]})
    assert [list(each.space) for each in found.values()] == [["lr", "shrink", "beta2"], ["shrink"], ["lr"]]
    assert found["sgd"].recipe({"shrink": 1e-4}).optimizer.lr == 0.05
    assert found["lion"].recipe({"lr": 1e-3}).optimizer.weight_decay == 0


@pytest.mark.parametrize("source", [{"optimizer": "adamw"}, {"optimizer": "muon"}, ROOT / "yamls/muon.yaml"])
def test_a_decay_for_muon_reaches_the_adamw_beside_it(source):
    candidate = candidates(source, optimizers=["muon"], space={"weight_decay": [0, 0.3]})["muon"]
    plan = candidate.recipe({"weight_decay": 0.3}).plan(mlp())
    assert {(plan[name].optimizer, plan[name].weight_decay) for name in plan if "weight" in name} >= {
        ("muon", 0.3),
        ("adamw", 0.3),
    }


@pytest.mark.parametrize("key", ["base", "optimizer.adamw.lr"])
def test_a_key_that_would_miss_a_rival_is_refused(key):
    source = {"base": 1e-3, "optimizer": {"adamw": {"lr": "${base}"}}}
    with pytest.raises(ConfigError, match="with lion, it reaches only the optimizer that this one replaces"):
        candidates(source, optimizers=["adamw", "lion"], space={key: [1e-4, 1e-2]})


def test_an_override_that_the_search_replaces_is_warned_of():
    with pytest.warns(UserWarning, match="the search replaces the lr that you gave"):
        read_search({"optimizer": "adamw"}, ["--lr", "0.005"])


def test_a_key_of_the_file_that_a_reference_reads():
    source = {"base": 1, "optimizer": {"adamw": {"lr": "${base / 100}"}}}
    assert candidates(source, space={"base": [1, 2]})["adamw"].recipe({"base": 2}).optimizer.lr == 0.02


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("trails: 3", "did you mean 'trials'"),
        ("trials: 0", "from 1 to 10,000"),
        ("optimizers: [adamw, loin]", "did you mean 'lion'"),
        ("optimizers: [adamw, AdamW]", "listed twice"),
        ("optimizers: []", "the list is empty"),
        ("space: {learning_rat: auto}", "unknown field of adamw"),
        ("space: {momentum: [0.5, 0.9]}", "unknown field of adamw"),
        ("space: {eps: auto}", "only lr and weight_decay"),
        ("space: {lr: 0.1}", "write auto, a list"),
        ("space: {lr: {logrange: [0, 1]}}", "above 0"),
        ("space: {lr: {range: [1, 0.1]}}", "below the high end"),
        ("space: {lr: {ranges: [1, 2]}}", "did you mean 'range'"),
        ("space: {lr: [0.1, -1]}", "with adamw, "),
        ("space: {beta2: {range: [0.9, 1.5]}}", "with adamw, "),
        ("space: {scheduler.t_warmup: {range: [1ep, 10%]}}", "the same unit"),
        ("space: {scheduler.t_warmup: [1, 2]}", "there is no scheduler"),
        ("{optimizers: [{sgd: {lr: 1}}], space: {lr: auto}}", "fixes it for every optimizer"),
        ("space: {optimizer: [sgd]}", "under `optimizers`"),
    ],
)
def test_a_mistake_is_refused_with_its_line(section, message, write):
    with pytest.raises(ConfigError, match=f"run.yaml:3: search.*{message}"):
        read_search(write(f"optimizer: adamw\nsearch:\n  {section}\n"))


@settings(max_examples=50)
@given(st.floats(1e-9, 1e3), st.floats(1.0001, 1e4), st.floats(0, 1), st.booleans())
def test_a_rounded_value_stays_in_its_range_and_near_its_place(low, ratio, share, is_log):
    values = SearchRange(low, low * ratio, is_log)
    exact = low * ratio**share if is_log else low * (1 + share * (ratio - 1))
    assert low <= values.written(exact) <= low * ratio
    assert math.isclose(values.share(values.written(exact)), share, abs_tol=0.03)


def test_a_misspelt_section_is_not_taken_for_the_default_search():
    with pytest.raises(ConfigError, match="serach: did you mean 'search'"):
        read_search({"optimizer": "adamw", "serach": {"trials": 3}})


@pytest.mark.parametrize("key", ["adamw", "muon"])
def test_the_template_builds_and_its_search_section_reads(key, capsys):
    assert main(["template", key]) == 0
    text = capsys.readouterr().out
    assert Recipe.load(yaml.safe_load(text)).plan(mlp())["2.weight"].optimizer == key
    section = re.search(r"^# search:\n(#   .*\n)+", text, re.MULTILINE)[0].replace("# ", "")
    assert list(candidates(yaml.safe_load(text + section))) == ["adamw", "lion", "muon", "sgd"]


def with_muon_rule(**sections):
    rule = {"kind": "hidden_matrix", "optimizer": {"muon": {"lr": 0.02, "weight_decay": 0}}}
    return {"optimizer": {"adamw": {"weight_decay": 0.1}}, "param_groups": {"rules": {"hidden": rule}}, **sections}


def test_a_rule_for_muon_keeps_its_own_decay():
    plan = candidates(with_muon_rule(), optimizers=["muon", "adamw"])["muon"].recipe({"lr": 0.04}).plan(mlp())
    assert (plan["2.weight"].weight_decay, plan["2.bias"].weight_decay) == (0, 0.05)


def test_a_schedule_that_names_muons_rule_reaches_the_same_parameters_without_muon():
    source = with_muon_rule(scheduler={"piecewise": {"only": ["hidden"], "at": [0], "factors": [0.5]}})
    optimizer, _ = candidates(source, optimizers=["muon", "adamw"])["adamw"].recipe({"lr": 1.0}).build(mlp(), 10)
    assert [(group["rule"], group["lr"]) for group in optimizer.param_groups] == [("adam", 1), ("adam", 0.5)]


@pytest.mark.parametrize("own", ["adamw", "muon"])
def test_a_fixed_lr_for_muon_moves_the_adamw_beside_it(own):
    plan = candidates({"optimizer": own}, optimizers=[{"muon": {"lr": 0.1}}])["muon"].recipe({}).plan(mlp())
    assert (plan["2.weight"].lr, plan["2.bias"].lr) == (0.1, 0.015)


def test_one_fixed_beta_leaves_the_other_to_the_search():
    optimizers = [{"adamw": {"beta2": 0.95}}, {"lion": {"beta2": 0.95}}, "radam"]
    found = candidates({}, optimizers=optimizers, space={"beta1": [0.8], "beta2": [0.99]})
    recipes = (each.recipe({key: values[0] for key, values in each.space.items()}) for each in found.values())
    assert [list(recipe.optimizer.betas) for recipe in recipes] == [[0.8, 0.95], [0.8, 0.95], [0.8, 0.99]]


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_the_first_runs_have_every_choice_and_all_runs_every_combination(lengths):
    space = {str(key): list(range(length)) for key, length in enumerate(lengths)}
    runs = [_choices_due(space, slot) for slot in range(math.prod(lengths))]
    assert {key: sorted({run[key] for run in runs[: max(lengths)]}) for key in space} == space
    assert len({tuple(run.values()) for run in runs}) == len(runs)
