"""What people hand over as a recipe, or as a part of one, is taken as they mean it."""

import argparse

import pytest
import torch

from optim_hparams import Clip, ClipHparams, ConfigError, Recipe, optim, registry
from tests.config.listing import load_and_list


def test_several_files_merge_as_inherits_does(write):
    first = write("optimizer: {adamw: {lr: 0.1, weight_decay: 0.2}}\nclip: 2", "a.yaml")
    second = write("[optimizer.adamw]\nlr = 0.5", "b.toml")
    Recipe.add_arguments(parser := argparse.ArgumentParser())
    parser.set_defaults(recipe_file=write("kernel: {backend: torch}\noptimizer: sgd", "default.yaml"))
    recipe = Recipe.from_args(parser.parse_args(["-f", str(first), "--amsgrad", f"--file={second}"]))
    assert recipe == Recipe({"adamw": {"lr": 0.5, "weight_decay": 0.2, "amsgrad": True}}, clip=2)
    assert Recipe.load([first, second]) == Recipe.load(write("inherits: [a.yaml, b.toml]"))


def test_yaml_text_is_a_source():
    recipe = Recipe("lion", {"rules": {"a": {"regex": "${b}", "lr_mult": 2}}}, clip=1)
    assert Recipe.load(recipe.to_yaml()) == recipe
    assert Recipe.load("optimizer: lion") == Recipe.load('{"optimizer": "lion"}') == Recipe("lion")
    with pytest.raises(ConfigError, match=r"<text>:2: optimizer\.lion\.lr"):
        Recipe.load("optimizer:\n  lion: {lr: fast}")


def test_both_kinds_of_clip_go_wherever_one_does():
    params, settings = [torch.zeros(1)], ClipHparams("value", 2)
    built = [registry[key]().initialize_object(params, clip=settings) for key in ("adamw", "adamax")]
    assert [each.clip for each in (*built, optim.SGD(params, clip=settings))] == [Clip("value", 2)] * 3
    assert Recipe("sgd", clip=Clip("value", 2)).clip == settings
    with pytest.raises(ConfigError, match="only a recipe can schedule"):
        optim.SGD(params, clip=ClipHparams(scheduler={"step": {"step_size": 5}}))


def test_a_mapping_may_hold_a_bare_parameter():
    model = {"net": torch.nn.Linear(2, 2), "temperature": torch.nn.Parameter(torch.ones(()))}
    optimizer, _ = Recipe({"sgd": {"lr": 0.1}}, {"rules": {"t": {"match": "temp*", "lr_mult": 5}}}).build(model)
    model["temperature"].grad = torch.ones(())
    optimizer.step()
    assert model["temperature"].item() == 0.5


@pytest.mark.parametrize("flags", ["--optimizer prodigy --lr 1", "optimizer.lr=1 --optimizer prodigy"])
def test_a_value_that_a_flag_replaces_is_not_warned_of(flags):
    assert load_and_list({"optimizer": {"adamw": {"lr": 1e-3}}}, flags) == (Recipe("prodigy"), [])
    source = {"optimizer": {"adamw": {"weight_decay": 0.1}}}
    assert load_and_list(source, "--optimizer decoupled_adamw --weight_decay 1e-5") == (Recipe("decoupled_adamw"), [])
    with pytest.warns(UserWarning, match="Give --lr"):
        Recipe.load({"optimizer": {"adamw": {"lr": 1e-3}}}, "--optimizer prodigy")


@pytest.mark.parametrize("settings", [{"lr": 5e-5, "weight_decay": 0.2}, {"lr": 5e-5}, {"betas": [0.5, 0.6]}])
def test_a_flag_names_the_optimizer_of_a_block_of_settings(settings):
    recipe, unread = load_and_list({"fit": {"optimizer": settings}}, "--optimizer adamw", section="fit")
    assert (recipe, unread) == (Recipe({"adamw": settings}), [])


def test_and_the_schedule_of_one():
    source = {"optimizer": "sgd", "scheduler": {"t_warmup": 5, "odd": 1}}
    with pytest.warns(UserWarning, match="cosine_decay has no odd"):
        assert Recipe.load(source, "--scheduler cosine_decay").scheduler[0].t_warmup == "5ba"


def test_an_optimizer_that_is_filled_in_is_named():
    source = {"sched": "cosine", "lr": 0.1}
    assert load_and_list(source, dialect="timm")[1] == ["opt is absent, so the tool's default, SGD, was filled in"]
    assert load_and_list(source, "--optimizer sgd", dialect="timm")[1] == []


@pytest.mark.parametrize("name", ["run.toml", "run.yaml", "run.json"])
@pytest.mark.parametrize(
    ("line", "cause"), [("```toml", "code fence"), ("\xa0 a = 1", "non-breaking"), ("] a\xa0= 1", "non-breaking")]
)
def test_what_pasting_leaves_is_named_in_each_format(name, line, cause, write):
    with pytest.raises(ConfigError, match=f"{name}:2: .*{cause}"):
        Recipe.load(write(f"\n{line}\n", name))


@pytest.mark.parametrize(
    ("line", "cause"), [('optimizer =\xa0"sgd"', "non-breaking"), ("optimizer = \u201csgd\u201d", "curly")]
)
def test_and_within_a_line_of_toml(line, cause, write):
    with pytest.raises(ConfigError, match=f"run.toml:1: .*{cause}"):
        Recipe.load(write(line, "run.toml"))
