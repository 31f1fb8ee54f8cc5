"""Selecting by kind, Muon on real architectures, and the memory that a plan foresees."""

import re

import pytest
import torch
from torch import nn

from optim_hparams import ConfigError, Recipe
from optim_hparams.groups import kinds
from tests.helpers import mlp

HIDDEN = {"hidden": {"kind": "hidden_matrix", "optimizer": {"muon": {"lr": 0.02}}}}
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 8, "intermediate_size": 16}


def meta_model(name, config, **arguments):
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        return getattr(transformers, name)(getattr(transformers, config)(**arguments))


def selected(model, **selectors):
    plan = Recipe("adamw", {"rules": {"r": {**selectors, "lr": 7}}}).plan(model)
    return [name for name in plan if plan[name].lr == 7]


def group_of(plan, name):
    return next(group for group in plan.param_groups() if name in group["param_names"])


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        ({"kind": "bias"}, "1.bias 2.bias 3.bias 5.bias"),
        ({"kind": "norm"}, "2.weight 2.bias"),
        ({"kind": "embedding"}, "0.weight"),
        ({"kind": "head"}, "5.weight 5.bias"),
        ({"kind": "hidden_matrix"}, "1.weight 3.weight"),
        ({"kind": ["embedding", "head"], "exclude": "*.bias"}, "0.weight 5.weight"),
        ({"exclude": ["[0-3].*"]}, "5.weight 5.bias"),
    ],
)
def test_kind_and_exclude(selectors, expected):
    assert selected(nn.Sequential(nn.Embedding(5, 4), *mlp()), **selectors) == expected.split()


@pytest.mark.parametrize(
    ("selectors", "message"),
    [
        ({"kind": "embedding"}, "no parameter of the kind embedding"),
        ({"kind": "hiden_matrix"}, "did you mean 'hidden_matrix'"),
        ({"kind": "bias", "exclude": "head.*"}, "exclude.*matches no parameter"),
    ],
)
def test_a_selector_that_does_nothing_is_refused(selectors, message):
    with pytest.raises(ConfigError, match=message):
        selected(mlp(), **selectors)


@pytest.mark.parametrize(
    ("name", "config", "arguments", "hidden", "matrices"),
    [
        ("LlamaForCausalLM", "LlamaConfig", SMALL, r"_proj\.weight", None),
        ("LlamaModel", "LlamaConfig", SMALL, r"_proj\.weight", None),
        ("GPT2LMHeadModel", "GPT2Config", {"n_layer": 2}, r"\.c_\w+\.weight", None),
        ("MixtralForCausalLM", "MixtralConfig", SMALL, r"_proj(\.weight)?$|gate\.weight|\.w\d\.", "stack"),
        ("GptOssForCausalLM", "GptOssConfig", SMALL, r"_proj(\.weight)?$|router\.weight", "stack"),
        ("ViTForImageClassification", "ViTConfig", SMALL, r"\.layers?\.\d\.(?!layernorm).*weight", None),
        ("ResNetForImageClassification", "ResNetConfig", {"depths": [1] * 4}, r"encoder.*convolution", "flatten"),
    ],
)
def test_muon_takes_the_hidden_matrices(name, config, arguments, hidden, matrices):
    plan = Recipe("adamw", {"rules": HIDDEN}).plan(meta_model(name, config, **arguments))
    taken = [name for name in plan if plan[name].optimizer == "muon"]
    assert taken == [name for name in plan if re.search(hidden, name)]
    assert {group_of(plan, name)["matrices"] for name in taken if plan[name].param.ndim > 2} <= {matrices}
    assert plan.memory().state > 0


def test_a_fused_and_transposed_qkv_is_split():
    model = meta_model("GPT2LMHeadModel", "GPT2Config", n_layer=1)
    qkv = {"match": "*.c_attn.weight", "split": [768] * 3}
    plan = Recipe("adamw", {"rules": {**HIDDEN, "qkv": qkv}}).plan(model)
    assert list(group_of(plan, "transformer.h.0.attn.c_attn.weight")["split"]) == [768] * 3
    with pytest.raises(ConfigError, match=r"cannot take '.*attn\.c_proj\.weight'.*matches only the fused"):
        Recipe("adamw", {"rules": {**HIDDEN, "qkv": {**qkv, "match": "*.attn.*.weight"}}}).plan(model)


def test_what_muon_cannot_take_is_refused_by_name_with_the_rule_that_fixes_it():
    with pytest.raises(ConfigError, match=r"muon cannot take '0\.bias'.*kind: hidden_matrix"):
        Recipe("muon").plan(mlp().to("meta"))


