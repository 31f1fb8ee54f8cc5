"""What the host decides without a recipe, what a recipe says of itself, and the two memory features."""

import copy
import shutil

import pytest
import torch

from optim_hparams import ConfigError, Recipe, optim
from tests.helpers import FIXTURES, assert_identical
from tests.integrations.reference import RECIPE, network
from tests.integrations.test_transformers import (
    DATA,
    QUIET,
    Regression,
    llama,
    logged,
    texts,
    trainer_for,
    transformers,
)

from optim_hparams.integrations.transformers import RecipeMixin, RecipeTrainer  # isort: skip

EVERY_2 = {"save_strategy": "steps", "save_steps": 2}
AVERAGED = {"optimizer": {"adamw": {"lr": 0.5, "ema_decay": 0.6}}}


class OwnGroups(transformers.Trainer):
    def create_optimizer(self):
        groups = [{"params": [own], "lr": 0.01 * n} for n, own in enumerate(self.model.parameters(), 1)]
        self.optimizer = self.optimizer or torch.optim.RMSprop(groups, momentum=0.5)
        return self.optimizer


class OwnSchedule(transformers.Trainer):
    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: step % 3 / 2)
        return self.lr_scheduler


class NothingDecays(transformers.Trainer):
    def get_decay_parameter_names(self, model):
        return []


def trained(cls, folder, checkpoint=None, settings=(), **options):
    settings = {**QUIET, "learning_rate": 0.05, "weight_decay": 0.5, "max_steps": 6, **dict(settings)}
    trainer = cls(Regression(), transformers.TrainingArguments(folder, **settings), train_dataset=DATA, **options)
    trainer.train(checkpoint and str(folder / checkpoint))
    return trainer


def mixed(host):
    return type(host.__name__, (RecipeMixin, host), {})


@pytest.mark.parametrize("host", [OwnGroups, OwnSchedule, NothingDecays])
def test_without_a_recipe_the_hosts_choices_stand_and_a_recipe_names_them(host, tmp_path):
    stock, ours = trained(host, tmp_path), trained(mixed(host), tmp_path, settings=EVERY_2)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())
    assert ours.optimizer.optimizer.backends == {"cpu": 4} and ours.optimizer.optimizer.clip.threshold == 1
    assert (
        ours.args.max_grad_norm
        == torch.load(tmp_path / "checkpoint-2/training_args.bin", weights_only=False).max_grad_norm
        == 1
    )
    assert_identical(trained(mixed(host), tmp_path, "checkpoint-2").model.state_dict(), ours.model.state_dict())
    with pytest.warns(UserWarning, match=f"the recipe replaces {host.__name__}\\."):
        mixed(host)(Regression(), transformers.TrainingArguments(tmp_path, **QUIET), recipe=RECIPE)


def test_an_optimizer_without_an_equivalent_is_kept_with_trainers_clipping(tmp_path):
    with pytest.warns(UserWarning, match="own optimizer steps.*Adagrad"):
        ours = trained(RecipeTrainer, tmp_path, settings={"optim": "adagrad"})
    assert_identical(
        ours.model.state_dict(),
        trained(transformers.Trainer, tmp_path, settings={"optim": "adagrad"}).model.state_dict(),
    )


def test_without_a_recipe_an_edited_lr_counts_only_if_asked(tmp_path):
    trained(RecipeTrainer, tmp_path, settings={**EVERY_2, "lr_scheduler_type": "constant"})
    edited = {"learning_rate": 0.01, "lr_scheduler_type": "constant"}
    for resume, lr in (("config", 0.01), ("checkpoint", 0.05)):
        assert (
            logged(trained(RecipeTrainer, tmp_path, "checkpoint-2", edited, resume=resume), "learning_rate")[2:]
            == [lr] * 4
        )


def test_a_run_that_release_0_2_0_began_without_a_recipe_goes_on(tmp_path):
    shutil.copytree(FIXTURES / "release_0_2_0/trainer", tmp_path, dirs_exist_ok=True)
    weights = trained(RecipeTrainer, tmp_path, "checkpoint-2").model.state_dict()
    torch.testing.assert_close(weights, torch.load(tmp_path / "final.pt", weights_only=True))


@pytest.mark.parametrize("is_installed", [True, False])
def test_adamw_bnb_8bit_keeps_embeddings_in_fp32_with_or_without_bitsandbytes(is_installed, tmp_path, monkeypatch):
    def missing(*args):
        raise ImportError("You need to install `bitsandbytes`")

    if not is_installed:
        monkeypatch.setattr(transformers.Trainer, "get_optimizer_cls_and_kwargs", missing)
    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    arguments = transformers.TrainingArguments(tmp_path, optim="adamw_bnb_8bit", max_steps=1, **QUIET)
    (trainer := RecipeTrainer(model, arguments, train_dataset=texts())).train()
    states = [trainer.optimizer.state[own.weight] for own in (model.model.embed_tokens, model.lm_head)]
    assert ["exp_avg_codes" in own for own in states] == [False, True]


