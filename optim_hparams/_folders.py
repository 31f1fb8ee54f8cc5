"""Reading a folder of `torch.distributed.checkpoint` entry by entry, and adding to one without ever breaking it."""

from __future__ import annotations

import dataclasses
import io
import os
import pickle
import uuid
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    FileSystemReader,
    FileSystemWriter,
    Metadata,
    TensorStorageMetadata,
)

from ._errors import CheckpointError
from ._files import atomic_write

EntryPath = tuple[Any, ...]  # the keys and indices that led to a value in what was saved

_KEYS = "<keys>"  # in a dict, its real keys

METADATA = ".metadata"
PART_PREFIX = "optim-hparams-"  # of the subfolders that hold the tensors. A later save deletes them


class Folder:
    """A distributed checkpoint that has been opened and found whole.

    Attributes:
        entries: What torch notes of each, by its path.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self._reader = Path(path), FileSystemReader(path)
        if not (self.path / METADATA).is_file():
            found = f"it has no file {METADATA}" if self.path.is_dir() else "it is no folder"
            raise CheckpointError(f"{self.path} is not a distributed checkpoint: {found}")
        try:
            self.metadata = self._reader.read_metadata()
            noted, paths = self.metadata.state_dict_metadata, self.metadata.planner_data or {}
            self.entries = {tuple(paths.get(key, [key])): entry for key, entry in noted.items()}
            ends = [(place.relative_path, place.offset + place.length) for place in self.metadata.storage_data.values()]
        except Exception as error:  # unpickling can raise anything
            problem = f"{type(error).__name__}: {error}"
            raise CheckpointError(f"{self.path / METADATA} is damaged, or is a newer torch's: {problem}") from None
        self.files = dict(sorted(ends))  # each with its least size
        for name, size in self.files.items():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise CheckpointError(f"{self.path / METADATA} names a file outside its folder: {name}")
            if not (self.path / name).is_file() or (self.path / name).stat().st_size < size:
                raise CheckpointError(f"{self.path / name} is missing or cut short")

    def is_tensor(self, path: EntryPath) -> bool:
        return isinstance(self.entries[path], TensorStorageMetadata)

    def empty(self, path: EntryPath) -> Any:
        """What a whole entry can be read into."""
        entry: Any = self.entries[path]
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu") if self.is_tensor(path) else None

    def read(self, targets: Mapping[EntryPath, Any] | Iterable[EntryPath]) -> dict[EntryPath, Any]:
        """The values at some paths, without other ranks' help. A mapping gives the tensors or shards to fill."""
        targets = targets if isinstance(targets, Mapping) else {path: self.empty(path) for path in targets}
        values, planner = {flat_key(path): target for path, target in targets.items()}, DefaultLoadPlanner()
        try:
            planner.set_up_planner(values, self.metadata, is_coordinator=True)
            self._reader.set_up_storage_reader(self.metadata, is_coordinator=True)
            plan = planner.create_local_plan()
            for item in plan.items:
                self._check_sums(item.storage_index)
            self._reader.read_data(plan, planner).wait()
        except Exception as error:
            raise CheckpointError(f"{self.path} is damaged: {type(error).__name__}: {error}") from None
        return {path: values[flat_key(path)] for path in targets}

    def _check_sums(self, index: Any) -> None:
        """Each entry is a zip archive from `torch.save`, whose checksums torch itself does not read."""
        place = self.metadata.storage_data[index]
        with open(self.path / place.relative_path, "rb") as stream:
            stream.seek(place.offset)
            entry = io.BytesIO(stream.read(place.length))
        if zipfile.is_zipfile(entry):  # a writer may also compress entries, or leave the checksums at 0
            with zipfile.ZipFile(entry) as archive:
                if any(member.CRC for member in archive.infolist()) and archive.testzip() is not None:
                    raise ValueError(f"the bytes of {index.fqn!r} do not match their checksum")


def flat_key(path: EntryPath) -> str:
    return ".".join(map(str, path))


def nested(values: Mapping[EntryPath, Any]) -> Any:
    """The dicts and lists that the paths describe."""
    if () in values:
        return values[()]
    inner: dict[Any, dict[EntryPath, Any]] = {}
    for (first, *rest), value in values.items():
        inner.setdefault(first, {})[tuple(rest)] = value
    if inner and all(isinstance(key, int) for key in inner):  # the keys of a dict have all become text
        return [nested(inner.get(index, {})) for index in range(max(inner) + 1)]
    return {key: nested(entries) for key, entries in inner.items()}


def with_keys_noted(value: Any) -> Any:
    """torch's `save` turns a dict's keys into text, and drops an empty dict. `with_real_keys` undoes both."""
    if isinstance(value, Mapping):
        is_kept = value and all(isinstance(key, str) for key in value)
        items = {str(key): with_keys_noted(item) for key, item in value.items()}
        return items if is_kept else {**items, _KEYS: tuple(value)}
    return list(map(with_keys_noted, value)) if type(value) is list else value


def with_real_keys(value: Any) -> Any:
    if type(value) is dict:
        keys = {key: str(key) for key in value[_KEYS]} if _KEYS in value else {key: key for key in value}
        return {key: with_real_keys(value[text]) for key, text in keys.items()}
    return list(map(with_real_keys, value)) if type(value) is list else value


def new_part() -> str:
    return PART_PREFIX + uuid.uuid4().hex[:12]


def write_alone(entries: dict[str, Any], folder: Path) -> None:
    """torch's `save`, which would wait for the other ranks if there are any."""
    planner, writer = DefaultSavePlanner(), FileSystemWriter(folder)
    planner.set_up_planner(entries, is_coordinator=True)
    writer.set_up_storage_writer(True)
    plans, metadata = planner.create_global_plan([writer.prepare_local_plan(planner.create_local_plan())])
    written = writer.write_data(planner.finish_plan(writer.prepare_global_plan(plans)[0]), planner).wait()
    writer.finish(metadata, [written])


def with_part(whole: Metadata | None, part: Path) -> Metadata:
    """The metadata of a folder that also has the checkpoint in its subfolder `part`, whose entries win."""
    added = FileSystemReader(part).read_metadata()
    places = {
        index: dataclasses.replace(place, relative_path=f"{part.name}/{place.relative_path}")
        for index, place in added.storage_data.items()
    }
    if whole is None:
        return dataclasses.replace(added, storage_data=places)
    kept = {index: place for index, place in whole.storage_data.items() if index.fqn not in added.state_dict_metadata}
    entries = whole.state_dict_metadata | added.state_dict_metadata
    return dataclasses.replace(whole, state_dict_metadata=entries, storage_data=kept | places)


def publish(metadata: Metadata, folder: Path) -> None:
    """Readers find everything through this one file, so they see the old checkpoint or the new."""
    with atomic_write(folder / METADATA, follow_link=False) as stream:  # a link leads to another checkpoint's
        pickle.dump(metadata, stream)
