"""`save_checkpoint` and `load_checkpoint`: a whole run in a folder of `torch.distributed.checkpoint`."""

from __future__ import annotations

import dataclasses
import itertools
import os
import shutil
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim import Optimizer

from .._errors import CheckpointError, brief
from .._folders import (
    PART_PREFIX,
    EntryPath,
    Folder,
    nested,
    new_part,
    publish,
    with_keys_noted,
    with_part,
    with_real_keys,
)
from .._signals import uninterrupted
from .._torch import is_flattened_by_fsdp1
from ..compiler.averaging import OF_BUFFER
from ..migrate.state_dicts import is_our_scheduler
from ..params.naming import listing, without_wrappers
from ..params.sharding import is_dtensor
from ..schedules.progress import Progress
from ..step.pending import SkipState
from .format import Group, distinct_groups
from .loading import confirming_loads
from .ranks import from_all_ranks, is_first_rank, pieces_of, refuse_clashes, together

_SECTIONS = {"model", "optimizer", "scheduler"}
_SKIP_KEYS = [field.name for field in dataclasses.fields(SkipState)]  # they are in the first group only


def save_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer, scheduler: Any = None
) -> None:
    """Save a run, from one process or from all ranks together. If this is killed, the folder's last save stays whole.

    Args:
        folder: Where to save. All ranks must see the same one.
        model: It may be wrapped or sharded.
        optimizer: Any optimizer whose parameters are the model's.
        scheduler: Any scheduler, or None.
    """
    with together():
        weights = _weights_of(model)  # first, since this makes FSDP2 put its shards back in place of gathered weights
        names = _names_of_params(model, optimizer)
        of_optimizer = _optimizer_to_save(optimizer, names)
        progress = None if scheduler is None else scheduler.state_dict()
        pieces = pieces_of(optimizer, names)
    of_this_rank = os.path.abspath(folder), new_part(), of_optimizer["param_groups"], pieces
    folders, parts, groups, pieces_by_rank = zip(*from_all_ranks(of_this_rank))
    if len(set(folders)) > 1:
        raise ValueError(f"all ranks must save to one folder, but they have {listing(sorted(set(folders)))}")
    refuse_clashes(list(itertools.chain(*pieces_by_rank)))
    of_optimizer["param_groups"] = list({tuple(group["params"]): group for group in itertools.chain(*groups)}.values())

    entries = {"model": {name: with_keys_noted(value) for name, value in weights.items()}, "optimizer": of_optimizer}
    if progress is not None:
        entries["scheduler"] = progress if is_our_scheduler(progress) else _schedulers_of_ranks(progress, names)
    _write(entries, Path(folder, parts[0]))


def _optimizer_to_save(optimizer: Optimizer, names: Mapping[Tensor, str]) -> dict[str, Any]:
    """Its `state_dict()`, with names in place of the parameters' numbers."""
    saved = optimizer.state_dict()
    name_of = dict(zip(itertools.chain(*(group["params"] for group in saved["param_groups"])), names.values()))
    states = {name_of[key]: with_keys_noted(state) for key, state in saved["state"].items() if key in name_of and state}
    groups = [{**group, "params": [name_of[key] for key in group["params"]]} for group in saved["param_groups"]]
    others = {key: value for key, value in saved["state"].items() if key not in name_of}
    # torch saves a tuple whole.
    rest = {key: (value,) for key, value in {**saved, "other_state": others}.items()}
    return {**rest, "state": states, "param_groups": groups}


def _schedulers_of_ranks(progress: Any, names: Mapping[Tensor, str]) -> Any:
    """torch's schedulers hold their groups' lrs. If those differ by rank, each rank's is saved under its parameters."""
    by_names = dict(from_all_ranks((frozenset(names.values()), progress)))
    return (progress, by_names) if len(set(map(repr, by_names.values()))) > 1 else (progress,)


