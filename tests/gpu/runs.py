"""A small model's training, on either device."""

import torch
from torch import nn

from optim_hparams import Recipe

WITH_MUON = {"rules": {"hidden": {"ndim": 2, "optimizer": {"muon": {"ns_dtype": "fp32"}}}}}


class Run:
    def __init__(self, recipe, device, dtype=torch.float32):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 3)).to(device, dtype)
        self.device, self.dtype, self.start = device, dtype, self.weights()
        self.recipe = Recipe.load(recipe)
        self.optimizer, self.scheduler = self.recipe.build(self.model, 20)

    def weights(self):
        return torch.cat([weight.detach().cpu().double().flatten() for weight in self.model.parameters()])

    def loss(self, step):
        x = torch.randn(8, 64, generator=torch.Generator().manual_seed(step))
        return self.model(x.to(self.device, self.dtype)).square().mean()

    def backward(self, step):
        self.optimizer.zero_grad()
        self.loss(step).backward()

    def train(self, steps):
        for step in steps:
            self.backward(step)
            self.optimizer.step()
            self.scheduler.step()
        return self


def distance(run, reference):
    """As a share of how far the reference has moved."""
    return ((run.weights() - reference.weights()).norm() / (reference.weights() - reference.start).norm()).item()


def steady_step(gpu, run):
    """What the device sees of a step that follows another."""
    run.backward(99)
    with gpu.watching() as seen:
        run.optimizer.step()
    return seen
