"""No setting is dropped in silence, and a refusal names its real cause."""

import argparse

import pytest

from optim_hparams import ConfigError, Recipe
from tests.config.listing import load_and_list

ADAMW = {"optimizer": {"adamw": {"lr": 1e-3}}}
TRAINERS = {"model_name_or_path": "a", "learning_rate": 1e-4, "adam_beta1": 0.9, "num_train_epochs": 1}
TORCHS = {"class_path": "torch.optim.AdamW"}
CLIPPING = {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1}}


@pytest.mark.parametrize(
    ("source", "unread"),
    [
        (
            {
                "optimizer": {"type": "Adam", "params": {"lr": 5e-4}},
                "gradient_clipping": 0,
                "weight_decay": 0.1,
                "lr_decay_style": "cosine",
                "warmup": 0.01,
            },
            "weight_decay lr_decay_style warmup",
        ),
        ({"optimizer": TORCHS, "train": {"max_norm": 1, "lr_warmup_steps": 9}}, "train.max_norm train.lr_warmup_steps"),
        ({**ADAMW, "max_grad_norm": 1.0, "no_decay": ["bias"]}, "max_grad_norm no_decay"),
        (
            {"optimizer": {"_target_": "composer.optim.DecoupledAdamW"}, "algorithms": CLIPPING},
            "algorithms.gradient_clipping",
        ),
        ({**ADAMW, "A": [{"b": {"WarmupSteps": 5, "BASE_LR": 1}}]}, "A.0.b.WarmupSteps A.0.b.BASE_LR"),
        ({**ADAMW, "lr_scheduler": "cosine"}, "lr_scheduler"),
        ({**ADAMW, "train": {"weight_decay": 0}}, "train.weight_decay"),
        ({"optimizers": {"sgd": {}}, "algorithms": [{"blurpool": {}}, {"ema": {"half_life": 1}}]}, "algorithms.ema"),
        ({"optimizers": {"sgd": {}}, "algorithms": {"ema": {"half_life": 1}}}, "algorithms.ema"),
        ({"initial_lr": 1, "optimizer": "SGD", "ema": True, "ema_params": {"decay": 0.9}}, "ema ema_params"),
        ({"initial_lr": 1, "optimizer": "SGD", "ema": False, "ema_params": {"decay": 0.9}}, ""),
        ({**ADAMW, "clip_model": "b32", "layer_norm_eps": 1e-5, "noise_scheduler": "ddpm", "bn": {"momentum": 1}}, ""),
        ({**ADAMW, "warmup_steps": 0, "max_grad_norm": None, "model": {"clip": "ViT-B"}}, ""),
        ({**TRAINERS, "freeze_vision_tower": True, "frozen": ["a"], "use_lora": 1}, "freeze_vision_tower frozen"),
        ({**TRAINERS, "use_8bit_adam": True, "max_train_steps": 400}, "use_8bit_adam max_train_steps"),
        ({**ADAMW, "adam8bit": True, "optim_bits": 8, "trainable_layers": 2}, "adam8bit optim_bits trainable_layers"),
        ({**ADAMW, "epochs": 3, "trainer": {"max_epochs": 3, "save_steps": 9}}, "epochs trainer.max_epochs"),
        ({**ADAMW, "load_in_8bit": True, "num_inference_steps": 9, "freeze_encoder": False}, ""),
        ({"optimizer": {"adamw": {"lr": "${base_lr}"}}, "base_lr": 0.1}, ""),
    ],
)
def test_the_warning_lists_what_concerns_optimisation_and_was_not_read(source, unread):
    assert load_and_list(source)[1] == unread.split()


def test_a_value_that_reaches_the_recipe_through_an_alias_was_read(write):
    assert load_and_list(write("base_lr: &a 0.25\nmin_lr: 0.25\noptimizer: {sgd: {lr: *a}}"))[1] == ["min_lr"]


def test_a_block_named_like_llm_foundrys_with_torchtitans_sections_is_honoured():
    source = {"optimizer": {"name": "AdamW", "lr": 2e-5}, "lr_scheduler": {"warmup_steps": 100}}
    recipe, unread = load_and_list({**source, "training": {"max_norm": 0.5}})
    assert (recipe.optimizer.lr, recipe.clip.threshold, recipe.scheduler[0].t_warmup, unread) == (2e-5, 0.5, "99ba", [])


def test_a_section_does_not_hide_the_rest_of_the_file():
    source = {"model": {"optimizer": TORCHS}, "trainer": {"gradient_clip_val": 0.5}}
    assert load_and_list(source, section="model.optimizer")[1] == ["trainer.gradient_clip_val"]


