"""Arithmetic in references, overrides of what they read, and other sources of a recipe."""

import argparse
import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from optim_hparams import ConfigError, Recipe
from optim_hparams.config import interpolation
from tests.helpers import ROOT


def lr_of(expression, overrides=(), **keys):
    keys = {"width": 256, "model": {"sizes": [3, 4]}, "a-b": 7, "a": 5, "b": 1, **keys}
    return Recipe.load({**keys, "optimizer": {"sgd": {"lr": f"${{{expression}}}"}}}, overrides).optimizer.lr


@pytest.mark.parametrize(
    ("expression", "expected"),
    [("64 / width", 0.25), ("sqrt(12)", 12**0.5), ("-2 ** 2 + 5", 1), ("7 // 2 * (1 + b)", 6), ("3e-3", 0.003),
     ("min(a, model.sizes[1], 9) - max(b, 0)", 3), ("a-b", 7), ("a - b", 4), (".5*a", 2.5), ("width ** -0.5", 1 / 16)],
)  # fmt: skip
def test_it_computes_as_python_does_and_a_key_of_that_name_wins(expression, expected):
    assert lr_of(expression) == expected


EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b", "width", "2", "0.5", "0", "1e3"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "//", "**"]), inner),
        st.builds("sqrt({})".format, inner),
        st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner),
    ),
    max_leaves=6,
)


@given(EXPRESSIONS)
def test_any_expression_gives_pythons_float_or_an_error(expression):
    try:
        lr = lr_of(f"0 + {expression}")
    except ConfigError as error:
        assert any(cause in str(error) for cause in ("by zero", "too large", "not a real number", "at least 0"))
        return
    in_floats = expression.replace("2", "2.0")
    assert lr == pytest.approx(eval(in_floats, {"a": 5.0, "b": 1.0, "width": 256.0, "sqrt": math.sqrt}))


@pytest.mark.parametrize(
    ("expression", "cause"),
    [("1 / (width - 256)", "divides by zero"), ("sqrt(-1)", "not a real number"), ("(-8) ** 0.5", "not a real number"),
     ("9 ** 9 ** 9 ** 9", "too large"), ("1e308 * 10", "too large"), ("2 * widht", "reads widht, which is not a key"),
     ("2 * name", "reads name: expected a"), ("2 +", "cannot be parsed"), ("width % 2", "holds 'width % 2'"),
     ("print(1)", "holds 'print"), ("sqrt(1, 2)", "holds"), ("+1" * 300, "longer than the limit")],
)  # fmt: skip
def test_a_mistake_gives_the_file_the_line_and_the_expression(expression, cause, write):
    path = write(f'width: 256\nname: net\noptimizer:\n  sgd:\n    lr: "${{{expression}}}"\n')
    with pytest.raises(ConfigError) as caught:
        Recipe.load(path)
    assert all(part in str(caught.value) for part in ("run.yaml:5", expression[:40], cause))


def test_a_whole_result_serves_as_a_count_and_in_text():
    file = {
        "n": 100,
        "optimizer": "sgd",
        "max_duration": "${n * 3}",
        "scheduler": {"constant": {"t_warmup": "${n / 50}ep"}},
    }
    recipe = Recipe.load(file)
    assert (recipe.max_duration, recipe.scheduler[0].t_warmup) == ("300ba", "2ep")


def test_a_key_that_a_reference_reads_can_be_overridden_and_no_other():
    assert lr_of("64 / width", ["width=128"]) == lr_of("half", ["--width", "1"], half="${width / 2}") == 0.5
    assert lr_of("model.sizes[1] / 4", {"model.sizes.1": 2}) == 0.5
    with pytest.raises(ConfigError, match="unknown field of sgd 'a'"):
        lr_of("64 / width", ["a=1"])


def test_a_name_that_means_a_field_goes_on_meaning_it():
    file = {"lr": 0.1, "optimizer": {"sgd": {"lr": "${lr}", "weight_decay": "${lr / 10}"}}}
    assert Recipe.load(file, ["lr=0.5"]).optimizer == Recipe({"sgd": {"lr": 0.5, "weight_decay": 0.01}}).optimizer


TWO = """
scale: 1
generator: {optimizer: {adam: {lr: "${0.1 * scale}"}}}
critic: {optimizer: {sgd: {lr: 0.2}}, clip: 1}
"""


def test_one_command_line_serves_a_file_with_two_recipes(write):
    Recipe.add_arguments(parser := argparse.ArgumentParser())
    words = ["-f", str(write(TWO)), "scale=3", "--generator.eps", "0.5", "critic.optimizer.lr=0.7", "critic.clip=2"]
    generator, critic = (Recipe.from_args(parser.parse_args(words), section=own) for own in ("generator", "critic"))
    assert (generator.optimizer.lr, generator.optimizer.eps, generator.clip) == (pytest.approx(0.3), 0.5, None)
    assert (critic.optimizer.lr, critic.clip.threshold) == (0.7, 2)


