import json
import math
import re

import pytest
import yaml

from optim_hparams import Recipe, registry
from optim_hparams.backends import selfcheck
from optim_hparams.backends.cpu import passes
from optim_hparams.cli import doctor, main
from tests.helpers import FIXTURES, ROOT

YAMLS = ROOT / "yamls"


@pytest.fixture
def command(capsys):
    def run(*words):
        status = main(list(map(str, words)))
        return status, *capsys.readouterr()

    return run


def test_list_shows_source_and_fusing(command):
    rows = {line.split()[0]: line.split()[1:3] for line in command("list")[1].splitlines() if line.strip()}
    assert set(registry) <= set(rows)
    assert [rows[key] for key in ("lamb", "adagrad", "yogi")] == [
        ["optim_hparams", "yes"],
        ["torch", "no"],
        ["torch-optimizer", "no"],
    ]


@pytest.mark.parametrize("key", list(registry))
def test_every_template_loads_as_the_defaults(key, command, write):
    required = {"lr": 0.1} if key == "decoupled_sgdw" else {}
    rules = {"hidden_matrices": {"kind": "hidden_matrix", "optimizer": "muon"}}
    expected = Recipe("adamw", {"rules": rules}) if key == "muon" else Recipe(registry[key](**required))
    assert Recipe.load(write(command("template", key)[1])) == expected


