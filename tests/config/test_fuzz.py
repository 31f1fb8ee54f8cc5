"""Whatever comes in, out comes a recipe that survives saving, or a ConfigError."""

import contextlib
import json
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from optim_hparams import ConfigError, Recipe, scheduler_registry
from tests.helpers import FUSED, ROOT, mlp

pytestmark = pytest.mark.filterwarnings("ignore")
more = settings(max_examples=4 * settings.default.max_examples)

WORDS = """
optimizer optimizers param_groups clip scheduler schedulers max_duration kernel inherits adamw sgd lamb lr
betas beta1 weight_decay amsgrad no-amsgrad rules head match regex type ndim lr_mult freeze no_decay
layer_decay rate layers threshold exclude cosine_decay multistep milestones t_warmup backend name params
_target_ class_path init_args model initial_lr default optimizer_params training_hyperparams algorithms
gradient_clipping scale_schedule_ratio parameters disable_grad param_str_match grad_clip_norm trainer
torch.optim.Adam 0 1 all auto ??? ${lr} ${clip} ${.x} 5% 2ep
""".split()  # noqa: SIM905
words = st.sampled_from(WORDS)
scalars = words | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6)
trees = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3), max_leaves=8
)
SEEDS = [
    *(path.read_text() for path in sorted((ROOT / "yamls").glob("*.yaml"))),
    *(path.read_text() for path in sorted((ROOT / "tests/fixtures/dialects").glob("*.*"))),
]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "recipe.yaml"


def assert_sound(scratch, source, overrides=()):
    try:
        recipe = Recipe.load(source, overrides)
    except ConfigError as error:
        assert str(error).isprintable()
        return
    recipe.save(scratch)
    assert Recipe.load(scratch) == Recipe.load(json.loads(json.dumps(recipe.to_dict()))) == recipe


@more
@given(
    st.sampled_from(SEEDS),
    st.lists(st.tuples(st.integers(0, 999), words | st.text("[]{}:,-&*!|>'\"#\n \t$<?", max_size=4))),
    st.binary(max_size=1),
)
def test_edited_files(scratch, seed, edits, tail):
    tokens = re.split(r"([\w.%-]+)", re.sub(r"#.*", "", seed))
    for position, new in edits[:3]:
        tokens[position % len(tokens)] = new
    scratch.write_bytes("".join(tokens).encode() + tail.strip(b"\0"))
    assert_sound(scratch, scratch)


@more
@given(st.sampled_from(SEEDS), st.integers(0, 999), trees)
def test_files_with_one_value_replaced(scratch, seed, position, tree):
    def slots(data):
        for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
            yield from [(data, key), *slots(data[key])]

    data = yaml.safe_load(seed)
    holder, key = (found := list(slots(data)))[position % len(found)]
    holder[key] = tree
    assert_sound(scratch, data)


flags = st.builds(
    lambda prefix, keys, value: prefix + ".".join(keys) + value,
    st.sampled_from(["--", "--", ""]),
    st.lists(words, min_size=1, max_size=4),
    st.just("") | (words | st.text(max_size=5) | trees.map(json.dumps)).map("=".__add__),
)


@more
@given(st.lists(flags | words, max_size=3))
def test_overrides(scratch, overrides):
    assert_sound(scratch, ROOT / "yamls" / "mlp_multipliers.yaml", overrides)


awkward = st.sampled_from(
    ["null", "010", "yes", "???", "<<", "[b]x[/b]", "${a}", "\\${a}", "'\"", "a: b #c", " x ", "rules", "optimizer"]
)
texts = awkward | st.text(st.characters(codec="utf-8"), max_size=8) | st.text("\\${}a", max_size=8)
rules = st.fixed_dictionaries(
    {"match": st.lists(texts, min_size=1, max_size=2), "regex": texts.map(re.escape), "lr": st.floats(0, 1e9)}
)


@given(
    st.sampled_from(FUSED),
    st.floats(0, 1e30),
    st.dictionaries(texts, rules, max_size=3),
    st.sampled_from(list(scheduler_registry)),
)
def test_any_recipe_survives_saving(scratch, key, lr, rules, schedule):
    required = {
        "step": ["step_size"],
        "multistep": ["milestones"],
        "exponential": ["gamma"],
        "cosine_warmrestart": ["t_0"],
        "wsd": ["t_decay"],
        "piecewise": ["at", "factors"],
    }
    settings = dict.fromkeys(required.get(schedule, ()), 3)
    recipe = Recipe({key: {"lr": lr}}, {"rules": rules}, {"exclude": list(rules)}, [{schedule: settings}] * 2, "1e9tok")
    recipe.save(scratch)
    assert Recipe.load(scratch) == Recipe.load(recipe.to_dict()) == recipe
    assert list(recipe.param_groups.rules) == list(rules)


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=12).map("".join)


@more
@given(made_of(*"${}\\.[]()+-*/ ,:0", "${", "**", "a", "b", "9e99", "sqrt(", "min(", "optimizer", "_", "\n", "é", "\0"))
def test_references(scratch, text):
    for value in (text, f"${{{text}}}"):
        assert_sound(scratch, {"a": {"b": [1, "${a.b.0}"]}, "b": value, "optimizer": {"sgd": {"lr": "${b}"}}})


@more
@given(made_of("//", "/*", "*/", '"', "\\", "\n", " ", "x", ","), st.booleans())
def test_json_comments(scratch, text, is_quoted):
    path = scratch.with_suffix(".json")
    path.write_text(
        f'{{"note": {json.dumps(text) if is_quoted else "1 " + text}, "optimizer": {{"sgd": {{"lr": 2}}}}}}'
    )
    assert_sound(scratch, path)
    assert not is_quoted or Recipe.load(path).optimizer.lr == 2


@more
@given(made_of(*"019._e-+% ", "ba", "ep", "dur", "tok", "sp", "inf", "999999999", "K"), st.booleans())
def test_times(scratch, text, is_length):
    file = {"max_duration": text} if is_length else {"max_duration": 50, "scheduler": {"wsd": {"t_warmup": text}}}
    assert_sound(scratch, {"optimizer": "sgd", **file})
    with contextlib.suppress(ConfigError):
        scheduler = Recipe.load({"optimizer": "sgd", **file}).build(mlp(), None, 10, 4, 16)[1]
        assert 0 <= scheduler.factor(3) <= 1
