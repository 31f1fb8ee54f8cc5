"""Moving averages outside the kernel: those of a model's buffers, and swapping all of them for the live values."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch import buffer_table, is_saved_buffer, parameter_table
from ..compiler.averaging import OF_BUFFER
from ..params.naming import describe_param, without_wrappers
from ..params.operands import FLOATS, local
from ..params.sharding import is_dtensor
from ..params.wrappers import reshard_modules
from ..rules.rule import Group, Groups


class Average(NamedTuple):
    """A group, with the way to each of its parameters' averaged weights."""

    group: dict[str, Any]
    of: Callable[[Tensor], Tensor | None]  # None if the parameter is its own average, as before its first step


class _Place(NamedTuple):
    """Where a buffer is, and the parameters of the same module."""

    buffers: Mapping[str, Tensor | None]
    name: str
    params: Mapping[str, Tensor | None]


def _is_of_spectral_norm(module: nn.Module, name: str) -> bool:
    """Its singular vectors must keep a length of 1, which their averages would not."""
    weight, _, vector = name.rpartition("_")
    is_normed = f"{weight}_orig" in parameter_table(module) or type(module).__name__.endswith("SpectralNorm")
    return vector in ("u", "v") and is_normed


class Buffers:
    """The buffers that a model saves. Their averages lie in a parameter's state, which is all that checkpoints keep."""

    def __init__(self, model: nn.Module | None = None) -> None:
        # By way of each module's own table, since moving a model replaces its buffers.
        self._places = {
            without_wrappers(f"{path}.{name}".lstrip(".")): _Place(buffer_table(module), name, parameter_table(module))
            for path, module in (model.named_modules() if model is not None else ())
            for name in buffer_table(module)
            if is_saved_buffer(module, name) and not _is_of_spectral_norm(module, name)
        }

    def floats(self) -> dict[str, Tensor]:
        """This process's part of each buffer that can be averaged, by name."""
        found = ((name, place.buffers.get(place.name)) for name, place in self._places.items())
        return {name: local(buffer) for name, buffer in found if buffer is not None and buffer.dtype in FLOATS}

    def averages_in(self, state: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
        """Each buffer that has an average, with that."""
        pairs = ((buffer, state.get(OF_BUFFER + name)) for name, buffer in self.floats().items())
        return [(buffer, average) for buffer, average in pairs if average is not None and average.shape == buffer.shape]

    @torch.no_grad()
    def advance(self, state: dict[str, Any], groups: Sequence[Group], proceeds: bool | Tensor) -> None:
        """A buffer takes the `ema_decay` of its module's parameters, or else the first that any of `groups` has.

        `proceeds` may be on a device, which is not waited for.
        """
        if proceeds is False:
            return
        decay = next(filter(None, (group.get("ema_decay") for group in groups)), 0.0)
        others = (group for group in groups if group.get("ema_decay") != decay)
        decays = {id(param): group.get("ema_decay") or 0.0 for group in others for param in group["params"]}
        alike: dict[tuple[float, torch.device, torch.dtype], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for name, buffer in self.floats().items():
            average, dtype = state.get(OF_BUFFER + name), torch.promote_types(buffer.dtype, torch.float32)
            start = buffer if average is None or average.shape != buffer.shape else average
            if start is buffer or (start.device, start.dtype) != (buffer.device, dtype):
                with torch.inference_mode(False):  # later steps write to it in any mode
                    state[OF_BUFFER + name] = start.detach().to(buffer.device, dtype, copy=True)
            beside = map(id, self._places[name].params.values())
            its_decay = next((decays[param] for param in beside if param in decays), decay)
            alike[its_decay, buffer.device, buffer.dtype].append((buffer, state[OF_BUFFER + name]))
        for (its_decay, *_), pairs in alike.items():
            buffers, averages = zip(*pairs)
            # End to end, so that a few operations serve all of them.
            live, old = (torch.cat([tensor.reshape(-1) for tensor in side]) for side in (buffers, averages))
            # An infinite value, such as a mask's or a running minimum's first, would make the average NaN for good.
            new = live + its_decay * (old - live).nan_to_num(0.0, 0.0, 0.0)
            if isinstance(proceeds, Tensor):
                new = new.where(proceeds.to(live.device), old)
            pieces = new.split([average.numel() for average in averages])
            torch._foreach_copy_(averages, list(map(Tensor.view_as, pieces, averages)))


def check_averages(
    averages: Sequence[Average], groups: Groups, trained: Container[Tensor], buffers: Buffers, model: nn.Module | None
) -> None:
    """Raise or warn unless the whole model can be given its averages."""
    if not averages:
        raise RuntimeError("no group keeps an average of its weights: set ema_decay, to 0.999 say")
    have_none = (group for group in groups if not any(group is average.group for average in averages))
    if left_out := [param for group in have_none for param in group["params"] if param in trained]:
        warnings.warn(
            f"{describe_param(groups, left_out[0])} keeps its live value beside the others' averages: its group has "
            "no ema_decay. Set that for each optimizer, or to 0 where the live weights are wanted",
            stacklevel=4,
        )
    if model is None and any(is_dtensor(param) for average in averages for param in average.group["params"]):
        raise ValueError(
            "the weights are sharded, and FSDP2 would keep using its gathered copies: call averaged(model)"
        )
    has_statistics = any(name.endswith("running_mean") for name in Buffers(model).floats())
    if has_statistics and not buffers.floats() and any(average.group.get("ema_decay") for average in averages):
        warnings.warn(
            "the model's running statistics belong to the live weights, and do not suit the averages. "
            "Call optimizer.average_buffers(model) before training, as a recipe does",
            stacklevel=4,
        )


@contextmanager
def swapped_in(
    averages: Sequence[Average], of_buffers: Sequence[tuple[Tensor, Tensor]], model: nn.Module | None
) -> Iterator[None]:
    of_weights = ((param, average_of(param)) for group, average_of in averages for param in group["params"])
    live: list[tuple[Tensor, Tensor]] = []
    try:
        with torch.no_grad():
            reshard(model)
            for pairs in (of_weights, of_buffers):
                for tensor, average in pairs:
                    if average is not None:
                        live.append((tensor, tensor.clone()))
                        tensor.copy_(average)
        yield
    finally:
        with torch.no_grad():
            reshard(model)
            for tensor, values in reversed(live):  # of two that share memory, the first saved the live values
                tensor.copy_(values)


def reshard(model: nn.Module | None) -> None:
    if model is not None:
        reshard_modules(model.modules())