def _write(entries: dict[str, Any], part: Path) -> None:
    with together():
        if is_first_rank():
            _prepare_folder(part.parent)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            # Buffers may differ between replicas, and DDP goes on from those of the first rank.
            dcp.save(entries, checkpoint_id=part, planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True))
    except dcp.CheckpointException as failed:  # all ranks get it, but `except Exception` would not catch it
        shutil.rmtree(part, ignore_errors=True)
        raise next(iter(failed.failures.values()))[0] from failed
    with together():
        if is_first_rank():
            _replace_earlier_saves(part)


def _weights_of(model: nn.Module) -> dict[str, Any]:
    weights = get_model_state_dict(model)
    holders = Counter(map(without_wrappers, weights))
    if alike := [name for name in weights if holders[without_wrappers(name)] > 1]:
        problem = "differ only by what a wrapper would add, so a checkpoint cannot tell them apart"
        raise ValueError(f"the model's {listing(alike)} {problem}. Rename one, or use `torch.save`")
    return weights


def _prepare_folder(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        others = {path[0] for path in Folder(folder).entries} - _SECTIONS
    except CheckpointError:  # there is no whole checkpoint to lose
        return
    if others:
        problem = f"has {listing(sorted(others))} in its checkpoint, which this save would erase"
        raise ValueError(f"{folder} {problem}. Choose another folder")


def _replace_earlier_saves(part: Path) -> None:
    publish(with_part(None, part), part.parent)
    for earlier in part.parent.glob(PART_PREFIX + "[0-9a-f]" * 12):
        if earlier != part:
            earlier.unlink() if earlier.is_symlink() else shutil.rmtree(earlier)
    for file in part.parent.glob("__*_*.distcp"):  # torch's own `save` writes these
        file.unlink()


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer, scheduler: Any = None, **options: Any
) -> None:
    """Resume a run, on any number of ranks. Everything is read and checked before anything changes.

    Args:
        folder: From `save_checkpoint`, or from torch's `save` of "model", "optimizer" and "scheduler".
        model: It may be wrapped or sharded.
        optimizer: Any optimizer whose parameters are the model's.
        scheduler: Any scheduler, or None.
        options: For the optimizer's `load_state_dict`, such as `hparams="config"`.

    Raises:
        ValueError: If the checkpoint is damaged, newer, or not this run's.
    """
    with together():
        live_weights = _weights_of(model)
    on_this_rank = set(map(without_wrappers, live_weights))
    on_any_rank = set(itertools.chain(*from_all_ranks(on_this_rank)))
    with together():
        saved = Folder(folder)
        tops = {path[0] for path in saved.entries}
        if lacking := {"model", "optimizer", *["scheduler"] * (scheduler is not None)} - tops:
            raise CheckpointError(f"{saved.path} has no {listing(sorted(lacking))}: it holds {listing(sorted(tops))}")
        weights, names = _read_weights(saved, live_weights, on_any_rank), _names_of_params(model, optimizer)
        progress = None if scheduler is None else _read_scheduler(saved, scheduler, names)
        of_optimizer = _read_optimizer(saved, optimizer, names, on_this_rank, on_any_rank)

    with uninterrupted():
        with together() as compare_ranks, confirming_loads(compare_ranks):
            optimizer.load_state_dict(of_optimizer, **options)  # the last that may refuse
        set_model_state_dict(model, weights)
        if scheduler is not None:
            scheduler.load_state_dict(progress)


