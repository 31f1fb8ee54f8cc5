"""Small models, where the host's work is all of a step."""

import torch

from optim_hparams import optim

from . import peers
from .measure import Step, in_turn, judged, milliseconds, ratio, table
from .workloads import Tensors

_SHAPE, _ROUNDS = (8, 8), 201
# Ours, its peer, and the target for each number of tensors.
_COMPARISONS = {
    "AdamW against torch's fused": ("ours", "fused", {6: 0.8, 148: 1.3}),
    "AdamW against torch's default": ("ours", "default", {6: 2.5}),
    "Both with clipping, against torch's fused": ("ours, clipped", "fused, clipped", {6: 1.2}),
}


def _contenders(count: int, device: str, repeats: int) -> dict[str, Step]:
    """One step is too short to time, so each takes several."""
    params = Tensors([_SHAPE] * count, device).params
    steps = {
        "ours": optim.AdamW(params).step,
        "fused": torch.optim.AdamW(params, fused=True).step,
        "default": torch.optim.AdamW(params).step,
        "ours, clipped": optim.AdamW(params, clip=1.0).step,
        "fused, clipped": peers.after_clipping(params, torch.optim.AdamW(params, fused=True).step),
    }
    return {name: lambda step=step: [step() for _ in range(repeats)] for name, step in steps.items()}


def compare(device: str) -> str:
    threads, rows = torch.get_num_threads(), []
    torch.set_num_threads(1)
    for count, repeats in (6, 50), (148, 5):
        steps = _contenders(count, device, repeats)
        in_turn(steps, device, 1)
        times = in_turn(steps, device, _ROUNDS)
        for title, (ours, peer, targets) in _COMPARISONS.items():
            each = (milliseconds([seconds / repeats for seconds in times[name]]) for name in (ours, peer))
            rows.append([title, count, *each, judged(ratio(times, peer, ours), targets.get(count))])
    torch.set_num_threads(threads)
    return table("Tensors of 8 x 8, on one thread", ["", "tensors", "ours, ms", "torch, ms", "speed-up"], rows)
