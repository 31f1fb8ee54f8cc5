"""The dataclasses inside a user's own yahp trainer."""

import io
import itertools
from dataclasses import dataclass
from typing import Optional

import pytest
import yahp
import yaml

from optim_hparams import ClipHparams, ConfigError, OptimizerHparams, Recipe, registry, scheduler_registry
from optim_hparams.hparams import SchedulerHparams
from optim_hparams.integrations.yahp import RecipeMixin
from tests.helpers import random_params

pytestmark = pytest.mark.filterwarnings("ignore")


@dataclass
class Trainer(yahp.Hparams):
    hparams_registry = {"optimizer": registry, "schedulers": scheduler_registry}  # noqa: RUF012

    optimizer: OptimizerHparams = yahp.required("The optimizer.")
    schedulers: list[SchedulerHparams] = yahp.optional("The schedules.", default_factory=list)
    clip: Optional[ClipHparams] = yahp.optional("The clipping.", default=None)  # noqa: UP045


def load(text, *flags):
    return Trainer.create(f=io.StringIO(text), cli_args=list(flags))


def test_loading_with_yahps_flags():
    text = """
    optimizer: {decoupled_adamw: {lr: 1e-3, betas: [0.8, 0.9]}}
    schedulers: [{cosine_decay_with_warmup: {t_warmup: 10ba}}]
    clip: {threshold: 2, scheduler: [{step: {step_size: 5}}]}
    """
    trainer = load(text, "--optimizer.decoupled_adamw.lr", "0.5", "--amsgrad", "true")
    assert trainer.optimizer == registry["decoupled_adamw"](lr=0.5, betas=[0.8, 0.9], amsgrad=True)
    assert load(trainer.to_yaml()) == trainer
    optimizer = trainer.optimizer.initialize_object(random_params())
    assert trainer.schedulers[0].initialize_object(optimizer, total_steps=100).factor(5) == 0.5
    assert type(load(text, "--optimizer", "sgd").optimizer) is registry["sgd"]


@pytest.mark.parametrize("key", list(registry))
def test_each_optimizer_survives_to_yaml(key):
    trainer = Trainer(registry[key](lr=0.25))
    assert load(trainer.to_yaml()) == trainer


def template_of(cls):
    return yaml.safe_load(cls.dumps(add_docs=True))


@pytest.mark.parametrize(("key", "schedule"), list(zip(registry, itertools.cycle(scheduler_registry))))
def test_yahps_template_of_each_class_loads(key, schedule):
    classes = registry[key], scheduler_registry[schedule]
    data = {"optimizer": {key: template_of(classes[0])}, "schedulers": {schedule: template_of(classes[1])}}
    if schedule == "piecewise":  # it needs `factors` or `values`, and a template cannot choose
        data["schedulers"][schedule]["factors"] = [0, 1]
    trainer = Trainer.create(data=data, cli_args=False)
    assert (type(trainer.optimizer), type(trainer.schedulers[0])) == classes


def test_the_trainers_template_offers_every_optimizer():
    assert set(yaml.safe_load(Trainer.dumps())["optimizer"]) == set(registry)


@dataclass
class WholeRecipe(RecipeMixin, yahp.Hparams):
    recipe: Recipe = yahp.required("The recipe.")
    momentum: float = yahp.optional("The trainer's own, which shares a field's name.", default=0.5)

    def __post_init__(self):
        self.lr_seen = self.recipe.optimizer.lr


@dataclass
class TwoRecipes(RecipeMixin, yahp.Hparams):
    generator: "Recipe" = yahp.required("One recipe.")
    critic: Recipe = yahp.optional("Another.", default_factory=lambda: Recipe("sgd"))


def test_a_field_holds_a_whole_recipe_with_its_shorthands_and_flags():
    text = "recipe: {optimizer: adamw, clip: 1.0, scheduler: cosine_decay}"
    flags = ["--lr", "3e-4", "--momentum", "0.7", "--scheduler.t_warmup", "5%", "--recipe.betas", "0.8", "0.9"]
    trainer = WholeRecipe.create(f=io.StringIO(text), cli_args=flags)
    expected = Recipe(
        {"adamw": {"lr": 3e-4, "betas": [0.8, 0.9]}}, clip=1, scheduler={"cosine_decay": {"t_warmup": "5%"}}
    )
    assert (trainer.recipe, trainer.momentum, trainer.lr_seen) == (expected, 0.7, 3e-4)
    trainer.validate()
    assert WholeRecipe.create(f=io.StringIO(trainer.to_yaml()), cli_args=False) == trainer == WholeRecipe(expected, 0.7)
    assert WholeRecipe.create(data=template_of(WholeRecipe), cli_args=False).recipe == Recipe("adamw")


