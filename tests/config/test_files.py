import json
import os

import pytest
import yaml

from optim_hparams import ConfigError, Recipe, registry

CLEAN = """\
optimizer:
  decoupled_adamw:
    lr: 0.003
    weight_decay: 0.00001
    amsgrad: true
clip: 1000
"""
EXPECTED = Recipe(registry["decoupled_adamw"](lr=0.003, amsgrad=True), clip=1000.0)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        *(CLEAN.replace("\n", "\r\n").encode(encoding) for encoding in ("utf-8", "utf-16", "utf-16-be", "utf-32")),
        CLEAN.replace("\n", "  \n"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("0.003", "3e-3").replace("1000", "1.0e3"),
        CLEAN.replace("0.003", "'0.003'").replace("1000", "1_000"),
        CLEAN.replace("true", "True"),
        CLEAN.replace("true", "yes"),
        CLEAN.upper(),
        CLEAN.replace("_", "-"),
        CLEAN + "scheduler:\nparam_groups: {}\nkernel:\n",
        "a: &a {lr: 1, amsgrad: on}\nb: &b 3e-3\noptimizer: {DecoupledAdamW: {<<: *a, lr: *b}}\nclip: 1e3",
        CLEAN.replace("0.003", "${variables.rates[1]}") + "variables: {rates: [3, '${.0}e-3', 5]}",
        CLEAN + "model: !!python/object/apply:os.abort []\ndata: {a: 1, a: 2, b: '${oc.env:NOWHERE}'}\nlr: 5\n",
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        json.dumps({**yaml.safe_load(CLEAN), "name": "\U0001f600"}),
    ],
)
def test_files_as_people_save_them(content, write):
    assert Recipe.load(write(content, "my résumé/a run.yaml"), ignore=["lr", "a.lr"]) == EXPECTED


def test_a_name_alone_is_enough(write):
    assert Recipe.load(write("optimizer: adamw")) == Recipe(registry["adamw"]())


def adamw(line):
    return f"optimizer:\n  adamw:\n    {line}\n"


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        *(
            (adamw(f"lr: {value}"), 3, "optimizer.adamw.lr")
            for value in ("fast", "true", "-1", ".nan", "1e999", "", "[1]")
        ),
        (adamw("lr: 0,001"), 3, "not a comma"),
        ("optimizer: {adamw: {lr: 0,001}}", 1, "not a comma"),
        (adamw("lr: 010"), 3, "octal"),
        (adamw("lr: 1:30"), 3, "base 60"),
        (adamw("betas: [0.9]"), 3, "expected 2 numbers"),
        (adamw("amsgrad: 2"), 3, "true or false"),
        (adamw("weight_decy: 1"), 3, "did you mean 'weight_decay'"),
        (adamw("lr: 1\n    lr: 2"), 4, "duplicate key"),
        (adamw("lr: 1\n    LR: 2"), 4, "duplicate key"),
        (adamw("lr: !!python/object/apply:os.abort []"), 3, "tag !!python/object/apply:os.abort is refused"),
        (adamw("lr: ${nowhere}"), 3, "--lr VALUE"),
        (adamw("lr: ${oc.env:HOME}"), 3, "resolvers are not run"),
        (adamw("lr: ${a}") + "a: ${b}\nb: ${a}", 3, "cycle"),
        (adamw("lr: ???"), 3, "--lr VALUE"),
        ("optimizer:\n\tadamw:", 2, "tab"),
        ("optimizer: adamw\nclip:\n\xa0\xa0threshold: 1", 3, "non-breaking"),
        (adamw("lr:\xa01\n    eps: 1"), 3, "non-breaking"),
        ("```yaml\noptimizer: adamw\n```", 1, "Markdown"),
        ("optimizer: adamw\n---\noptimizer: sgd", 2, "several YAML documents"),
        ("optimizer: [adamw\nclip: 1", 2, "not valid YAML"),
        ("# caf\xe9\noptimizer: sgd".encode("latin-1"), 1, "save it as UTF-8"),
        ("\noptimizer: adamww", 2, "did you mean 'adamw'"),
        ("optimizer: decoupled_sgdw", 1, "lr is required"),
        ("optimizer:\n  adamw:\n  lr: 1", 3, "indent it"),
        ("optimizer:\n  adamw:\n  sgd:", 3, "a second optimizer"),
        ("optimizer: adamw\nlr: 3e-4", 2, r"optimizer: \{adamw: \{lr"),
        ("optimizer: adamw\noptimizer: sgd", 2, "duplicate key"),
        ("optimizer: adamw\nOptimizer: sgd", 2, "duplicate key"),
        ("optimiser: adamw", 1, "did you mean 'optimizer'"),
        ("optimizer: adamw\nschedular: step", 2, "did you mean 'scheduler'"),
        ("optimizer: adamw\nclip: -1", 2, "at least 0"),
        ("optimizer: adamw\nkernel:\n  backend: gpu", 3, "kernel.backend: unknown"),
        ("optimizer: adamw\nparam_groups:\n  no_decay: [biases]", 3, "did you mean 'bias'"),
        ("optimizer: adamw\nscheduler:\n- cosine_with_warmup:\n    alpha_f: 0\n    t_max: soon", 5, "expected a time"),
        ("optimizer: adamw\nmax_duration: 50%", 2, "no length"),
        ("- optimizer", 1, "key: value"),
        ("", None, "no `optimizer` section"),
    ],
)
def test_a_mistake_is_named_with_its_line(content, line, message, write):
    path = write(content)
    with pytest.raises(ConfigError, match=message) as caught:
        Recipe.load(path)
    assert str(caught.value).startswith(f"{path}:{line}: " if line else f"{path}: ")


