import json
import subprocess
import sys
import time

import pytest
import torch

from optim_hparams import Recipe, registry
from optim_hparams.cli import main
from optim_hparams.trainer import Task
from tests.helpers import ROOT, assert_identical, environment, mlp, noise, run_python

TOY = ["--task", "tests.cli.test_train:toy", "--batch-size", "8", "--device", "cpu"]
RECIPE = ["-f", str(ROOT / "yamls" / "mlp_multipliers.yaml")]


def toy(dropout=0.0):
    data = torch.utils.data.TensorDataset(noise((32, 4), 0), noise((32, 3), 1))
    return Task(torch.nn.Sequential(mlp(), torch.nn.Dropout(dropout)), data, torch.nn.functional.mse_loss, data)


def weights(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)["model"]


@pytest.mark.parametrize("path", sorted((ROOT / "yamls").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_recipe_learns_the_digits(path, tmp_path, capsys):
    if path.stem == "muon" and "muon" not in registry:
        pytest.skip("this torch has no Muon")
    flags, least = (["--lr", "2e-3"], 0.97) if path.stem == "decoupled_adamw" else ([], 0.95)
    assert main(["train", "-f", str(path), *flags, "-o", str(tmp_path), "--device", "cpu"]) == 0
    assert json.loads((tmp_path / "metrics.json").read_text())["held_out_accuracy"] >= least
    assert "the cpu kernel" in capsys.readouterr().out
    assert Recipe.load(tmp_path / "recipe.yaml") == Recipe.load(path, flags)


def test_an_earlier_run_is_never_overwritten(tmp_path):
    for lr in ("0.1", "0.2"):
        assert main(["train", *RECIPE, *TOY, "--lr", lr, "-o", str(tmp_path / "run")]) == 0
    assert [Recipe.load(tmp_path / name / "recipe.yaml").optimizer.lr for name in ("run", "run-2")] == [0.1, 0.2]
    assert {path.name for path in (tmp_path / "run").iterdir()} == {
        "recipe.yaml",
        "metrics.json",
        "training.png",
        "checkpoint.pt",
    }


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    words = ["train", *RECIPE, *TOY, "--task-arg", "dropout=0.2", "--max_duration", "600", "--save-every", "1"]
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    command = [sys.executable, "-m", "optim_hparams", *words, "-o", killed]
    with subprocess.Popen(command, cwd=ROOT, env=environment(), stderr=subprocess.DEVNULL) as process:
        step = 0
        while (
            step < 20 and process.poll() is None
        ):  # every read meets a whole file, though it is rewritten all the time
            time.sleep(0.01)
            if (killed / "checkpoint.pt").exists():
                step = torch.load(killed / "checkpoint.pt", weights_only=True)["scheduler"]["last_epoch"]
        process.kill()
    assert not (killed / "metrics.json").exists()
    assert main(["train", "--resume", str(killed), "--device", "cpu"]) == main([*words[:-2], "-o", str(whole)]) == 0
    assert_identical(weights(killed), weights(whole))


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize("optimizer", ["adamw", "adagrad"])
def test_overrides_beside_resume_take_effect_with_a_warning(optimizer, tmp_path, capsys):
    assert (
        main(["train", "--optimizer", optimizer, "--lr", "0.1", "--max_duration", "4", *TOY, "-o", str(tmp_path)]) == 0
    )
    assert main(["train", "--resume", str(tmp_path), "--lr", "0.2", "--max_duration", "6"]) == 0
    assert "warning: the recipe differs" in capsys.readouterr().err
    assert json.loads((tmp_path / "metrics.json").read_text())["history"]["lr"] == [0.1] * 4 + [0.2] * 2


def test_torchrun_gives_the_single_process_result(tmp_path):
    words = ["train", *RECIPE, *TOY, "-o"]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nnodes",
        "1",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    out = run_python(
        *launcher,
        "--nproc-per-node",
        "2",
        "-m",
        "optim_hparams",
        *words,
        tmp_path / "two",
        GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
    )
    assert main([*words, str(tmp_path / "one")]) == 0
    assert out.count("wrote") == 1
    torch.testing.assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=1e-4, atol=1e-4)
