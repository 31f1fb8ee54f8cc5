"""A step with its state in host memory, beside the link's speed and other ways to offload. It needs a GPU."""

import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from optim_hparams import optim

from .measure import Step, in_turn, judged, milliseconds, table
from .workloads import WORKLOADS, Tensors

_SHARE_OF_LINK, _ROUNDS = 0.9, 7


def _both_ways(size: int) -> Step:
    """Copies of `size` bytes in each direction at once."""
    on_host = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    on_device, streams = [tensor.cuda() for tensor in on_host], [torch.cuda.Stream() for _ in range(2)]

    def step() -> None:
        for stream, target, source in zip(streams, (on_device[0], on_host[1]), (on_host[0], on_device[1])):
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)

    return step


def _torchao() -> Step:
    """It sends each gradient to the host from a hook in backward, so a backward is part of the step."""
    from torchao.optim import CPUOffloadOptimizer

    params = Tensors(WORKLOADS["large"], "cuda").params
    optimizer = CPUOffloadOptimizer(params, torch.optim.AdamW, fused=True)
    return lambda: (optimizer.zero_grad(), sum(param.sum() for param in params).backward(), optimizer.step())


class _Holder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape) for shape in WORKLOADS["large"])

    def forward(self) -> torch.Tensor:
        return torch.stack([weight.sum() for weight in self.weights]).sum()


@contextmanager
def _fsdp2() -> Iterator[Step]:
    """Its weights cross the link in forward and its gradients in backward, so both are part of the step."""
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("nccl", store=dist.FileStore(f"{folder}/store", 1), rank=0, world_size=1)
        model = fully_shard(_Holder(), offload_policy=CPUOffloadPolicy())
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        yield lambda: (optimizer.zero_grad(), model().backward(), optimizer.step())
        dist.destroy_process_group()


def compare(device: str) -> str:
    if device != "cuda":
        return "Offloading needs a GPU."
    tensors, steps, links = Tensors(WORKLOADS["large"], device), {}, {}
    for state_dtype in ("fp32", "8bit"):
        optimizer = optim.AdamW(tensors.params, state_dtype=state_dtype, offload=True)
        optimizer.step()
        held = (
            tensor
            for state in optimizer.state.values()
            for tensor in dict.values(state)
            if type(tensor) is torch.Tensor
        )
        steps[f"ours, {state_dtype} state"] = optimizer.step
        links[f"ours, {state_dtype} state"] = _both_ways(sum(tensor.nbytes for tensor in held if tensor.is_pinned()))
    with _fsdp2() as fsdp2:
        steps |= {"torchao's CPUOffloadOptimizer": _torchao(), "FSDP2's CPUOffloadPolicy": fsdp2}
        in_turn(steps, device, 1, tensors.next_gradients)
        times, copies = in_turn(steps, device, _ROUNDS, tensors.next_gradients), in_turn(links, device, _ROUNDS)
    shares = {name: statistics.median(copies[name]) / statistics.median(times[name]) for name in links}
    rows = (
        [name, milliseconds(seconds), judged(shares[name], _SHARE_OF_LINK) if name in shares else ""]
        for name, seconds in times.items()
    )
    return table("AdamW with offloaded state, large", ["", "ms", "share of the link's two-way speed"], rows)
