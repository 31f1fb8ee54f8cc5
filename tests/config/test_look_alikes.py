"""Files that are nearly a known tool's, settings that are easily missed, and the limits of every format."""

import os
import subprocess
import sys
import warnings

import pytest
from torch import nn

from optim_hparams import ConfigError, Recipe
from tests.helpers import environment, run_python, train

TRAINER = {"learning_rate": 1e-4, "num_train_epochs": 1}
AXOLOTL = {"base_model": "x", "learning_rate": 1e-4, "warmup_steps": 2}


def loaded(file, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return Recipe.load(file, **options), " ".join(str(own.message) for own in caught)


def test_a_look_alike_is_told_whose_defaults_it_got():
    swift = {**TRAINER, "model": "Qwen/Qwen3", "train_type": "lora", "adam_beta1": 0.8}
    warning = loaded(swift)[1]
    assert all(part in warning for part in ("one of transformers", "weight_decay 0.0", "adam_beta2 0.999", "linear"))
    assert "adam_beta1" not in warning
    assert loaded(swift, dialect="transformers")[1] == loaded({**swift, "model_name_or_path": "x"})[1] == ""
    assert "one of timm" in loaded({"opt": "adamw", "sched": "cosine", "lr": 1e-3, "distillation_type": "hard"})[1]


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ({**AXOLOTL, "jagged_restart_steps": 150}, "jagged_restart_steps"),
        ({**AXOLOTL, "optimizer": "ademamix", "adam_beta3": 0.5}, "adam_beta3"),
        ({**TRAINER, "warmup_ratio": 0.1, "warmup_steps": 5}, "warmup_ratio"),
        ({**TRAINER, "optim": "paged_adamw_32bit"}, "kernel.offload"),
    ],
)
def test_what_is_not_read_is_named(file, named):
    assert named in loaded(file)[1]


@pytest.mark.parametrize(
    ("optim", "given"),
    [("rmsprop", "momentum=0.9,centered=yes"), ("sgd", "momentum=0.5,nesterov=1"), ("adagrad", "lr_decay=0.1"),
     ("ademamix", "beta1=0.8,eps=1e-6")],
)  # fmt: skip
def test_optim_args_are_applied_as_by_trainer(optim, given, tmp_path):
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(tmp_path, optim=optim, optim_args=given, use_cpu=True)
    theirs, ours = transformers.Trainer.get_optimizer_cls_and_kwargs(arguments)[1], Recipe.load(arguments).optimizer
    shared = theirs.keys() - {"optim_bits", "is_paged"}
    assert len(shared) > 1 and all(getattr(ours, key) == pytest.approx(theirs[key]) for key in shared)


@pytest.mark.parametrize("has_embedding", [True, False])
def test_adamw_bnb_8bit_keeps_embeddings_in_fp32_unless_a_rule_says_otherwise(has_embedding):
    model = nn.Sequential((nn.Embedding if has_embedding else nn.Linear)(64, 64), nn.Linear(64, 64))
    rules = {"rules": {"all": {"ndim": 2, "state_dtype": "8bit"}}}
    for own, expected in (({}, not has_embedding), ({"param_groups": rules}, True)):
        optimizer, _ = loaded({**TRAINER, "optim": "adamw_bnb_8bit", **own})[0].build(model, 5)
        train(optimizer, model.parameters(), 1)
        assert ["exp_avg_codes" in optimizer.state[layer.weight] for layer in model] == [expected, True]


@pytest.mark.parametrize(
    ("block", "key", "state_dtype", "decay"),
    [
        ({"_component_": "bitsandbytes.optim.PagedAdamW8bit"}, "AdamW", "8bit", 0.01),
        ({"_target_": "bitsandbytes.optim.Adam", "optim_bits": 8}, "AdamW", "8bit", 0),
        ({"_component_": "torchao.optim.AdamW8bit"}, "AdamW", "8bit", 0.01),
        ({"_target_": "timm.optim.Lion", "caution": True, "corrected_weight_decay": False}, "Lion", "auto", 0),
    ],
)
def test_another_librarys_class_is_read_by_the_table(block, key, state_dtype, decay):
    recipe, warning = loaded({"optimizer": {**block, "lr": 0.5}})
    assert (recipe.optimizer.optimizer_cls.__name__, recipe.kernel.state_dtype) == (key, state_dtype)
    assert (recipe.optimizer.weight_decay, recipe.optimizer.cautious) == (decay, "caution" in block)
    assert next(iter(block.values())) in warning


