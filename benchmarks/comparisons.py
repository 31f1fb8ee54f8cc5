"""Steps that have a peer of their own: other optimizers, 8-bit state, averaging, recording and sharding."""

import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch_optimizer
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from optim_hparams import optim

from .measure import Step, in_turn, judged, milliseconds, ratio, table, temporary_megabytes
from .peers import TextbookMuon
from .workloads import WORKLOADS, Shapes, Tensors

_EMBEDDINGS, _TENSORS_A_BLOCK = 2, 12  # GPT-2's shapes begin with the embeddings, and its blocks follow


class Comparison(NamedTuple):
    """`ours` must be `target` times as fast as `other`, or with `is_limit` take at most that many times as long."""

    title: str
    ours: Step
    other: Step
    before: Step
    rounds: int
    target: float | None
    is_limit: bool = False


def _on_large(device: str) -> Iterator[Comparison]:
    from bitsandbytes.optim import AdamW8bit
    from prodigyopt import Prodigy
    from schedulefree import AdamWScheduleFree

    tensors = Tensors(WORKLOADS["large"], device)
    params, swap = tensors.params, tensors.next_gradients
    yield Comparison(
        "LAMB against torch-optimizer's", optim.Lamb(params).step, torch_optimizer.Lamb(params).step, swap, 5, 4
    )
    yield Comparison(
        "Adafactor against torch's", optim.Adafactor(params).step, torch.optim.Adafactor(params).step, swap, 5, 4
    )

    eight_bits = optim.AdamW(params, state_dtype="8bit").step
    yield Comparison("8-bit AdamW against bitsandbytes'", eight_bits, AdamW8bit(params).step, swap, 3, 20)
    yield Comparison("8-bit AdamW's time over our fp32's", eight_bits, optim.AdamW(params).step, swap, 11, 1.3, True)

    fused, averages = torch.optim.AdamW(params, fused=True), [param.detach().clone() for param in params]

    @torch.no_grad()
    def step_and_average() -> None:
        fused.step()
        torch._foreach_lerp_(averages, params, 0.001)

    title = "AdamW with `ema_decay` against torch's fused, then `lerp`"
    yield Comparison(title, optim.AdamW(params, ema_decay=0.999).step, step_and_average, swap, 11, 1.05)

    yield Comparison("Prodigy against prodigyopt's", optim.Prodigy(params).step, Prodigy(params).step, swap, 5, 3)
    theirs = AdamWScheduleFree(params)
    theirs.train()
    ours = optim.AdamWScheduleFree(params).step
    yield Comparison("Schedule-free AdamW against schedulefree's", ours, theirs.step, swap, 5, 3)
    tensors = Tensors(WORKLOADS["large"], device)  # that one has overwritten the gradients
    params, swap = tensors.params, tensors.next_gradients

    clipped = optim.AdamW(params, clip=1.0)

    def recorded() -> None:
        with clipped.recording():
            clipped.step()

    yield Comparison(
        "A recorded step's time over a clipped one's", recorded, optim.AdamW(params, clip=1.0).step, swap, 11, 1.4, True
    )
    yield _muon(device, WORKLOADS["large"][_EMBEDDINGS:][: 2 * _TENSORS_A_BLOCK], ", on two blocks", 7, None)


def _muon(device: str, shapes: Shapes, title_end: str, rounds: int, target: float | None) -> Comparison:
    tensors = Tensors([shape for shape in shapes if len(shape) == 2], device)
    has_torchs = device == "cuda" and hasattr(torch.optim, "Muon")  # its bf16 is very slow on most processors
    peer = (torch.optim.Muon if has_torchs else TextbookMuon)(tensors.params, lr=1e-3, weight_decay=0.1)
    title = "Muon against " + ("torch's" if has_torchs else "the textbook loop in fp32")
    ours = optim.Muon(tensors.params).step
    return Comparison(title + title_end, ours, peer.step, tensors.next_gradients, rounds, target)


def _on_medium(device: str) -> Iterator[Comparison]:
    yield _muon(device, WORKLOADS["medium"][_EMBEDDINGS:], "", 21, 1.3)


@contextmanager
def _one_rank(device: str) -> Iterator[Callable[[torch.Tensor], DTensor]]:
    with tempfile.TemporaryDirectory() as folder:
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.FileStore(f"{folder}/store", 1), rank=0, world_size=1)
        mesh = init_device_mesh(device, (1,))
        yield lambda tensor: DTensor.from_local(tensor.detach().clone(), mesh, [Shard(0)])
        dist.destroy_process_group()


def _on_many(device: str) -> Iterator[Comparison]:
    tensors, choice = Tensors(WORKLOADS["many"], device), random.Random(0)
    params = tensors.params

    def drop_a_quarter() -> None:
        tensors.next_gradients()
        for param in choice.sample(params, len(params) // 4):
            param.grad = None

    ours, fused = optim.AdamW(params), torch.optim.AdamW(params, fused=True)
    ours.step(), fused.step()  # so that every parameter has its state
    title = "AdamW against torch's fused, a random quarter of the gradients missing"
    yield Comparison(title, ours.step, fused.step, drop_a_quarter, 41, 1.3)

    tensors.next_gradients()
    with _one_rank(device) as sharded:
        shards = [sharded(param).requires_grad_() for param in params]
        grads = [[sharded(param.grad) for param in params] for _ in range(2)]

        def swap() -> None:
            tensors.next_gradients()
            grads.reverse()
            for shard, grad in zip(shards, grads[0]):
                shard.grad = grad

        steps = optim.AdamW(shards, clip=1.0).step, optim.AdamW(params, clip=1.0).step
        yield Comparison("Time on DTensors over plain tensors, both clipping", *steps, swap, 41, 1.7, True)


def compare(device: str) -> str:
    rows = []
    for workload, comparisons in {"large": _on_large, "medium": _on_medium, "many": _on_many}.items():
        for case in comparisons(device):
            steps = {"ours": case.ours, "other": case.other}
            in_turn(steps, device, 1, case.before)
            times = in_turn(steps, device, case.rounds, case.before)
            value = ratio(times, "ours", "other") if case.is_limit else ratio(times, "other", "ours")
            memory = f"{temporary_megabytes(case.ours, device):.1f}"
            rows.append(
                [
                    case.title,
                    workload,
                    judged(value, case.target, case.is_limit),
                    *map(milliseconds, times.values()),
                    memory,
                ]
            )
            print(*rows[-1], file=sys.stderr, flush=True)
    headings = ["the target is in brackets", "workload", "ratio", "ours, ms", "the other, ms", "our temporary MiB"]
    return table("Comparisons", headings, rows)
