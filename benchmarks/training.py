"""Whole training: that forward and backward are no slower, and that low precision trains as well."""

import copy
import statistics

import torch
from torch import nn

from optim_hparams import Recipe, optim
from optim_hparams.trainer import digits

from .measure import milliseconds, seconds, table
from .peers import after_clipping

_SEEDS, _STEPS = 3, 1000


def transformer_step(device: str) -> str:
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(6))
    original = nn.Sequential(nn.Embedding(5000, 256), *layers, nn.Linear(256, 5000)).to(device)
    tokens = torch.randint(5000, (4, 64), device=device)
    contenders = {}
    for name in ("ours", "torch fused", "torch default"):
        params = list((model := copy.deepcopy(original)).parameters())
        peer = torch.optim.AdamW(params, fused=name == "torch fused" or None)
        contenders[name] = (
            model,
            optim.AdamW(params, clip=1.0).step if name == "ours" else after_clipping(params, peer.step),
        )

    times: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for _ in range(41):
        for name, (model, step) in contenders.items():

            def forward_and_backward(model: nn.Module = model) -> None:
                model.zero_grad()
                nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()

            times[name].append((seconds(forward_and_backward, device), seconds(step, device)))
    rows = (
        [name, *map(milliseconds, zip(*pairs)), milliseconds(list(map(sum, pairs)))] for name, pairs in times.items()
    )
    return table(
        "A transformer's training step, ms", ["AdamW with clipping", "forward and backward", "step", "all"], rows
    )


def _train(dtype: torch.dtype, kernel: dict[str, str], seed: int, device: str) -> tuple[float, float]:
    """The training loss and the held-out accuracy. The lr is small, which is where rounding matters."""
    torch.manual_seed(seed)
    task = digits.mlp()
    model = task.model.to(device, dtype)
    optimizer, scheduler = Recipe({"adamw": {"lr": 3e-4}}, scheduler="cosine_decay", kernel=kernel).build(model, _STEPS)
    (inputs, targets), (held_out, answers) = (
        (data.tensors[0].to(device, dtype), data.tensors[1].to(device))
        for data in (task.train_data, task.held_out_data)
    )
    for _ in range(_STEPS):
        batch = torch.randint(len(inputs), (64,))
        optimizer.zero_grad()
        task.loss(model(inputs[batch]).float(), targets[batch]).backward()
        optimizer.step()
        scheduler.step()
    return task.loss(model(inputs).float(), targets).item(), (
        model(held_out).argmax(1) == answers
    ).float().mean().item()


def precision(device: str) -> str:
    rows = []
    for weights, state, rounding in (
        ("fp32", "fp32", "nearest"), ("fp32", "bf16", "nearest"), ("bf16", "fp32", "nearest"),
        ("bf16", "fp32", "kahan"), ("bf16", "bf16", "kahan"), ("bf16", "bf16", "stochastic"),
    ):  # fmt: skip
        dtype = torch.float32 if weights == "fp32" else torch.bfloat16
        runs = [_train(dtype, {"state_dtype": state, "rounding": rounding}, seed, device) for seed in range(_SEEDS)]
        loss, accuracy = map(statistics.mean, zip(*runs))
        rows.append([weights, state, rounding, f"{loss:.4f}", f"{accuracy:.1%}"])
    return table(
        "Training in low precision", ["weights", "state", "rounding", "training loss", "held-out accuracy"], rows
    )
