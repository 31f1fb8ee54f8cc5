"""Rewriting an earlier release's distributed checkpoint, so that torch's strict load finds every key that it asks for.

The files are copied as they are. What is new goes into a subfolder, and the metadata points to both.
"""

from __future__ import annotations

import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._errors import CheckpointError
from .._folders import EntryPath, Folder, flat_key, new_part, publish, with_part, write_alone
from ..compiler.averaging import OF_BUFFER
from ..params.eight_bit import LEAST_FOR_8_BITS, eight_bit_keys, eight_bit_names, encoded_exactly
from ..params.naming import without_wrappers
from .state_dicts import FORMAT_VERSION, NOT_SAVED, is_our_scheduler, upgraded_scheduler, version_of

_MOST_BYTES_HELD = 2**28

# What earlier releases left out of a group, or did not have yet.
_GROUP_KEYS = (
    "name", "state_forms", "decoupled_weight_decay", "cautious", "cautious_decay", "ema_decay", "ema_warmup",
    "rounding", "state_dtype", "offload", "fp32_state", "rounding_seed", "rule", "skipped_steps",
)  # fmt: skip
# In 0.1.0, Muon, LAMB, LARS and Adafactor were other libraries' classes, with fewer keys.
_KEYS_ONCE_FUSED = (
    "decay_lr", "decay_style", "maximize", "foreach", "fused", "capturable", "differentiable",
    "ns_dtype", "iteration", "row_beta", "matrices", "split",
    "clamp_value", "adam", "debias", "always_adapt", "trust_clip",
)  # fmt: skip


class _Place(NamedTuple):
    """Where one dict's keys lie. A flattened dict has `prefix` in front of each."""

    parent: EntryPath
    prefix: str = ""

    def of(self, key: str) -> EntryPath:
        return *self.parent, self.prefix + key


