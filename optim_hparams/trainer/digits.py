"""Small models on the 8 x 8 digits that scikit-learn bundles (UCI, E. Alpaydin and C. Kaynak)."""

from __future__ import annotations

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from .task import Task, require_extra

_CLASSES = 10


def _task(model: nn.Module) -> Task:
    require_extra("sklearn")
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    images, labels = load_digits(return_X_y=True)
    split = train_test_split(images / 8 - 0.6, labels, test_size=0.2, stratify=labels, random_state=0)
    train, held_out = (
        TensorDataset(torch.tensor(x, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(y, dtype=torch.int64))
        for x, y in (split[::2], split[1::2])
    )
    return Task(model, train, nn.functional.cross_entropy, held_out)


def _convolution(inputs: int, outputs: int) -> nn.Sequential:
    layers = {"conv": nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), "norm": nn.BatchNorm2d(outputs)}
    return nn.Sequential(OrderedDict(**layers, activation=nn.ReLU()))


def _convolutional(blocks: list[nn.Module], width: int) -> Task:
    parts = {"stem": _convolution(1, 16), "blocks": nn.Sequential(*blocks), "pool": nn.MaxPool2d(2)}
    return _task(nn.Sequential(OrderedDict(**parts, flatten=nn.Flatten(), head=nn.Linear(width * 16, _CLASSES))))


def convnet() -> Task:
    return _convolutional([_convolution(16, 32), _convolution(32, 32)], 32)


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = _convolution(width, width), _convolution(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x))


def resnet() -> Task:
    return _convolutional([_Residual(16), _Residual(16)], 16)


def mlp(width: int = 128) -> Task:
    hidden = nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
    parts = {"flatten": nn.Flatten(), "input": nn.Linear(64, width), "blocks": hidden}
    return _task(nn.Sequential(OrderedDict(**parts, head=nn.Linear(width, _CLASSES))))


def mup_mlp(width: int = 64) -> Task:
    """The model's part of μP: a variance of 1 / fan-in, which torch's layers have, and a head that starts at 0."""
    task = mlp(width)
    for name, param in task.model.named_parameters():
        if name.startswith("head.") or name.endswith(".bias"):  # torch's biases would shrink with the width
            nn.init.zeros_(param)
    return task


class _VisionTransformer(nn.Module):
    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(0.2 * torch.randn(1, 10, width))
        self.patch_embed = nn.Conv2d(1, width, 4, stride=2)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True, norm_first=True)
                for _ in range(depth)
            )
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, _CLASSES)

    def no_weight_decay(self) -> set[str]:
        return {"cls_token", "pos_embed"}

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patch_embed(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.cls_token.expand(len(images), -1, -1), patches], dim=1) + self.pos_embed
        return self.head(self.norm(self.blocks(tokens)[:, 0]))


def transformer(width: int = 64) -> Task:
    return _task(_VisionTransformer(width))
