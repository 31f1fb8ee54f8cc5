"""What to clip, and the one kind of clipping that is not fused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from .._errors import ConfigError, choose, nearest, under
from ..backends.torch_ops.norms import WITHOUT_FLOAT64
from .settings import number

CLIP_TYPES = ("norm", "per_param", "value", "adaptive")

# From Brock et al. (2021). The first lets a unit that starts at zero move at all.
_LEAST_WEIGHT_NORM, _LEAST_GRAD_NORM = 1e-3, 1e-6


@dataclass(frozen=True)
class Clip:
    """Gradient clipping, applied inside `step` without rewriting `.grad`.

    Args:
        type: `norm` (one norm over all groups), `per_param` (each tensor's norm), `value` (each element),
            or `adaptive` (each output unit's norm, to `threshold` times the norm of its weights).
        threshold: The limit; 0 turns clipping off.
        exclude: Parameters, or globs on their names, that are neither counted nor scaled.
    """

    type: str = "norm"
    threshold: float = 1.0
    exclude: Sequence[Tensor | str] = ()

    def __post_init__(self) -> None:
        with under("type"):
            object.__setattr__(self, "type", choose("clipping type", self.type, CLIP_TYPES))
        object.__setattr__(self, "threshold", number("threshold", self.threshold))
        exclude = (self.exclude,) if isinstance(self.exclude, str | Tensor) else tuple(self.exclude)
        if not all(isinstance(item, str | Tensor) for item in exclude):
            raise ConfigError("expected parameters or globs on their names", ["exclude"])
        object.__setattr__(self, "exclude", exclude)


def as_clip(clip: Clip | float | None) -> Clip | None:
    if clip is None or isinstance(clip, Clip):
        return clip
    return Clip("norm", number("clip", clip))


def excluded_ids(clip: Clip, groups: Sequence[dict[str, Any]]) -> frozenset[int]:
    """The `id` of each parameter that `clip` leaves out."""
    excluded = {id(item) for item in clip.exclude if isinstance(item, Tensor)}
    if excluded and not excluded <= {id(param) for group in groups for param in group["params"]}:
        raise ConfigError("it holds a tensor that is not a parameter of this optimizer", ["clip", "exclude"])
    named = {name: param for group in groups for name, param in zip(group.get("param_names", ()), group["params"])}
    for glob in (item for item in clip.exclude if isinstance(item, str)):
        matched = {id(param) for name, param in named.items() if fnmatchcase(name, glob)}
        if not matched:
            hint = f"the nearest is {nearest(glob, named, 0.0)!r}" if named else "pass named parameters"
            raise ConfigError(f"{glob!r} matches no parameter's name; {hint}", ["clip", "exclude"])
        excluded |= matched
    return frozenset(excluded)


def clip_adaptively(param: Tensor, grad: Tensor, threshold: float) -> Tensor:
    """A clipped copy of `grad`. A unit is a slice along the first dimension, or the whole of a vector."""
    if grad.is_sparse:
        return clip_adaptively(param, grad.to_dense(), threshold).to_sparse(grad.sparse_dim())
    wide = torch.float32 if param.device.type in WITHOUT_FLOAT64 else torch.float64  # large squares overflow fp32

    def unit_norms(tensor: Tensor) -> Tensor:
        dims = tuple(range(1 if tensor.ndim > 1 else 0, tensor.ndim))
        return tensor.abs().to(wide).square().sum(dims, keepdim=True).sqrt()

    allowed = threshold * unit_norms(param).clamp(min=_LEAST_WEIGHT_NORM)
    factor = (allowed / unit_norms(grad).clamp(min=_LEAST_GRAD_NORM)).clamp(max=1.0)
    return (grad * factor).to(grad.dtype)
