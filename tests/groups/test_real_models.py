"""Plans for real architectures, checked against what their parameters' names say."""

import re

import pytest
import torch

from optim_hparams import Recipe, separate_decayable_params

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
# model, config, its arguments, the names that must not decay, the stem's names
MODELS = [
    ("GPT2LMHeadModel", "GPT2Config", {"n_embd": 8, "n_layer": 3, "n_head": 2}, r"bias|ln_|wte|wpe", r"wte|wpe"),
    ("LlamaForCausalLM", "LlamaConfig", SMALL, r"norm|embed_tokens", r"embed_tokens"),
    ("BertForMaskedLM", "BertConfig", SMALL, r"bias|LayerNorm|embeddings", r"embeddings"),
    (
        "ViTForImageClassification",
        "ViTConfig",
        {**SMALL, "image_size": 32},
        r"bias|layernorm|cls_token|position_",
        r"embeddings",
    ),
    (
        "ResNetForImageClassification",
        "ResNetConfig",
        {"hidden_sizes": [8] * 3, "depths": [1] * 3},
        r"bias|normalization",
        r"embedder",
    ),
]


@pytest.mark.parametrize(("name", "config", "arguments", "exempt", "stem"), MODELS, ids=[row[0] for row in MODELS])
def test_decay_and_depth(name, config, arguments, exempt, stem):
    model = getattr(transformers, name)(getattr(transformers, config)(**arguments))
    groups = {"no_decay": ["bias", "norm", "embedding"], "layer_decay": 0.5}
    plan = Recipe({"adamw": {"lr": 1}}, groups).plan(model)
    assert list(plan) == [name for name, _ in model.named_parameters()]
    for name, planned in plan.items():
        block = re.search(r"\.(?:h|layers?|stages)\.(\d)\.", name)
        depth = int(block[1]) + 1 if block else 0 if re.search(stem, name) else 4
        assert (planned.lr, planned.weight_decay == 0) == (0.5 ** (4 - depth), bool(re.search(exempt, name))), name

    decayed, _ = separate_decayable_params(model, default_decay=False)
    matrices = {name for name, planned in plan.items() if planned.weight_decay and name.endswith("weight")}
    assert set(decayed["param_names"]) == matrices
    assert isinstance(decayed["params"][0], torch.nn.Parameter)
