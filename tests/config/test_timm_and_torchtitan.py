"""Neither tool can be installed for the tests. The rates here are what timm 1.0.32's schedulers gave."""

import math

import pytest

from optim_hparams import ConfigError, Recipe
from tests.config.listing import load_and_list
from tests.helpers import mlp

TIMM = {
    "opt": "adamw", "sched": "cosine", "lr": 1.0, "epochs": 6, "warmup_epochs": 2, "warmup_lr": 0.1, "min_lr": 0.05,
    "decay_rate": 0.5, "decay_epochs": 2, "decay_milestones": [3, 5], "cooldown_epochs": 1,
}  # fmt: skip


def factors(source, **sizes):
    _, scheduler = Recipe.load(source).build(mlp(), **sizes)
    return [scheduler.factor(step) for step in range(scheduler.max_steps)]


@pytest.mark.parametrize(
    ("sched", "prefix", "by_epoch"),
    [
        ("cosine", False, [0.1, 0.55, 0.7625, 0.525, 0.2875, 0.113638, 0.05]),
        ("cosine", True, [0.1, 0.55, 1, 0.936362, 0.7625, 0.525, 0.2875, 0.113638, 0.05]),
        ("poly", False, [0.1, 0.55, 0.825672, 0.721751, 0.598483, 0.437836, 0.05]),
        ("poly", True, [0.1, 0.55, 1, 0.917227, 0.825672, 0.721751, 0.598483, 0.437836, 0.05]),
        ("step", False, [0.1, 0.55, 0.5, 0.5, 0.25, 0.25]),
        ("step", True, [0.1, 0.55, 1, 1, 0.5, 0.5, 0.25, 0.25]),
        ("multistep", False, [0.1, 0.55, 0.5, 0.5, 0.25, 0.25]),
        ("multistep", True, [0.1, 0.55, 1, 1, 0.5, 0.5, 0.25, 0.25]),
        ("constant", False, [0.1, 0.55, 1, 1, 1, 1]),
        ("none", False, [1] * 6),
    ],
)
def test_timms_schedules_change_once_an_epoch(sched, prefix, by_epoch):
    found = factors({**TIMM, "sched": sched, "warmup_prefix": prefix}, steps_per_epoch=2)
    assert found[::2] == found[1::2] == pytest.approx(by_epoch, abs=1e-6)


def test_timms_schedule_on_updates():
    expected = [0.1, 0.325, 0.55, 0.775, 0.7625, 0.647939, 0.525, 0.402061, 0.2875, 0.189124, 0.113638, 0.066185]
    found = factors({**TIMM, "sched_on_updates": True}, steps_per_epoch=2)
    assert found == pytest.approx([*expected, 0.05, 0.05], abs=1e-6)


def test_timms_companions_and_a_rule_of_our_own():
    rules = {"head": {"kind": "head", "lr_mult": 2}}
    source = {**TIMM, "opt": "sgd", "layer_decay": 0.75, "clip_grad": 2, "clip_mode": "value", "model_ema": True}
    recipe = Recipe.load({**source, "param_groups": {"rules": rules}})
    sgd = {"lr": 1, "momentum": 0.9, "nesterov": True, "weight_decay": 2e-5, "ema_decay": 0.9998}
    groups = {"no_decay": ["1d", "marked"], "layer_decay": 0.75, "rules": rules}
    assert recipe == Recipe({"sgd": sgd}, groups, {"type": "value", "threshold": 2}, recipe.scheduler, "7ep")


def test_timms_lamb_clips_by_itself():
    recipe = Recipe.load({**TIMM, "opt": "lamb"})
    lamb = recipe.optimizer
    assert (lamb.debias, lamb.always_adapt, lamb.clamp_value, recipe.clip.threshold) == (True, False, math.inf, 1)


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"sched": "multistep", "sched_on_updates": True}, "one update later"),
        ({"lr_noise": [0.4, 0.9]}, "lr_noise"),
    ],
)
def test_where_we_differ_from_timm_the_warning_says_so(changes, note):
    (said,) = load_and_list({**TIMM, **changes})[1]
    assert note in said


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"opt": "adan"}, "adan.*--optimizer"),
        ({"sched": "tanh"}, "tanh.*--scheduler"),
        ({"lr": None}, "lr_base.*--lr"),
        ({"sched": "step", "decay_epochs": -1}, "above 0"),
        ({"sched": "step", "decay_epochs": 1e-320}, "above 0"),
        ({"max_duration": 9}, "keep one"),
    ],
)
def test_what_timm_has_and_we_lack_is_refused(changes, message):
    with pytest.raises(ConfigError, match=message):
        Recipe.load({**TIMM, **changes})


SHAPES = {"linear": lambda u: 1 - u, "sqrt": lambda u: 1 - u**0.5, "cosine": lambda u: (1 + math.cos(math.pi * u)) / 2}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("warmup", "ratio", "decay"), [(0, None, 20), (1, 0.25, 5), (6, 0.9, 14), (6, 0, 0)])
def test_torchtitans_schedule(shape, warmup, ratio, decay, write):
    text = f"[optimizer]\nlr = 1\n[training]\nsteps = 20\n[lr_scheduler]\nwarmup_steps = {warmup}\n"
    text += f'decay_type = "{shape}"\nmin_lr_factor = 0.1\n' + f"decay_ratio = {ratio}" * (ratio is not None)
    rising = [(step + 1) / warmup for step in range(warmup)]
    falling = [0.1 + 0.9 * SHAPES[shape](step / decay) for step in range(decay)]
    assert factors(write(text, "a.toml")) == pytest.approx(rising + [1] * (20 - warmup - decay) + falling)


def test_torchtitans_shape_in_any_letter_case():
    source = {"optimizer": {"lr": 1}, "training": {"steps": 500}}
    assert Recipe.load({**source, "lr_scheduler": {"decay_type": "SQRT"}}).scheduler[0].shape == "sqrt"
    with pytest.raises(ConfigError, match="did you mean 'sqrt'"):
        Recipe.load({**source, "lr_scheduler": {"decay_type": "sqrt."}})
