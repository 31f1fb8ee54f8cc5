import copy
import math
import pickle

import pytest
import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from optim_hparams import ConfigError, Recipe, optim
from tests.helpers import FIXTURES, assert_identical, mlp, noise
from tests.integrations.reference import INPUTS, RECIPE, TARGETS, batch_norm_by_torch, by_torch, network, with_lr

lightning = pytest.importorskip("lightning")

from optim_hparams.integrations.lightning import configure_optimizers  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


class Module(lightning.LightningModule):
    def __init__(self, recipe=RECIPE, **options):
        super().__init__()
        self.layers, self.recipe, self.options = network(), recipe, options

    def training_step(self, batch):
        return mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return configure_optimizers(self, self.recipe, **self.options)


class Validated(Module):
    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))


class Log(lightning.pytorch.loggers.Logger):
    name, version = "log", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)

    def log_hyperparams(self, params):
        pass

    def column(self, key):
        return [row[key] for row in self.rows if key in row]


def loader(batch_size=8):
    return DataLoader(TensorDataset(INPUTS, TARGETS), batch_size)


def trainer_for(folder, **options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 8, "log_every_n_steps": 1, "logger": Log(), **quiet, **options}
    return lightning.Trainer(accelerator="cpu", default_root_dir=folder, **options)