@pytest.mark.parametrize("job", [{"job": {"dump_folder": "x"}}, {}])
def test_torchtitans_schedule_may_be_longer_than_its_run(job):
    schedule = {"warmup_steps": 10, "total_steps": 1000}
    file = {**job, "optimizer": {"name": "AdamW", "lr": 3e-4}, "training": {"steps": 100}, "lr_scheduler": schedule}
    assert 3e-4 * Recipe.load(file).build(nn.Linear(1, 1))[1].factor(99) == pytest.approx(3e-4 * (1 - 89 / 990))


@pytest.mark.parametrize("dialect", [None, "torchtitan"])
@pytest.mark.parametrize(
    "block", [{"optimizer": {"param_groups": [{"pattern": ".*"}]}}, {"optim": {"optimizer": {"a": 1}}}]
)
def test_what_later_torchtitans_save_is_refused_as_theirs(block, dialect):
    with pytest.raises(ConfigError, match=r"torchtitan 0.3 or later"):
        Recipe.load({**block, "training": {"steps": 10}}, dialect=dialect)


def test_only_a_section_that_loads_is_advised_and_a_list_can_be_entered():
    flat = {"optim": "adamw_torch", "learning_rate": 1e-4}
    file = {"training": flat, "jobs": [{"optimizer": {"sgd": {"lr": 2}}}], "other": {"optimizer": {"flavour": "x"}}}
    with pytest.raises(ConfigError, match=r"--section training or jobs.0.optimizer$"):
        Recipe.load(file)
    sections = ("training", "jobs.0", "jobs.0.optimizer")
    assert [loaded(file, section=own)[0].optimizer.lr for own in sections] == [1e-4, 2, 2]


@pytest.mark.skipif(os.name != "posix", reason="it needs bash")
def test_a_pipe_serves_as_a_file(write):
    command = (
        f'"{sys.executable}" -m optim_hparams show -f <(cat "{write("optimizer: {sgd: {lr: 0.375}}")}") --momentum 0.5'
    )
    done = subprocess.run(["bash", "-c", command], env=environment(), capture_output=True, text=True, timeout=300)
    assert "lr: 0.375" in done.stdout, done.stderr


UNDER_CAPS = """
import os, resource, sys
from optim_hparams import ConfigError, Recipe
import optim_hparams.config.hydra_defaults

size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (size + 2**29, -1))
for path in sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(os.times()[:2])) + 20, -1))
    try:
        Recipe.load(path)
    except ConfigError as error:
        print(os.path.basename(path), str(error)[-200:], flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_every_format_is_refused_within_a_cap_on_memory_and_time(write):
    pytest.importorskip("hydra")
    laughs = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
    texts = "a0: x\n" + "".join(f"a{n}: ${{a{n - 1}}}${{a{n - 1}}}\n" for n in range(1, 40))
    for n in range(26):
        write(f"defaults: [h{n - 1}@a, h{n - 1}@b]" if n else "x: 1", f"h{n}.yaml")
    files = {
        "key.toml": "a" + ".a" * 20_000 + " = 1",
        "cut_key.toml": "[a" + ' . "a"' * 100_000,
        "nested.toml": "a = " + "[" * 500_000,
        "cut_text.json": '{"a": "' + '\\"' * 300_000,
        "cut_comment.json": "{" + " /*" * 300_000,
        "nested.json": '{"a":' * 200_000,
        "nested.yaml": "a: " + "[" * 500_000,
        "aliases.yaml": laughs + "optimizer: {sgd: {lr: *a39}}",
        "texts.yaml": texts + "optimizer:\n  sgd:\n    lr: ${a39}",
        "flat.yaml": "? optimizer" + ".a" * 200_000 + "\n: 1",
        "hydra.yaml": "defaults: [h25]",
    }
    lines = run_python("-c", UNDER_CAPS, *(write(text, name) for name, text in files.items())).splitlines()
    assert [line.split()[0] for line in lines] == list(files)
    assert "limit" in lines[0] and "limit" in lines[-1]
