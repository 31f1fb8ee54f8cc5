"""What to clip."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from glob import has_magic
from operator import is_
from typing import Any

from torch import Tensor

from .._errors import ConfigError, choose, nearest, under
from .._numbers import number, whole_number

CLIP_TYPES = ("norm", "per_param", "value", "adaptive")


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
    """

    type: str = "norm"
    threshold: float = 1.0
    exclude: Sequence[Tensor | str] = ()
    spike_sigma: float | None = None
    spike_window: int = 128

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
        exclude = (self.exclude,) if isinstance(self.exclude, str | Tensor) else tuple(self.exclude)
        if not all(isinstance(item, str | Tensor) for item in exclude):
            raise ConfigError("expected parameters or globs on their names", ["exclude"])
        object.__setattr__(self, "exclude", exclude)


def as_clip(clip: Clip | float | None) -> Clip | None:
    if clip is None or isinstance(clip, Clip):
        return clip
    return Clip("norm", number("clip", clip))


class Clipping:
    """An optimizer's `Clip`, and the parameters that it leaves out as the groups change.

    It is an object of its own so that an assignment through Lightning's proxy of the optimizer reaches it.
    """

    def __init__(self) -> None:
        self.clip: Clip | None = None
        self._params: list[Tensor] = []
        self._excluded: frozenset[int] = frozenset()

    def assign(self, clip: Clip | None, groups: Sequence[dict[str, Any]]) -> None:
        params = _params_of(groups) if clip and clip.exclude else []
        self._excluded = _excluded_ids(clip, groups) if clip and clip.exclude else frozenset()
        self.clip, self._params = clip, params

    def excluded(self, groups: Sequence[dict[str, Any]]) -> frozenset[int]:
        """The `id` of each parameter that is left out. One that replaces another in its group takes over its part."""
        if self.clip is None or not self.clip.exclude:
            return frozenset()
        params = _params_of(groups)
        if len(params) != len(self._params) or not all(map(is_, params, self._params)):
            before, now = set(map(id, self._params)), set(map(id, params))
            heirs = {id(old): new for old, new in zip(self._params, params) if id(new) not in before}
            items = (x if isinstance(x, str) or id(x) in now else heirs.get(id(x)) for x in self.clip.exclude)
            self.assign(replace(self.clip, exclude=[x for x in items if x is not None]), groups)
        return self._excluded


def _params_of(groups: Sequence[dict[str, Any]]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def _excluded_ids(clip: Clip, groups: Sequence[dict[str, Any]]) -> frozenset[int]:
    excluded = {id(item) for item in clip.exclude if isinstance(item, Tensor)}
    if not excluded <= set(map(id, _params_of(groups))):
        raise ConfigError("it holds a tensor that is not a parameter of this optimizer", ["clip", "exclude"])
    named = {name: param for group in groups for name, param in zip(group.get("param_names", ()), group["params"])}
    for glob in (item for item in clip.exclude if isinstance(item, str)):
        is_a_name = glob in named and not has_magic(glob)  # a recipe lists names, perhaps thousands
        matched = {id(named[name]) for name in ([glob] if is_a_name else named) if is_a_name or fnmatchcase(name, glob)}
        if not matched:
            hint = f"the nearest is {nearest(glob, named, 0.0)!r}" if named else "pass named parameters"
            raise ConfigError(f"{glob!r} matches no parameter's name; {hint}", ["clip", "exclude"])
        excluded |= matched
    return frozenset(excluded)