def test_a_missing_file_suggests_its_neighbour(write):
    path = write(CLEAN)
    with pytest.raises(ConfigError, match=r"no such file.*did you mean .*run\.yaml"):
        Recipe.load(path.with_name("run.yml"))
    with pytest.raises(ConfigError, match="directory"):
        Recipe.load(path.parent)


def test_ignore_leaves_a_trainers_own_keys_alone():
    source = {"optimizer": "sgd", "lr": 5, "scheduler": {"mine": 1}, "min_duration": 1, "kernel_size": 3}
    assert Recipe.load(source, ignore=["scheduler", "lr"]) == Recipe("sgd")


def test_inherits_merges_deeply_and_another_optimizer_replaces(write):
    write("optimizer: {adamw: {lr: 1, eps: 0.5}}\nclip: 3\nscheduler: {step: {step_size: 2}}", "base/a.yaml")
    write("inherits: a.yaml\noptimizer: {AdamW: {LR: 2}}", "base/b.yaml")
    write("clip: {type: value}\nscheduler: cosine_decay", "c.yaml")
    merged = Recipe.load(write("inherits: [base/b.yaml, c.yaml]\noptimizer: adamw"))
    assert merged == Recipe(
        {"adamw": {"lr": 2, "eps": 0.5}}, clip={"type": "value", "threshold": 3}, scheduler="cosine_decay"
    )
    assert Recipe.load(write("inherits: base/b.yaml\noptimizer: {adam: {}}")).optimizer == registry["adam"]()
    write("optimizer:\n  adamw: {lr: slow}", "base/a.yaml")
    with pytest.raises(ConfigError, match=r"a\.yaml:2"):
        Recipe.load(write("inherits: base/a.yaml\noptimizer: {adamw: {eps: 1}}"))


def test_an_alias_of_the_inherited_schedule_merges_with_it(write):
    write("optimizer: sgd\nscheduler: {cosine_with_warmup: {t_warmup: 10}}", "base.yaml")
    merged = Recipe.load(write("inherits: base.yaml\nscheduler: {cosine_decay: {alpha_f: 0.2}}"))
    assert merged == Recipe("sgd", scheduler={"cosine_decay": {"t_warmup": 10, "alpha_f": 0.2}})


def test_a_learning_rate_beside_a_bare_name_draws_a_warning(write):
    with pytest.warns(UserWarning, match="not read: learning_rate"):
        Recipe.load(write("optimizer: adamw\nlearning_rate: 0.1"))


def test_saving_to_a_json_file_writes_json(tmp_path):
    EXPECTED.save(path := tmp_path / "run.json")
    assert json.loads(path.read_text()) == EXPECTED.to_dict()
    assert Recipe.load(path) == EXPECTED


def laughs(reference):
    return "".join(f"a{n}: &a{n} [{', '.join([reference.format(n - 1)] * 9)}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "#" * 2**20, "1 MiB"),
        (CLEAN + "x: " + "[" * 200_000, "limit of 64"),
        (CLEAN + "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 70)), "limit of 64"),
        (CLEAN + "a0: &a0 x\n" + laughs("*a{}"), "aliases expand"),
        (adamw("lr: ${a29}") + "a0: x\n" + laughs("'${{a{}}}'"), "interpolations expand"),
        (CLEAN + "x: &x [*x]", "no anchor"),
        ("inherits: run.yaml", "cycle: run.yaml -> run.yaml"),
    ],
    ids=lambda value: value[-20:],
)
def test_limits(content, message, write):
    with pytest.raises(ConfigError, match=message):
        Recipe.load(write(content))


def test_a_chain_of_32_files_loads_even_if_each_names_its_parent_twice(write):
    write(CLEAN, "0.yaml")
    paths = [write(f"inherits: [{n}.yaml, {n}.yaml]", f"{n + 1}.yaml") for n in range(33)]
    assert Recipe.load(paths[31]) == EXPECTED
    with pytest.raises(ConfigError, match="limit of 32"):
        Recipe.load(paths[32])


def test_omegaconf_resolves_with_its_own_parents_and_only_where_it_matters():
    config = pytest.importorskip("omegaconf").OmegaConf.create(
        {"rate": 0.5, "train": {"optimizer": {"sgd": {"lr": "${rate}"}}, "other": "???", "more": "${nowhere}"}}
    )
    assert Recipe.load(config.train).optimizer.lr == 0.5


def test_a_failed_save_leaves_the_old_file_and_nothing_else(write, monkeypatch):
    path = write(CLEAN)

    def fail(descriptor):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        Recipe("sgd").save(path)
    assert (path.read_text(), list(path.parent.iterdir())) == (CLEAN, [path])
