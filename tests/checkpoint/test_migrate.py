"""Every release's distributed checkpoints of step 4 open, and reach the weights that it reached at step 8."""

import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch_optimizer
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict import get_state_dict

from optim_hparams import cli
from optim_hparams.migrate import distributed
from tests.checkpoint.ways import LOADERS, WAYS, Run, recipe_for, released_run
from tests.helpers import FIXTURES, assert_identical, train

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:skipped", "ignore:.*no average of the buffers"),
    pytest.mark.skipif(torch.__version__ < "2.13", reason="it cannot read a newer torch's metadata"),
]

RELEASED = {
    f"{folder.parent.name}-{name}": (folder / name, case)
    for folder in sorted(FIXTURES.glob("release_*/distributed_ways"))
    for name, case in torch.load(folder / "cases.pt", weights_only=True).items()
}
OLD = RELEASED["release_0_3_0-8bit_helpers"][0]


def torchs_load(case):
    return LOADERS.get(case["way"]) or WAYS[case["way"]][1]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", RELEASED)
def test_through_load_checkpoint_and_through_migrate(name, tmp_path):
    folder, case = RELEASED[name]
    before = contents(folder)
    assert cli.main(["migrate", str(folder), str(tmp_path / "new")]) == 0
    assert contents(folder) == before
    for load, source in (
        (WAYS["ours"][1], folder),
        (WAYS["ours"][1], tmp_path / "new"),
        (torchs_load(case), tmp_path / "new"),
    ):
        load(run := released_run(case), source)
        torch.testing.assert_close(run.train(range(4, 8)).weights(), case["final"])


@pytest.mark.parametrize("name", RELEASED)
def test_without_either_it_is_loaded_rightly_or_refused(name):
    folder, case = RELEASED[name]
    with pytest.raises(dcp.CheckpointException, match="Missing key in checkpoint state_dict"):
        torchs_load(case)(released_run(case), folder)
    with pytest.raises(ValueError, match="optim-hparams migrate"):
        torchs_load(case)(released_run(case), folder, planner=DefaultLoadPlanner(allow_partial_load=True))


@pytest.mark.parametrize(
    ("key", "theirs", "arguments"),
    [
        ("muon", getattr(torch.optim, "Muon", None), {}),
        ("lamb", torch_optimizer.Lamb, {}),
        ("lars", torch_optimizer.LARS, {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
        ("adafactor", torch.optim.Adafactor, {}),
    ],
)
def test_the_classes_that_release_0_1_0_used(key, theirs, arguments, tmp_path):
    def new_run():
        return Run({"optimizer": {key: arguments}}, model=lambda _: torch.nn.Linear(4, 3, bias=False))

    model = new_run().model
    old = theirs([{"params": [model.weight], "param_names": ["weight"], "lr_mult": 1.0}], **arguments)
    old.param_groups[0]["initial_lr"] = old.defaults["lr"]
    train(old, model.parameters(), 3)
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, old)))
    dcp.save(
        {**saved, "scheduler": {"format_version": 1, "last_epoch": 3, "sets_lr": False}}, checkpoint_id=tmp_path / "old"
    )
    train(old, model.parameters(), range(3, 6))
    distributed.migrate(tmp_path / "old", tmp_path / "new")
    for way, source in ("ours", "old"), ("helpers", "new"):
        WAYS[way][1](run := new_run(), tmp_path / source)
        # torch's Muon iterates in bf16. These steps move a weight by about 0.002.
        found = run.train(range(3, 6)).model.weight
        torch.testing.assert_close(found, model.weight, rtol=0, atol=1e-4 if key == "muon" else 1e-6)


def test_the_users_own_entries_and_files_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(distributed, "_MOST_BYTES_HELD", 1)
    saved = Run(recipe_for("8-bit", "nothing")).train(range(2)).dicts()
    saved["scheduler"] = {"format_version": 1, "last_epoch": 2, "sets_lr": True}
    dcp.save({"run": saved, "data": {"seen": torch.arange(3), "lr": 5}}, checkpoint_id=tmp_path / "old")
    (tmp_path / "old/notes.txt").write_text("mine")
    distributed.migrate(tmp_path / "old", tmp_path / "new")
    wanted = {"data": {"seen": torch.zeros(3, dtype=torch.int64), "lr": 0}, "run": {"scheduler": {"format_version": 0}}}
    dcp.load(wanted, checkpoint_id=tmp_path / "new")
    assert_identical(wanted, {"data": {"seen": torch.arange(3), "lr": 5}, "run": {"scheduler": {"format_version": 3}}})
    assert (tmp_path / "new/notes.txt").read_text() == "mine"


def cut_short(path):
    path.write_bytes(path.read_bytes()[:500])


def replace_by(folder, entries):
    shutil.rmtree(folder)
    dcp.save(entries, checkpoint_id=folder)


DAMAGES = {
    "it is no folder": shutil.rmtree,
    "has no file .metadata": lambda folder: (folder / ".metadata").unlink(),
    ".metadata is damaged": lambda folder: cut_short(folder / ".metadata"),
    "is a newer torch's": lambda folder: (folder / ".metadata").write_bytes(pickle.dumps(5)),
    "__0_0.distcp is missing or cut short": lambda folder: cut_short(folder / "__0_0.distcp"),
    "old is damaged": lambda folder: (path := folder / "__0_0.distcp").write_bytes(bytes(path.stat().st_size)),
    "holds no optimizer or scheduler": lambda folder: replace_by(folder, {"model": torch.ones(2)}),
    "version 4": lambda folder: replace_by(folder, {"s": {"format_version": 4, "last_epoch": 1, "sets_lr": True}}),
    "exists already": lambda folder: (folder.parent / "new").mkdir(),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_refusal_names_its_cause_and_changes_nothing(message, tmp_path, capsys):
    DAMAGES[message](shutil.copytree(OLD, tmp_path / "old"))
    before = contents(tmp_path)
    assert cli.main(["migrate", str(tmp_path / "old"), str(tmp_path / "new")]) == 2
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_failure_halfway_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(distributed, "publish", full_disk)
    assert cli.main(["migrate", str(OLD), str(tmp_path / "new")]) == 2
    assert contents(tmp_path) == {}
