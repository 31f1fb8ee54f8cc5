"""Peak memory of training GPT-2 small, each set-up in a new process."""

import multiprocessing

import torch

from .gpt import GPT
from .measure import table, temporary_megabytes
from .setups import SETUPS, Setup

_SMALL = {"vocabulary": 50257, "context": 1024, "width": 768, "depth": 12}
_TINY = {"vocabulary": 128, "context": 16, "width": 64, "depth": 1}
_TOKENS = 4  # so few that activations do not count


def _train(setup: Setup, sizes: dict[str, int], device: str, sparse_lookup: bool) -> None:
    torch.set_default_dtype(setup.weights)
    with torch.device(device):
        model = GPT(**sizes)
    model.tokens.sparse = sparse_lookup
    torch.set_default_dtype(torch.float32)
    optimizer = setup.optimizer(model)
    for _ in range(3):
        text = torch.randint(sizes["vocabulary"], (1, _TOKENS + 1), device=device)
        setup.backward_and_step(optimizer, model(text))


def _peak_bytes(setup: Setup, device: str, sparse_lookup: bool) -> float:
    _train(setup, _TINY, device, sparse_lookup)  # imports and compiled kernels do not grow with the model
    return temporary_megabytes(lambda: _train(setup, _SMALL, device, sparse_lookup), device) * 2**20


def peaks(device: str) -> str:
    with torch.device("meta"):
        count = sum(param.numel() for param in GPT(**_SMALL).parameters())
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [
            [name, *(f"{pool.apply(_peak_bytes, (setup, device, way)) / count:.2f}" for way in (False, True))]
            for name, setup in SETUPS.items()
        ]
    return table("Peak bytes a parameter, GPT-2 small", ["", "as it is", "with a sparse token lookup"], rows)
