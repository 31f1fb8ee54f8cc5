import warnings

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from optim_hparams import ConfigError, Recipe
from tests.helpers import assert_identical
from tests.integrations.reference import INPUTS, RECIPE, TARGETS, by_torch, network, with_lr

transformers = pytest.importorskip("transformers")

from optim_hparams.integrations.transformers import RecipeMixin, RecipeTrainer  # noqa: E402

DATA = [{"x": x, "labels": y} for x, y in zip(INPUTS, TARGETS)]
QUIET = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}
WARMUP_SHARE = "warmup_ratio" if transformers.__version__ < "5" else "warmup_steps"


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x, labels):
        return {"loss": mse_loss(self.layers(x), labels)}


def trainer_for(folder, recipe=RECIPE, arguments=(), **options):
    arguments = transformers.TrainingArguments(folder, **{**QUIET, "num_train_epochs": 8, **dict(arguments)})
    model = None if "model_init" in options else Regression()
    return RecipeTrainer(model, arguments, **{"train_dataset": DATA, "recipe": recipe, **options})


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


def assert_as_torch(trainer):
    weights, lrs, norms = by_torch()
    torch.testing.assert_close(trainer.model.layers.state_dict(), weights)
    assert logged(trainer, "learning_rate") == pytest.approx(lrs, rel=1e-5)
    assert logged(trainer, "grad_norm") == pytest.approx(norms, rel=1e-5)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, attention_bias=True, **sizes))


def texts():
    rows = torch.randint(2, 16, (10, 6), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"input_ids": row, "labels": row} for row in rows]


@pytest.mark.parametrize(
    "settings",
    [{},
     {"weight_decay": 0.3, "warmup_steps": 2, "lr_scheduler_type": "cosine", "adam_beta2": 0.9, "max_grad_norm": 0.1},
     {"max_grad_norm": 0, "gradient_accumulation_steps": 2, "num_train_epochs": 2.5, WARMUP_SHARE: 0.3},
     {"optim": "adafactor", "weight_decay": 0.1, "max_steps": 5, "lr_scheduler_type": "constant"}],
    ids=["defaults", "decay", "accumulation", "adafactor"],
)  # fmt: skip
def test_without_a_recipe_it_gives_the_stock_trainers_weights(settings, tmp_path):
    settings = {**QUIET, "learning_rate": 0.01, "per_device_train_batch_size": 4, **settings}
    ours, stock = (
        cls(llama().double(), transformers.TrainingArguments(tmp_path, **settings), train_dataset=texts())
        for cls in (RecipeTrainer, transformers.Trainer)
    )
    ours.train(), stock.train()
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=1e-5, atol=1e-6)
    for key in ("learning_rate", "grad_norm"):
        assert logged(ours, key) == pytest.approx(logged(stock, key), rel=1e-5)


