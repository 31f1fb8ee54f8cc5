"""The `transformers` dialect, against transformers itself."""

import pytest
import torch

from optim_hparams import ConfigError, Recipe
from tests.config.listing import load_and_list
from tests.helpers import mlp

transformers = pytest.importorskip("transformers")

BASE = {"learning_rate": 0.01, "num_train_epochs": 1}
SCHEDULES = [
    ("linear", {}),
    ("cosine", {}),
    ("cosine_with_min_lr", {"min_lr": 1e-3}),
    ("cosine_with_min_lr", {"min_lr_rate": 0.2}),
    ("cosine_with_restarts", {}),
    ("cosine_with_restarts", {"num_cycles": 3}),
    ("polynomial", {}),
    ("polynomial", {"power": 2, "lr_end": 1e-3}),
    ("constant", {}),
    ("constant_with_warmup", {}),
    ("inverse_sqrt", {}),
    ("inverse_sqrt", {"timescale": 4}),
    ("warmup_stable_decay", {"num_decay_steps": 11}),
    ("warmup_stable_decay", {"num_decay_steps": 11, "decay_type": "1-sqrt", "min_lr_ratio": 0.1}),
    ("warmup_stable_decay", {"num_decay_steps": 11, "num_stable_steps": 5, "decay_type": "linear"}),
]


def rates(optimizer, advance, steps):
    found = []
    for step in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        advance(step)
    return found


def theirs(kind, arguments, warmup, total):
    optimizer = torch.optim.SGD(mlp().parameters(), lr=0.01)
    return optimizer, transformers.get_scheduler(kind, optimizer, warmup, total, dict(arguments))


@pytest.mark.parametrize("warmup", [0, 7])
@pytest.mark.parametrize(("kind", "arguments"), SCHEDULES)
def test_the_same_lr_at_every_step(kind, arguments, warmup):
    source = {**BASE, "max_steps": 50, "lr_scheduler_type": kind, "lr_scheduler_kwargs": arguments}
    recipe, unread = load_and_list({**source, "warmup_steps": warmup})
    assert unread == ["warmup_steps"] * (kind == "constant" and warmup > 0)  # which transformers drops in silence
    (optimizer, scheduler), (reference, schedule) = recipe.build(mlp()), theirs(kind, arguments, warmup, 50)
    expected = rates(reference, lambda _: schedule.step(), 50)
    assert rates(optimizer, lambda _: scheduler.step(), 50) == pytest.approx(expected, rel=1e-9, abs=1e-15)


@pytest.mark.parametrize("key", ["warmup_ratio", "warmup_steps"])
@pytest.mark.parametrize(("share", "total", "steps"), [(0.1, 41, 5), (0.1, 30, 3), (0.07, 100, 8)])
def test_a_share_of_the_run_is_rounded_up_in_floating_point(key, share, total, steps):
    optimizer, scheduler = Recipe.load({**BASE, key: share}).build(mlp(), total)
    reference, schedule = theirs("linear", {}, steps, total)
    expected = rates(reference, lambda _: schedule.step(), total)
    assert rates(optimizer, lambda _: scheduler.step(), total) == pytest.approx(expected)


def test_plateau():
    arguments = {"patience": 1, "factor": 0.5, "min_lr": 2e-3, "cooldown": 1}
    recipe = Recipe.load({**BASE, "lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": arguments})
    optimizer, scheduler = recipe.build(mlp(), 20)
    reference, schedule = theirs("reduce_lr_on_plateau", arguments, 0, 20)
    expected = rates(reference, lambda step: schedule.step(max(4 - step, 1)), 20)
    found = rates(optimizer, lambda step: (scheduler.observe(max(4 - step, 1)), scheduler.step()), 20)
    assert found == pytest.approx(expected)
    assert expected[-1] == 2e-3


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "t5", "vit", "gemma3_text", "resnet", "mamba"])
def test_the_same_parameters_decay_as_under_trainer(family):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family))
    plan = Recipe.load({**BASE, "weight_decay": 0.1}).plan(model)
    decayed = set(transformers.Trainer.get_decay_parameter_names(None, model))
    assert {name for name in plan if plan[name].weight_decay} == decayed.intersection(plan)


