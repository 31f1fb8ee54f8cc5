"""What Muon is given and what decays, in models that are not plain transformers, and with PEFT's adapters."""

import functools
import importlib.util
import json
import re

import pytest
import torch
from torch import nn

from optim_hparams import Recipe
from tests.helpers import ROOT, run_python

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

MUON = Recipe.load(ROOT / "yamls" / "muon.yaml")

# For each: the ends of names that Muon gets, that decay under AdamW, and that do not decay.
EXPECTED = {
    "mamba": ("in_proj.weight dt_proj.weight", "A_log .D", "norm.weight embeddings.weight"),
    "mamba2": ("out_proj.weight", "A_log", "dt_bias norm.weight"),
    "rwkv": ("receptance.weight", "time_decay time_mix_key", "ln1.weight"),
    "qwen3_next": ("in_proj_qkvz.weight experts.down_proj", "A_log", "dt_bias q_norm.weight"),
    "deepseek_v3": ("kv_b_proj.weight experts.gate_up_proj", "", "kv_a_layernorm.weight"),
    "recurrent_gemma": ("input_gate_weight", "recurrent_param", "input_gate_bias"),
    "xlnet": ("rel_attn.q", "r_r_bias", "word_embedding.weight seg_embed"),
    "whisper": ("fc1.weight", "", "embed_positions.weight"),
    "swinv2": ("reduction.weight", "logit_scale patch_embeddings.projection.weight", "norm.weight"),
    "dinov2": ("fc1.weight", "lambda1", "norm1.weight cls_token position_embeddings"),
}


def treatments(plan):
    return {
        name: "muon" if own.optimizer == "muon" else "decays" if own.weight_decay else "stays"
        for name, own in plan.items()
    }


def assert_treated(found, expected):
    for treatment, endings in zip(("muon", "decays", "stays"), expected):
        for ending in endings.split():
            assert {own for name, own in found.items() if name.endswith(ending)} == {treatment}, ending


@pytest.mark.parametrize("kind", EXPECTED)
def test_a_model_alone_and_with_lora(kind):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, num_hidden_layers=4))
    assert_treated(treatments(MUON.plan(model)), EXPECTED[kind])
    layers = [name for name, own in model.named_modules() if type(own) is nn.Linear and re.search(r"\.1\.", name)]
    with torch.device("meta"):
        adapted = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=layers[:1]), model)
    assert list(treatments(MUON.plan(adapted)).values()) == ["muon", "muon"]


WITH_HEADS = {
    "MusicgenForCausalLM": ("fc1.weight", "lm_heads.0.weight lm_heads.3.weight", "embed_tokens.3.weight"),
    "GPT2DoubleHeadsModel": ("c_fc.weight", "summary.weight", "wte.weight"),
    "BertForPreTraining": ("query.weight", "predictions.decoder.weight seq_relationship.weight", "LayerNorm.weight"),
    "YolosForObjectDetection": ("query.weight", "bbox_predictor.layers.0.weight", "detection_tokens cls_token"),
    "CLIPModel": ("fc1.weight", "visual_projection.weight text_projection.weight", "class_embedding"),
    "SegformerForSemanticSegmentation": ("fc1.weight", "dwconv.weight linear_fuse.weight", "batch_norm.weight"),
    "ViTForImageClassification": ("fc1.weight", "projection.weight", "cls_token position_embeddings"),
    "ConvNextForImageClassification": ("pwconv1.weight", "dwconv.weight patch_embeddings.weight", "layernorm.weight"),
    "MobileNetV2ForImageClassification": (
        "expand_1x1.convolution.weight", "first_conv.convolution.weight conv_3x3.convolution.weight", "ation.bias"
    ),
    "EfficientNetForImageClassification": (
        "expand_conv.weight", "embeddings.convolution.weight depthwise_conv.weight", "top_bn.weight"
    ),
    "Wav2Vec2ConformerForCTC": (
        "conv_layers.1.conv.weight", "conv_layers.0.conv.weight depthwise_conv.weight", "pos_bias_u masked_spec_embed"
    ),
    "WhisperForConditionalGeneration": ("conv2.weight", "conv1.weight", "embed_tokens.weight"),
}  # fmt: skip


