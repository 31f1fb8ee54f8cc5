"""Steps on the emulated GPU, compared with the same steps on the CPU kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optim_hparams import optim

Shape = tuple[int, ...]
Placings = Sequence[tuple[Shape, int, int]]
Gradient = Callable[[Shape, int, int], Tensor]

F32, F64, BF16, F16 = torch.float32, torch.float64, torch.bfloat16, torch.float16
FUSED = [
    "Adam", "AdamW", "DecoupledAdamW", "RAdam", "SGD", "DecoupledSGDW", "RMSprop", "RMSpropTF", "Lion",
    "DecoupledLionW", "AdEMAMix", "AdamWScheduleFree", "Lamb", "LARS", "Adafactor", "AdafactorHF", "Muon", "Prodigy",
]  # fmt: skip
WITH_SUMS = FUSED[-6:]  # the two kernels add in different orders, so only the others must agree to the bit
SETTINGS = {name: {"momentum": 0.9} for name in ("SGD", "DecoupledSGDW", "RMSprop", "RMSpropTF", "LARS")}
SETTINGS |= {
    "Muon": {"ns_dtype": "fp32", "row_beta": 0.9},
    "Prodigy": {"lr": 1.0, "d0": 1e-2},
    "AdafactorHF": {"beta1": 0.9},
}
STORAGES = {
    "fp32": (F32, {}),
    "8bit stochastic": (BF16, {"state_dtype": "8bit", "rounding": "stochastic"}),
    "8bit kahan": (BF16, {"state_dtype": "8bit", "rounding": "kahan"}),
}
MORE_STORAGES = {
    "fp32 8bit": (F32, {"state_dtype": "8bit"}),
    "fp64": (F64, {}),
    "bf16 nearest": (BF16, {"state_dtype": "bf16", "rounding": "nearest"}),
    "bf16 kahan": (BF16, {"state_dtype": "bf16", "rounding": "kahan"}),
    "fp16 stochastic": (F16, {"rounding": "stochastic"}),
    "fp16 kahan": (F16, {"rounding": "kahan"}),
}

# Each tensor's shape, and how many elements its weights and its gradient are off the 16-byte grid.
TENSORS = [
    ((67, 131), 0, 0),
    ((33, 131), 1, 0),
    ((4099,), 0, 3),
    ((1025,), 2, 1),
    ((7, 3), 0, 0),
    ((), 0, 0),
    ((0,), 0, 0),
]
TILED = [*TENSORS, ((515, 9), 0, 1), ((2, 3, 261), 1, 0)]
MANY = [((1 + n % 3, 1 + n % 7), n % 2, 0) for n in range(135)]  # more than one program of a ledger pass takes
GUARD = 64


def noise(shape: Shape, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=F64)


def coarse(shape: Shape, seed: int, step: int, scale: float = 1.0) -> Tensor:
    """Their squares add up exactly in any order, so both kernels find the same clip factor."""
    return (noise(shape, seed) * 32).round().clamp(-127, 127) / 32 * scale


def smooth(shape: Shape, seed: int, step: int) -> Tensor:
    return noise(shape, seed)


def sometimes_bad(shape: Shape, seed: int, step: int) -> Tensor:
    """One element is inf or NaN: in a whole strip, in a tail, or in a misaligned tensor."""
    grad, bad = coarse(shape, seed, step), {1: (8777, 5, math.nan), 2: (8777, -1, math.inf), 3: (4323, 2000, -math.inf)}
    if step in bad and grad.numel() == bad[step][0]:
        grad.view(-1)[bad[step][1]] = bad[step][2]
    return grad


def near_the_limit(shape: Shape, seed: int, step: int) -> Tensor:
    grad = noise(shape, seed).abs()
    grad[:3] = torch.tensor([3.38e38, math.nan, math.inf])
    return grad


def wild(shape: Shape, seed: int, step: int) -> Tensor:
    """Blocks of every size that fp32 has, with subnormals, zeros of both signs, inf and NaN."""
    random, size = np.random.default_rng(seed), math.prod(shape)
    sizes, spreads, signs = (
        np.random.default_rng(size).choice(choices, size // 64 + 1).repeat(64)[:size]
        for choices in (np.arange(-152, 130), [0, 2, 12, 60], [0, 0, 1, -1])
    )
    values = np.where(signs, signs, random.choice([-1, 1], size)) * 2.0 ** (sizes - spreads * random.random(size))
    special = random.choice(
        [0.0, -0.0, 0.0, 2.0**-149, -(2.0**-126), 3.38e38, -3.38e38, math.inf, -math.inf, math.nan], size
    )
    return torch.from_numpy(np.where(random.random(size) < 0.004, special, values)).view(shape)


class Run:
    """Every weight and gradient is a view, between guard elements."""

    def __init__(
        self,
        device: str,
        name: str,
        dtype: torch.dtype,
        tensors: Placings,
        gradient: Gradient,
        steps: int,
        options: dict[str, Any],
    ) -> None:
        self.device, self.dtype, self.guards = device, dtype, []
        self.params = [self.placed(noise(shape, n) / 8, offset) for n, (shape, offset, _) in enumerate(tensors)]
        self.start = self.weights()
        self.optimizer = getattr(optim, name)(
            self.params, **{"lr": 0.01, "weight_decay": 1e-4, **SETTINGS.get(name, {}), **options}
        )
        for step in range(steps):
            for n, (param, (shape, _, offset)) in enumerate(zip(self.params, tensors)):
                param.grad = self.placed(gradient(shape, 1000 * (step + 1) + n, step), offset)
            self.optimizer.step()
        assert list(self.optimizer.backends) == ["triton" if device == "cuda" else "cpu"], (
            f"stepped by {self.optimizer.backends}"
        )
        assert all((guard == 7).all() for guard in self.guards), "a write beside a tensor"

    def placed(self, values: Tensor, offset: int) -> Tensor:
        start, stop = GUARD + offset, GUARD + offset + values.numel()
        memory = torch.full((stop + GUARD,), 7, dtype=self.dtype, device=self.device)
        self.guards += memory[:start], memory[stop:]
        return memory[start:stop].view(values.shape).copy_(values)

    def weights(self) -> Tensor:
        return torch.cat([param.cpu().double().flatten() for param in self.params])

    def everything(self) -> Tensor:
        states = [
            value for state in self.optimizer.state_dict()["state"].values() for _, value in sorted(state.items())
        ]
        return torch.cat([self.weights(), *(value.cpu().double().flatten() for value in states)])


def differing(ours: Tensor, theirs: Tensor) -> int:
    """Zeros of different signs differ. NaNs do not."""
    return int(((ours.view(torch.int64) != theirs.view(torch.int64)) & ~(ours.isnan() & theirs.isnan())).sum())


def agrees(
    name: str,
    storage: str = "fp32",
    tensors: Placings | None = None,
    gradient: Gradient = coarse,
    steps: int = 3,
    skips: int = 0,
    limit: float | None = None,
    **options: Any,
) -> str:
    dtype, held = (STORAGES | MORE_STORAGES)[storage]
    tensors = tensors or (TILED if "Adafactor" in name else TENSORS)
    tensors = [tensor for tensor in tensors if name != "Muon" or len(tensor[0]) == 2]
    gpu, cpu = (
        Run(device, name, dtype, tensors, gradient, steps, {"clip": 10.0, **held, **options})
        for device in ("cuda", "cpu")
    )
    assert (gpu.optimizer.skipped_steps, cpu.optimizer.skipped_steps) == (skips, skips), (
        f"{gpu.optimizer.skipped_steps} steps were skipped"
    )
    assert not options.get("offload") or any(
        value.is_pinned() for state in gpu.optimizer.state.values() for value in state.values()
    ), "nothing is offloaded"
    if cpu.optimizer.grad_norm is not None:
        norms = float(gpu.optimizer.grad_norm), float(cpu.optimizer.grad_norm)
        assert math.isclose(*norms, rel_tol=1e-6), f"the norms are {norms}"
    assert differing(cpu.weights(), cpu.start), "no weight has moved"
    ours, theirs = gpu.everything(), cpu.everything()
    if not (count := differing(ours, theirs)):
        return f"{len(ours)} weights and states to the bit"
    assert limit or name in WITH_SUMS, f"{count} of {len(ours)} weights and states differ"
    error = (gpu.weights() - cpu.weights()).norm() / (cpu.weights() - cpu.start).norm()
    assert error < (limit or (1e-5 if dtype.itemsize > 2 and not held else 5e-3)), (
        f"differs by {error:.1e} of the update"
    )
    return f"within {error:.1e} of the update"
