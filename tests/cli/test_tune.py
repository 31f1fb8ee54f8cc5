"""`tune`, `compare` and `show`, on a toy task."""

import argparse
import json
import shutil

import pytest
import torch
import yaml

from optim_hparams import Recipe
from optim_hparams.cli import main
from tests.checkpoint.ways import WAYS, Run
from tests.helpers import FIXTURES

TOY = ["--task", "tests.cli.test_train:toy", "--batch-size", "8", "--device", "cpu", "--max_duration", "3ep"]

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of its range", "ignore:torch.distributed is")


def test_training_on_the_best_recipe_gives_the_reported_loss(tmp_path, capsys):
    search = ["--optimizers", "muon", "adamw_schedule_free", "--trials", "2", "--seeds", "2"]
    assert main(["tune", *search, *TOY, "-o", str(tmp_path / "search")]) == 0
    reported = capsys.readouterr().out.split()[-1]
    assert (
        main(["train", "-f", str(tmp_path / "search/best.yaml"), "--device", "cpu", "-o", str(tmp_path / "run")]) == 0
    )
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert f"{metrics['held_out_loss']:.4f}" == reported
    assert f",{metrics['held_out_loss']}," in (tmp_path / "search/runs.csv").read_text()
    assert [step for step, _ in metrics["history"]["held_out"]] == [4, 8, 12]
    assert metrics["history"]["held_out"][-1][1] == metrics["held_out_loss"]


def test_a_search_in_which_all_diverge_fails(tmp_path, write, capsys):
    file = write("optimizer: sgd\nsearch: {space: {lr: [1e20, 1e30]}, trials: 2}")
    assert main(["tune", "-f", str(file), *TOY, "-o", str(tmp_path / "search")]) == 2
    assert "no winner" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("param_groups: {rules: {a: {match: absent, lr_mult: 2}}}", "absent"),
        ("p: 0.1\nclip: ${p}\ntask_args: {dropout: '${p}'}\nsearch: {space: {p: [0.1, 0.2]}}", "change the task"),
    ],
)
def test_what_does_not_suit_the_task_is_refused_before_the_first_run(text, message, tmp_path, write, capsys):
    assert main(["tune", "-f", str(write(f"optimizer: sgd\n{text}")), *TOY, "-o", str(tmp_path / "search")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "search").exists()


def test_compare_and_show_take_runs_and_recipes(tmp_path, write, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--optimizer", "sgd", "--lr", "0.1", *TOY, "-o", "a"]) == 0
    shutil.copytree(FIXTURES / "release_0_3_0/runs_stopped/muon", "old")
    capsys.readouterr()
    assert main(["compare", "a", "old", str(write("optimizer: {sgd: {lr: 0.2}}"))]) == 0
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line}
    assert (rows["optimizer"], rows["optimizer.lr"]) == (["sgd", "adamw", "sgd"], ["0.1", "0.003", "0.2"])
    assert (rows["steps"], "kernel.backend" in rows) == (["12", "4", "-"], False)
    assert (tmp_path / "compare.png").is_file()

    assert main(["show", "a"]) == 0
    assert Recipe.load(yaml.safe_load(shown := capsys.readouterr().out)) == Recipe.load("a/recipe.yaml")
    assert "# held_out_loss: " in shown
    (tmp_path / "a/metrics.json").write_text("[]")
    for words, message in (
        (["a", "old"], "metrics.json is damaged"),
        (["old", "."], "no run's folder"),
        (["a"], "two or more"),
    ):
        assert main(["compare", *words]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("way", ["torch.save", "flattened", "ours"])
def test_show_takes_a_checkpoint(way, tmp_path, capsys):
    run = Run({"optimizer": {"adamw": {"lr": 0.5}}, "param_groups": {"no_decay": "bias"}}).train(range(3))
    WAYS[way][0](run, tmp_path)
    assert main(["show", str(tmp_path / "0.pt" if way == "torch.save" else tmp_path)]) == 0
    shown = yaml.safe_load(capsys.readouterr().out)
    groups = [(group["rule"], group["tensors"], group["lr"], group["weight_decay"]) for group in shown["param_groups"]]
    assert (shown["steps"], groups) == (3, [("adam", 4, 0.5, 0.01), ("adam", 4, 0.5, 0)])


def test_show_refuses_what_is_no_checkpoint(tmp_path, capsys):
    torch.save({"weight": torch.ones(1)}, tmp_path / "weights.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "weights.pt").read_bytes()[:100])
    for name, message in ("weights.pt", "holds no optimizer"), ("cut.pt", "cannot read"), ("", "has no file .metadata"):
        assert main(["show", str(tmp_path / name)]) == 2 and message in capsys.readouterr().err


def test_show_takes_a_checkpoint_as_training_scripts_save_it(tmp_path, capsys):
    run = Run({"optimizer": "prodigy"}).train(range(3))
    saved = {"args": argparse.Namespace(epochs=1), "optimizer": run.optimizer.state_dict(), "sched": {"last_epoch": 1}}
    torch.save(saved, tmp_path / "last.pth.tar")
    assert main(["show", str(tmp_path / "last.pth.tar"), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (shown["steps"], shown["param_groups"][0]["growth_rate"]) == (3, "inf")