def test_a_sweeps_values_reach_the_recipe_or_are_refused(tmp_path):
    pytest.importorskip("optuna")
    seen = []
    trainer = trainer_for(tmp_path, arguments={"max_steps": 2}, model_init=lambda: Regression(), eval_dataset=DATA)

    def objective(metrics):
        seen.append(logged(trainer, "learning_rate")[0])
        return metrics["eval_loss"]

    for lr in (0.01, 5e-5):  # the second is what the arguments began with
        trainer.hyperparameter_search(lambda trial, lr=lr: {"learning_rate": lr}, objective, 1, backend="optuna")
    assert seen == [0.01, 5e-5]
    with pytest.raises(ConfigError, match="the sweep sets lr_scheduler_type"):
        trainer.hyperparameter_search(lambda trial: {"lr_scheduler_type": "cosine"}, objective, 1, backend="optuna")


def test_the_card_and_each_checkpoint_say_what_ran(tmp_path):
    recipe = Recipe({"lion": {"lr": 3e-3}}, {"rules": {"```": {"ndim": 2, "lr_mult": 2}}})
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, **{**QUIET, **EVERY_2})
    (trainer := RecipeTrainer(llama(), arguments, train_dataset=texts(), recipe=recipe)).train()
    trainer.create_model_card()
    card = (tmp_path / "README.md").read_text()
    assert "- learning_rate: 0.003\n" in card and "- optimizer: Lion" in card and "````yaml" in card
    assert "5e-05" not in card and "adamw_torch" not in card.lower() and "lr_scheduler_type" not in card
    assert Recipe.load(tmp_path / "checkpoint-2/recipe.yaml") == recipe
    saved = torch.load(tmp_path / "checkpoint-2/training_args.bin", weights_only=False)
    assert (saved.learning_rate, saved.max_grad_norm, arguments.learning_rate) == (3e-3, 0, 5e-5)


def test_a_plateau_is_not_fed_on_start_and_needs_one_metric(tmp_path):
    recipe = {"optimizer": {"sgd": {"lr": 0.1}}, "scheduler": {"plateau": {"mode": "max", "patience": 0}}}
    settings, two = {"eval_strategy": "epoch", "num_train_epochs": 3, "eval_on_start": True}, {"a": DATA, "b": DATA}
    for data, metric in ((DATA, None), (two, "eval_b_loss")):
        (
            trainer := trainer_for(tmp_path, recipe, {**settings, "metric_for_best_model": metric}, eval_dataset=data)
        ).train()
        assert logged(trainer, "learning_rate") == pytest.approx([0.1, 0.1, 0.01])
    with pytest.raises(ConfigError, match="eval_a_loss"):
        trainer_for(tmp_path, recipe, settings, eval_dataset=two).train()


class Following(transformers.TrainerCallback):
    """The weights after each step, and their average in float64."""

    def on_train_begin(self, *args, model, **kwargs):
        self.live, self.averages = [], [{name: own.detach().double() for name, own in model.named_parameters()}]

    def on_step_end(self, *args, model, **kwargs):
        self.live.append(copy.deepcopy(dict(model.named_parameters())))
        self.averages.append(
            {name: own.lerp(self.live[-1][name].double(), 0.4) for name, own in self.averages[-1].items()}
        )


def assert_saved_as(trainer, folder, expected):
    trainer.save_model(folder)
    (file,) = folder.glob("*.safetensors")
    saved = pytest.importorskip("safetensors.torch").load_file(file)
    expected = {name.replace(".default", ""): own for name, own in expected.items()}
    torch.testing.assert_close(saved, {name: expected[name] for name in saved}, check_dtype=False)


def test_averaged_evaluates_and_saves_the_averages_and_resumes_exactly(tmp_path):
    settings = {**EVERY_2, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 6, "eval_on_start": True}
    options = {"eval_dataset": DATA, "averaged": True}
    whole = trainer_for(tmp_path, AVERAGED, settings, callbacks=[seen := Following()], **options)
    whole.train()
    (model := Regression()).load_state_dict(seen.averages[4])
    batch = {key: torch.stack([row[key] for row in DATA]) for key in DATA[0]}
    assert logged(whole, "eval_loss")[2] == pytest.approx(model(**batch)["loss"].item(), rel=1e-5)
    assert_saved_as(whole, tmp_path / "final", seen.averages[6])
    assert_identical(dict(whole.model.named_parameters()), seen.live[-1])

    resumed = trainer_for(tmp_path / "resumed", AVERAGED, settings, **options)
    resumed.train(str(tmp_path / "checkpoint-2"))
    with resumed.averaged(), whole.averaged():
        assert_identical(resumed.model.state_dict(), whole.model.state_dict())
        assert resumed.evaluate()["eval_loss"] == logged(whole, "eval_loss")[-1]