@pytest.mark.parametrize("pieces", [1, 4])
def test_it_counts_the_steps_and_logs_lr_and_the_norm_before_clipping(pieces, tmp_path):
    trainer, module = trainer_for(tmp_path, accumulate_grad_batches=pieces), Module()
    trainer.fit(module, loader(8 // pieces))
    weights, lrs, norms = by_torch()
    torch.testing.assert_close(module.layers.state_dict(), weights)
    assert trainer.logger.column("lr") == pytest.approx(lrs, rel=1e-5)
    assert trainer.logger.column("grad_norm") == pytest.approx(norms, rel=1e-5)


@pytest.mark.parametrize("warmup", ["2ep", "16sp", "160tok", "25%"])
def test_every_unit_of_time_is_sized_by_the_trainer(warmup, tmp_path):
    recipe = {"optimizer": {"sgd": {"lr": 0.04}}, "scheduler": {"constant": {"t_warmup": warmup}}}
    trainer = trainer_for(tmp_path, accumulate_grad_batches=2)
    trainer.fit(Module(recipe, tokens_per_sample=10), loader(2))
    assert trainer.logger.column("lr") == pytest.approx([0, 0.01, 0.02, 0.03] + [0.04] * 12)


def test_either_may_clip_but_not_both(tmp_path):
    module = Module({**RECIPE, "clip": None})
    trainer_for(tmp_path, gradient_clip_val=0.5).fit(module, loader())
    torch.testing.assert_close(module.layers.state_dict(), by_torch()[0])
    with pytest.raises(ConfigError, match="keep one"):
        trainer_for(tmp_path, gradient_clip_val=0.5).fit(Module(), loader())


def test_resuming_is_exact_and_an_edited_lr_counts_only_if_asked(tmp_path):
    whole = Module()
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_epochs=4, save_top_k=-1)
    trainer_for(tmp_path, callbacks=[saver], enable_checkpointing=True).fit(whole, loader())

    def resumed(recipe, **options):
        module = Module(recipe, **options)
        trainer_for(tmp_path).fit(module, loader(), ckpt_path=tmp_path / "step=4.ckpt")
        return module.layers.state_dict()

    assert_identical(resumed(RECIPE), whole.layers.state_dict())
    with pytest.warns(UserWarning, match="0.01"):
        assert_identical(resumed(with_lr(0.01)), whole.layers.state_dict())
    torch.testing.assert_close(resumed(with_lr(0.01), resume="config"), by_torch([0.05] * 4 + [0.01] * 4)[0])


@pytest.mark.parametrize("warmup", [0, 2])
def test_the_lr_finders_result_survives_the_schedule(warmup, tmp_path):
    finder = lightning.pytorch.callbacks.LearningRateFinder(1e-4, 0.3, 20, early_stop_threshold=None)
    module = Module({**RECIPE, "scheduler": {"cosine_decay": {"t_warmup": warmup}}})
    module.lr = None
    trainer = trainer_for(tmp_path, callbacks=[finder], max_epochs=6)
    trainer.fit(module, loader(2))
    assert module.lr != pytest.approx(0.05, rel=0.1)
    expected = [module.lr * (1 + math.cos(math.pi * step / (24 - warmup))) / 2 for step in range(24 - warmup)]
    assert trainer.logger.column("lr")[warmup:] == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:--lr reaches only")
@pytest.mark.parametrize("way", ["callback", "tuner"])
def test_every_group_keeps_its_ratio_in_the_search_and_after_it(way, tmp_path):
    rules = {"hidden": {"match": "*.0.weight", "optimizer": {"muon": {"lr": 0.2}}}, "slow": {"ndim": 1, "lr_mult": 0.1}}
    recipe, seen = {**RECIPE, "param_groups": {"rules": rules}}, []

    class Tuned(Module):
        lr = 0.05

        def configure_optimizers(self):
            configured = configure_optimizers(self, Recipe.load(recipe, ["--lr", str(self.lr)]))
            optimizer = configured["optimizer"]
            optimizer.register_step_post_hook(lambda *_: seen.append([group["lr"] for group in optimizer.param_groups]))
            return configured

    search = {"min_lr": 1e-4, "max_lr": 0.1, "early_stop_threshold": None}
    finders = [lightning.pytorch.callbacks.LearningRateFinder(num_training_steps=20, **search)] * (way == "callback")
    module, trainer = Tuned(), trainer_for(tmp_path, callbacks=finders)
    if way == "tuner":
        lightning.pytorch.tuner.Tuner(trainer).lr_find(module, loader(2), num_training=20, **search)
    trainer.fit(module, loader(2))
    assert module.lr != pytest.approx(0.05, rel=0.1)
    expected = [module.lr * (1 + math.cos(math.pi * step / 32)) / 2 for step in range(32)]
    assert trainer.logger.column("lr") == pytest.approx(expected, rel=1e-5)
    assert len(seen) == 20 + 32
    assert [lr / lrs[0] for lrs in seen for lr in lrs] == pytest.approx([1, 0.1, 4] * len(seen))


def test_validation_sees_the_averages_of_weights_and_buffers_also_after_a_resume(tmp_path):
    def fit(checkpoint=None):
        module = Validated({"optimizer": {"sgd": {"lr": 0.05, "ema_decay": 0.8}}}, averaged=True)
        module.layers.insert(1, torch.nn.BatchNorm1d(3))
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
        trainer = trainer_for(tmp_path, callbacks=[saver], enable_checkpointing=True)
        trainer.fit(module, loader(), loader(), ckpt_path=checkpoint)
        return trainer.logger.column("val_loss")[-1], module.layers.state_dict()

    live, averaged = batch_norm_by_torch()
    for checkpoint in (None, tmp_path / "step=4.ckpt"):
        loss, weights = fit(checkpoint)
        assert loss == pytest.approx(mse_loss(averaged(INPUTS), TARGETS).item(), rel=1e-5)
        torch.testing.assert_close(weights["3.weight"], live[3].weight)


def test_a_plateau_is_fed_each_validation(tmp_path):
    recipe = {"optimizer": {"sgd": {"lr": 0.01}}, "scheduler": {"plateau": {"mode": "max", "patience": 0}}}
    trainer = trainer_for(tmp_path, max_epochs=4)
    trainer.fit(Validated(recipe), loader(), loader())
    assert trainer.logger.column("lr") == pytest.approx([1e-2, 1e-2, 1e-3, 1e-4])  # the loss never rises
    with pytest.raises(ConfigError, match="needs the metric 'accuracy'"):
        trainer_for(tmp_path).fit(Validated(recipe, monitor="accuracy"), loader(), loader())
    with pytest.raises(ConfigError, match="plateau schedule needs validation"):
        trainer_for(tmp_path).fit(Module(recipe), loader())


@pytest.mark.parametrize("cls", [optim.AdamW, torch.optim.AdamW])
def test_set_clip_reaches_through_the_wrapper(cls, tmp_path):
    class Clipped(Module):
        def configure_optimizers(self):
            optimizer = cls(self.parameters(), lr=0.05)
            return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)]

        def on_train_start(self):
            optim.set_clip(self.optimizers(), 0.5)

    module = Clipped()
    trainer_for(tmp_path).fit(module, loader())
    torch.testing.assert_close(module.layers.state_dict(), by_torch()[0])


class WithBackbone(Module):
    def __init__(self, recipe):
        super().__init__(recipe)
        self.backbone = self.layers[0]


class WithBackboneOnTorch(WithBackbone):
    def configure_optimizers(self):
        trained = [param for param in self.parameters() if param.requires_grad]
        optimizer = getattr(torch.optim, self.recipe)(trained, lr=0.1)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 32)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.parametrize("resumes", [False, True])