def _read_weights(saved: Folder, live: Mapping[str, Any], on_any_rank: set[str]) -> dict[str, Any]:
    paths = {without_wrappers(path[1]): path[:2] for path in saved.entries if path[0] == "model"}
    if lacking := [name for name in live if without_wrappers(name) not in paths]:
        raise CheckpointError(f"{saved.path} lacks the model's {listing(lacking)}")
    if of_no_rank := paths.keys() - on_any_rank:
        raise CheckpointError(f"{saved.path} has {listing(sorted(of_no_rank))}, which the model lacks")
    name_at = {paths[without_wrappers(name)]: name for name in live}
    targets, inner = {}, {name: {} for name in live}  # type: ignore[var-annotated]
    for path in (path for path in saved.entries if path[:2] in name_at):
        targets[path] = target = _to_fill(saved, path, weight := live[name_at[path[:2]]])
        if isinstance(weight, Tensor) and getattr(target, "shape", None) != weight.shape:
            found = brief(tuple(getattr(target, "shape", ())))
            raise CheckpointError(f"{saved.path} has {path[1]!r} in the shape {found}, not {tuple(weight.shape)}")
    for path, value in saved.read(targets).items():
        inner[name_at[path[:2]]][path[2:]] = value
    return {name: with_real_keys(nested(values)) for name, values in inner.items()}


def _to_fill(saved: Folder, path: EntryPath, param: Any) -> Any:
    """A CPU tensor to read an entry into. If it has a parameter's shape, it is sharded and laid out like that."""
    entry: Any = saved.entries[path]
    if not (saved.is_tensor(path) and isinstance(param, Tensor) and entry.size == param.shape):
        return saved.empty(path)
    if is_dtensor(param) and entry.properties.dtype == torch.uint8:  # blocks of codes cannot be cut
        return saved.empty(path)
    return torch.empty_like(param, dtype=entry.properties.dtype, device="cpu", requires_grad=False)


def _read_scheduler(saved: Folder, scheduler: Any, names: Mapping[Tensor, str]) -> Any:
    values = saved.read(path for path in saved.entries if path[0] == "scheduler")
    progress = _unpacked(packed := nested(values)["scheduler"])
    if isinstance(packed, tuple) and packed[1:] and (progress := packed[1].get(frozenset(names.values()))) is None:
        problem = "has another scheduler for each rank's parameters, and none for just those of this rank"
        raise CheckpointError(f"{saved.path} {problem}. Split the model as it was, or load without the scheduler")
    if is_our_scheduler(live := scheduler.state_dict()):
        Progress.read(progress)
    elif isinstance(progress, Mapping):  # its own load would take any keys, or fail when all else has changed
        ours, theirs = (side.keys() - {"verbose"} for side in (live, progress))  # the one key that torch has dropped
        if ours - theirs and theirs - ours:  # another release of the same class only has more keys, or fewer
            lacking = listing(sorted(ours - theirs))
            raise CheckpointError(f"the scheduler in {saved.path} is no {type(scheduler).__name__}: it lacks {lacking}")
    return progress


def _unpacked(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) else value


def _read_optimizer(
    saved: Folder, optimizer: Optimizer, names: Mapping[Tensor, str], on_this_rank: set[str], on_any_rank: set[str]
) -> dict[str, Any]:
    """A `state_dict()` for this rank's parameters, in their order.

    `on_this_rank` and `on_any_rank` are the names of the model's parameters and buffers.
    """
    trained = set(names.values())
    paths = _unflattened([path for path in saved.entries if path[0] == "optimizer"])
    values = saved.read(path for path, place in paths.items() if place[0] != "state")
    rest = nested({paths[path]: value for path, value in values.items()})
    found = _saved_places(rest.pop("param_groups", []), names.values())

    if unused := [name for name in found if name in on_this_rank and name not in trained]:
        warnings.warn(f"the optimizer no longer has {listing(unused)}, whose saved state is dropped", stacklevel=3)
    number_of = {found[name][1]: number for number, name in enumerate(names.values()) if name in found}
    params = list(names)
    of_states = {path: place for path, place in paths.items() if place[0] == "state" and place[1] in number_of}
    # The averages of all buffers lie in one parameter's state, which may now be another rank's.
    for path, (_, _, key, *_) in [pair for pair in paths.items() if _is_of_buffer(pair[1])]:
        buffer = without_wrappers(key.removeprefix(OF_BUFFER))
        if buffer in on_this_rank and number_of:
            of_states[path] = "state", next(iter(number_of)), key
        elif buffer in on_any_rank:
            of_states.pop(path, None)
    likes = {path: None if _is_of_buffer(place) else params[number_of[place[1]]] for path, place in of_states.items()}
    targets = {path: _to_fill(saved, path, like) for path, like in likes.items()}
    states = nested({of_states[path][1:]: value for path, value in saved.read(targets).items()})
    state = {number_of[key]: with_real_keys(value) for key, value in states.items()}
    state |= _unpacked(rest.pop("other_state", ({},)))

    if names and not number_of:
        raise CheckpointError(f"{saved.path} has the state of {listing(list(found))}, and of no parameter of this run")
    groups = _in_live_order(optimizer, lambda param: found.get(names[param], [None])[0])
    if groups and found:  # another group may be the first now
        first = next(iter(found.values()))[0]
        groups[0] |= {key: first[key] for key in _SKIP_KEYS if key in first}
    return {**{key: _unpacked(value) for key, value in rest.items()}, "state": state, "param_groups": groups}


