"""Other projects' own files. Their licences keep them out of this repository, so this skips without them."""

import json
import os
import warnings
from pathlib import Path

import pytest

from optim_hparams import ConfigError, Recipe
from tests.config.listing import load_and_list
from tests.helpers import ROOT, mlp

CORPUS = Path(os.environ.get("OPTIM_HPARAMS_CORPUS", ROOT.parent / "shared" / "configs"))
if not (CORPUS / "index.json").exists():
    pytest.skip("no corpus of real configuration files", allow_module_level=True)
ENTRIES = json.loads((CORPUS / "index.json").read_text())

# A word of each reason in the index, and what our message must then say.
CAUSES = {
    "initial_lr": "initial_lr", "apex": "FusedAdam", "interpolation": "learning_rate",
    "bias_correction": "bias_correction", "Lamb": "Lamb", "built in Python": "built in Python", "auto": '"auto"',
}  # fmt: skip


def with_status(status):
    entries = [entry for entry in ENTRIES if entry["status"] == status]
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry["file"].rpartition("/")[2])


@with_status("ok")
def test_gives_the_expected_recipe(entry):
    expected = entry["expected"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        recipe = Recipe.load(CORPUS / entry["file"])
    ((key, values),) = recipe.to_dict()["optimizer"].items()
    hparams = {name: value for name, value in expected["hparams"].items() if name != "fused"}
    assert (key, {name: values[name] for name in hparams}) == (expected["optimizer"], hparams)
    assert (recipe.clip and {"type": recipe.clip.type, "threshold": recipe.clip.threshold}) == expected["clipping"]
    assert recipe.param_groups.no_decay == ["super_gradients"] * expected["zero_weight_decay_on_bias_and_norm"]
    rates = {name: rule["lr"] for name, rule in recipe.param_groups.rules.items()}
    assert rates == expected.get("lr_by_name_prefix", {})
    assert Recipe.load(recipe.to_dict()) == recipe

    if entry["dialect"] not in ("composer", "llm-foundry"):
        assert len(caught) == 1 if expected["schedule"] else len(caught) <= 1
        return
    probe = expected["schedule"]["probe"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some of these do have a strong decay, or a warm-up longer than the run
        _, scheduler = recipe.build(
            mlp(), steps_per_epoch=probe["batches_per_epoch"], batch_size=probe["samples_per_batch"]
        )
    factors = probe["lr_factor_at_batch"]
    assert scheduler.max_steps == probe["total_batches"]
    assert {step: scheduler.factor(int(step)) for step in factors} == pytest.approx(factors, abs=1e-6)


def trainers(lr, clip, schedule, length):
    return Recipe({"adamw": {"lr": lr, "weight_decay": 0}}, {"no_decay": "transformers"}, clip, schedule, length)


def titans(lr):
    schedule = {"wsd": {"t_warmup": 199, "alpha_warmup": 1 / 200, "t_decay": 800}}
    return Recipe(adamw(lr, 0.1, 0.9, 0.95), clip=1, scheduler=schedule, max_duration=1000)


def adamw(lr, decay, *betas):
    return {"adamw": {"lr": lr, "weight_decay": decay, "betas": list(betas)}}


def cosine(share, floor):
    return {"cosine_decay": {"t_warmup": f"{share}dur", "alpha_f": floor, "round_warmup_up": True}}


# By folder: the recipe, and the keys that the one warning must list.
LOADED = {
    "trl": (trainers(2e-5, 0.2, cosine(0.03, 0.1), "5.0ep"), ""),
    "llamafactory": (trainers(1e-4, 1, cosine(0.1, 0), "3.0ep"), ""),
    "axolotl": (trainers(2e-5, 1, {"cosine_decay": {"t_warmup": 200}}, 2000), ""),
    "torchtitan": (titans(3e-4), ""),
    "torchforge": (titans(1e-5), ""),
    "automodel": (Recipe(adamw(6e-4, 0, 0.9, 0.999), clip=1), "step_scheduler lr_scheduler"),
    "neox": (
        Recipe(adamw(6e-4, 0, 0.9, 0.95), clip=1),
        "min_lr weight_decay train_iters lr_decay_iters lr_decay_style warmup",
    ),
    "litgpt": (Recipe(adamw(4e-4, 0.1, 0.9, 0.95)), "train.lr_warmup_steps train.max_norm train.min_lr"),
    "hydra_dp": (
        Recipe(adamw(1e-4, 1e-6, 0.95, 0.999)),
        "ema training.lr_scheduler training.lr_warmup_steps training.num_epochs training.use_ema",
    ),
    "rtdetr": (Recipe(adamw(1e-4, 1e-4, 0.9, 0.999)), "optimizer.params use_ema ema clip_max_norm lr_scheduler"),
}
REFUSED = {
    "axolotl_muon": "muon there steps the hidden matrices.*kind: hidden_matrix",
    "mmengine": "Python code.*Write its settings as YAML",
    "nemo_gpt": "model.optim, but in no form that is recognised.*template",
    "nanotron": "optimizer_factory.*names no optimizer.*template",
    "verl": "lr: this belongs under the optimizer's name",
    "fairseq": "holds _name.*adam_betas.*names no optimizer.*template",
    "wenet": "optim, optim_conf.*in no form that is recognised.*template",
}
FURTHER = CORPUS / "more" / "index.json"


@pytest.mark.parametrize(
    "file", [entry["file"] for entry in json.loads(FURTHER.read_text())] if FURTHER.exists() else []
)
def test_a_further_trainers_file_loads_or_warns_or_is_refused_for_its_cause(file):
    tool, path = file.partition("/")[0], FURTHER.parent / file
    if tool == "hydra_dp":
        pytest.importorskip("hydra")
    if tool in REFUSED:
        with pytest.raises(ConfigError, match=REFUSED[tool]):
            Recipe.load(path)
        return
    expected, unread = LOADED[tool]
    assert load_and_list(path) == (expected, unread.split())


@with_status("unsupported")
def test_names_why_it_cannot_be_honoured(entry):
    if "bitsandbytes" in entry["unsupported"]:  # its class has an equivalent
        recipe, notes = load_and_list(CORPUS / entry["file"])
        assert recipe.kernel.state_dtype == "8bit" and "PagedAdamW8bit" in " ".join(notes)
        return
    cause = next(cause for word, cause in CAUSES.items() if word in entry["unsupported"])
    with pytest.raises(ConfigError, match=cause):
        Recipe.load(CORPUS / entry["file"])