def test_a_backbone_that_is_unfrozen_gets_each_factor_once(name, resumes, tmp_path):
    if name == "Adagrad" and torch.__version__ < "2.7":
        pytest.skip("this torch's Adagrad makes no state for a group that is added")

    def fit(module, epochs, checkpoint=None):
        unfreeze = lightning.pytorch.callbacks.BackboneFinetuning(2, initial_denom_lr=1)
        trainer = trainer_for(tmp_path, max_epochs=epochs, callbacks=[unfreeze], limit_train_batches=4)
        trainer.fit(module, loader(2), ckpt_path=checkpoint)
        return trainer

    def trained(kind, recipe):
        if resumes:
            fit(kind(recipe), 3).save_checkpoint(tmp_path / "saved.ckpt")
        return fit(kind(recipe), 5, tmp_path / "saved.ckpt" if resumes else None)

    schedule = {"linear_decay": {"t_max": 32}}
    trainer = trained(WithBackbone, {"optimizer": {name.lower(): {"lr": 0.1}}, "scheduler": schedule})
    torch.testing.assert_close(trainer.model.state_dict(), trained(WithBackboneOnTorch, name).model.state_dict())

    twin = copy.deepcopy(trainer.optimizers[0])
    twin.add_param_group({"params": [torch.zeros(1)]})
    assert len(twin.param_groups) == len(trainer.optimizers[0].param_groups) + 1


def test_unfreezing_at_the_start_of_a_warm_up_is_a_warning(tmp_path):
    module = WithBackbone({"optimizer": {"sgd": {"lr": 0.1}}, "scheduler": {"constant": {"t_warmup": 4}}})
    trainer = trainer_for(tmp_path, max_epochs=1, callbacks=[lightning.pytorch.callbacks.BackboneFinetuning(0)])
    with pytest.warns(UserWarning, match="will never train"):
        trainer.fit(module, loader())


class Manual(Module):
    """Each of the two layers has a recipe of its own."""

    def __init__(self, steps_the_schedules=True, **options):
        super().__init__({"optimizer": {"sgd": {"lr": 0.01}}, "scheduler": "linear_decay"}, **options)
        self.automatic_optimization, self.steps_the_schedules = False, steps_the_schedules

    def training_step(self, batch):
        self.zero_grad(), self.manual_backward(super().training_step(batch))
        for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers()):
            optimizer.step()
            if self.steps_the_schedules:
                scheduler.step()

    def configure_optimizers(self):
        return [configure_optimizers(self, self.recipe, model=self.layers[n], **self.options) for n in (0, 2)]


def test_manual_optimization_with_a_recipe_for_each_submodule(tmp_path):
    whole, parts, log = Module(Manual().recipe), Manual(), Log()
    trainer_for(tmp_path, max_epochs=4).fit(whole, loader())
    trainer_for(tmp_path, max_epochs=4, logger=log).fit(parts, loader())
    torch.testing.assert_close(parts.state_dict(), whole.state_dict())
    assert log.column("layers.0/lr") == log.column("layers.2/lr") == pytest.approx([0.01, 0.0075, 0.005, 0.0025])


def test_manual_optimization_is_told_what_would_keep_the_schedule_from_its_end(tmp_path):
    with pytest.warns(UserWarning, match=r"self.lr_schedulers\(\).step\(\)"):
        trainer_for(tmp_path, max_epochs=1).fit(Manual(steps_the_schedules=False), loader())
    with pytest.warns(UserWarning, match="all optimizers together"):
        trainer_for(tmp_path, max_steps=4).fit(Manual(), loader())
    trainer_for(tmp_path, max_steps=4, logger=(log := Log())).fit(Manual(total_steps=2), loader())
    assert log.column("layers.0/lr") == pytest.approx([0.01, 0.005])


@pytest.mark.parametrize(("accumulation", "epochs"), [({0: 4}, 4), ({0: 2, 1: 4}, 3)])
def test_an_accumulation_callback_counts_in_the_runs_length(accumulation, epochs, tmp_path):
    callbacks, log = [lightning.pytorch.callbacks.GradientAccumulationScheduler(accumulation)], Log()
    module = Module({"optimizer": {"sgd": {"lr": 0.1}}, "scheduler": "linear_decay"})
    trainer_for(tmp_path, max_epochs=epochs, callbacks=callbacks, logger=log).fit(module, loader(2))
    assert log.column("lr") == pytest.approx([0.1, 0.075, 0.05, 0.025])