def test_ignore_quiets_a_dotted_key_or_a_whole_block():
    source = {**ADAMW, "train": {"max_norm": 1, "min_lr": 1}}
    assert load_and_list(source, ignore=["train.max_norm"])[1] == ["train.min_lr"]
    assert load_and_list(source, ignore=["train"])[1] == []


def test_flat_keys_without_an_optimizer_are_never_lost():
    source = {"learning_rate": 3e-5, "max_grad_norm": 0.5}
    with pytest.raises(ConfigError, match=r"sets learning_rate, max_grad_norm.*--dialect"):
        Recipe.load(source)
    assert load_and_list(source, "--optimizer adamw")[1] == ["learning_rate", "max_grad_norm"]
    recipe = Recipe.load(source, dialect="transformers")
    assert (recipe.optimizer.lr, recipe.clip.threshold) == (3e-5, 0.5)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.py", "optimizer = dict(type='AdamW')", "Python code"),
        ("a.toml", "[optimizer\n", "not valid TOML.*line 1"),
        ("a.yaml", "optim: {name: fused_adam, lr: 1}", "sets optim, but in no form|--section optim"),
        ("a.yaml", "optimizer: {params: {lr: 1}}", "under `type`"),
        ("a.yaml", "optimizer: {_name: adam, adam_betas: '(0.9, 0.98)'}", "holds _name, adam_betas"),
        ("a.yaml", "base_model: m\nlearning_rate: 1\noptimizer: muon", "kind: hidden_matrix"),
        ("a.yaml", "optimizer: adamz", r"did you mean.*choices: (\w+, ){4}\w+$"),
    ],
)
def test_a_refusal_names_its_cause(name, text, message, write):
    with pytest.raises(ConfigError, match=message):
        Recipe.load(write(text, name))


def test_a_clip_given_as_a_block_of_arguments():
    assert Recipe.load({"optimizer": TORCHS, "clip_grad_norm": {"max_norm": 2}}).clip.threshold == 2


def test_json_may_have_comments(write):
    text = '{ // a "note"\n"url": "http://a/*b", /* two\nlines */\n"optimizer": {"sgd": {"lr": %s}}// last\n}'
    assert Recipe.load(write(text % 0.5, "a.json")) == Recipe({"sgd": {"lr": 0.5}})
    with pytest.raises(ConfigError, match=r"a\.json:4"):
        Recipe.load(write(text % -1, "a.json"))


def test_our_own_recipe_in_toml(write, tmp_path):
    text = '[optimizer.adamw]\nlr = 3e-4\n[param_groups.rules.head]\nkind = "head"\nlr_mult = 2\n'
    text += "[[scheduler]]\nlinear_decay = {}"
    recipe = Recipe.load(write(f"clip = 1\n{text}", "a.toml"))
    assert recipe == Recipe(
        {"adamw": {"lr": 3e-4}}, {"rules": {"head": {"kind": "head", "lr_mult": 2}}}, 1, "linear_decay"
    )
    recipe.save(tmp_path / "b.toml")
    assert Recipe.load(tmp_path / "b.toml") == recipe


@pytest.mark.parametrize("method", ["parse_args", "parse_intermixed_args"])
@pytest.mark.parametrize("generations", [0, 1, 2])
def test_flags_reach_the_recipe_however_the_parser_is_used(method, generations):
    parser = argparse.ArgumentParser(add_help=False)
    Recipe.add_arguments(parser)
    for _ in range(generations):
        parser = argparse.ArgumentParser(parents=[parser], add_help=False)
    parser.add_argument("data", nargs="*")
    args = getattr(parser, method)(["a", "--optimizer", "sgd", "--lr", "0.5"])
    assert (Recipe.from_args(args), args.data) == (Recipe({"sgd": {"lr": 0.5}}), ["a"])


def test_switching_schedule_keeps_shared_fields_and_warns():
    source = {**ADAMW, "scheduler": {"polynomial": {"t_warmup": 5, "alpha_f": 0.1, "power": 2}}}
    with pytest.warns(UserWarning, match="linear_decay has no power"):
        recipe = Recipe.load(source, "--scheduler linear_decay")
    assert recipe == Recipe("adamw", scheduler={"linear_decay": {"t_warmup": 5, "alpha_f": 0.1}})


def test_references_in_another_spelling_do_not_search_the_file_each_time(monkeypatch):
    from optim_hparams.config import interpolation, node

    def folds(count):
        calls, fold = [], node.fold
        source = {f"key_{n}": "bias" for n in range(count)}
        with monkeypatch.context() as patch:
            for module in (interpolation, node):
                patch.setattr(module, "fold", lambda key: calls.append(key) or fold(key))
            Recipe.load({**source, **ADAMW, "param_groups": {"no_decay": [f"${{key-{n}}}" for n in range(count)]}})
        return len(calls)

    assert folds(500) < 12 * folds(50)
