"""Where only the user knows what was meant, one warning names the cause and a fix that works."""

import pytest
import torch

from optim_hparams import ConfigError, Recipe
from optim_hparams.trainer import digits
from tests.helpers import ROOT, mlp, train


@pytest.mark.parametrize("key", ["adamw", "adamax"])
def test_a_layer_that_is_unfrozen_later_is_named_once(key):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer, _ = Recipe(key).build(model)
    train(optimizer, model[1:].parameters(), 10)
    model[0].requires_grad_(True)
    with pytest.warns(UserWarning, match=r"'0.weight', '0.bias' were frozen.*add_param_group") as caught:
        train(optimizer, model.parameters(), 3)
    assert len(caught) == 1
    optimizer.add_param_group({"params": list(model[0].named_parameters())})
    train(optimizer, model.parameters(), 1)
    assert not torch.equal(model[0].weight, mlp()[0].weight)


@pytest.mark.filterwarnings("error")
def test_a_layer_that_is_unfrozen_and_added_draws_no_warning():
    model = mlp()
    optimizer, _ = Recipe("adamw", {"rules": {"first": {"match": "0.*", "freeze": True}}}).build(model)
    optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters()})
    train(optimizer, model.parameters(), 2)
    assert len(optimizer.state) == 8


@pytest.mark.parametrize("overrides", [["--lr", "1e-3"], ["optimizer.lr=1e-3"], {"lr": 1e-3}])
def test_an_lr_that_reaches_few_parameters_is_warned_of(overrides):
    pytest.importorskip("sklearn")
    model = digits.mlp().model
    with pytest.warns(UserWarning, match=r"lr reaches only 4% of the parameters.*param_groups\.lr_mult"):
        Recipe.load(ROOT / "yamls/muon.yaml", overrides).plan(model)
    for file, quiet in ("muon", ["param_groups.lr_mult=2"]), ("adamw", overrides):
        Recipe.load(ROOT / f"yamls/{file}.yaml", quiet).plan(model)


@pytest.mark.parametrize("max_lr", [0.1, [0.1, 0.01]])
def test_one_max_lr_for_groups_with_multipliers_is_warned_of(max_lr, recwarn):
    optimizer, _ = Recipe("adamw", {"bias_lr_mult": 0.1}).build(model := mlp())
    train(optimizer, model.parameters(), 3, torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr, 10))
    assert ["one max_lr" in str(warning.message) for warning in recwarn] == [True] * (max_lr == 0.1)


def test_a_scheduler_that_is_never_stepped_is_warned_of():
    optimizer, scheduler = Recipe("sgd", scheduler={"constant_with_warmup": {"t_warmup": 5}}).build(model := mlp())
    with pytest.warns(UserWarning, match=r"Call scheduler\.step\(\)"):
        train(optimizer, model.parameters(), 200)
    assert scheduler.main_lr == 0


def test_split_needs_across():
    recipe = Recipe("sgd", clip={"split": ["4.*"]})
    with pytest.raises(ConfigError, match=r"clip\.split: it needs `across`"):
        recipe.build(mlp())
    assert recipe.build(mlp(), across="world")[0].clip.split == ("4.weight", "4.bias")
    with pytest.raises(ConfigError, match="did you mean 'world'"):
        Recipe("sgd", clip={"across": "wrold"})


def test_another_librarys_own_object_warns_once_if_its_weights_get_16_bits_later():
    optimizer, _ = Recipe("nadam").build(model := mlp())
    with pytest.warns(UserWarning, match="NAdam was built before it had 16-bit weights") as caught:
        train(optimizer, model.bfloat16().parameters(), 2)
    assert len(caught) == 1


def muon_with_frozen(*layers):
    recipe, model = Recipe.load(ROOT / "yamls/muon.yaml", "--scheduler null"), mlp()
    for layer in layers:
        model[layer].requires_grad_(False)
    optimizer, _ = recipe.build(model, steps_per_epoch=1)
    (group,) = (group for group in recipe.plan(model.requires_grad_(True)).param_groups() if "planned_for" in group)
    return recipe, model, optimizer, {**group, "params": [model[2].weight], "param_names": ["2.weight"]}


def test_a_plans_group_that_is_added_later_goes_to_the_optimizer_that_it_was_planned_for():
    _, model, optimizer, group = muon_with_frozen(2)
    optimizer.add_param_group(group)
    train(optimizer, [model[2].weight], 1)
    assert optimizer.param_groups[-1]["rule"] == "muon" and "momentum_buffer" in optimizer.state[model[2].weight]


@pytest.mark.filterwarnings("ignore:muon has no parameter", "ignore:the checkpoint has no state")
def test_without_that_optimizer_it_is_refused_and_building_again_serves():
    recipe, model, optimizer, group = muon_with_frozen(0, 2, 4)
    with pytest.raises(ValueError, match=r"was planned for muon.*Build the recipe again"):
        optimizer.add_param_group(group)
    train(optimizer, model[1].parameters(), 2)
    (rebuilt := recipe.build(model, steps_per_epoch=1)[0]).load_state_dict(optimizer.state_dict())
    train(rebuilt, model.parameters(), 1)
    assert "momentum_buffer" in rebuilt.state[model[2].weight] and rebuilt.state[model[1].weight]["step"] == 3
