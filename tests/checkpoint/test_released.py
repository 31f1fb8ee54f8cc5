"""What releases 0.2.0 and 0.3.0 saved at step 4 must open, and reach the weights that they reached at step 8."""

import pickle
import shutil

import pytest
import torch
import yaml

from optim_hparams import Recipe, cli
from tests.checkpoint.ways import released_run
from tests.helpers import FIXTURES, noise

PICKLES = {
    f"{release}-{name}": case
    for release in ("release_0_2_0", "release_0_3_0")
    for name, case in torch.load(FIXTURES / release / "pickles.pt", weights_only=True).items()
}
STATE_DICTS = torch.load(FIXTURES / "release_0_3_0/state_dicts.pt", weights_only=True)


@pytest.mark.parametrize("name", PICKLES)
def test_pickled_optimizers_schedulers_and_recipes(name):
    case = PICKLES[name]
    model, optimizer, scheduler, recipe = pickle.loads(case["pickle"].numpy().tobytes())
    for step in range(4, 8):
        for index, weight in enumerate(model.parameters()):
            weight.grad = noise(weight.shape, 100 * step + index, weight.dtype)
        optimizer.step(), scheduler.step()
        if getattr(scheduler, "needs_metric", False):
            scheduler.observe(1.0)
    torch.testing.assert_close(model.state_dict(), case["final"], rtol=0, atol=1e-6)
    optimizer.load_state_dict(optimizer.state_dict())
    scheduler.load_state_dict(scheduler.state_dict())
    if recipe is not None:
        written = Recipe.load(yaml.safe_load(case["recipe"]), {"kernel.rounding": recipe.kernel.rounding})
        assert Recipe.load(recipe.to_dict()) == written
        assert recipe.build(model, batch_size=4)[0].param_groups


@pytest.mark.filterwarnings("ignore:.*no average of the buffers")
@pytest.mark.parametrize("name", [name for name in STATE_DICTS if name != "muon_convnet"])
def test_state_dicts_under_the_saved_recipe(name):
    case = STATE_DICTS[name]
    (run := released_run(case)).load(case["saved"])
    torch.testing.assert_close(run.train(range(4, 8)).weights(), case["final"], rtol=0, atol=1e-6)


def test_what_muon_no_longer_takes_is_refused_with_the_rule_that_keeps_it():
    case = STATE_DICTS["muon_convnet"]
    with pytest.raises(ValueError, match=r'"match": \["0.weight", "2.weight"\].*strict=False') as refusal:
        released_run(case).load(case["saved"])
    groups = yaml.safe_load(case["saved_recipe"])["param_groups"]
    groups["rules"] |= yaml.safe_load(str(refusal.value).split("`")[1])
    for hparams in (None, "config"):
        (run := released_run(case, param_groups=groups)).load(case["saved"])
        run.optimizer.load_state_dict(case["saved"]["optimizer"], hparams=hparams)
        torch.testing.assert_close(run.train(range(4, 8)).weights(), case["final"], rtol=0, atol=1e-6)

    optimizer = released_run(case).optimizer
    with pytest.warns(UserWarning, match="'0.weight'.* will start fresh"):
        optimizer.load_state_dict(case["saved"]["optimizer"], strict=False)
    assert len(optimizer.state) == 8


@pytest.mark.parametrize("name", ["muon", "schedule_free"])
def test_a_run_folder_resumes(name, tmp_path):
    stopped = FIXTURES / "release_0_3_0/runs_stopped"
    folder = shutil.copytree(stopped / name, tmp_path / name)
    assert cli.main(["train", "--resume", str(folder), "--device", "cpu"]) == 0
    weights = torch.load(folder / "checkpoint.pt", weights_only=True)["model"]
    torch.testing.assert_close(weights, torch.load(stopped / f"{name}_final.pt", weights_only=True))
