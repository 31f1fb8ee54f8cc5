"""Check and time each back end on this machine, and say why one is unavailable."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import statistics
import time

import torch

from .. import optim
from ..backends.choice import choose_product, triton_is_interpreted
from ..backends.selfcheck import WRONG_RESULTS
from ..hparams.optimizers import BUILT_IN
from ..optim import AdamW, BackendError, check_backends
from .common import print_table

_TENSORS, _BYTES_PER_ELEMENT, _REPEATS = 16, 28, 7
_TOLERANCE = 1e-5
_NAMESAKES: dict[str, dict[str, float]] = {
    "Adam": {},
    "AdamW": {},
    "RAdam": {"decoupled_weight_decay": True},
    "SGD": {"momentum": 0.9},
    "RMSprop": {"momentum": 0.9},
}


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def _time(backend: str, device: str) -> str:
    """An AdamW step in fp32, on more memory than a cache holds."""
    size = 2**20 if device == "cpu" else 2**22
    params = [torch.randn(size, device=device) for _ in range(_TENSORS)]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = AdamW(params, backend=backend)
    seconds = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        optimizer.step()
        params[-1][0].item()  # waits for the device
        seconds.append(time.perf_counter() - started)
    median, elements = statistics.median(seconds), _TENSORS * size
    bandwidth = elements * _BYTES_PER_ELEMENT / median
    return f"{median * 1e3:.1f} ms for {elements / 1e6:.0f}M elements, {bandwidth / 1e9:.0f} GB/s"


def _error_against_torch(device: str) -> float:
    """The kernels are compared with the torch back end, and that with torch's own optimizers in float64."""
    weights, *grads = torch.randn(8, 1000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    errors = []
    for name, arguments in _NAMESAKES.items():
        ours, theirs = weights.to(device, torch.float32), weights.clone()
        optimizer = getattr(optim, name)([ours], lr=0.01, weight_decay=0.1, backend="torch", **arguments)
        reference = getattr(torch.optim, name)([theirs], lr=0.01, weight_decay=0.1, **arguments)
        for grad in grads:
            ours.grad, theirs.grad = grad.to(ours), grad
            optimizer.step(), reference.step()
        errors.append((ours.cpu() - theirs).abs().max())
    return torch.stack(errors).max().item()


def _examine(backend: str, device: str) -> tuple[str, str]:
    """The verdict, and the figures or the cause."""
    if backend == "torch":
        error = _error_against_torch(device)
        figures = f"{len(_NAMESAKES)} optimizers within {error:.0e} of torch.optim's"
        return ("ok", f"{_time(backend, device)}; {figures}") if error <= _TOLERANCE else ("WRONG", figures)
    if device == "cuda" and not torch.cuda.is_available():
        is_gpu_build = torch.version.cuda or torch.version.hip
        return "unavailable", "torch finds no GPU" if is_gpu_build else "this is a CPU build of torch"
    errors = []
    for name, hparams in BUILT_IN.items():
        try:
            found = check_backends(hparams.optimizer_cls, backends=[backend], lr=0.01, weight_decay=1e-4, clip=1.0)  # type: ignore[arg-type]
            if name == "muon" and device == "cuda":  # the comparison above iterates in fp32, without this product
                choose_product(backend, 300, 1000, torch.device(device))
        except BackendError as error:
            cause = str(error).partition(": ")[2] if "cannot step" in str(error) else str(error)
            return ("WRONG", f"{name}: {cause}") if WRONG_RESULTS in cause else ("unavailable", cause)
        except AssertionError as error:
            return "WRONG", str(error)
        errors.append(found[backend])
    speed = "interpreted, so not timed" if backend == "triton" and triton_is_interpreted() else _time(backend, device)
    return "ok", f"{speed}; {len(errors)} optimizers within {max(errors):.0e} of the torch back end"


def run(args: argparse.Namespace) -> int:
    print(
        f"Python {platform.python_version()}, torch {torch.__version__}, {_version('llvmlite')}, {_version('triton')}"
    )
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no CUDA or ROCm GPU"
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, {gpu}\n")
    is_there = {"cpu": True, "cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    devices = [device for device in is_there if is_there[device]]
    pairs = [("cpu", "cpu"), ("triton", "cpu" if triton_is_interpreted() else "cuda"), *(("torch", d) for d in devices)]
    rows = [(backend, device, *_examine(backend, device)) for backend, device in pairs]
    print_table(("back end", "device", "status", "details"), rows)
    return int(any(status == "WRONG" for _, _, status, _ in rows))