ODD = {
    "optimizer": {"adamw": {"ema_decay": 0.9}},
    "param_groups": {
        "rules": {"0": {"regex": "\\${a}", "ema_decay": None}, "layers.0": {"ndim": [1, 2], "lr_mult": 2}}
    },
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "source", [ODD, *sorted((ROOT / "yamls").glob("*.yaml"))], ids=lambda own: getattr(own, "stem", "odd")
)
def test_a_recipe_and_its_flat_form_load(source):
    recipe = Recipe.load(source)
    assert Recipe.load(recipe) == Recipe.load({"seed": 1, **recipe.to_flat()}) == recipe
    assert Recipe.load(recipe, ["lr=0.125"]).optimizer.lr == 0.125 != recipe.optimizer.lr


def test_a_mapping_of_modules_is_planned_and_built_under_its_names():
    modules = {"encoder": nn.Linear(2, 2), "training": nn.DataParallel(nn.Linear(2, 1))}
    recipe = Recipe(
        {"sgd": {"lr": 1}}, {"rules": {"slow": {"match": "encoder.*", "lr_mult": 0.5}}}, {"exclude": "training.*"}
    )
    assert {name: own.lr for name, own in recipe.plan(modules).items() if "bias" in name} == {
        "encoder.bias": 0.5,
        "training.bias": 1,
    }
    assert sum(len(group["params"]) for group in recipe.build(modules)[0].param_groups) == 4
    with pytest.raises(TypeError, match="got Tensor"):
        recipe.plan({"x": torch.ones(1)})


def test_the_shipped_recipes_scale():
    model = nn.ModuleDict({"input": nn.Linear(4, 8), "hidden": nn.Linear(8, 8), "head": nn.Linear(8, 2)})
    narrow, wide = (Recipe.load(ROOT / "yamls/mup.yaml", [f"width={n}"]).plan(model) for n in (64, 1024))
    slowed = {name: narrow[name].lr / wide[name].lr for name in wide if narrow[name].lr != wide[name].lr}
    assert slowed == {"hidden.weight": 16, "head.weight": 16}
    plan = Recipe.load(ROOT / "yamls/gpt_pretraining.yaml", ["width=256", "batch_size=256"]).plan(model)
    assert [plan[name].lr for name in ("hidden.weight", "head.weight", "head.bias")] == pytest.approx(
        [0.04, 1.5e-3, 6e-3]
    )


def test_a_minus_subtracts_unless_it_can_only_be_a_hyphen():
    assert lr_of("10 ** m", m="${-b}") == 0.1
    assert lr_of("peak-floor", peak=3, floor=1, peak_floor=9) == 2
    assert lr_of("peak-lr", peak_lr=9) == 9


def test_keys_that_are_left_open_can_all_be_given(write):
    assert lr_of("v / w", ["w=4", "v=2"], v="???", w="???") == 0.5
    path = write("v: ???\nw: ???\noptimizer: {sgd: {lr: '${v / w}'}}")
    assert Recipe.load(path, ["w=4", "v=2"]).optimizer.lr == 0.5


def test_a_share_of_a_count_is_a_whole_number():
    recipe = Recipe.load({"n": 100, "optimizer": "sgd", "scheduler": {"linear_decay": {"t_warmup": "${0.07 * n}"}}})
    assert recipe.build(nn.Linear(1, 1), total_steps=100)[1].factor(7) == 1


def test_a_programs_own_flag_does_not_pass_for_the_files_key(write):
    parser = argparse.ArgumentParser()
    parser.add_argument("--width")
    Recipe.add_arguments(parser)
    words = ["-f", str(write("width: 256\noptimizer: {sgd: {lr: '${256 / width}'}}")), "--width", "1024"]
    with pytest.warns(UserWarning, match="--width is the program's own flag"):
        parser.parse_args(words)
    assert Recipe.from_args(parser.parse_args([*words, "width=1024"])).optimizer.lr == 0.25


@pytest.mark.parametrize("key", ["stages.0.width", "stages[0].width", "lambda", "None", "base-width", "größe", "a.in"])
def test_what_a_plain_reference_reads_arithmetic_reads(key):
    keys = {"stages": [{"width": 3}], "lambda": 3, "None": 3, "base-width": 3, "größe": 3, "a": {"in": 3}, "one": 1}
    assert [lr_of(text, **keys) for text in (key, f"{key} * 2", f"{key}-one", f"max(1e0, {key})")] == [3, 6, 2, 3]


def test_a_relative_key_in_arithmetic():
    assert Recipe.load({"optimizer": {"sgd": {"lr": "${.momentum / 2}", "momentum": 0.5}}}).optimizer.lr == 0.25


def test_each_key_is_computed_once(monkeypatch):
    keys = {"x0": 1} | {f"x{n}": f"${{x{n - 1} + x{n - 1}}}" for n in range(1, 31)}
    compute = mock.Mock(wraps=interpolation.compute)
    monkeypatch.setattr(interpolation, "compute", compute)
    assert (lr_of("x30", **keys), compute.call_count) == (2**30, 30)