def test_the_object_reads_like_a_file_that_leaves_the_defaults_out(tmp_path):
    given = {"learning_rate": 0.01, "optim": "adafactor", "lr_scheduler_type": "cosine"}
    arguments = transformers.TrainingArguments(output_dir=tmp_path, use_cpu=True, **given)
    assert load_and_list(arguments) == (Recipe.load(given), [])
    plain = transformers.TrainingArguments(output_dir=tmp_path, use_cpu=True)
    assert load_and_list(plain) == (Recipe.load({"learning_rate": 5e-5}, dialect="transformers"), [])


@pytest.mark.parametrize(
    ("name", "dtype", "note"),
    [
        ("adamw_8bit", "8bit", "our own 8-bit state"),
        ("adamw_bnb_8bit", "8bit", "our own 8-bit state"),
        ("adamw_torch_8bit", "8bit", "our own 8-bit state"),
        ("paged_adamw_8bit", "8bit", "our own 8-bit state"),
        ("paged_adamw_32bit", "auto", "fp32 state"),
    ],
)
def test_8bit_and_paged_adamw_become_ours(name, dtype, note):
    recipe, (said,) = load_and_list({**BASE, "optim": name})
    assert (list(recipe.to_dict()["optimizer"]), recipe.kernel.state_dtype) == (["adamw"], dtype)
    assert note in said


def test_our_sections_add_to_what_the_file_means():
    rules = {"hidden": {"kind": "hidden_matrix", "optimizer": "muon"}}
    source = {**BASE, "optim": "adamw_8bit", "param_groups": {"rules": rules}, "kernel": {"rounding": "kahan"}}
    recipe, _ = load_and_list(source)
    assert (recipe.param_groups.no_decay, list(recipe.param_groups.rules)) == (
        ["transformers"],
        ["fp32_embeddings", "hidden"],
    )
    assert (recipe.kernel.state_dtype, recipe.kernel.rounding) == ("8bit", "kahan")
    assert Recipe.load({**BASE, "param_groups": {"no_decay": "bias"}}).param_groups.no_decay == ["bias"]


def test_our_length_and_clip_are_never_dropped():
    source = {"model_name_or_path": "m", "learning_rate": 1, "max_duration": 100}
    recipe = Recipe.load({**source, "max_grad_norm": 0.5, "clip": {"spike_sigma": 3}})
    assert (recipe.max_duration, recipe.clip.threshold, recipe.clip.spike_sigma) == ("100ba", 0.5, 3)
    for twice in ({"max_steps": 5}, {"max_grad_norm": 0.5, "clip": {"threshold": 2}}):
        with pytest.raises(ConfigError, match="keep one"):
            Recipe.load({**source, **twice})


def test_what_we_lack_is_named():
    with pytest.raises(ConfigError, match=r"galore_adamw is not among.*--optimizer"):
        Recipe.load({**BASE, "optim": "galore_adamw"})
    source = {**BASE, "lr_scheduler_type": "greedy", "warmup_steps": 5}
    with pytest.raises(ConfigError, match=r"greedy is not among.*--scheduler"):
        Recipe.load(source)
    assert Recipe.load(source, "--scheduler linear_decay").scheduler[0].t_warmup == "5ba"
    assert load_and_list({**BASE, "use_galore": True, "loraplus_lr_ratio": 16})[1] == [
        "use_galore",
        "loraplus_lr_ratio",
    ]


def test_rules_in_a_list_are_refused_beside_the_one_for_embeddings():
    settings = {"optim": "adamw_bnb_8bit", "learning_rate": 1e-4, "param_groups": {"rules": [{"match": "*"}]}}
    with pytest.raises(ConfigError, match="rules are named"):
        Recipe.load(settings)
