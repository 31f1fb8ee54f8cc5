"""The dataclasses inside a user's own yahp trainer."""

import io
import itertools
from dataclasses import dataclass
from typing import Optional

import pytest
import yahp
import yaml

from optim_hparams import ClipHparams, OptimizerHparams, registry, scheduler_registry
from optim_hparams.hparams import SchedulerHparams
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
