"""A GPT-2 of any size."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_HEAD_WIDTH = 32


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class LookUpAndShare(torch.autograd.Function):
    """An embedding's rows, and the embedding itself for the output layer, whose gradient then takes in the rows'.

    Left to itself, autograd makes a full-size gradient for each of the two uses, and a third for their sum.
    """

    @staticmethod
    def forward(context: Any, table: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(tokens)
        return table[tokens], table.view_as(table)

    @staticmethod
    def backward(context: Any, of_rows: Tensor, of_table: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return of_table.index_add_(0, context.saved_tensors[0].flatten(), of_rows.flatten(0, -2)), None


class GPT(nn.Module):
    """With `is_lean`, it computes the same, but its backward holds only one copy of the embedding's gradient."""

    def __init__(self, vocabulary: int, context: int, width: int, depth: int, is_lean: bool = False) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.is_lean = nn.LayerNorm(width), is_lean
        for param in self.parameters():
            if param.ndim == 2:
                nn.init.normal_(param, std=0.02)

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each token of `text` from those before it."""
        inputs, targets, head = text[:, :-1], text[:, 1:], self.tokens.weight
        x, head = LookUpAndShare.apply(head, inputs) if self.is_lean else (self.tokens(inputs), head)
        x = x + self.positions(torch.arange(inputs.shape[1], device=text.device))
        x = self.norm(self.blocks(x)).flatten(0, 1)
        if self.is_lean:  # without bf16 instructions, the backward of `linear` makes an fp32 copy of the gradient
            return functional.cross_entropy((head @ x.T).float()[None], targets.flatten()[None])
        return functional.cross_entropy(functional.linear(x, head).float(), targets.flatten())
