"""Under Trainer, everything that should train does, and what is logged and saved is what ran."""

import shutil

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from optim_hparams import Recipe
from tests.helpers import FIXTURES, mlp, noise
from tests.integrations.reference import INPUTS, RECIPE, TARGETS, batch_norm_by_torch, by_torch, network, with_lr
from tests.integrations.test_transformers import DATA, QUIET, Regression, llama, texts, trainer_for, transformers

from optim_hparams.integrations.transformers import RecipeMixin, RecipeTrainer  # isort: skip

SAVING = {"save_strategy": "steps", "save_steps": 4}


class Logger(transformers.TrainerCallback):
    """As W&B's and TensorBoard's, it reads the arguments when the run begins."""

    def on_train_begin(self, args, *_, **__):
        self.seen = args.learning_rate, args.weight_decay


@pytest.mark.parametrize("recipe", [None, {"optimizer": {"adamw": {"lr": 1e-5}}}])
def test_bf16_weights_move_at_a_small_lr(recipe, tmp_path):
    class Descent(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.full((9000,), 0.03, dtype=torch.bfloat16))

        def forward(self, x, labels):
            return {"loss": self.weight.float().sum()}

    steady = {} if recipe else {"learning_rate": 1e-5, "lr_scheduler_type": "constant"}
    model, arguments = Descent(), transformers.TrainingArguments(tmp_path, max_steps=20, **steady, **QUIET)
    RecipeTrainer(model, arguments, train_dataset=DATA, recipe=recipe).train()
    assert (Descent().weight.double() - model.weight).mean().item() == pytest.approx(2e-4, rel=0.03)


def test_the_averages_cover_the_buffers_also_after_a_resume(tmp_path):
    def with_batch_norm():
        (model := Regression()).layers.insert(1, nn.BatchNorm1d(3))
        return model

    recipe = {"optimizer": {"sgd": {"lr": 0.05, "ema_decay": 0.8}}}
    expected = mse_loss(batch_norm_by_torch()[1](INPUTS), TARGETS).item()
    for checkpoint in (None, str(tmp_path / "checkpoint-4")):
        trainer = trainer_for(tmp_path, recipe, SAVING, model_init=with_batch_norm, averaged=True)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert trainer.evaluate(DATA)["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:the recipe replaces")
def test_what_the_host_trains_besides_the_model_trains(tmp_path):
    class Host(transformers.Trainer):
        """As sentence-transformers' trainer, whose loss holds the model and a classifier."""

        def get_optimizer_cls_and_kwargs(self, args, model=None):
            cls, kwargs = super().get_optimizer_cls_and_kwargs(args, model)
            return cls, {**kwargs, "optimizer_dict": [{"params": list(self.loss.parameters())}]}

        def compute_loss(self, model, inputs, **kwargs):
            return mse_loss(self.loss(inputs["x"]), inputs["labels"]) + 0 * self.teacher(inputs["x"]).sum()

    class Ours(RecipeMixin, Host):
        pass

    whole = network()
    arguments = transformers.TrainingArguments(tmp_path, max_steps=8, remove_unused_columns=False, **QUIET)
    trainer = Ours(whole[0], arguments, train_dataset=DATA, recipe=RECIPE)
    trainer.loss, trainer.teacher = whole, network()
    trainer.train()
    torch.testing.assert_close(whole.state_dict(), by_torch()[0])
    assert trainer.optimizer.param_groups[0]["param_names"] == ["weight", "bias", "loss.2.weight", "loss.2.bias"]


def grouped(lr, mult, muon_lr):
    rules = {
        "bias": {"ndim": 1, "lr_mult": mult},
        "hidden": {"match": "*0.weight", "optimizer": {"muon": {"lr": muon_lr}}},
    }
    return {**with_lr(lr), "param_groups": {"rules": rules}}


@pytest.mark.filterwarnings("ignore:the checkpoint's")
@pytest.mark.parametrize(
    ("saved", "configured"),
    [(with_lr(0.01), with_lr(0.001)), (grouped(0.01, 2, 0.1), grouped(0.001, 3, 0.3))],
    ids=["lr", "multipliers"],
)
@pytest.mark.parametrize("resume", [None, "config"])
def test_the_saved_recipe_and_the_loggers_say_what_ran(saved, configured, resume, tmp_path):
    trainer_for(tmp_path, saved, SAVING).train()
    trainer = trainer_for(tmp_path, configured, SAVING, callbacks=[logger := Logger()], resume=resume)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    written, ran = Recipe.load(tmp_path / "checkpoint-8/recipe.yaml"), Recipe.load(configured if resume else saved)
    assert written.optimizer.lr == logger.seen[0] == ran.optimizer.lr
    found, expected = ({name: each.lr for name, each in recipe.plan(Regression()).items()} for recipe in (written, ran))
    assert found == pytest.approx(expected)


def test_the_loggers_and_the_card_have_the_values_of_a_given_optimizer(tmp_path):
    model, arguments = llama(), transformers.TrainingArguments(tmp_path, max_steps=2, **QUIET)
    optimizers = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.3), None
    trainer = RecipeTrainer(
        model, arguments, train_dataset=texts(), optimizers=optimizers, callbacks=[logger := Logger()]
    )
    trainer.train()
    trainer.create_model_card()
    assert logger.seen == (2e-3, 0.3)
    assert "learning_rate: 0.002" in (tmp_path / "README.md").read_text()
    assert arguments.learning_rate == 5e-5


RELEASED_RECIPE = {
    "optimizer": {"adamw": {"lr": 0.01, "ema_decay": 0.9}},
    "param_groups": {"no_decay": ["bias"]},
    "clip": 0.5,
    "scheduler": {"cosine_decay": {"t_warmup": 2}},
}


def test_a_run_of_release_0_3_0_resumes(tmp_path):
    class Released(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x, labels):
            return {"loss": mse_loss(self.net(x), labels)}

    shutil.copytree(FIXTURES / "release_0_3_0/trainer", tmp_path, dirs_exist_ok=True)
    data = [{"x": x, "labels": y} for x, y in zip(noise((8, 4), 1), noise((8, 3), 2))]
    trainer = trainer_for(tmp_path, RELEASED_RECIPE, model_init=Released, train_dataset=data)
    trainer.train(resume_from_checkpoint=True)
    torch.testing.assert_close(trainer.model.net.state_dict(), torch.load(tmp_path / "final.pt", weights_only=True))