def test_any_other_change_of_the_runs_length_is_named(tmp_path):
    class Accumulate(lightning.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            trainer.accumulate_grad_batches = 2

    with pytest.warns(UserWarning, match="made for 8 steps, but the run now has 4"):
        trainer_for(tmp_path, max_epochs=2, callbacks=[Accumulate()]).fit(Module(), loader(2))


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_schedule_free_run_is_validated_and_saved_on_its_average(weights_only, tmp_path):
    expected, averages = network(), []
    theirs = pytest.importorskip("schedulefree").AdamWScheduleFree(expected.parameters(), lr=0.1)
    for _ in range(6):
        theirs.train(), theirs.zero_grad(), mse_loss(expected(INPUTS), TARGETS).backward(), theirs.step(), theirs.eval()
        averages.append((copy.deepcopy(expected.state_dict()), mse_loss(expected(INPUTS), TARGETS).item()))

    def fitted(checkpoint=None):
        options = {"every_n_train_steps": 3, "save_top_k": -1, "save_weights_only": weights_only}
        saver, log = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", **options), Log()
        trainer = trainer_for(tmp_path, max_epochs=6, callbacks=[saver], enable_checkpointing=True, logger=log)
        trainer.fit(
            module := Validated({"optimizer": {"adamw_schedule_free": {"lr": 0.1}}}),
            loader(),
            loader(),
            ckpt_path=checkpoint,
        )
        return module.layers.state_dict(), log.column("val_loss")

    weights, losses = fitted()
    assert losses == pytest.approx([loss for _, loss in averages], rel=1e-5)
    saved = torch.load(tmp_path / "step=3.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close([list(saved.values()), weights], [list(averages[2][0].values()), averages[5][0]])
    if not weights_only:
        assert_identical(fitted(tmp_path / "step=3.ckpt")[0], weights)


def test_a_schedule_free_fit_leaves_nothing_in_copies_of_the_module_or_in_the_trainer(tmp_path):
    class Copier(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            pickle.loads(pickle.dumps(module)).state_dict()
            modes.append(trainer.optimizers[0].param_groups[0]["train_mode"])

    modes = []
    trainer = trainer_for(tmp_path, max_epochs=2, callbacks=[Copier()])
    callbacks = list(trainer.callbacks)
    trainer.fit(Module({"optimizer": {"adamw_schedule_free": {"lr": 0.1}}}), loader())
    assert modes == [True, True]
    assert trainer.callbacks == callbacks


def test_a_run_of_release_0_3_0_resumes(tmp_path):
    class Released(Module):
        def __init__(self):
            recipe = {"optimizer": {"adamw": {"lr": 0.01, "ema_decay": 0.9}}, "param_groups": {"no_decay": ["bias"]}}
            super().__init__({**recipe, "clip": 0.5, "scheduler": {"cosine_decay": {"t_warmup": 2}}})
            del self.layers
            self.net = mlp()

        def training_step(self, batch):
            return mse_loss(self.net(batch[0]), batch[1])

    folder, data = FIXTURES / "release_0_3_0/lightning", TensorDataset(noise((8, 4), 1), noise((8, 3), 2))
    trainer_for(tmp_path).fit(module := Released(), DataLoader(data, 8), ckpt_path=folder / "step=4.ckpt")
    torch.testing.assert_close(module.net.state_dict(), torch.load(folder / "final.pt", weights_only=True))


@pytest.mark.parametrize("as_model", [lambda layers: layers, lambda layers: {"part": layers}], ids=["slice", "mapping"])
def test_each_optimizer_of_an_unnamed_part_ends_on_its_average(as_model, tmp_path):
    class InSlices(Manual):
        def configure_optimizers(self):
            parts = map(as_model, (self.layers[:2], self.layers[2:]))
            return [configure_optimizers(self, {"optimizer": "adamw_schedule_free"}, model=part) for part in parts]

    (trainer := trainer_for(tmp_path, max_epochs=2)).fit(InSlices(), loader())
    assert [optimizer.param_groups[0]["train_mode"] for optimizer in trainer.optimizers] == [False, False]


def test_saving_only_the_live_weights_of_a_run_that_validates_averages_is_warned_of(tmp_path):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_weights_only=True)
    trainer = trainer_for(tmp_path, max_epochs=1, callbacks=[saver], enable_checkpointing=True)
    with pytest.warns(UserWarning, match="with save_weights_only a checkpoint has just the live weights"):
        trainer.fit(Validated({"optimizer": {"adamw": {"ema_decay": 0.9}}}, averaged=True), loader(), loader())