def migrate(old: str | os.PathLike[str], new: str | os.PathLike[str]) -> None:
    """Write the distributed checkpoint in the folder `old` to the folder `new`, in today's format."""
    folder, target = Folder(old), Path(new)
    if os.path.lexists(target):
        raise CheckpointError(f"{target} exists already, and is never overwritten")
    if target.resolve().is_relative_to(folder.path.resolve()):
        raise CheckpointError(f"{target} lies inside {folder.path}, which must stay as it is")
    additions = _Upgrade(folder).additions()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        shutil.copytree(folder.path, partial, copy_function=shutil.copyfile)
        for copied in (partial, *filter(Path.is_dir, partial.rglob("*"))):  # the original may be read-only
            copied.chmod(copied.stat().st_mode | 0o700)
        metadata = folder.metadata
        for batch in _in_batches(additions):
            write_alone({flat_key(path): value for path, value in batch.items()}, part := partial / new_part())
            metadata = with_part(metadata, part)
            metadata.planner_data = {**(metadata.planner_data or {}), **{flat_key(path): path for path in batch}}
        publish(metadata, partial)
        partial.rename(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _in_batches(additions: Iterator[tuple[EntryPath, Any]]) -> Iterator[dict[EntryPath, Any]]:
    batch, size = {}, 0
    for path, value in additions:
        batch[path], size = value, size + getattr(value, "nbytes", 0)
        if size > _MOST_BYTES_HELD:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


class _Upgrade:
    """Finds our optimizers' groups and our schedulers, wherever the user has put them."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._keys: dict[_Place, dict[str, EntryPath]] = defaultdict(dict)
        for path in (path for path in folder.entries if isinstance(path[-1], str)):
            prefix, dot, key = path[-1].rpartition(".")
            self._keys[_Place(path[:-1], prefix + dot)][key] = path
        # Another library's optimizer has no version, but a recipe has given it `lr_mult`.
        groups = [place for place, keys in self._keys.items() if "lr" in keys and {"rule", "lr_mult"} & keys.keys()]
        self._groups = self._read([place for place in groups if "param_groups" in flat_key(place.of(""))])
        self._schedulers = self._read([place for place, keys in self._keys.items() if is_our_scheduler(keys)])
        if not self._groups and not self._schedulers:
            raise CheckpointError(f"{folder.path} holds no optimizer or scheduler of optim_hparams")
        try:
            for saved in (*self._groups.values(), *self._schedulers.values()):
                version_of(saved, "checkpoint")
        except ValueError as error:
            raise CheckpointError(f"{folder.path}: {error}") from None

    def _read(self, places: list[_Place]) -> dict[_Place, dict[str, Any]]:
        values = self._folder.read(path for place in places for path in self._keys[place].values())
        return {place: {key: values[path] for key, path in self._keys[place].items()} for place in places}

    def additions(self) -> Iterator[tuple[EntryPath, Any]]:
        for place, saved in self._schedulers.items():
            yield from ((place.of(key), value) for key, value in upgraded_scheduler(saved).items())
        for place, group in self._groups.items():
            if group.get("format_version") != FORMAT_VERSION:
                was_unfused = "decay_lr" not in group
                lacking = [key for key in (*_GROUP_KEYS, *_KEYS_ONCE_FUSED * was_unfused) if key not in group]
                yield from ((place.of(key), NOT_SAVED) for key in lacking)
                yield place.of("format_version"), FORMAT_VERSION
                # The codes that are added here are contiguous. The order of any others is not known.
                had_codes = any(eight_bit_names(self._keys.get(state, {})) for state, _ in _states_of(place, group))
                yield place.of("code_orders"), NOT_SAVED if had_codes else ()
                for index, (state, name) in enumerate(_states_of(place, group)):
                    if state in self._keys:
                        yield from self._for_state(state)
                    if index == 0 and name and group.get("ema_decay") is not None:
                        yield from self._for_buffers(state, name)

    def _for_state(self, state: _Place) -> Iterator[tuple[EntryPath, Any]]:
        """8-bit state was mostly written as bf16. Whether the run that loads it is sharded, it finds its form."""
        keys = self._keys[state]
        if "step" not in keys:
            yield state.of("step"), NOT_SAVED
        for name, path in keys.items():
            entry: Any = self._folder.entries[path]
            is_whole_bf16 = self._folder.is_tensor(path) and entry.properties.dtype == torch.bfloat16
            if is_whole_bf16 and len(entry.chunks) == 1 and entry.size.numel() >= LEAST_FOR_8_BITS:
                coded = encoded_exactly(self._folder.read([path])[path])
                yield from zip(map(state.of, eight_bit_keys(name)), coded or ())

    def _for_buffers(self, state: _Place, name: str) -> Iterator[tuple[EntryPath, Any]]:
        """Buffers were not averaged. They are among the model's entries, which lie beside the parameter `name`."""
        floats = [path for path in self._folder.entries if self._folder.is_tensor(path)]
        models = {path[:-1] for path in floats if without_wrappers(str(path[-1])) == without_wrappers(name)}
        for path in (path for path in floats if path[:-1] in models):
            for spelling in {path[-1], without_wrappers(str(path[-1]))}:
                if state.of(OF_BUFFER + spelling) not in self._folder.entries:
                    yield state.of(OF_BUFFER + spelling), NOT_SAVED


def _states_of(place: _Place, group: Mapping[str, Any]) -> Iterator[tuple[_Place, str]]:
    """Where the state of each of a group's parameters lies, with the parameter's name."""
    if place.prefix:  # flattened: each parameter has its own copy of the group
        front, _, name = place.prefix.rpartition("param_groups.")
        is_first = without_wrappers(name[:-1]) == without_wrappers(group.get("param_names", [name[:-1]])[0])
        yield _Place(place.parent, f"{front}state.{name}"), name[:-1] * is_first
        return
    for key, name in zip(group.get("params", ()), group.get("param_names", group.get("params", ()))):
        yield _Place((*place.parent[:-2], "state", str(key))), str(name)
