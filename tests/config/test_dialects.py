import contextlib
import math
import sys

import pytest
from torch import nn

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
    return {"optimizer": {"type": "Adam", "params": params}, "gradient_clipping": 0}


@pytest.mark.parametrize(
    ("source", "overrides", "expected"),
    [
        (deepspeed(), "", {"adamw": {"weight_decay": 0}}),
        (deepspeed(adam_w_mode=False, lr="auto"), "--lr 0.5", {"adam": {"lr": 0.5}}),
        ({"_target_": "torch.optim.SGD", "lr": "${elsewhere}"}, "--lr 0.5", {"sgd": {"lr": 0.5}}),
        ({"initial_lr": 1, "optimizer": "SGD"}, "", {"sgd": {"lr": 1, "momentum": 0.9, "weight_decay": 1e-4}}),
        ({"steps_per_print": 1, "gradient_clipping": 0}, "--optimizer sgd", "sgd"),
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


def test_deepspeeds_own_default_clip_is_mentioned_when_the_file_has_none():
    with pytest.warns(UserWarning, match=r"gradient_clipping is absent.*clips at 1\.0 since its 0\.19\.3"):
        assert Recipe.load({"optimizer": {"type": "Adam"}}).clip is None


def test_llm_foundry_sees_a_tied_weight_under_its_first_name_only():
    model = nn.ModuleDict({"wte": nn.Embedding(3, 2), "ff": nn.Linear(2, 2), "lm_head": nn.Linear(2, 3)})
    model.lm_head.weight = model.wte.weight
    groups = [{"param_str_match": "wte", "lr": 1e-5}, {"param_str_match": "weight", "lr": 1e-2}]
    plan = Recipe.load({"optimizer": {"name": "adamw", "param_groups": groups}}).plan(model)
    assert (plan["wte.weight"].lr, plan["ff.weight"].lr) == (1e-5, 1e-2)


def test_llm_foundrys_inverse_square_root():
    schedule = {"name": "inv_sqrt_with_warmup", "t_warmup": "10ba", "t_scale": "20ba", "t_cooldown": "30ba"}
    schedule |= {"alpha_f_decay": 0.2, "alpha_f_cooldown": 0.1}
    _, scheduler = Recipe.load({"optimizer": {"name": "adamw"}, "scheduler": schedule}).build(mlp(), 100)

    def decayed(step):
        return 0.2 + 0.8 / math.sqrt((step - 10 + 20) / 20)

    expected = [0.5, 1, decayed(40), decayed(70), (decayed(70) + 0.1) / 2, 0.1]
    assert [scheduler.factor(step) for step in (5, 10, 40, 70, 85, 100)] == pytest.approx(expected)


def test_composer_rounds_down_to_whole_epochs_and_whole_cycles():
    sgd = {"optimizers": {"sgd": {}}}
    assert Recipe.load({**sgd, "max_duration": "90ep", "scale_schedule_ratio": 0.25}).max_duration == "22ep"
    recipe = Recipe.load({**sgd, "schedulers": {"cosine_warmrestart": {"t_0": "13ba", "t_mult": 1.5}}})
    _, scheduler = recipe.build(mlp(), 70)
    assert [step for step in range(70) if scheduler.factor(step) == 1] == [0, 13, 32, 60]


def test_composers_agc_is_adaptive_clipping():
    with pytest.warns(UserWarning, match="at least 1e-3"):
        clip = Recipe.load({"optimizers": {"sgd": {}}, "algorithms": [{"agc": {"clipping_threshold": 0.02}}]}).clip
    assert (clip.type, clip.threshold) == ("adaptive", 0.02)


def test_super_gradients_files_exempt_what_its_version_3_does():
    layers = [nn.BatchNorm1d(2), nn.GroupNorm(1, 2), nn.LayerNorm(2), nn.InstanceNorm1d(2, affine=True), nn.RMSNorm(2)]
    model = nn.Sequential(*layers, nn.MultiheadAttention(2, 1))
    plan = Recipe.load({"initial_lr": 1, "optimizer": "SGD", "zero_weight_decay_on_bias_and_bn": True}).plan(model)
    decayed = [name for name in plan if plan[name].weight_decay]
    assert decayed == ["4.weight", "5.in_proj_weight", "5.in_proj_bias", "5.out_proj.weight"]