def test_the_field_may_name_a_file_in_any_dialect(write):
    write("optimizer: {name: lion, lr: 0.5}", "configs/foundry.yaml")
    trainer_file, other = write("recipe: foundry.yaml", "configs/trainer.yaml"), write("optimizer: sgd")
    assert WholeRecipe.create(cli_args=["-f", str(trainer_file)]).recipe.optimizer == registry["lion"](lr=0.5)
    replaced = WholeRecipe.create(f=trainer_file, cli_args=["--recipe", str(other), "--recipe.momentum=0.9"])
    assert (replaced.recipe.optimizer, replaced.momentum) == (registry["sgd"](momentum=0.9), 0.5)
    assert WholeRecipe.create(cli_args=["--optimizer", "lion"]).recipe == Recipe("lion")
    with pytest.raises(ValueError, match="required fields"):
        WholeRecipe.create(cli_args=False)


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ({"optimizer": "adamw", "cilp": 1}, [], "recipe.cilp: unknown key 'cilp'; did you mean 'clip'"),
        ({"optimizer": "adamw", "epochs": 1}, [], "recipe.epochs: unknown key"),
        ({"optimizer": {"adamw": {"lrr": 1}}}, [], "recipe.optimizer.adamw.lrr: unknown key"),
        ({"optimizer": "adamw"}, ["--recipe.lrr", "1"], "did you mean 'lr'"),
    ],
)
def test_a_misspelt_key_of_the_recipe_is_an_error(recipe, flags, message):
    with pytest.raises(ConfigError, match=message):
        WholeRecipe.create(data={"recipe": recipe}, cli_args=flags)


def test_each_of_several_recipes_takes_the_flags_with_its_name():
    data = {"generator": {"optimizer": {"adam": {"lr": "${scale / 10}"}}, "scale": 2}}
    trainer = TwoRecipes.create(data=data, cli_args=["--critic.lr", "0.5", "--generator.clip=2"])
    assert trainer == TwoRecipes(Recipe({"adam": {"lr": 0.2}}, clip=2), Recipe({"sgd": {"lr": 0.5}}))
    with pytest.raises(ConfigError, match=r"write --lr as --generator\.lr"):
        TwoRecipes.create(data=data, cli_args=["--lr", "0.5"])


def test_help_has_the_recipes_flags_and_the_trainers(capsys):
    with pytest.raises(SystemExit):
        WholeRecipe.create(data={"recipe": {"optimizer": "lion"}}, cli_args=["--help"])
    text = capsys.readouterr().out
    assert "--beta2" in text and "The trainer's own" in text


@pytest.mark.parametrize(
    ("text", "lr", "clip"),
    [
        ("recipe: {inherits: sub/recipe.yaml, optimizer: {adamw: {lr: 0.001}}}", 0.001, 0.5),
        ("recipe: {inherits: sub/inline.yaml, optimizer: {adamw: {lr: 0.001}}}", 0.001, 0.5),
        ("recipe: {optimizer: {inherits: sub/inline.yaml}}", 0.05, None),
        ("inherits: sub/by_path.yaml", 0.05, 0.5),
        ("inherits: sub/by_path.yaml\nrecipe: {clip: 2}", 0.05, 2),
        ("inherits: sub/inline.yaml\nrecipe: {clip: null}", 0.05, None),
    ],
)
def test_a_recipe_is_inherited_as_its_files_say(text, lr, clip, write, caplog):
    write(recipe := "{optimizer: {adamw: {lr: 0.05}}, clip: 0.5}", "sub/recipe.yaml")
    write("optimizer: sgd", "recipe.yaml")
    write("recipe: recipe.yaml", "sub/by_path.yaml")
    write(f"recipe: {recipe}", "sub/inline.yaml")
    assert WholeRecipe.create(write(text), cli_args=False).recipe == Recipe({"adamw": {"lr": lr}}, clip=clip)
    assert not caplog.records


def test_a_misspelt_key_over_an_inherited_recipe_is_an_error(write):
    write("recipe: {optimizer: adamw}", "base.yaml")
    with pytest.raises(ConfigError, match="did you mean 'clip'"):
        WholeRecipe.create(write("inherits: base.yaml\nrecipe: {clipp: 1}"), cli_args=False)
