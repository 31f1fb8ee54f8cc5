"""What to clip."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from glob import has_magic
from operator import is_
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor

from .._errors import ConfigError, choose, nearest, under
from .._numbers import number, whole_number
from ..params.sharding import is_distributed

CLIP_TYPES = ("norm", "per_param", "value", "adaptive")
ACROSS = ("world", "rank")


@dataclass(frozen=True)
class Clip:
    """Gradient clipping, applied inside `step` without rewriting `.grad`.

    Args:
        type: `norm` (one norm over all groups), `per_param` (each tensor's norm), `value` (each element),
            or `adaptive` (each output unit's norm, to `threshold` times the norm of its weights).
        threshold: The limit; 0 turns clipping off.
        exclude: Parameters, or globs on their names, that are neither counted nor scaled.
        spike_sigma: If set, skip a step whose global norm lies this many standard deviations above the mean.
        spike_window: How many of the latest norms that mean is taken over. Half as many must be known first.
        across: What the other ranks hold. Unset, plain tensors are replicas, which is checked. A process group, or
            `"world"`, has ranks with different parameters, and the norm and the skipping span them. With `"rank"`,
            each rank trains a model of its own.
        split: The parameters that differ `across` the ranks, or globs on their names. By default all do.
    """

    type: str = "norm"
    threshold: float = 1.0
    exclude: Sequence[Tensor | str] = ()
    spike_sigma: float | None = None
    spike_window: int = 128
    across: dist.ProcessGroup | str | None = None
    split: Sequence[Tensor | str] | None = None

    @property
    def is_on(self) -> bool:
        return self.threshold > 0 or self.spike_sigma is not None

    def __post_init__(self) -> None:
        with under("type"):
            object.__setattr__(self, "type", choose("clipping type", self.type, CLIP_TYPES))
        object.__setattr__(self, "threshold", number("threshold", self.threshold))
        if self.spike_sigma is not None:
            object.__setattr__(self, "spike_sigma", number("spike_sigma", self.spike_sigma))
        object.__setattr__(self, "spike_window", whole_number("spike_window", self.spike_window, least=2))
        object.__setattr__(self, "exclude", _read_selection("exclude", self.exclude))
        if not (self.across is None or (dist.is_available() and isinstance(self.across, dist.ProcessGroup))):
            with under("across"):
                object.__setattr__(self, "across", choose("value of `across`", self.across, ACROSS))
        if self.split is not None:
            object.__setattr__(self, "split", _read_selection("split", self.split))
            if self.across in (None, "rank"):
                raise ConfigError("it needs `across`: 'world', or the process group that they differ in", ["split"])

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        """The one that the norm spans."""
        if isinstance(self.across, str):
            return dist.group.WORLD if self.across == "world" and is_distributed() else None
        return self.across

    def __deepcopy__(self, memo: dict[int, Any]) -> Clip:
        """A process group cannot be copied."""
        return replace(self, exclude=copy.deepcopy(self.exclude, memo), split=copy.deepcopy(self.split, memo))


class _ClipSection(Protocol):
    """A recipe's `ClipHparams`."""

    def initialize_object(self) -> Clip: ...


ClipLike = Clip | _ClipSection | float | None


def _read_selection(key: str, given: Any) -> tuple[Tensor | str, ...]:
    items = (given,) if isinstance(given, str | Tensor) else tuple(given)
    if not all(isinstance(item, str | Tensor) for item in items):
        raise ConfigError("expected parameters or globs on their names", [key])
    return items


def as_clip(clip: Any, before: Clip | None = None) -> Clip | None:
    """A number is a global norm, over the same ranks as the clipping `before` it."""
    if clip is None or isinstance(clip, Clip):
        return clip
    if hasattr(clip, "initialize_object"):  # a recipe's `ClipHparams`
        if clip.scheduler:
            raise ConfigError("only a recipe can schedule the threshold: use Recipe.build", ["clip", "scheduler"])
        return clip.initialize_object()
    before = before or Clip()
    return Clip("norm", number("clip", clip), across=before.across, split=before.split)


class Clipping:
    """An optimizer's `Clip`, and the parameters that it names as the groups change.

    It is an object of its own so that an assignment through Lightning's proxy of the optimizer reaches it.

    Attributes:
        excluded: The `id` of each parameter in `clip.exclude`.
        split: Likewise, for `clip.split`.
    """

    def __init__(self) -> None:
        self.clip: Clip | None = None
        self.excluded: frozenset[int] = frozenset()
        self.split: frozenset[int] | None = None
        self._params: list[Tensor] = []

    def assign(self, clip: Clip | None, groups: Sequence[dict[str, Any]]) -> None:
        excluded = _selected_ids("exclude", clip.exclude, groups) if clip and clip.exclude else frozenset()
        split = _selected_ids("split", clip.split, groups) if clip and clip.split is not None else None
        self.clip, self.excluded, self.split = clip, excluded, split
        self._params = _params_of(groups) if excluded or split else []

    def follow(self, groups: Sequence[dict[str, Any]]) -> None:
        """A parameter that replaces another in its group takes over its part."""
        if self.clip is None or not (self.clip.exclude or self.clip.split):
            return
        params = _params_of(groups)
        if len(params) != len(self._params) or not all(map(is_, params, self._params)):
            before, now = set(map(id, self._params)), set(map(id, params))
            heirs = {id(old): new for old, new in zip(self._params, params) if id(new) not in before}

            def inherited(items: Sequence[Tensor | str]) -> list[Tensor | str]:
                found = (item if isinstance(item, str) or id(item) in now else heirs.get(id(item)) for item in items)
                return [item for item in found if item is not None]

            split = self.clip.split and inherited(self.clip.split)
            self.assign(replace(self.clip, exclude=inherited(self.clip.exclude), split=split), groups)


def _params_of(groups: Sequence[dict[str, Any]]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def _selected_ids(key: str, items: Sequence[Tensor | str], groups: Sequence[dict[str, Any]]) -> frozenset[int]:
    selected = {id(item) for item in items if isinstance(item, Tensor)}
    if not selected <= set(map(id, _params_of(groups))):
        raise ConfigError("it holds a tensor that is not a parameter of this optimizer", ["clip", key])
    named = {name: param for group in groups for name, param in zip(group.get("param_names", ()), group["params"])}
    for glob in (item for item in items if isinstance(item, str)):
        is_a_name = glob in named and not has_magic(glob)  # a recipe lists names, perhaps thousands
        matched = {id(named[name]) for name in ([glob] if is_a_name else named) if is_a_name or fnmatchcase(name, glob)}
        if not matched:
            hint = f"the nearest is {nearest(glob, named, 0.0)!r}" if named else "pass named parameters"
            raise ConfigError(f"{glob!r} matches no parameter's name; {hint}", ["clip", key])
        selected |= matched
    return frozenset(selected)
