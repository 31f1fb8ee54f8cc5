"""A loop that drives its scheduler wrongly is told so, and one that does it rightly is left in peace."""

import warnings

import pytest
import torch
from torch import nn

from optim_hparams import Recipe

pytestmark = pytest.mark.filterwarnings("error")


def build(schedule, length=None, **sizes):
    model = nn.Linear(2, 2)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    return Recipe.load({"optimizer": "sgd", "scheduler": schedule, "max_duration": length}).build(model, **sizes)


def warnings_of_loop(optimizer, scheduler, updates, step_every=1, observe_every=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for update in range(1, updates + 1):
            optimizer.step()
            if update % step_every == 0:
                scheduler.step()
            if observe_every and update % observe_every == 0:
                scheduler.observe(1 / update)
    return [str(warning.message) for warning in caught]


def test_stepping_once_an_epoch_warns_once():
    (message,) = warnings_of_loop(*build("cosine_decay", "5ep", steps_per_epoch=90), 450, step_every=90)
    assert "200 steps, and the scheduler only 2" in message


@pytest.mark.parametrize("step_every", [1, 4])
def test_a_few_updates_a_step_do_not_warn(step_every):
    assert warnings_of_loop(*build("cosine_decay", 240 // step_every), 240, step_every) == []


def test_training_on_at_an_lr_of_zero_warns_once():
    (message,) = warnings_of_loop(*build("cosine_decay", 10), 20)
    assert "ended at step 10 with an lr of 0" in message


def test_training_on_at_a_final_lr_does_not_warn():
    assert warnings_of_loop(*build({"cosine_decay": {"alpha_f": 0.1}}, 10), 20) == []


def test_a_plateau_without_a_metric_warns_once():
    (message,) = warnings_of_loop(*build("plateau", 20), 20)
    assert "scheduler.observe" in message


@pytest.mark.parametrize("warmup", [0, 9, 15])
def test_a_plateau_with_a_metric_does_not_warn(warmup):
    assert warnings_of_loop(*build({"plateau": {"t_warmup": warmup}}, 20), 20, observe_every=4) == []


@pytest.mark.parametrize(
    ("schedule", "argument"), [("plateau", 0.7), ("plateau", 3), ("plateau", torch.tensor(0.7)), ("cosine_decay", 1.5)]
)
def test_step_refuses_a_metric_and_stays_where_it_is(schedule, argument):
    optimizer, scheduler = build(schedule, 10)
    optimizer.step()
    with pytest.raises(TypeError, match=r"scheduler\.observe"):
        scheduler.step(argument)
    assert scheduler.last_epoch == 0


def test_total_steps_says_that_it_replaces_another_max_duration():
    with pytest.warns(UserWarning, match="the given 100 steps replace the recipe's max_duration of 24ba"):
        assert build("cosine_decay", 24, total_steps=100)[1].max_steps == 100
    assert build("cosine_decay", "2ep", total_steps=100, steps_per_epoch=50)[1].max_steps == 100