def test_the_overall_multiplier_scales_every_optimizers_lr_and_no_decay():
    rules = {**HIDDEN, "head": {"kind": "head", "lr_mult": 10}}
    plan = Recipe({"decoupled_adamw": {"lr": 0.5, "weight_decay": 1e-5}}, {"rules": rules, "lr_mult": 2}).plan(mlp())
    found = [(plan[name].lr, plan[name].weight_decay) for name in ("0.weight", "0.bias", "4.weight")]
    assert found == [(0.04, 0.1), (1, 1e-5), (10, pytest.approx(1e-4))]


def test_groups_have_unique_names_that_say_what_made_them():
    rules = {"head": {"kind": "head", "lr_mult": 2}, "default": {"match": "0.weight", "lr_mult": 2}}
    groups = Recipe("adamw", {"no_decay": "bias", "rules": rules}).plan(mlp()).param_groups()
    assert [group["name"] for group in groups] == ["default", "no_decay", "head", "head+no_decay", "default'"]


def test_stacked_experts_biases_are_biases_and_a_table_is_not():
    shapes = {"down_proj": (4, 6, 8), "down_proj_bias": (4, 8), "position_bias": (4, 8)}
    experts = nn.ParameterDict({name: torch.zeros(shape) for name, shape in shapes.items()})
    plan = Recipe("adamw", {"no_decay": "bias"}).plan(experts)
    assert [name for name in plan if not plan[name].weight_decay] == ["down_proj_bias"]


@pytest.mark.parametrize(("family", "blocks"), [("Swin", 12), ("ConvNext", 18)])
def test_layer_decay_counts_the_blocks_within_stages(family, blocks):
    model = meta_model(f"{family}ForImageClassification", f"{family}Config")
    rates = [planned.lr for planned in Recipe({"adamw": {"lr": 1}}, {"layer_decay": 0.75}).plan(model).values()]
    assert rates[0] == 0.75 ** (blocks + 1)
    assert sorted(set(rates)) == [0.75**power for power in range(blocks + 1, -1, -1)]


def test_a_module_with_many_vectors_is_examined_once(monkeypatch):
    calls, is_vector = [], kinds.is_vector
    monkeypatch.setattr(kinds, "is_vector", lambda param: calls.append(param) or is_vector(param))
    Recipe("adamw", {"no_decay": "all"}).plan(nn.ParameterList(torch.zeros(2) for _ in range(200)))
    assert 200 <= len(calls) <= 400


@pytest.mark.parametrize(
    ("dtype", "optimizer", "kernel", "rules"),
    [
        (torch.float32, "adamw", {}, {}),
        (torch.bfloat16, "adamw", {}, {}),
        (torch.float32, "adamw", {"state_dtype": "8bit"}, {}),
        (torch.bfloat16, "adamw", {"rounding": "kahan"}, {}),
        (torch.bfloat16, "adamw", {"rounding": "kahan", "state_dtype": "8bit"}, {}),
        (torch.float32, {"adamw": {"ema_decay": 0.9}}, {"state_dtype": "8bit"}, {}),
        (torch.float32, "adafactor", {}, {}),
        (torch.float32, "adamw", {}, HIDDEN),
        (torch.float32, "adagrad", {}, {"first": {"match": "0.*", "freeze": True}}),
    ],
)
def test_the_plan_foresees_what_is_allocated(dtype, optimizer, kernel, rules):
    model = nn.Sequential(nn.Linear(130, 200), nn.LayerNorm(200), nn.Linear(200, 100)).to(dtype)
    recipe = Recipe(optimizer, {"rules": rules}, kernel={**kernel, "backend": "auto" if "first" in rules else "torch"})
    foreseen = recipe.plan(model).memory()
    built, _ = recipe.build(model)
    for param in (param for param in model.parameters() if param.requires_grad):
        param.grad = torch.randn_like(param)
    built.step()

    def allocated(tensors):
        storages = (tensor.untyped_storage() for tensor in tensors if isinstance(tensor, torch.Tensor))
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    state = allocated(value for own in built.state.values() for value in dict.values(own))
    expected = allocated(model.parameters()), allocated(param.grad for param in model.parameters()), state
    assert tuple(foreseen) == pytest.approx(expected, rel=0.02)


def test_a_layer_that_is_only_named_like_a_head_does_not_displace_the_last_one():
    names = ("multi_head", "body", "value_head", "fc")
    model = nn.Sequential(nn.Embedding(5, 4))
    for name in names:
        model.add_module(name, nn.Linear(4, 4, bias=False))
    assert selected(model, kind="head") == ["value_head.weight", "fc.weight"]
