"""What a checkpoint says of its optimizers and schedulers, for `optim-hparams show`."""

from __future__ import annotations

import argparse
import math
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._numbers import plain
from ..migrate.state_dicts import upgraded_group
from .format import CODE_ORDERS, distinct_groups

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


def summary_of(path: Path) -> dict[str, Any]:
    """`path` is a file from `torch.save`, or a folder of `torch.distributed.checkpoint`."""
    found = list(_dicts_in(_read(path)))
    try:
        groups = [upgraded_group(group) for saved in found for group in _groups_in(saved)]
    except ValueError as error:
        raise CheckpointError(f"{path}: {error}") from None
    if not groups:
        raise CheckpointError(f"{path} holds no optimizer")
    counts = [saved["last_epoch"] for saved in found if "last_epoch" in saved]
    counts += [saved["step"] for saved in found if isinstance(saved.get("step"), int | float | Tensor)]
    steps = {"steps": int(max(map(float, counts)))} if counts else {}
    return {**steps, "param_groups": list(map(_described, groups))}


def _read(path: Path) -> Any:
    if path.is_dir():
        from .._folders import Folder, nested  # slow to import

        folder = Folder(path)
        return nested(folder.read(at for at in folder.entries if not folder.is_tensor(at) or at[-1] == "step"))
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise CheckpointError(f"cannot read {path}: it is damaged, or holds objects whose loading runs code") from None
    except Exception as error:  # a damaged archive or pickle can raise anything
        raise CheckpointError(f"cannot read {path}: {str(error).partition('. ')[0] or 'it is cut short'}") from None


def _dicts_in(value: Any) -> Iterator[Mapping[Any, Any]]:
    if isinstance(value, Mapping):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _dicts_in(inner)


def _groups_in(saved: Mapping[Any, Any]) -> list[Mapping[str, Any]]:
    if isinstance(saved.get("param_groups"), list):
        return [group for group in saved["param_groups"] if isinstance(group, Mapping)]
    of_each_param: dict[str, dict[str, Any]] = {}  # flattened
    for key in (key for key in saved if str(key).startswith("param_groups.")):
        name, _, setting = key.rpartition(".")
        of_each_param.setdefault(name, {})[setting] = saved[key]
    return list(distinct_groups(of_each_param))


def _described(group: Mapping[str, Any]) -> dict[str, Any]:
    def as_data(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(key): as_data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(as_data, value))
        if isinstance(value, Tensor):
            return value.tolist()
        is_json = isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value))
        return value if is_json else str(value)

    first = {key: group[key] for key in ("name", "rule") if key in group}
    left_out = ("params", "param_names", "norm_window", "state_forms", CODE_ORDERS)
    settings = {key: value for key, value in plain(dict(group)).items() if key not in left_out and value is not None}
    return as_data({**first, "tensors": len(group.get("params", ())), **settings})