@pytest.mark.parametrize("save_only_model", [False, True])
@pytest.mark.parametrize("with_peft", [False, True])
def test_the_best_model_is_the_best_checkpoints_average(with_peft, save_only_model, tmp_path):
    peft, scores = pytest.importorskip("peft"), iter([1, 3, 2])
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM")) if with_peft else llama()
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_only_model": save_only_model}
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=6, eval_strategy="steps", eval_steps=2, **best, **{**QUIET, **EVERY_2}
    )
    data = {"train_dataset": texts(), "eval_dataset": texts(), "compute_metrics": lambda _: {"score": next(scores)}}
    trainer = RecipeTrainer(model, arguments, callbacks=[seen := Following()], recipe=AVERAGED, averaged=True, **data)
    trainer.train()
    assert_saved_as(trainer, tmp_path / "final", seen.averages[4])


@pytest.mark.parametrize("best", [False, True])
def test_a_schedule_free_run_is_evaluated_and_saved_on_its_average(best, tmp_path):
    expected, averages = Regression(), []
    theirs = pytest.importorskip("schedulefree").AdamWScheduleFree(expected.parameters(), lr=0.1)
    batch = {key: torch.stack([row[key] for row in DATA]) for key in DATA[0]}
    for _ in range(5):
        theirs.train(), theirs.zero_grad(), expected(**batch)["loss"].backward(), theirs.step(), theirs.eval()
        averages.append((copy.deepcopy(expected.state_dict()), expected(**batch)["loss"].item()))
    settings = {**EVERY_2, "eval_strategy": "steps", "eval_steps": 2, "max_steps": 5}
    settings |= {"load_best_model_at_end": True, "greater_is_better": True} if best else {}
    recipe = {"optimizer": {"adamw_schedule_free": {"lr": 0.1}}}
    (whole := trainer_for(tmp_path, recipe, settings, eval_dataset=DATA)).train()
    assert logged(whole, "eval_loss")[:2] == pytest.approx([averages[1][1], averages[3][1]], rel=1e-5)
    torch.testing.assert_close(whole.model.state_dict(), averages[1 if best else 4][0])
    assert_saved_as(whole, tmp_path / "final", averages[1 if best else 4][0])
    (resumed := trainer_for(tmp_path, recipe, settings, eval_dataset=DATA)).train(str(tmp_path / "checkpoint-2"))
    assert_identical(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize("recipe", [None, {**AVERAGED, "scheduler": "linear_decay"}])
def test_in_backward_gives_the_same_weights_with_accumulation_and_a_short_last_group(recipe, tmp_path):
    class NoGradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            assert all(own.grad is None for own in model.parameters())

    settings = {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 2,
        "max_grad_norm": 0,
    }
    inside = trainer_for(tmp_path, recipe, settings, in_backward=True, callbacks=[NoGradients()])
    inside.train(), (after := trainer_for(tmp_path, recipe, settings)).train()
    assert_identical(inside.model.state_dict(), after.model.state_dict())
    assert_identical(inside.optimizer.state_dict()["state"], after.optimizer.state_dict()["state"])
    assert inside.optimizer.state_dict()["state"][0]["step"] == 6


@pytest.mark.parametrize(
    ("recipe", "option", "message"),
    [
        (None, "in_backward", "max_grad_norm=0"),
        (RECIPE, "in_backward", "global norm.*in_backward=False"),
        ({"optimizer": "prodigy"}, "in_backward", "sums over all"),
        (RECIPE, "averaged", "ema_decay"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(recipe, option, message, tmp_path):
    trainer = trainer_for(tmp_path, recipe, **{option: True})
    with pytest.raises(ConfigError, match=message):
        trainer.train()
    assert_identical(trainer.model.layers.state_dict(), network().state_dict())


def test_trls_dpo_gets_its_own_weights(tmp_path):
    trl, datasets, tokenizers = map(pytest.importorskip, ("trl", "datasets", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(16)}, unk_token="0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
    rows = [{"prompt": f"2 {n}", "chosen": " 4 5", "rejected": f" 6 {n}"} for n in range(7, 15)]
    settings = {
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,
        "max_steps": 3,
        "bf16": False,
        "gradient_checkpointing": False,
    }
    models = []
    for cls in (trl.DPOTrainer, mixed(trl.DPOTrainer)):
        data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
        (trainer := cls(llama(), llama(), args=trl.DPOConfig(tmp_path, **settings, **QUIET), **data)).train()
        models.append(trainer.model.state_dict())
    torch.testing.assert_close(*models)
    assert isinstance(trainer.optimizer.optimizer, optim.AdamW)
