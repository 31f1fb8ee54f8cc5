"""A refused `param_groups` section says what to write, and that works."""

import pytest
from torch import nn

from optim_hparams import ConfigError, Recipe


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))


def plan(groups, model=None):
    return Recipe.load({"optimizer": {"adamw": {"lr": 1}}, "param_groups": groups}).plan(model or mlp())


def test_a_model_without_a_list_of_blocks_is_offered_its_parts():
    with pytest.raises(ConfigError, match=r'among its parts 0, 2, 4\. .* write "\*"'):
        plan({"layer_decay": {"rate": 0.5}})


@pytest.mark.parametrize("layers", ["*", "", ["0", "2", "4"]])
def test_each_layer_with_parameters_counts_once(layers):
    planned = plan({"layer_decay": {"rate": 0.5, "layers": layers}})
    assert [planned[f"{layer}.weight"].lr for layer in (0, 2, 4)] == [0.125, 0.25, 0.5]


def test_a_rule_that_gives_muon_a_bias_is_named():
    with pytest.raises(ConfigError, match=r"rules\.early: muon cannot take '0\.bias'.*kind: hidden_matrix"):
        plan({"rules": {"early": {"match": "0.*", "optimizer": "muon"}}})
    planned = plan({"rules": {"early": {"match": "0.*", "kind": "hidden_matrix", "optimizer": "muon"}}})
    assert "rule early" in planned["0.weight"].why
    assert "rule early" not in planned["0.bias"].why


def test_a_glob_for_a_part_that_the_model_lacks_lists_the_parts():
    model = nn.ModuleDict({"backbone": mlp(), "fc": nn.Linear(2, 2)})
    with pytest.raises(ConfigError, match=r"The model's parts: backbone, fc$"):
        plan({"rules": {"boost": {"match": "head.*", "lr_mult": 2}}}, model)


def test_a_name_in_no_decay_is_pointed_to_a_rule():
    with pytest.raises(ConfigError, match="a rule with `match` and `weight_decay: 0`"):
        plan({"no_decay": ["4.weight"]})
    assert plan({"rules": {"last": {"match": "4.weight", "weight_decay": 0}}})["4.weight"].weight_decay == 0
