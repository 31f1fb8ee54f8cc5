"""Every way to save and load resumes to the same weights. tests/distributed runs the same matrix on shards."""

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict import get_state_dict

from tests.checkpoint.ways import EXTRAS, PAIRWISE, WAYS, Run, assert_resumes, recipe_for, torch_can_load
from tests.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:skipped", "error:the (scheduler|checkp)")


@pytest.mark.parametrize(("way", "kind", "extra"), PAIRWISE)
def test_it_resumes_to_the_same_weights(way, kind, extra, tmp_path):
    if not torch_can_load(way, kind):
        pytest.skip("this torch cannot unflatten 8-bit state")
    assert_resumes(way, kind, extra, tmp_path)


def test_the_live_groups_have_no_key_that_the_checkpoint_lacks():
    optimizer = Run(recipe_for("combined", "add-ons")).train(range(2)).optimizer
    assert list(map(set, optimizer.param_groups)) == list(map(set, optimizer.state_dict()["param_groups"]))


def test_no_value_is_left_out_and_a_scheduler_always_has_the_same_keys():
    for extra in EXTRAS:
        run = Run(recipe_for("8-bit", extra)).train(range(2))
        _, moments = get_state_dict(run.model, run.optimizer)
        assert [{**group, "params": 0} for group in moments["param_groups"]] == [
            {**group, "params": 0} for group in run.optimizer.param_groups
        ]
        assert sum(value.nbytes for key, value in moments["state"]["2.weight"].items() if "exp" in key) < 2.1 * 64 * 64
        assert list(run.scheduler.state_dict()) == ["format_version", "last_epoch", "sets_lr", "progress"]


def test_a_resumed_run_may_turn_an_add_on_on():
    saved = Run(recipe_for("plain", "nothing")).train(range(2)).dicts()
    assert saved["optimizer"]["param_groups"][0]["ema_decay"] is None
    (run := Run(recipe_for("plain", "add-ons"))).load(saved)
    assert (run.optimizer.param_groups[0]["ema_decay"], run.optimizer.param_groups[0]["cautious"]) == (0.9, True)


@pytest.mark.parametrize(("saved", "loaded"), [("8bit", "fp32"), ("bf16", "8bit")])
def test_state_that_a_partial_load_has_not_filled_is_refused(saved, loaded, tmp_path):
    first, second = (Run({"optimizer": "adamw", "kernel": {"state_dtype": dtype}}) for dtype in (saved, loaded))
    WAYS["helpers"][0](first.train(range(2)), tmp_path)
    with pytest.raises(ValueError, match=r"was not filled from it. `optim_hparams.load_checkpoint` converts"):
        WAYS["helpers"][1](second, tmp_path, planner=DefaultLoadPlanner(allow_partial_load=True))
    WAYS["ours"][1](second, tmp_path)
    ours, theirs = (run.optimizer.state[run.model[2].weight]["exp_avg"].float() for run in (second, first))
    torch.testing.assert_close(ours, theirs, rtol=0.07, atol=1e-5)


LAST, PLAIN = torch.channels_last, torch.contiguous_format


def convolutions(*layouts):
    """Beside them is a matrix, whose codes are always contiguous."""
    layers = (nn.Conv2d(32, 32, 3).to(memory_format=layout) for layout in layouts)
    model = nn.Sequential(nn.Linear(64, 64), *layers)
    return Run({"optimizer": "adamw", "kernel": {"state_dtype": "8bit"}}, model=lambda _: model)


def assert_same_moments(run, other):
    """Under another scale, only values far below their block's largest may round."""
    for ours, theirs in zip(run.model.parameters(), other.model.parameters()):
        found, saved = (each.optimizer.state[param]["exp_avg_sq"] for each, param in ((run, ours), (other, theirs)))
        torch.testing.assert_close(found, saved, rtol=0, atol=1e-6 * float(saved.max()))


@pytest.mark.parametrize("way", ["helpers", "flattened", "ours"])
@pytest.mark.parametrize(("saved", "loaded"), [(LAST, PLAIN), (PLAIN, LAST), (LAST, LAST)], ids=str)
def test_codes_load_into_any_memory_format(way, saved, loaded, tmp_path):
    WAYS[way][0](first := convolutions(saved).train(range(2)), tmp_path)
    WAYS[way][1](second := convolutions(loaded), tmp_path)
    assert_same_moments(second, first)
    if saved == loaded:
        assert_identical(*(run.train([2]).weights() for run in (second, first)))


@pytest.mark.parametrize("loaded", [(LAST, PLAIN), (PLAIN, LAST)], ids=str)
def test_codes_of_one_shape_in_two_memory_formats(loaded, tmp_path):
    WAYS["ours"][0](first := convolutions(LAST, PLAIN).train(range(2)), tmp_path)
    WAYS["ours"][1](second := convolutions(*loaded), tmp_path)
    assert_same_moments(second, first)
