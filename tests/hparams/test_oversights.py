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