@pytest.mark.parametrize("pieces", [1, 4])
def test_it_counts_the_steps_and_logs_lr_and_the_norm_before_clipping(pieces, tmp_path):
    sizes = {"per_device_train_batch_size": 8 // pieces, "gradient_accumulation_steps": pieces}
    trainer = trainer_for(tmp_path, arguments=sizes)
    trainer.train()
    assert_as_torch(trainer)


def test_only_the_recipe_clips(tmp_path):
    """Trainer's own default of 1 lies below the recipe's threshold, and SGD shows the gradient's length."""
    trainer = trainer_for(tmp_path, {"optimizer": {"sgd": {"lr": 1}}, "clip": 2}, {"max_steps": 1})
    trainer.train()
    flat = nn.utils.parameters_to_vector
    assert (flat(trainer.model.parameters()) - flat(network().parameters())).norm().item() == pytest.approx(2, 1e-5)


@pytest.mark.parametrize("warmup", ["4ba", "2ep", "16sp", "160tok", "25%"])
def test_every_unit_of_time_is_sized_by_the_trainer(warmup, tmp_path):
    recipe = {"optimizer": {"sgd": {"lr": 0.04}}, "scheduler": {"constant": {"t_warmup": warmup}}}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = trainer_for(tmp_path, recipe, sizes, tokens_per_sample=10)
    trainer.train()
    assert logged(trainer, "learning_rate") == pytest.approx([0, 0.01, 0.02, 0.03] + [0.04] * 12)


def test_model_init_gives_each_run_its_own_optimizer(tmp_path):
    trainer = trainer_for(tmp_path, model_init=lambda: Regression())
    for _ in range(2):
        trainer.train()
        assert_as_torch(trainer)


def test_resuming_is_exact_and_an_edited_lr_counts_only_if_asked(tmp_path):
    whole = trainer_for(tmp_path, arguments={"save_strategy": "steps", "save_steps": 4})
    whole.train()

    def resumed(recipe, **options):
        trainer = trainer_for(tmp_path / "resumed", recipe, **options)
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
        return trainer.model.layers.state_dict()

    assert_identical(resumed(RECIPE), whole.model.layers.state_dict())
    assert_identical(resumed(with_lr(0.01), resume="checkpoint"), whole.model.layers.state_dict())
    with pytest.warns(UserWarning, match="0.01. Pass resume='config'"):
        assert_identical(resumed(with_lr(0.01)), whole.model.layers.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        torch.testing.assert_close(resumed(with_lr(0.01), resume="config"), by_torch([0.05] * 4 + [0.01] * 4)[0])


def test_8_bit_state_from_the_arguments_resumes_exactly(tmp_path):
    def run(checkpoint=None):
        model = Regression()
        model.layers = nn.Sequential(model.layers[0], nn.Linear(3, 128), nn.Linear(128, 128), nn.Linear(128, 1))
        settings = {**QUIET, "optim": "adamw_8bit", "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        trainer = RecipeTrainer(model, transformers.TrainingArguments(tmp_path, **settings), train_dataset=DATA)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert torch.uint8 in [value.dtype for value in trainer.optimizer.state[model.layers[2].weight].values()]
        return model.state_dict()

    whole = run()
    assert_identical(run(str(tmp_path / "checkpoint-2")), whole)


def test_it_resumes_the_stock_trainers_checkpoint(tmp_path):
    def run(cls, folder, checkpoint=None):
        settings = {**QUIET, "learning_rate": 0.05, "weight_decay": 0.1, "save_strategy": "steps", "save_steps": 3}
        arguments = transformers.TrainingArguments(folder, max_steps=6, **settings)
        trainer = cls(Regression(), arguments, train_dataset=DATA)
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer.model.state_dict()

    expected = run(transformers.Trainer, tmp_path)
    torch.testing.assert_close(run(RecipeTrainer, tmp_path / "ours", str(tmp_path / "checkpoint-3")), expected)


def test_a_plateau_is_fed_each_evaluation(tmp_path):
    recipe = {"optimizer": {"sgd": {"lr": 0.01}}, "scheduler": {"plateau": {"mode": "max", "patience": 0}}}
    trainer = trainer_for(tmp_path, recipe, {"eval_strategy": "epoch", "num_train_epochs": 4}, eval_dataset=DATA)
    trainer.train()
    assert logged(trainer, "learning_rate") == pytest.approx([1e-2, 1e-2, 1e-3, 1e-4])  # the loss never rises


def test_what_would_have_no_effect_is_named(tmp_path):
    with pytest.warns(UserWarning, match="replaces these TrainingArguments: learning_rate, warmup_steps$"):
        trainer_for(tmp_path, arguments={"learning_rate": 0.3, "warmup_steps": 2})
    with pytest.warns(UserWarning, match="8 steps replace the recipe's max_duration of 20ba"):
        trainer_for(tmp_path, {**RECIPE, "max_duration": 20}).train()
    with pytest.raises(ConfigError, match="leave the trainer's own out"):
        trainer_for(tmp_path, optimizer_cls_and_kwargs=(torch.optim.SGD, {}))
    with pytest.raises(ValueError, match="plateau schedule needs evaluations"):
        trainer_for(tmp_path, {"optimizer": "sgd", "scheduler": "plateau"}).train()


def test_one_file_can_feed_both_the_arguments_and_the_recipe(tmp_path):
    file = {"learning_rate": 0.05, "lr_scheduler_type": "cosine", "max_grad_norm": 0.5, "weight_decay": 0.01}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        trainer = trainer_for(tmp_path, Recipe.load({**file, "num_train_epochs": 8}), file)
        trainer.train()
    assert logged(trainer, "learning_rate") == pytest.approx(by_torch()[1], rel=1e-5)


def test_lora_plus_under_trls_trainer_gives_the_weights_of_pefts_own(tmp_path):
    trl, peft, datasets, tokenizers = map(pytest.importorskip, ("trl", "peft", "datasets", "tokenizers"))
    from peft.optimizers import create_loraplus_optimizer

    class SFT(RecipeMixin, trl.SFTTrainer):
        pass

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(16)}, unk_token="0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")

    def trainer_of(cls, **options):
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 4}
        return cls(
            llama(),
            trl.SFTConfig(tmp_path, bf16=False, gradient_checkpointing=False, **sizes, **QUIET),
            train_dataset=datasets.Dataset.from_list(texts()),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
            **options,
        )

    rules = {"b": {"match": "*lora_B*", "lr_mult": 16}}
    optimizer = {"adamw": {"lr": 1e-3, "weight_decay": 0}}
    ours = trainer_of(SFT, recipe=Recipe(optimizer, {"rules": rules}, clip=1, scheduler="linear_decay"))
    ours.train()
    stock = trainer_of(trl.SFTTrainer)
    stock.optimizer = create_loraplus_optimizer(stock.model, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=16)
    stock.train()
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())
    assert all(weight.abs().max() > 0.01 for name, weight in ours.model.named_parameters() if "lora_B" in name)
    assert logged(ours, "learning_rate") == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])


def test_the_schedulers_warning_about_a_resume_reaches_the_user(tmp_path):
    trainer_for(tmp_path, arguments={"save_strategy": "steps", "save_steps": 4}).train()
    with pytest.warns(UserWarning, match="the run's length is not the saved run's"):
        trainer_for(tmp_path, arguments={"num_train_epochs": 16}).train(str(tmp_path / "checkpoint-4"))


def test_without_a_recipe_an_edited_lr_keeps_the_drops_of_a_plateau(tmp_path):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"mode": "max", "patience": 0}}
    settings = {**plateau, "eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 5}
    (whole := trainer_for(tmp_path, None, {**settings, "learning_rate": 0.01}, eval_dataset=DATA)).train()
    resumed = trainer_for(tmp_path, None, {**settings, "learning_rate": 0.02}, eval_dataset=DATA, resume="config")
    resumed.train(str(tmp_path / "checkpoint-5"))
    assert [logged(trainer, "learning_rate")[5] for trainer in (whole, resumed)] == pytest.approx([0.001, 0.002])


def test_arguments_that_contradict_the_recipe_are_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="replaces these TrainingArguments: max_grad_norm$"):
        trainer_for(tmp_path, arguments={"max_grad_norm": 0})
    settings = {"eval_strategy": "epoch", "max_steps": 1, "metric_for_best_model": "loss", "greater_is_better": True}
    with pytest.warns(UserWarning, match="a greater eval_loss is better.*`mode: max`"):
        trainer_for(tmp_path, {"optimizer": "sgd", "scheduler": "plateau"}, settings, eval_dataset=DATA).train()