def _is_of_buffer(place: EntryPath) -> bool:
    return place[0] == "state" and len(place) > 2 and str(place[2]).startswith(OF_BUFFER)


def _saved_places(groups: Any, names: Iterable[str]) -> dict[str, tuple[Group, str]]:
    """Each saved parameter's group and state key, by name. If no names were saved, `names` gives the order."""
    found, by_position = {}, iter(names)
    for group in distinct_groups(groups) if isinstance(groups, dict) else groups:
        keys = group.get("params", [])
        has_names = all(isinstance(key, str) for key in keys)
        for key, name in zip(keys, keys if has_names else group.get("param_names", by_position)):
            found[without_wrappers(name)] = group, str(key)
    return found


def _in_live_order(optimizer: Optimizer, saved_group_of: Callable[[Tensor], Group | None]) -> list[Group]:
    """One group for each run of the optimizer's parameters that were saved together. New ones are left out."""
    packed, first = [], 0
    for live in optimizer.param_groups:
        saved = list(map(saved_group_of, live["params"]))
        for _, run in itertools.groupby(enumerate(saved), lambda pair: id(pair[1])):
            indices, (group, *_) = zip(*run)
            if group is not None:
                packed.append({key: value for key, value in group.items() if key != "param_names"})
                packed[-1]["params"] = [first + index for index in indices]
                if "param_names" in live:
                    packed[-1]["param_names"] = [live["param_names"][index] for index in indices]
        packed += [] if saved else [{**live, "params": []}]
        first += len(saved)
    return packed


def _unflattened(paths: Collection[EntryPath]) -> dict[EntryPath, EntryPath]:
    """Each of an optimizer's paths, with the one that it would have inside a nested `state_dict()`."""
    flat_groups = (str(path[1]).partition("param_groups.") for path in paths)
    names = {rest.rpartition(".")[0] for front, _, rest in flat_groups if not front}

    def unflattened(first: str, *rest: Any) -> EntryPath:
        section, *parts = first.split(".")
        splits = (n for n in range(len(parts) - 1, 0, -1) if ".".join(parts[:n]) in names)
        n = next(splits, None)
        return (first, *rest) if n is None else (section, ".".join(parts[:n]), ".".join(parts[n:]), *rest)

    return {path: unflattened(*path[1:]) for path in paths}


def _names_of_params(model: nn.Module, optimizer: Optimizer) -> dict[Tensor, str]:
    """The model's name for each of the optimizer's parameters, in the optimizer's order."""
    known = {param: without_wrappers(name) for name, param in model.named_parameters()}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if any(map(is_flattened_by_fsdp1, params)) or hasattr(optimizer, "consolidate_state_dict"):
        raise ValueError("FSDP1 and ZeroRedundancyOptimizer gather their state themselves. Use their own `state_dict`")
    if strangers := [number for number, param in enumerate(params) if param not in known]:
        raise ValueError(
            f"the optimizer's parameters {listing(strangers)} are not the model's. "
            "Put everything that it trains in one module, such as an nn.ModuleDict"
        )
    return {param: known[param] for param in params}
