"""Other libraries' real optimizers, registered and clipped, against the same class used by hand."""

import copy
import importlib

import pytest
import torch
from torch import nn

from optim_hparams import Recipe, optim, register_optimizer
from tests.helpers import assert_identical, set_grads, snapshot, through_disk, train

CLASSES = [
    "bitsandbytes.optim.AdamW8bit",
    "torchao.optim.AdamW8bit",
    "schedulefree.AdamWScheduleFree",
    "prodigyopt.Prodigy",
]


def imported(path):
    module, _, name = path.rpartition(".")
    pytest.importorskip(module.partition(".")[0])
    return getattr(importlib.import_module(module), name)


def wide():
    """Large enough for both libraries to keep its weight's state in 8 bits."""
    torch.manual_seed(0)
    return nn.Linear(64, 64)


def started(optimizer):
    getattr(optimizer, "train", lambda: None)()
    return optimizer


def by_hand(cls, steps, **settings):
    model = wide()
    optimizer = started(cls(model.parameters(), **settings))
    for step in range(steps):
        set_grads(list(model.parameters()), step)
        nn.utils.clip_grad_value_(model.parameters(), 0.5)
        optimizer.step()
    return model, optimizer


def built(model, **settings):
    return started(Recipe({"theirs": settings}, clip={"type": "value", "threshold": 0.5}).build(model)[0])


@pytest.fixture(autouse=True)
def _uncompiled(scratch_registry):
    with torch.compiler.set_stance("force_eager"):  # torchao would call a C++ compiler
        yield


@pytest.mark.parametrize("path", CLASSES)
def test_a_clipped_one_resumes_from_its_own_checkpoint(path):
    register_optimizer("theirs", cls := imported(path))
    model = wide()
    first = built(model, lr=0.1)
    train(first, model.parameters(), 3)
    checkpoint, model = through_disk(first.state_dict()), copy.deepcopy(model)
    second = built(model, lr=0.1)
    second.load_state_dict(checkpoint)
    train(second, model.parameters(), range(3, 6))
    assert_identical(model.state_dict(), by_hand(cls, 6, lr=0.1)[0].state_dict())


@pytest.mark.parametrize("path", CLASSES)
def test_a_clipped_one_resumes_from_the_bare_classes_checkpoint(path):
    register_optimizer("theirs", cls := imported(path))
    model, bare = by_hand(cls, 3, lr=0.1)
    optimizer = built(model, lr=0.1)
    optimizer.load_state_dict(through_disk(bare.state_dict()))
    train(optimizer, model.parameters(), range(3, 6))
    assert_identical(model.state_dict(), by_hand(cls, 6, lr=0.1)[0].state_dict())


@pytest.mark.parametrize("path", CLASSES)
@pytest.mark.parametrize("resume", [None, "config"])
def test_a_scheduled_one_resumes_exactly(path, resume):
    register_optimizer("theirs", imported(path))
    recipe = Recipe({"theirs": {"lr": 0.1}}, {"no_decay": ["bias"]}, clip=1, scheduler="cosine_decay")
    whole = wide()
    optimizer, scheduler = recipe.build(whole, 6)
    train(started(optimizer), whole.parameters(), 3, scheduler)
    model, saved = copy.deepcopy(whole), through_disk([optimizer.state_dict(), scheduler.state_dict()])
    train(optimizer, whole.parameters(), range(3, 6), scheduler)
    optimizer, scheduler = recipe.build(model, 6, resume=resume)
    optimizer.load_state_dict(saved[0]), scheduler.load_state_dict(saved[1])
    train(started(optimizer), model.parameters(), range(3, 6), scheduler)
    assert_identical(model.state_dict(), whole.state_dict())


def test_an_edited_lr_wins_while_the_step_count_in_the_groups_loads():
    register_optimizer("theirs", imported("schedulefree.AdamWScheduleFree"))
    model, bare = by_hand(imported("schedulefree.AdamWScheduleFree"), 3, lr=0.1)
    optimizer = built(model, lr=0.5)
    optimizer.load_state_dict(bare.state_dict(), hparams="config")
    assert [optimizer.param_groups[0][key] for key in ("lr", "k")] == [0.5, 3]


def test_a_schedule_free_one_keeps_train_and_eval():
    register_optimizer("theirs", cls := imported("schedulefree.AdamWScheduleFree"))
    model = wide()
    optimizer = built(model)
    train(optimizer, model.parameters(), 4)
    expected, bare = by_hand(cls, 4)
    training = copy.deepcopy(model.weight)
    optimizer.eval(), bare.eval()
    assert not torch.equal(model.weight, training)
    assert_identical(model.state_dict(), expected.state_dict())


def test_a_default_that_is_infinite_or_nested_is_kept(tmp_path):
    class Nested(torch.optim.SGD):
        def __init__(self, params, lr=0.1, bounds=((0, 1), (2, 3)), extra={"a": [1]}):  # noqa: B006
            super().__init__(params, lr)
            self.given = bounds, extra

    register_optimizer("nested", Nested)
    assert Recipe("nested").build(wide())[0].given == (((0, 1), (2, 3)), {"a": [1]})
    register_optimizer("theirs", imported("prodigyopt.Prodigy"))
    for suffix in ("yaml", "json", "toml"):
        Recipe("theirs").save(tmp_path / f"run.{suffix}")
        assert Recipe.load(tmp_path / f"run.{suffix}").optimizer.growth_rate == float("inf")


def clipped_nadam(outputs, lr):
    model = nn.Linear(8, outputs)
    optimizer, _ = Recipe({"nadam": {"lr": lr}}, clip=1).build(model)
    train(optimizer, model.parameters(), 2)
    return optimizer


@pytest.mark.parametrize("fault", ["shape", "the class's own"])
def test_a_load_that_fails_changes_nothing(fault):
    optimizer = clipped_nadam(8, 0.1)
    checkpoint = through_disk(clipped_nadam(1 if fault == "shape" else 8, 0.5).state_dict())
    if fault != "shape":
        del checkpoint["state"][1]["step"]
    before = snapshot(optimizer)
    with pytest.raises((ValueError, KeyError), match="shape" if fault == "shape" else "step"):
        optimizer.load_state_dict(checkpoint, hparams="checkpoint")
    assert_identical(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize("kernel", [{"rounding": "kahan"}, {"state_dtype": "bf16"}])
def test_an_unfused_one_beside_a_fused_one_says_what_it_does_not_get(kernel):
    recipe = Recipe("adamw", {"rules": {"r": {"ndim": 1, "optimizer": "nadam"}}}, kernel=kernel)
    with pytest.warns(UserWarning, match=f"nadam is not fused.*{next(iter(kernel))}"):
        recipe.build(wide().bfloat16())


def test_set_clip_turns_clipping_on_and_off_for_a_bare_one():
    weight = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], lr=1)
    for clip, expected in [(1, [-0.6, -0.8]), (None, [-3.6, -4.8]), (optim.Clip("value", 1), [-4.6, -5.8])]:
        optim.set_clip(optimizer, clip)
        weight.grad = torch.tensor([3.0, 4.0])
        optimizer.step()
        assert weight.tolist() == pytest.approx(expected, rel=1e-5)