@pytest.mark.skipif(transformers.__version__ < "5.27", reason="the layers had other names")
@pytest.mark.parametrize("name", WITH_HEADS)
def test_models_with_several_heads_or_convolutions(name):
    cls = getattr(transformers, name)
    config = transformers.MusicgenDecoderConfig if "Musicgen" in name else cls.config_class
    with torch.device("meta"):
        model = cls(
            config(
                **{"tie_word_embeddings": False} if "Bert" in name else {"vocab_size": 50300} if "CTC" in name else {}
            )
        )
    assert_treated(treatments(MUON.plan(model)), WITH_HEADS[name])


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            functools.partial(peft.LoraConfig, target_modules=["embed_tokens", "q_proj"], modules_to_save=["lm_head"]),
            (
                "lora_A.default.weight",
                "modules_to_save.default.weight",
                "lora_embedding_A.default lora_embedding_B.default",
            ),
        ),
        (peft.IA3Config, ("", "ia3_l.default", "")),
        (functools.partial(peft.AdaLoraConfig, total_step=9), ("lora_A.default lora_B.default", "lora_E.default", "")),
        (
            functools.partial(peft.LoraConfig, trainable_token_indices=[1, 2]),
            ("", "", "trainable_tokens_delta.default"),
        ),
        (functools.partial(peft.OFTConfig, oft_block_size=4), ("", "oft_R.default.weight", "")),
        (
            functools.partial(peft.AdaptionPromptConfig, adapter_layers=1, adapter_len=4, task_type="CAUSAL_LM"),
            ("", "adaption_gate", "adaption_prompt"),
        ),
    ],
    ids=["lora", "ia3", "adalora", "trainable tokens", "oft", "adaption prompt"],
)
def test_adapters_that_are_no_hidden_matrices(config, expected):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = peft.get_peft_model(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)), config()
    )
    recipe = Recipe.load(MUON, {"param_groups.rules.hidden_matrices.optional": True})
    assert_treated(treatments(recipe.plan(model)), expected)


WITH_TIMM = """
import json, sys
from unittest import mock

parts = "datasets ops ops.misc transforms transforms.functional models models.feature_extraction"
for name in ("torchvision", *("torchvision." + part for part in parts.split())):
    sys.modules[name] = mock.MagicMock(FrozenBatchNorm2d=type("Unused", (), {}))
import timm
from optim_hparams import Recipe

plans = [Recipe.load("yamls/muon.yaml").plan(timm.create_model(name)) for name in sys.argv[1:]]
fate = lambda p: "muon" if p.optimizer == "muon" else "decays" if p.weight_decay else "stays"
print(json.dumps([{name: fate(p) for name, p in plan.items()} for plan in plans]))
"""


@pytest.mark.skipif(importlib.util.find_spec("timm") is None, reason="timm is not installed")
def test_timms_models():
    expected = {
        "levit_128s": ("qkv.linear.weight", "head.linear.weight head_dist.linear.weight", "attention_biases"),
        "cait_xxs24_224": ("qkv.weight", "gamma_1 patch_embed.proj.weight", "cls_token pos_embed"),
    }
    for found, own in zip(json.loads(run_python("-c", WITH_TIMM, *expected)), expected.values(), strict=True):
        assert_treated(found, own)


def wrapped_plainly(function):
    return lambda *args: function(*args)


@pytest.mark.parametrize("decorator", [torch.enable_grad(), wrapped_plainly])
def test_a_home_made_norm_is_found_under_a_decorator(decorator):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(4))

        @decorator
        def forward(self, x):
            return self.gain * x * x.square().mean().rsqrt()

    assert (
        Recipe("adamw", {"no_decay": "norm"}).plan(nn.Sequential(nn.Linear(4, 4), Scaled()))["1.gain"].weight_decay == 0
    )
