"""`save_checkpoint` and `load_checkpoint` in one process. tests/distributed has them on several ranks."""

import multiprocessing
import os
import shutil
import signal

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import FileSystemWriter

from optim_hparams import Recipe, load_checkpoint, optim, save_checkpoint
from tests.checkpoint.test_migrate import DAMAGES
from tests.checkpoint.ways import Run, recipe_for
from tests.helpers import assert_identical, mlp, on_threads, snapshot, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize(
    "optimizer", [{"adam": {"weight_decay": 0.1, "ema_decay": 0.9}}, "rmsprop_tf", "nadam", "madgrad", "aggmo"]
)
@pytest.mark.parametrize("clip", [None, 1.0])
def test_parameters_that_never_had_a_gradient(optimizer, clip, tmp_path):
    recipe = {"optimizer": optimizer, "scheduler": "cosine_decay", "max_duration": 8, "clip": clip}
    whole, resumed = Run(recipe).train(range(3), without="0."), Run(recipe)
    nn.init.ones_(resumed.model[0].weight)
    save_checkpoint(tmp_path, *whole.parts.values())
    load_checkpoint(tmp_path, *resumed.parts.values())
    assert_identical(*(snapshot(run.train(range(3, 6)).optimizer) for run in (resumed, whole)))


@pytest.mark.parametrize("cls", [torch.optim.AdamW, optim.AdamW])
def test_an_optimizer_without_names_torchs_scheduler_and_a_compiled_model(cls, tmp_path):
    def parts(wrap):
        optimizer = cls((model := mlp()).parameters())
        return wrap(model), optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [4])

    whole, resumed = parts(lambda model: model), parts(lambda model: torch.compile(model, backend="eager"))
    train(whole[1], whole[0].parameters(), 3, whole[2])
    save_checkpoint(tmp_path, *whole)
    load_checkpoint(tmp_path, *resumed)
    assert_identical(*(train(run[1], run[0].parameters(), range(3, 6), run[2]) for run in (resumed, whole)))


def test_regrouping_unfreezing_and_the_configured_lr(tmp_path):
    model = mlp()
    model[0].requires_grad_(False)
    train(saved := Recipe("adamw").build(model)[0], model[1:].parameters(), 2)
    save_checkpoint(tmp_path, model, saved)
    optimizer = Recipe({"adamw": {"lr": 0.5}}, param_groups={"no_decay": "all"}).build(resumed := mlp())[0]
    with pytest.warns(UserWarning, match="no state for '0.weight', '0.bias'"):
        load_checkpoint(tmp_path, resumed, optimizer, hparams="config")
    assert_identical(optimizer.state[resumed[4].bias], saved.state[model[4].bias])
    assert {group["lr"] for group in optimizer.param_groups} == {0.5}


def test_a_checkpoint_before_the_first_step(tmp_path):
    save_checkpoint(tmp_path, *Run(recipe_for("plain", "nothing")).parts.values())
    load_checkpoint(tmp_path, *(run := Run(recipe_for("plain", "nothing")).train(range(2))).parts.values())
    assert (len(run.optimizer.state), run.scheduler.last_epoch) == (0, 0)


