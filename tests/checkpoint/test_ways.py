"""Every way to save and load resumes to the same weights. tests/distributed runs the same matrix on shards."""

import pytest
import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

from tests.checkpoint.ways import LOADERS, PAIRWISE, WAYS, Run, assert_resumes, recipe_for, released_run
from tests.helpers import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:skipped", "error:the (scheduler|checkp)")

RELEASED = {
    f"{folder.parent.name}-{name}": (folder / name, case)
    for folder in sorted(FIXTURES.glob("release_*/distributed_ways"))
    for name, case in torch.load(folder / "cases.pt", weights_only=True).items()
}
on_recent_torch = pytest.mark.skipif(torch.__version__ < "2.13", reason="it cannot read a newer torch's metadata")


@pytest.mark.parametrize(("way", "kind", "extra"), PAIRWISE)
def test_it_resumes_to_the_same_weights(way, kind, extra, tmp_path):
    assert_resumes(way, kind, extra, tmp_path)


def test_the_live_groups_have_no_key_that_the_checkpoint_lacks():
    optimizer = Run(recipe_for("combined", "add-ons")).train(range(2)).optimizer
    assert list(map(set, optimizer.param_groups)) == list(map(set, optimizer.state_dict()["param_groups"]))


@on_recent_torch
@pytest.mark.parametrize("partial", [False, True], ids=["as 0.1.0's manual", "as 0.2.0's manual"])
@pytest.mark.parametrize("name", [name for name in RELEASED if name != "release_0_2_0-8bit_objects"])
def test_what_a_release_saved_at_step_4_reaches_its_weights_of_step_8(name, partial):
    folder, case = RELEASED[name]
    load = LOADERS.get(case["way"]) or WAYS[case["way"]][1]
    load(run := released_run(case), folder, planner=DefaultLoadPlanner(allow_partial_load=partial))
    torch.testing.assert_close(run.train(range(4, 8)).weights(), case["final"])


@on_recent_torch
def test_8bit_state_that_was_saved_as_an_object_loads_by_way_of_fp32():
    folder, case = RELEASED["release_0_2_0-8bit_objects"]
    with pytest.raises(ValueError, match="state_dtype='fp32'"):
        LOADERS["objects"](released_run(case), folder, planner=DefaultLoadPlanner(allow_partial_load=True))
    between, run = released_run(case, kernel={"state_dtype": "fp32"}), released_run(case)
    LOADERS["objects"](between, folder)
    run.load(between.dicts())
    torch.testing.assert_close(run.train(range(4, 8)).weights(), case["final"])


@on_recent_torch
def test_a_plateau_that_cannot_be_found_is_not_reset_in_silence():
    folder, case = RELEASED["release_0_2_0-dicts"]
    with pytest.warns(UserWarning) as caught:
        LOADERS["objects"](released_run(case), folder)
    assert any("plateau schedule starts afresh" in str(own.message) for own in caught)
