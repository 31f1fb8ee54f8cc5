"""Peak memory of training GPT-2 small, each set-up in a new process."""

import multiprocessing
import os
from unittest import mock

import torch

from .gpt import GPT
from .measure import table, temporary_megabytes
from .setups import SETUPS, Setup

_SMALL = {"vocabulary": 50257, "context": 1024, "width": 768, "depth": 12}
_TINY = {"vocabulary": 128, "context": 16, "width": 64, "depth": 1}
_TOKENS = 2  # so few that activations do not count


def _train(setup: Setup, sizes: dict[str, int], device: str, is_lean: bool) -> None:
    torch.set_default_dtype(setup.weights)
    with torch.device(device):
        model = GPT(**sizes, is_lean=is_lean)
    torch.set_default_dtype(torch.float32)
    optimizer = setup.optimizer(model)
    for _ in range(2):  # the second has the state from its start
        text = torch.randint(sizes["vocabulary"], (1, _TOKENS + 1), device=device)
        setup.backward_and_step(optimizer, model(text))


def _bytes_a_parameter(setup: Setup, device: str, is_lean: bool) -> float:
    with torch.device("meta"):
        count = sum(param.numel() for param in GPT(**_SMALL, is_lean=is_lean).parameters())
    _train(setup, _TINY, device, is_lean)  # imports and compiled kernels do not grow with the model
    return temporary_megabytes(lambda: _train(setup, _SMALL, device, is_lean), device) * 2**20 / count


# Otherwise glibc keeps freed blocks of up to 32 MB, and the peak varies by a byte a parameter from run to run.
@mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="131072")
def peaks(device: str) -> str:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [
            [name, *(f"{pool.apply(_bytes_a_parameter, (setup, device, is_lean)):.2f}" for is_lean in (False, True))]
            for name, setup in SETUPS.items()
        ]
    return table("Peak bytes a parameter, GPT-2 small", ["", "plain", "with one copy of the tied gradient"], rows)
