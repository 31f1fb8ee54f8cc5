import errno
import itertools
import json
import os
import subprocess
import sys
import time

import pytest
import torch

from optim_hparams import Recipe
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


IN_FULL = {"decoupled_adamw": (["--lr", "2e-3"], 0.97), "prodigy": ([], 0.95)}


@pytest.mark.parametrize("path", sorted((ROOT / "yamls").glob("*.yaml")), ids=lambda path: path.stem)
@pytest.mark.usefixtures("undrawn")
@pytest.mark.filterwarnings("ignore:.*warm-up")
def test_every_shipped_recipe_learns_the_digits(path, tmp_path, capsys):
    """Two run to their accuracy, and the others until they are well above chance."""
    flags, least = IN_FULL.get(path.stem, (["--max_duration", "2ep"], 0.3))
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
    words = ["train", *RECIPE, *TOY, "--task-arg", "dropout=0.2", "--max_duration", "250", "--save-every", "1"]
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
@pytest.mark.usefixtures("undrawn")
def test_overrides_beside_resume_take_effect_with_a_warning(optimizer, tmp_path, capsys):
    assert (
        main(["train", "--optimizer", optimizer, "--lr", "0.1", "--max_duration", "4", *TOY, "-o", str(tmp_path)]) == 0
    )
    assert main(["train", "--resume", str(tmp_path), "--lr", "0.2", "--max_duration", "6"]) == 0
    assert f"in optimizer.{optimizer}.lr, max_duration, and replaces it" in capsys.readouterr().err
    assert json.loads((tmp_path / "metrics.json").read_text())["history"]["lr"] == [0.1] * 4 + [0.2] * 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("optimizer", ["adamw", "adagrad"])
@pytest.mark.usefixtures("undrawn")
def test_a_resume_remembers_the_flags_and_warns_of_nothing(optimizer, tmp_path, monkeypatch):
    schedules = "[{linear_decay: {t_warmup: 2}}, {plateau: {patience: 0, mode: max}}]"
    (path := tmp_path / "run.yaml").write_text(f"optimizer: {optimizer}\nscheduler: {schedules}\nmax_duration: 16")
    words = ["train", "-f", str(path), *TOY, "--seed", "3", "-o"]
    assert main([*words, str(tmp_path / "whole")]) == 0
    with monkeypatch.context() as patch:
        fail_a_save(patch, KeyboardInterrupt(), after=3)
        assert main([*words, str(tmp_path / "cut")]) == 130
    (tmp_path / "cut" / ".left.partial").touch()
    assert main(["train", "-f", str(path), "--resume", str(tmp_path / "cut"), "--device", "cpu"]) == 0
    assert_identical(weights(tmp_path / "cut"), weights(tmp_path / "whole"))
    assert sorted(os.listdir(tmp_path / "cut")) == sorted(os.listdir(tmp_path / "whole"))
    assert "seed: 3" in (tmp_path / "cut" / "recipe.yaml").read_text()


def fail_a_save(monkeypatch, error, after):
    """The recipe is the first file that is written, and checkpoints follow."""
    calls = []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) > after + 1:
            raise error

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_full_disk_and_an_empty_checkpoint_give_one_line(tmp_path, monkeypatch, capsys):
    fail_a_save(monkeypatch, OSError(errno.ENOSPC, "No space left on device"), after=2)
    assert main(["train", *RECIPE, *TOY, "-o", str(tmp_path)]) == 2
    assert "No space left on device" in capsys.readouterr().err.splitlines()[-1]
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.pt", "recipe.yaml"]
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True)["scheduler"]["last_epoch"] == 4
    (tmp_path / "checkpoint.pt").write_bytes(b"")
    assert main(["train", "--resume", str(tmp_path)]) == 2
    assert "empty or cut short" in capsys.readouterr().err


