"""Subclasses and callbacks that do things in their own way, and runs that are resumed in another."""

import pytest
import torch

from optim_hparams import ConfigError, Recipe, optim
from tests.helpers import assert_identical
from tests.integrations.reference import RECIPE
from tests.integrations.test_transformers import DATA, QUIET, Regression, logged, transformers
from tests.integrations.test_transformers_hosts import EVERY_2, trained

from optim_hparams.integrations.transformers import RecipeTrainer  # isort: skip

pytestmark = pytest.mark.filterwarnings("ignore:the recipe replaces these")


class Replacing(RecipeTrainer):
    """Like the trainers in transformers' examples, it calls no `super()`."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs)
        self.accelerator.backward(loss)
        return loss.detach()

    def evaluate(self, eval_dataset=None, ignore_keys=None, metric_key_prefix="eval"):
        metrics = self.evaluation_loop(self.get_eval_dataloader(), "", metric_key_prefix=metric_key_prefix).metrics
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs, *args):
        self.state.log_history.append(dict(logs))


def test_a_subclass_that_replaces_methods_loses_nothing(tmp_path):
    plateau = {"plateau": {"patience": 0, "threshold": 0.9, "factor": 0.5}}
    recipe = {"optimizer": {"adamw": {"lr": 0.05, "ema_decay": 0.9}}, "scheduler": plateau, "clip": 1}
    settings = {"eval_strategy": "steps", "eval_steps": 1, "logging_steps": 1}
    options = {"settings": settings, "recipe": recipe, "averaged": True, "eval_dataset": DATA}
    plain, own = (trained(cls, tmp_path, **options) for cls in (RecipeTrainer, Replacing))
    assert logged(own, "learning_rate") == [0.05, 0.05, 0.025, 0.0125, 0.00625, 0.003125]
    for key in ("eval_loss", "grad_norm"):
        assert logged(own, key) == logged(plain, key) != []


def test_a_subclass_with_its_own_optimizer_cannot_take_a_recipe(tmp_path):
    class Own(RecipeTrainer):
        def create_optimizer(self, *args):
            self.optimizer = torch.optim.SGD(self.model.parameters())
            return self.optimizer

    with pytest.raises(ConfigError, match="Own makes its own optimizer"):
        trained(Own, tmp_path, recipe=RECIPE)


def test_a_callback_can_change_the_clipping(tmp_path):
    class Tighten(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            args.max_grad_norm /= 4

    options = {"settings": {"optim": "sgd"}, "callbacks": [Tighten]}
    stock, ours = (trained(cls, tmp_path, **options) for cls in (transformers.Trainer, RecipeTrainer))
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())


def with_optimizers(model, optimizers, folder, checkpoint=None, **settings):
    arguments = transformers.TrainingArguments(folder, **{**QUIET, "max_steps": 6, **settings})
    RecipeTrainer(model, arguments, train_dataset=DATA, optimizers=optimizers).train(checkpoint)
    return model.state_dict()


def test_one_trainers_clipping_does_not_reach_the_next(tmp_path):
    model = Regression()
    optimizer = optim.SGD(model.parameters(), lr=0.01)
    for norm in (0.1, 0):
        with_optimizers(model, (optimizer, None), tmp_path, max_grad_norm=norm)
    assert optimizer.clip is None


def test_a_resume_keeps_the_optimizer_and_scheduler_that_were_given(tmp_path):
    def run(checkpoint):
        model = Regression()
        built = Recipe.load({"optimizer": {"adamw": {"lr": 0.05}}, "scheduler": "cosine_decay"}).build(model, 6)
        return with_optimizers(model, built, tmp_path, checkpoint, **EVERY_2)

    whole = run(None)
    assert_identical(run(str(tmp_path / "checkpoint-2")), whole)


@pytest.mark.filterwarnings("ignore:the checkpoint", "ignore:a group joins", "ignore:.*lr")
def test_a_resume_without_its_recipe_says_where_that_is(tmp_path):
    trained(RecipeTrainer, tmp_path, settings=EVERY_2, recipe={"optimizer": "adamw", "scheduler": "cosine_decay"})
    with pytest.warns(UserWarning, match="pass recipe=.*checkpoint-2/recipe.yaml"):
        trained(RecipeTrainer, tmp_path, "checkpoint-2")


def test_a_sweep_reaches_what_refers_to_its_value(tmp_path):
    pytest.importorskip("optuna")
    rules = {"biases": {"kind": "bias", "lr": "${optimizer.adamw.lr * 2}"}}
    trainer = RecipeTrainer(
        model_init=lambda: Regression(),
        args=transformers.TrainingArguments(tmp_path, **{**QUIET, "max_steps": 1}),
        train_dataset=DATA,
        eval_dataset=DATA,
        recipe={"optimizer": {"adamw": {"lr": 0.05}}, "param_groups": {"rules": rules}},
    )
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_categorical("learning_rate", [0.001])}, n_trials=1
    )
    assert [group["lr"] for group in trainer.optimizer.param_groups] == [0.001, 0.002]
