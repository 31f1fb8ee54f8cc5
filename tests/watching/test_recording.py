import math

import pytest
import torch

from optim_hparams import Recipe, optim
from tests.helpers import ROOT, assert_identical, mlp, param, set_grads, train

GROUPS = {"no_decay": ["bias"], "rules": {"head": {"match": "4.*", "lr_mult": 2}}}
MUON = {
    "rules": {
        "hidden": {"kind": "hidden_matrix", "optimizer": "muon"},
        "stem": {"match": "0.bias", "optimizer": "adamax"},
    }
}
RECIPES = {
    "fused": {"optimizer": {"adamw": {"lr": 0.1, "weight_decay": 0.5}}, "param_groups": GROUPS},
    "clipped": {"optimizer": {"sgd": {"lr": 0.1}}, "param_groups": GROUPS, "clip": 0.5},
    "adaptive clip": {"optimizer": {"sgd": {"lr": 0.1}}, "clip": {"type": "adaptive", "threshold": 0.1}},
    "with reductions": {"optimizer": {"lamb": {"lr": 0.1}}},
    "torch back end": {"optimizer": {"adamw": {"lr": 0.1}}, "kernel": {"backend": "torch"}},
    "unfused": {"optimizer": {"adamax": {"lr": 0.1}}, "param_groups": GROUPS},
    "unfused and clipped": {"optimizer": {"adamax": {"lr": 0.1}}, "clip": 0.5},
    "combined": {"optimizer": {"adamw": {"lr": 0.1}}, "param_groups": MUON, "clip": 0.5},
}


def norm(*tensors):
    return torch.cat([tensor.double().flatten() for tensor in tensors]).norm().item()


@pytest.mark.parametrize("key", RECIPES)
def test_a_record_has_the_norms_and_leaves_the_step_as_it_is(key):
    model, unwatched = mlp(), mlp()
    optimizer, other = (Recipe.load(RECIPES[key]).build(own)[0] for own in (model, unwatched))
    train(optimizer, model.parameters(), 2)
    set_grads(model.parameters(), 2)
    before = {name: (own.grad.clone(), own.detach().clone()) for name, own in model.named_parameters()}
    with optimizer.recording() as record:
        optimizer.step()
    tensors = {name: (*before[name], own.double() - before[name][1]) for name, own in model.named_parameters()}

    assert set(record) == set(tensors)
    for name, own in tensors.items():
        figures = record[name].grad_norm, record[name].weight_norm, record[name].update_norm
        assert figures == pytest.approx(tuple(map(norm, own)), rel=1e-5)
    expected = {"grad_norm": norm(*(own[0] for own in tensors.values())), "skipped_steps": 0}
    for group in optimizer.param_groups:
        grad, weight, update = (norm(*column) for column in zip(*map(tensors.get, group["param_names"])))
        figures = {"lr": group["lr"], "grad_norm": grad, "update_ratio": update / weight}
        expected |= {f"{kind}/{group['name']}": value for kind, value in figures.items()}
    assert record.flat() == pytest.approx(expected, rel=1e-5)
    assert {type(value) for value in record.flat().values()} == {float}

    train(optimizer, model.parameters(), range(3, 4))
    assert record.flat() == pytest.approx(expected, rel=1e-5)
    assert_identical(list(model.parameters()), train(other, unwatched.parameters(), 4))


def test_the_update_of_16_bit_weights_is_what_was_stored():
    weight = param([256.0, 1.0], 0.25, torch.bfloat16)  # the first is too coarse to move
    optimizer = optim.SGD([("weight", weight)], lr=1, rounding="nearest")
    with optimizer.recording() as record:
        optimizer.step()
    assert (weight.tolist(), record["weight"].update_norm) == ([256, 0.75], 0.25)


@pytest.mark.parametrize("cls", [optim.SGD, torch.optim.SGD])
def test_groups_and_parameters_without_names_are_numbered(cls):
    optimizer = cls([{"params": [param([3.0, 4.0], 1.0)]}, {"params": [param([1.0])]}], lr=0.5)
    with optim.recording(optimizer) as record:
        optimizer.step()
    assert dict(record) == {"<group 0>.0": pytest.approx((math.sqrt(2), 5, math.sqrt(0.5)))}
    assert [record.flat()[f"update_ratio/group_{n}"] for n in (0, 1)] == pytest.approx([math.sqrt(0.02), 0])


@pytest.mark.parametrize("key", ["clipped", "combined"])
def test_a_skipped_step_is_recorded_with_no_update(key):
    optimizer, _ = Recipe.load(RECIPES[key]).build(model := mlp())
    set_grads(model.parameters(), 0)
    model[0].bias.grad[0] = math.inf
    with pytest.warns(RuntimeWarning, match="skipped"), optimizer.recording() as record:
        optimizer.step()
    assert {own.update_norm for own in record.values()} == {0}
    assert record["2.weight"].weight_norm == pytest.approx(norm(model[2].weight))
    assert (record.flat()["skipped_steps"], record.flat()["grad_norm"]) == (1, math.inf)


def test_a_record_says_what_it_lacks():
    optimizer, _ = Recipe("sgd").build(model := mlp())
    with optimizer.recording() as record:
        with pytest.raises(RuntimeError, match=r"call step\(\) inside"):
            record.flat()
        train(optimizer, model.parameters(), 1)
    with pytest.raises(KeyError, match=r"nearest is '0\.weight'"):
        record["0.wieght"]


def test_group_names_are_readable_and_unique():
    rules = {"head": {"match": "4.*", "lr_mult": 2}, "default": {"match": "0.weight", "lr_mult": 3}}
    optimizer, _ = Recipe("adamw", {"no_decay": "bias", "rules": rules}).build(mlp())
    names = [group["name"] for group in optimizer.param_groups]
    assert sorted(names) == ["default", "default'", "head", "head+no_decay", "no_decay"]


def test_a_flat_recipe_has_dotted_keys_and_plain_scalars():
    flat = Recipe.load(ROOT / "yamls" / "gpt_pretraining.yaml").to_flat()
    expected = {
        "optimizer.adamw.betas.1": 0.95,
        "param_groups.rules.hidden.optimizer.muon.cautious_decay": True,
        "scheduler.0.wsd.shape": "sqrt",
        "scheduler.1.piecewise.only.0": "hidden",
        "clip.threshold": 1.0,
    }
    assert {key: flat[key] for key in expected} == expected
    assert {type(value) for value in flat.values()} == {bool, int, float, str}
