import contextlib
import sys

import pytest

from optim_hparams import ConfigError, Recipe
from tests.helpers import FIXTURES, mlp


def load(name, left_behind=None, **options):
    (path,) = (FIXTURES / "dialects").glob(f"{name}.*")
    with (
        pytest.warns(UserWarning, match=f"not carried over.*{left_behind}") if left_behind else contextlib.nullcontext()
    ):
        recipe = Recipe.load(path, **options)
        assert Recipe.load(path, dialect=name, **options) == recipe
    return recipe


def test_composer_scales_the_run_and_its_times_but_a_warm_up_only_when_told():
    assert load("composer", "algorithms.sam") == Recipe(
        {"decoupled_sgdw": {"lr": 2, "momentum": 0.875}},
        clip={"type": "adaptive", "threshold": 0.01},
        scheduler=[
            {"multistep": {"t_warmup": "2ep", "milestones": ["7.5ep", "0.9dur"]}},
            {"linear_decay": {"t_warmup": 151}},
        ],
        max_duration="15ep",
    )


def test_llm_foundrys_first_matching_group_wins():
    recipe = load("llm-foundry", overrides=["--scheduler.alpha_f", "0.5"])
    assert (recipe.clip.threshold, recipe.scheduler[0].alpha_f, recipe.max_duration) == (1, 0.5, "4800ba")
    plan = recipe.plan(mlp())
    assert [plan[name].lr for name in ("0.weight", "0.bias", "4.bias", "4.weight")] == [1e-4, 0, 0.5, 0.25]
    assert plan["0.bias"].frozen


def test_super_gradients_house_defaults_and_prefixes():
    recipe = load("super-gradients", "lr_mode")
    assert (
        recipe.optimizer
        == Recipe({"rmsprop_tf": {"lr": 0.1, "eps": 1e-3, "momentum": 0.9, "weight_decay": 1e-4}}).optimizer
    )
    plan = recipe.plan(mlp())
    found = [(plan[name].lr, plan[name].weight_decay) for name in ("0.weight", "1.weight", "2.weight", "2.bias")]
    assert (found, recipe.clip.threshold) == ([(0, 0), (0.1, 0), (0.5, 1e-4), (0.25, 0)], 2)


@pytest.mark.parametrize(
    ("name", "left_behind", "expected"),
    [
        ("hydra", "model.scheduler", Recipe({"radam": {"weight_decay": 0.1, "decoupled_weight_decay": False}})),
        ("torchtune", "lr_scheduler", Recipe({"adamw": {"lr": 3e-4}}, clip=1)),
        (
            "lightning-cli",
            None,
            Recipe({"adamw": {"lr": 0.01, "weight_decay": 0}}, clip={"type": "value", "threshold": 0.5}),
        ),
        ("deepspeed", "scheduler", Recipe({"adamw": {"weight_decay": 0.01}}, clip=1)),
    ],
)
def test_blocks_that_name_a_class_or_type(name, left_behind, expected):
    assert load(name, left_behind) == expected


def deepspeed(**params):
    return {"optimizer": {"type": "Adam", "params": params}}


@pytest.mark.parametrize(
    ("source", "overrides", "expected"),
    [
        (deepspeed(), "", {"adamw": {"weight_decay": 0}}),
        (deepspeed(adam_w_mode=False, lr="auto"), "--lr 0.5", {"adam": {"lr": 0.5}}),
        ({"_target_": "torch.optim.SGD", "lr": "${elsewhere}"}, "--lr 0.5", {"sgd": {"lr": 0.5}}),
        ({"initial_lr": 1}, "", {"sgd": {"lr": 1, "momentum": 0.9, "weight_decay": 1e-4}}),
        ({"steps_per_print": 1}, "--optimizer sgd", "sgd"),
    ],
)
def test_defaults_and_overrides_for_what_a_file_leaves_open(source, overrides, expected):
    assert Recipe.load(source, overrides) == Recipe(expected)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (deepspeed(lr="auto"), "auto.*--lr VALUE"),
        (deepspeed(bias_correction=False), "bias_correction"),
        ({"optimizer": {"type": "Lamb"}}, "DeepSpeed's Lamb"),
        ({"_target_": "apex.optimizers.FusedAdam"}, "apex.optimizers.FusedAdam is not in the registry"),
        ({"_target_": "torch_optimizer.Adafactor"}, "which is torch's"),
        ({"_target_": "torch.optim.SGD", "maximize": True}, "maximize"),
        (
            {"optimizer": "RMSpropTF", "initial_lr": 1, "optimizer_params": {"decoupled_decay": True}},
            "not scaled by lr",
        ),
        ({"optimizer_params": {}}, "no initial_lr"),
        ({"optimizers": {"sgd": {}, "adam": {}}}, "one optimizer"),
        ({"optimizer": {"name": "adamw", "type": "Adam"}}, "llm-foundry or deepspeed.*--dialect"),
        ({"optimizers": {"sgd": {}}, "grad_clip_norm": 1, "clip": 2}, "keep one"),
    ],
)
def test_what_cannot_be_honoured_is_named(source, message):
    with pytest.raises(ConfigError, match=message):
        Recipe.load(source)


def test_section_picks_among_several_blocks():
    source = {
        "rate": 0.5,
        "gan": {
            "generator": {"_target_": "torch.optim.Adam"},
            "critic": {"optimizer": {"sgd": {"lr": "${rate}"}}, "clip": 2},
        },
    }
    with pytest.raises(ConfigError, match=r"--section gan.generator or gan.critic.optimizer"):
        Recipe.load(source)
    assert Recipe.load(source, section="gan.generator") == Recipe("adam")
    for section in ("gan.critic", "gan.critic.optimizer"):
        assert Recipe.load(source, section=section) == Recipe({"sgd": {"lr": 0.5}}, clip=2)
    with pytest.raises(ConfigError, match="unknown section 'critik'"):
        Recipe.load(source, section="gan.critik")


def test_hydra_composes_defaults_and_values_keep_their_text_and_lines(write):
    pytest.importorskip("hydra")
    write("_target_: torch.optim.SGD\nlr: ${rate}\nmomentum: 0.5\n".encode("utf-16"), "optimizer/sgd.yaml")
    write("# @package _global_\nrate: 0.25\nclip_grad_norm: 3", "experiment/short.yaml")
    main = "defaults: [{optimizer: sgd}, _self_, {experiment: short}]\nrate: 1\noptimizer: {momentum: 0.9}\n"
    path = write(main + "hydra: {searchpath: ['pkg://this']}", "main.yml")
    assert Recipe.load(path) == Recipe({"sgd": {"lr": 0.25, "momentum": 0.9}}, clip=3)
    assert "this" not in sys.modules
    write("_target_: torch.optim.SGD\n\nlr: 010", "optimizer/sgd.yaml")
    with pytest.raises(ConfigError, match=r"sgd\.yaml:3.*octal"):
        Recipe.load(path)
    for defaults, message in (("[{optimizer: adam}]", "optimizer/adam"), ("[run]", "Hydra cannot compose")):
        with pytest.raises(ConfigError, match=message):
            Recipe.load(write(f"defaults: {defaults}"))


def test_without_hydra_the_message_names_the_extra(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "hydra", None)
    with pytest.raises(ConfigError, match="`hydra` extra"):
        Recipe.load(write("defaults: [base]"))