def test_a_templates_commented_sections_load_too(command, write):
    lines = [line for line in command("template", "adamw")[1].splitlines() if not line.startswith(("# The", "# For"))]
    assert Recipe.load(write("\n".join(line.removeprefix("# ") for line in lines))).clip.threshold == 1


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_show_converts_a_file(flags, command, write):
    status, out, err = command("show", "-f", FIXTURES / "dialects" / "deepspeed.json", "--beta2=0.95", *flags)
    assert (status, err.count("\n"), "not carried over" in err) == (0, 1, True)
    assert Recipe.load(write(out)) == Recipe({"adamw": {"betas": [0.9, 0.95]}}, clip=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("shwo", "did you mean 'show'"),
        ("template adamww", "did you mean 'adamw'"),
        ("show -f nowhere.yaml", "no such file"),
        ("show --optimizer adamw --lrr 5", "did you mean '--lr'"),
        ("show --optimizer adamw --momentum 5", "unknown flag '--momentum'"),
        ("show --optimizer adamw --lr -1", "--lr: optimizer.adamw.lr: must be"),
        ("show --optimizer \x1b[31m", r"\x1b[31m"),
        ("explain --optimizer sgd --model nowhere:net", "cannot import nowhere"),
        ("explain --optimizer sgd --model gpt2", "Write hf:gpt2"),
        ("explain --optimizer sgd --model tests.helpers:mlpp", "did you mean 'mlp'"),
        ("explain --optimizer sgd --model tests.helpers:mlp --plot x.png", "--total-steps"),
        ("explain --optimizer sgd --model tests.helpers:mlp --plot x.png --max_duration 3ep", "--steps-per-epoch"),
        ("train --optimizer sgd --task tests.helpers:mlp", "must return"),
        ("train --optimizer sgd --batch-size 9999", "more than the task's"),
        ("train --optimizer sgd --device warp", "cannot use the device"),
        ("train --resume nowhere", "cannot resume"),
    ],
)
def test_bad_input_gives_one_line_and_status_2(words, message, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, err = command(*words.split())
    assert (status, err.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert message in err


def test_help_lists_the_chosen_optimizers_flags(capsys):
    with pytest.raises(SystemExit):
        main(["train", "-f", str(YAMLS / "decoupled_adamw.yaml"), "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--lr X Learning rate. (default: 0.001)" in text
    assert "--beta2" in text and "--no-amsgrad" in text and "--momentum" not in text


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("--optimizer sgd --scheduler wsd", "--scheduler.t_decay X Length of the final decay. (no default)"),
        (f"-f {YAMLS / 'gpt_pretraining.yaml'}", "--scheduler.1.values"),
        ("", "--kernel.state_dtype X auto, fp32, bf16 or 8bit"),
    ],
)
def test_help_lists_the_flags_of_the_schedule_and_the_kernel(words, shown, capsys):
    with pytest.raises(SystemExit):
        main(["show", *words.split(), "--help"])
    assert shown in " ".join(capsys.readouterr().out.split())


def test_a_switch_of_the_kernel_needs_no_value(command):
    assert "offload: true" in command("show", "--optimizer", "sgd", "--kernel.offload")[1]


def test_several_files_name_the_run_after_the_last(command, write, tmp_path, monkeypatch, undrawn):
    monkeypatch.chdir(tmp_path)
    files = "-f", write("optimizer: sgd\nclip: 3", "base.yaml"), "-f", write("max_duration: 1", "short.yaml")
    assert command("train", *files)[0] == command("show", *files)[0] == 0
    assert Recipe.load("runs/short/recipe.yaml") == Recipe("sgd", clip=3, max_duration=1)


def test_explain_says_which_model_it_took(command, write):
    first = command("explain", "-f", write("model_name_or_path: a/b\nlearning_rate: 1e-4"))[1].splitlines()[0]
    assert "default task, optim_hparams.trainer.digits:convnet" in first and first.endswith("--model hf:a/b")
    assert command("explain", "--optimizer=sgd", "--model=tests.helpers:mlp")[1].startswith("model: tests.helpers:mlp")


@pytest.mark.parametrize("prefix", ["", "hf:"])
def test_explain_plans_a_transformers_model_from_its_configuration_alone(prefix, command, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16")
    config.save_pretrained(tmp_path)
    status, out, _ = command("explain", "--optimizer=adamw", "--model", f"{prefix}{tmp_path}")
    assert (status, "a LlamaForCausalLM" in out, "stochastic" in out) == (0, True, True)
    assert "6,738,415,616 elements" in out  # Llama 7B's published size


def test_explain_runs_no_code_of_a_model(command, write, tmp_path):
    pytest.importorskip("transformers")
    write(json.dumps({"model_type": "odd", "auto_map": {"AutoConfig": "code.Config"}}), "config.json")
    write(f"open({str(tmp_path / 'ran')!r}, 'w')", "code.py")
    status, _, err = command("explain", "--optimizer=adamw", "--model", tmp_path)
    assert (status, "never run" in err, (tmp_path / "ran").exists()) == (2, True, False)


def test_explain_prints_the_plan_and_draws_it(command, tmp_path):
    rule = "param_groups.rules.$\\x$[b]={match: 'head.*', lr_mult: 2}"
    status, out, _ = command("explain", "-f", YAMLS / "vit_finetuning.yaml", rule, "--plot", tmp_path / "plan.png")
    assert (status, "blocks.[0-2].linear1.weight" in out, "rule $\\x$[b]" in out) == (0, True, True)
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_explain_draws_every_scheduled_field(command, tmp_path, drawn):
    words = "--model", "tests.helpers:mlp", "--total-steps", 100, "--plot", tmp_path / "plan.svg"
    assert command("explain", "-f", YAMLS / "gpt_pretraining.yaml", *words)[0] == 0
    at_step_5 = {axis.get_ylabel(): [line.get_ydata()[5] for line in axis.lines] for axis in drawn[0].axes}
    expected = {
        "lr": [3e-3, 0.02],
        "momentum": [math.nan, 0.9],
        "weight_decay": [0, 0.19],
        "clip threshold (norm)": [1],
    }
    assert at_step_5 == {field: pytest.approx(values, nan_ok=True) for field, values in expected.items()}
    assert len({tuple(line.get_color() for line in axis.lines) for axis in drawn[0].axes[:3]}) == 1


def test_the_schema_accepts_our_files_and_rejects_mistakes(command):
    jsonschema = pytest.importorskip("jsonschema")
    schema = json.loads(command("schema")[1])
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for path in YAMLS.glob("*.yaml"):
        validator.validate(yaml.safe_load(path.read_text()))
        validator.validate(Recipe.load(path).to_dict())
    mistakes = ["optimizer: adamww", "optimizer: {sgd: {lr: fast}}", "clip: {treshold: 1}", "kernel: {backend: gpu}"]
    mistakes += [
        "scheduler: {piecewise: {value: [1]}}",
        "scheduler: {wsd: {shape: round}}",
        "scheduler: {plateau: {mode: 1}}",
    ]
    assert [text for text in mistakes if validator.is_valid(yaml.safe_load(text))] == []


def test_doctor_checks_each_back_end_and_says_why_one_is_missing(command, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    status, out, _ = command("doctor")
    rows = {line.split()[0]: line for line in out.splitlines()[3:]}
    assert (status, "GB/s" in rows["cpu"], "GB/s" in rows["torch"]) == (0, True, True)
    assert "GB/s" in rows["triton"] or ("unavailable" in rows["triton"] and "torch" in rows["triton"])


@pytest.mark.parametrize(("old", "new"), [("fmul", "fadd"), ("llvm.sqrt.v32", "llvm.fabs.v32")])
def test_doctor_names_the_optimizer_whose_kernel_is_wrong(old, new, no_kernels_yet, monkeypatch):
    sound = passes.source
    monkeypatch.setattr(doctor, "BUILT_IN", {"rmsprop": doctor.BUILT_IN["rmsprop"]})
    monkeypatch.setattr(passes, "source", lambda *args: sound(*args).replace(old, new))
    if "fabs" in new:  # as if the check before first use had missed it
        monkeypatch.setattr(selfcheck, "check", lambda *_: None)
    assert re.match(r"WRONG rmsprop", " ".join(doctor._examine("cpu", "cpu")), re.IGNORECASE)
