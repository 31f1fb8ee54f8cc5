"""What release 0.1.0 saved at step 4 must open, and reach the weights that 0.1.0 reached at step 8."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from optim_hparams import Recipe
from optim_hparams.migrate.distributed import migrate
from tests.helpers import FIXTURES, mlp

FOLDER = FIXTURES / "release_0_1_0"
PICKLES, UNFUSED, DISTRIBUTED = (
    torch.load(FOLDER / f"{name}.pt", weights_only=True) for name in ("pickles", "unfused_checkpoints", "distributed")
)


def assert_continues(model, optimizer, scheduler, grads, final, **tolerance):
    for own in grads:
        for weight, grad in zip(model.parameters(), own):
            weight.grad = grad if weight.requires_grad else None
        optimizer.step(), scheduler.step()
    torch.testing.assert_close(model.state_dict(), final, **tolerance)


@pytest.mark.parametrize("name", PICKLES["cases"])
def test_pickled_optimizers_schedulers_and_recipes(name):
    case = PICKLES["cases"][name]
    model, optimizer, scheduler, recipe = pickle.loads(case["pickle"].numpy().tobytes())
    assert_continues(model, optimizer, scheduler, PICKLES["grads"], case["final"], rtol=0, atol=2e-7)
    optimizer.load_state_dict(optimizer.state_dict())
    scheduler.load_state_dict(scheduler.state_dict())
    if recipe is not None:
        assert Recipe.load(recipe.to_dict()) == Recipe.load(yaml.safe_load(case["recipe"]))
        assert len(recipe.build(mlp())[0].param_groups) == len(optimizer.param_groups)


@pytest.mark.parametrize("name", UNFUSED["cases"])
def test_checkpoints_of_optimizers_that_were_not_fused(name):
    case, model = UNFUSED["cases"][name], mlp()
    optimizer, scheduler = Recipe.load(yaml.safe_load(case["recipe"])).build(model)
    for part, key in ((model, "model"), (optimizer, "optimizer"), (scheduler, "scheduler")):
        part.load_state_dict(case[key])
    # torch's Muon iterates in bf16. These steps move a weight by up to 0.01.
    tolerance = {"rtol": 0, "atol": 5e-4} if "muon" in name else {}
    assert_continues(model, optimizer, scheduler, UNFUSED["grads"], case["final"], **tolerance)
    assert list(optimizer.backends) == ["cpu"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older torch cannot read a newer one's metadata")
def test_a_migrated_distributed_checkpoint_has_every_key_that_is_asked_of_it(tmp_path):
    migrate(FOLDER / "distributed", tmp_path / "new")
    model = mlp()
    optimizer, scheduler = Recipe.load(yaml.safe_load(DISTRIBUTED["recipe"])).build(model, batch_size=4)
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments, "scheduler": scheduler}, checkpoint_id=tmp_path / "new")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    assert_continues(model, optimizer, scheduler, DISTRIBUTED["grads"], DISTRIBUTED["final"])
