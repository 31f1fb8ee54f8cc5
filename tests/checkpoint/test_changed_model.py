"""Resuming after the model or the recipe has changed."""

import copy

import pytest
import torch
from torch import nn

from optim_hparams import Recipe, optim
from tests.helpers import assert_identical, random_params, snapshot, train

ADAMW = {"optimizer": {"adamw": {"lr": 0.1}}, "scheduler": "linear_decay", "max_duration": 10}
MUON = {**ADAMW, "param_groups": {"rules": {"hidden": {"kind": "hidden_matrix", "optimizer": {"muon": {"lr": 0.02}}}}}}


def language_model(vocabulary=10, prefix="body"):
    parts = {"embed": nn.Embedding(vocabulary, 4), prefix: nn.Linear(4, 4), "head": nn.Linear(4, vocabulary)}
    return nn.ModuleDict(parts)


def trained(recipe=ADAMW):
    model = language_model()
    optimizer, scheduler = Recipe.load(recipe).build(model)
    train(optimizer, model.parameters(), 4, scheduler)
    return model, optimizer, scheduler


def states(model, optimizer):
    return {name: optimizer.state[weight] for name, weight in model.named_parameters() if weight in optimizer.state}


@pytest.mark.parametrize("key", ["adamw", "adafactor", "adamax"])
def test_a_grown_vocabulary_starts_afresh_and_the_rest_goes_on(key):
    recipe = {"optimizer": key, "clip": 1}
    old, source, _ = trained(recipe)
    optimizer, _ = Recipe.load(recipe).build(model := language_model(12))
    with pytest.raises(ValueError, match=r"'embed\.weight'.*strict=False"):
        optimizer.load_state_dict(source.state_dict())
    with pytest.warns(UserWarning, match=r"'embed\.weight'.*'head\.weight'.*'head\.bias'") as caught:
        optimizer.load_state_dict(source.state_dict(), strict=False)
    assert len(caught) == 1
    assert_identical(states(model, optimizer), {n: s for n, s in states(old, source).items() if n.startswith("body")})
    train(optimizer, model.parameters(), 1)
    assert [optimizer.state[model[name].weight]["step"] for name in model] == [1, 5, 1]


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_hidden_matrices_move_from_adamw_to_muon(scheduler_first):
    old, source, old_scheduler = trained()
    optimizer, scheduler = Recipe.load(MUON).build(model := language_model())
    with pytest.raises(ValueError, match=r"state of 'adam'.*'muon'"):
        optimizer.load_state_dict(source.state_dict())
    with pytest.warns(UserWarning, match=r"'body\.weight' will start fresh, since.*'muon'") as caught:
        for part in (scheduler, optimizer)[:: 1 if scheduler_first else -1]:
            arguments = {} if part is scheduler else {"strict": False}
            part.load_state_dict((old_scheduler if part is scheduler else source).state_dict(), **arguments)
    assert len(caught) == 1
    assert_identical(states(model, optimizer), {n: s for n, s in states(old, source).items() if n != "body.weight"})
    assert scheduler.get_last_lr() == pytest.approx([0.06, 0.012])


def test_damage_is_refused_even_where_a_misfit_is_not():
    _, optimizer, _ = trained()
    saved = copy.deepcopy(optimizer.state_dict())
    del saved["state"][0]["exp_avg"]
    with pytest.raises(ValueError, match="lacks exp_avg"):
        optimizer.load_state_dict(saved, strict=False)


def test_rename_follows_a_new_prefix():
    old, source, _ = trained()
    optimizer, _ = Recipe.load(ADAMW).build(model := language_model(prefix="trunk"))
    optimizer.load_state_dict(source.state_dict(), rename=lambda name: name.replace("body.", "trunk."))
    assert_identical(list(states(model, optimizer).values()), list(states(old, source).values()))
    assert "trunk.weight" in optimizer.param_groups[0]["param_names"]


@pytest.mark.parametrize(
    ("rename", "has_names", "message"),
    [
        (lambda name: "same", True, "several parameters the name 'same'"),
        ({"body.weight": "trunk.weight"}.get, True, r"gave none for 'embed\.weight'"),
        (str.upper, True, "no parameter's name"),
        (str, False, "optimizer lacks `param_names`"),
    ],
)
def test_a_rename_that_cannot_work_is_refused(rename, has_names, message):
    model, source, _ = trained()
    optimizer = optim.AdamW(model.named_parameters() if has_names else model.parameters())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(source.state_dict(), rename=rename)
    assert not optimizer.state


@pytest.mark.parametrize(("saved_sizes", "sizes"), [((3, 0), (3,)), ((3,), (0, 3)), ((0, 1, 2), (1, 0, 2, 0))])
def test_groups_without_parameters_do_not_stand_in_the_way(saved_sizes, sizes):
    def grouped(params, sizes):
        return [{"params": [params.pop(0) for _ in range(size)]} for size in sizes]

    theirs, ours = random_params(), random_params()
    train(source := torch.optim.AdamW(grouped(list(theirs), saved_sizes)), theirs, 2)
    optimizer = optim.AdamW(grouped(list(ours), sizes))
    optimizer.load_state_dict(source.state_dict())
    assert_identical(snapshot(optimizer)[1], snapshot(source)[1])


def test_a_grown_matrix_keeps_the_split_that_fits_it():
    def stepped(rows):
        weight = torch.zeros(3 * rows, 4)
        weight.grad = torch.ones_like(weight)
        optimizer = optim.Muon([("qkv", weight)], split=[rows] * 3)
        optimizer.step()
        return optimizer

    grown = stepped(6)
    with pytest.warns(UserWarning, match="will start fresh"):
        grown.load_state_dict(stepped(4).state_dict(), strict=False)
    grown.step()
    assert list(grown.param_groups[0]["split"]) == [6, 6, 6]


def test_a_scheduler_can_be_built_after_a_load_with_an_empty_group():
    saved, resumed = (optim.SGD([{"params": []}, {"params": [torch.zeros(1)]}], lr=0.1) for _ in range(2))
    torch.optim.lr_scheduler.StepLR(saved, 10)
    resumed.load_state_dict(saved.state_dict())
    assert torch.optim.lr_scheduler.StepLR(resumed, 10, last_epoch=0).get_last_lr() == [0.1, 0.1]
