"""A transformers model with shapes and no weights, which is enough for a plan."""

import importlib.util
from typing import Any

import torch
from torch import nn

from .._errors import ConfigError


def model_without_weights(name: str) -> nn.Module:
    """`name` is that of a model on the Hub, or a folder. Only its `config.json` is read, and none of its code runs."""
    if importlib.util.find_spec("transformers") is None:
        raise ConfigError("this needs transformers: run `pip install transformers`")
    transformers = importlib.import_module("transformers")

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        cause = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            cause = "it needs code of its own, which is never run here. Build it in a function, and name that"
        raise ConfigError(f"cannot read the configuration of {name}: {cause}") from None
    architecture: Any = getattr(transformers, config.architectures[0], None) if config.architectures else None
    is_a_model = isinstance(architecture, type) and issubclass(architecture, transformers.PreTrainedModel)
    with torch.device("meta"):
        model = architecture(config) if is_a_model else transformers.AutoModel.from_config(config)
    return model.to(config.dtype or torch.float32)
