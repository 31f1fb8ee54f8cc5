"""A task that fine-tunes a pretrained GPT-2 on a text file. It needs `transformers`; see finetune_gpt2.yaml."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

from optim_hparams import ConfigError
from optim_hparams.trainer import Task


def next_token_loss(output: Any, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), targets.flatten())


def task(text: str, model: str = "distilbert/distilgpt2", length: int = 64) -> Task:
    """Every tenth window of `length` tokens is held out."""
    content = Path(text).read_text(encoding="utf-8-sig")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model)(content, verbose=False).input_ids)
    if len(tokens) <= 10 * length:
        raise ConfigError(f"{text} has only {len(tokens)} tokens, and this needs more than {10 * length}")
    windows = tokens.unfold(0, length + 1, length)
    is_held_out = torch.arange(len(windows)) % 10 == 9
    train, held_out = (
        TensorDataset(part[:, :-1], part[:, 1:]) for part in (windows[~is_held_out], windows[is_held_out])
    )
    return Task(AutoModelForCausalLM.from_pretrained(model), train, next_token_loss, held_out, length)
