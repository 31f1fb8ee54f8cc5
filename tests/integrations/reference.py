"""One small problem, and what torch alone makes of it."""

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import swa_utils

INPUTS = torch.arange(32.0).reshape(8, 4).sin()
TARGETS = torch.arange(8.0).reshape(8, 1) + 3
RECIPE = {"optimizer": {"adamw": {"lr": 0.05}}, "clip": 0.5, "scheduler": "cosine_decay"}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))


def with_lr(lr):
    return {**RECIPE, "optimizer": {"adamw": {"lr": lr}}}


def by_torch(base_lrs=(0.05,) * 8):
    """`RECIPE` on the whole data, one step for each base lr: the weights, and each step's lr and gradient norm."""
    model, lrs, norms = network(), [], []
    optimizer = torch.optim.AdamW(model.parameters())
    for step, base in enumerate(base_lrs):
        lrs.append(base * (1 + torch.tensor(torch.pi * step / len(base_lrs)).double().cos().item()) / 2)
        optimizer.param_groups[0]["lr"] = lrs[-1]
        optimizer.zero_grad()
        mse_loss(model(INPUTS), TARGETS).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
    assert min(norms) > 0.5
    return model.state_dict(), lrs, norms


def batch_norm_by_torch():
    """Eight steps of SGD on the network with BatchNorm: the live model, and its average at a decay of 0.8."""
    model = network().insert(1, nn.BatchNorm1d(3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8), use_buffers=True)
    for step in range(8):
        optimizer.zero_grad()
        mse_loss(model(INPUTS), TARGETS).backward()
        if step == 0:  # the average starts from what the first step finds
            average.update_parameters(model)
        optimizer.step()
        average.update_parameters(model)
    return model, average.module.eval()
