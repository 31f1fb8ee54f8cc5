"""Other projects' own files. Their licences keep them out of this repository, so this skips without them."""

import json
import os
import warnings
from pathlib import Path

import pytest

from optim_hparams import ConfigError, Recipe
from tests.helpers import ROOT, mlp

CORPUS = Path(os.environ.get("OPTIM_HPARAMS_CORPUS", ROOT.parent / "shared" / "configs"))
if not (CORPUS / "index.json").exists():
    pytest.skip("no corpus of real configuration files", allow_module_level=True)
ENTRIES = json.loads((CORPUS / "index.json").read_text())

# A word of each reason in the index, and what our message must then say.
CAUSES = {
    "initial_lr": "initial_lr", "apex": "FusedAdam", "interpolation": "learning_rate", "bitsandbytes": "PagedAdamW8bit",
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
    assert recipe.param_groups.no_decay == ["bias", "norm"] * expected["zero_weight_decay_on_bias_and_norm"]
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


@with_status("unsupported")
def test_names_why_it_cannot_be_honoured(entry):
    cause = next(cause for word, cause in CAUSES.items() if word in entry["unsupported"])
    with pytest.raises(ConfigError, match=cause):
        Recipe.load(CORPUS / entry["file"])