@pytest.mark.parametrize(("owner", "dies_in"), [(FileSystemWriter, "finish"), (os, "replace"), (shutil, "rmtree")])
def test_a_save_that_is_killed_leaves_a_whole_checkpoint(owner, dies_in, tmp_path):
    recipe = recipe_for("plain", "nothing")
    save_checkpoint(tmp_path, *(run := Run(recipe).train(range(2))).parts.values())
    run.train([2])

    def save_and_die():
        setattr(owner, dies_in, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
        with on_threads(1):
            save_checkpoint(tmp_path, *run.parts.values())

    (child := multiprocessing.get_context("fork").Process(target=save_and_die)).start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    load_checkpoint(tmp_path, *(resumed := Run(recipe)).parts.values())
    steps = 3 if dies_in == "rmtree" else 2  # by then the new one has been published
    assert_identical(snapshot(resumed.optimizer), snapshot(Run(recipe).train(range(steps)).optimizer))
    save_checkpoint(tmp_path, *run.parts.values())
    assert len(list(tmp_path.glob("optim-hparams-*"))) == 1


def assert_refused(run, folder, message):
    before = snapshot(run.optimizer), run.scheduler.state_dict()
    with pytest.raises(ValueError, match=message):
        load_checkpoint(folder, *run.parts.values())
    assert_identical(snapshot(run.optimizer), before[0])
    assert run.scheduler.state_dict() == before[1]


@pytest.mark.parametrize("message", list(DAMAGES)[:6])
def test_a_damaged_folder_is_refused_and_nothing_changes(message, tmp_path):
    recipe = recipe_for("plain", "nothing")
    torch.distributed.checkpoint.save(Run(recipe).train(range(2)).parts, checkpoint_id=tmp_path / "old")
    DAMAGES[message](tmp_path / "old")
    assert_refused(Run(recipe).train([5]), tmp_path / "old", message)


def test_another_runs_checkpoint_is_refused_and_nothing_changes(tmp_path):
    save_checkpoint(tmp_path, *Run({"optimizer": "adamw"}).train(range(2)).parts.values())
    assert_refused(Run({"optimizer": "lion"}).train([5]), tmp_path, "state of 'adam'")
    assert_refused(Run({"optimizer": "adamw"}, width=8).train([5]), tmp_path, r"'0.weight' in the shape \(64, 4\)")
    assert_refused(
        Run({"optimizer": "adamw"}, model=lambda width: mlp(width)[:3]), tmp_path, "'4.bias'.* the model lacks"
    )
    save_checkpoint(tmp_path, *list(Run({"optimizer": "adamw"}).parts.values())[:2])
    assert_refused(Run({"optimizer": "adamw"}), tmp_path, "has no 'scheduler'")


def test_parameters_outside_the_model_are_refused(tmp_path):
    with pytest.raises(ValueError, match="not the model's"):
        save_checkpoint(tmp_path, mlp(), optim.AdamW(mlp().parameters()))


def test_the_state_of_a_parameter_that_is_now_frozen_is_dropped_with_a_warning(tmp_path):
    save_checkpoint(tmp_path, *Run({"optimizer": "adamw"}).train(range(2)).parts.values())
    run = Run({"optimizer": "adamw", "param_groups": {"rules": {"first": {"match": "0.bias", "freeze": True}}}})
    with pytest.warns(UserWarning, match="no longer has '0.bias'"):
        load_checkpoint(tmp_path, *run.parts.values())
    assert len(run.optimizer.state) == 7


def test_bytes_that_have_changed_are_refused_and_nothing_changes(tmp_path):
    save_checkpoint(tmp_path, *(run := Run({"optimizer": "adamw"}).train(range(2))).parts.values())
    (file,) = tmp_path.glob("*/*.distcp")
    file.write_bytes(file.read_bytes().replace(run.model[2].weight.detach().numpy().tobytes()[:64], bytes(64)))
    assert_refused(Run({"optimizer": "adamw"}).train([5]), tmp_path, "'model.2.weight' do not match their checksum")


class WithExtraState(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


@pytest.mark.parametrize("extra", [{1: "a"}, {"a": {}, "b": 1}, {}, [{0.5: torch.ones(2)}, {}]], ids=str)
def test_dicts_come_back_with_their_own_keys(extra, tmp_path):
    saved, loaded = ((model, optim.AdamW(model.parameters())) for model in (WithExtraState(2, 2), WithExtraState(2, 2)))
    saved[0].extra = extra
    save_checkpoint(tmp_path, *saved)
    load_checkpoint(tmp_path, *loaded)
    assert repr(loaded[0].extra) == repr(extra)


def test_the_window_of_norms_survives_reordered_groups(tmp_path):
    def parts(order):
        model = mlp()
        groups = [{"params": layer.parameters()} for layer in model[::2]]
        return model, optim.AdamW(groups[::order], clip=optim.Clip(spike_sigma=3))

    saved, loaded = parts(1), parts(-1)
    train(saved[1], saved[0].parameters(), 4)
    save_checkpoint(tmp_path, *saved)
    load_checkpoint(tmp_path, *loaded)
    windows = [optimizer.state_dict()["param_groups"][0]["norm_window"] for _, optimizer in (saved, loaded)]
    assert windows[0] == windows[1] and len(windows[0]) == 4


def test_a_save_erases_nothing_of_the_users(tmp_path):
    run = Run({"optimizer": "adamw"})
    (dataset := tmp_path / "data-202601011200").mkdir()
    save_checkpoint(tmp_path, *run.parts.values())
    assert dataset.is_dir()
    torch.distributed.checkpoint.save({"loader": torch.tensor(5)}, checkpoint_id=tmp_path / "other")
    before = {path: path.read_bytes() for path in (tmp_path / "other").iterdir()}
    with pytest.raises(ValueError, match="has 'loader' in its checkpoint, which this save would erase"):
        save_checkpoint(tmp_path / "other", *run.parts.values())
    assert before == {path: path.read_bytes() for path in (tmp_path / "other").iterdir()}


def test_a_save_into_a_copy_made_of_links_leaves_the_original_whole(tmp_path):
    save_checkpoint(tmp_path / "best", *(run := Run({"optimizer": "adamw"}).train(range(2))).parts.values())
    shutil.copytree(tmp_path / "best", tmp_path / "work", copy_function=os.symlink)
    save_checkpoint(tmp_path / "work", *run.train([2]).parts.values())
    for name, steps in ("best", 2), ("work", 3):
        load_checkpoint(tmp_path / name, *run.parts.values())
        assert run.scheduler.last_epoch == steps


def test_a_save_that_fails_raises_its_cause_and_leaves_nothing(tmp_path):
    model = WithExtraState(2, 2)
    model.extra = (number for number in range(2))
    with pytest.raises(TypeError, match="cannot pickle"):
        save_checkpoint(tmp_path, model, optim.AdamW(model.parameters()))
    assert not list(tmp_path.iterdir())


def test_another_of_torchs_schedulers_is_refused_and_nothing_changes(tmp_path):
    first, second = Run({"optimizer": "adamw"}).train(range(2)), Run({"optimizer": "adamw"})
    save_checkpoint(tmp_path, first.model, first.optimizer, torch.optim.lr_scheduler.StepLR(first.optimizer, 2))
    second.scheduler = second.parts["scheduler"] = torch.optim.lr_scheduler.LambdaLR(second.optimizer, lambda step: 1)
    assert_refused(second, tmp_path, "is no LambdaLR: it lacks 'lr_lambdas'")
    second.scheduler = second.parts["scheduler"] = torch.optim.lr_scheduler.ChainedScheduler([second.scheduler])
    assert_refused(second, tmp_path, "is no ChainedScheduler")


def test_names_that_differ_only_by_a_wrappers_are_refused(tmp_path):
    model = nn.Linear(2, 2)
    model.module = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"'module.weight'.* cannot tell them apart"):
        save_checkpoint(tmp_path, model, optim.AdamW(model.parameters()))
