"""Whatever a refusal advises works when it is followed."""

import re
import shlex

import pytest
import yaml

from optim_hparams import ConfigError, Recipe
from tests.config.listing import load_and_list

CLASSES = [{"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 1}, {"type": "LinearLR"}]
TRAINER = {"num_train_epochs": 1, "learning_rate": 1e-4}
SAMPLES = {"--optimizer": "adamw", "--scheduler": "cosine_decay"}


def ways_out(message):
    """Each piece of advice in it, as arguments of `Recipe.load`."""
    ignored = re.findall(r"name (?:its )?`(\w+)`[^.]* in `ignore`", message)
    if sections := re.search(r"--section ([\w.]+(?: or [\w.]+)*)", message):
        return [{"section": section, "ignore": ignored} for section in sections[1].split(" or ")]
    ways = [{"ignore": [key]} for key in ignored]
    for flag, value in re.findall(r"(?:[Pp]ass|override) (--[\w.]+|[\w.]+(?==))[ =](\w+)", message):
        value = SAMPLES.get(flag, "0.5") if value.isupper() else value
        ways.append({"overrides": shlex.split(f"{flag}={value}")})
    if dialects := re.search(r"dialect (.*): settle it with --dialect", message):
        ways += [{"dialect": name} for name in dialects[1].split(" or ")]
    for text in re.findall(r"`(optimizer: .*?)`", message):
        ways.append({"keys": yaml.safe_load(text.replace("...", "0.5"))})
    return ways


def refusal_of(source, **options):
    with pytest.raises(ConfigError) as refusal:
        load_and_list(source, **options)
    return str(refusal.value)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("source", "count"),
    [
        ({}, 1),
        ({"optimizer": {"optimizer": "ADAFACTOR"}}, 2),
        ({"optimizer": {"lr": 0.1}}, 2),
        ({"optimizer": {"lr": 0.1, "weight_decay": 0.2}}, 2),
        ({"optimizer": "adamw", "scheduler": CLASSES}, 2),
        ({"optimizer": "adamw", "scheduler": {"name": "cosine", "warmup": 5}}, 2),
        *(({"fit": {"optimizer": optimizer, "scheduler": CLASSES}}, 1) for optimizer in ("adamw", {"name": "adamw"})),
        ({"fit": {"optimizer": {"_target_": "torch.optim.SGD"}, "scheduler": CLASSES}}, 1),
        ({"generator": {"optimizer": "adam"}, "critic": {"optimizer": "sgd"}}, 2),
        ({"optimizer": {"class_path": "SGD"}, "model": {"optimizer": {"class_path": "Adam"}}}, 2),
        ({"optimizer": {"_target_": "their.Optimizer", "lr": 0.1}}, 1),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}, 2),
        ({"optimizer": {"type": "AdamW"}, "gradient_clipping": "auto"}, 1),
        ({"zero_optimization": {"stage": 1}}, 1),
        ({**TRAINER, "optim": "galore_adamw"}, 1),
        ({**TRAINER, "lr_scheduler_type": "rex"}, 1),
        ({"opt": "nadam", "sched": "cosine", "lr": 0.1}, 1),
        ({"opt": "sgd", "sched": "tanh", "lr": 0.1}, 1),
        ({"opt": "sgd", "sched": "cosine"}, 2),
        ({"optimizer": "SGD", "optimizer_params": {}}, 2),
    ],
)
def test_each_way_out_loads(source, count):
    ways = ways_out(refusal_of(source))
    assert len(ways) == count
    for way in ways:
        keys = way.pop("keys", {})
        assert Recipe.load({**source, **keys}, **way).optimizer


def test_the_advice_names_the_files_own_optimizer():
    assert "--optimizer adafactor" in refusal_of({"optimizer": {"optimizer": "ADAFACTOR"}})
    assert load_and_list({"optimizer": {"optimizer": "ADAFACTOR"}}, "--optimizer adafactor") == (
        Recipe("adafactor"),
        [],
    )