@pytest.mark.usefixtures("undrawn")
def test_the_data_is_shuffled_once_an_epoch(tmp_path, monkeypatch):
    calls, randperm = [], torch.randperm
    monkeypatch.setattr(torch, "randperm", lambda *args, **kwargs: calls.append(args) or randperm(*args, **kwargs))
    assert main(["train", *RECIPE, *TOY, "--max_duration", "3ep", "-o", str(tmp_path)]) == 0
    assert len(calls) == 3


def troubled(size=1000.0):
    """Step 12's loss is `size` times too large, and from step 20 the Tanh is saturated."""
    task, steps = toy(), itertools.count()

    def loss(outputs, targets):
        if (step := next(steps)) == 20:
            task.model[0][2].bias.data.fill_(100)
        return task.loss(outputs, targets) * (float(size) if step == 12 else 1)

    return Task(task.model, task.train_data, loss)


@pytest.mark.filterwarnings("ignore:skipped a step")
@pytest.mark.parametrize("size", ["1000", "nan"])
def test_a_spike_and_dead_layers_are_saved_and_drawn(size, tmp_path, drawn):
    words = ["train", "--optimizer", "adamw", "--clip.spike_sigma=20", "--clip.spike_window=16", "--max_duration=30"]
    task = ["--task", f"{__name__}:troubled", "--task-arg", f"size={size}"]
    assert main([*words, *TOY, *task, "-o", str(tmp_path)]) == 0
    history = json.loads((tmp_path / "metrics.json").read_text())["history"]
    assert history["figures"]["skipped_steps"] == [0] * 12 + [1] * 18
    assert [norm > 0 for norm in history["layers"]["0.2"][19:22]] == [True, True, False]
    assert list(drawn[0].axes[2].lines[1].get_xdata()) == [12]
    assert drawn[0].axes[4].get_title("left") == "no gradient at the end (3): 0.0, 0.1, 0.2"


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


@pytest.mark.usefixtures("undrawn")
def test_the_average_of_a_batch_norm_net_is_as_good_as_torchs(tmp_path, capsys):
    flags = ["--lr", "2e-3", "--ema_decay", "0.99", "-o", str(tmp_path), "--device", "cpu"]
    assert main(["train", "-f", str(ROOT / "yamls/decoupled_adamw.yaml"), *flags]) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["averaged_held_out_accuracy"] >= 0.98
    assert metrics["averaged_held_out_loss"] != metrics["held_out_loss"]
    assert f"averaged weights, held-out loss {metrics['averaged_held_out_loss']:.4f}" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize("flags", [["--lr", "1e3"], ["--lr", "1e30", "--clip", "1"]])
def test_a_run_that_diverges_stops_and_fails(flags, tmp_path, capsys):
    assert main(["train", "--optimizer", "sgd", *flags, *TOY, "--max-duration", "99", "-o", str(tmp_path)]) == 2
    assert "error: the run diverged" in capsys.readouterr().err
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["diverged"] and len(metrics["history"]["loss"]) < 30
    assert (tmp_path / "training.png").is_file()


def toy_in_bf16():
    data = torch.utils.data.TensorDataset(noise((32, 4), 0, torch.bfloat16), noise((32, 3), 1, torch.bfloat16))
    return Task(mlp(32).bfloat16(), data, torch.nn.functional.mse_loss, data)


@pytest.mark.usefixtures("undrawn")
@pytest.mark.filterwarnings("ignore:the recipe differs")
def test_saving_a_schedule_free_run_changes_nothing(tmp_path):
    flags = ["--optimizer", "adamw_schedule_free", *TOY, "--task", "tests.cli.test_train:toy_in_bf16", "--max-duration"]
    assert main(["train", *flags, "12", "--save-every", "12", "-o", str(tmp_path / "whole")]) == 0
    assert main(["train", *flags, "5", "--save-every", "1", "-o", str(tmp_path / "resumed")]) == 0
    assert main(["train", "--resume", str(tmp_path / "resumed"), "--max-duration", "12", "--device", "cpu"]) == 0
    assert_identical(weights(tmp_path / "resumed"), weights(tmp_path / "whole"))
