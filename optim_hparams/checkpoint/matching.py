"""Finding each parameter in a checkpoint: by name where both sides have names, else by position."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..params.naming import listing, without_wrappers

Groups = Sequence[dict[str, Any]]


class Saved(NamedTuple):
    """Where a parameter is in the checkpoint."""

    group: int
    key: Any  # in its `state`


class Match(NamedTuple):
    found: list[Saved | None]  # for each of the optimizer's parameters, in order
    missing: list[str]
    unused: list[str]


def match_params(groups: Groups, saved_groups: Groups, rename: Callable[[str], str] | None) -> Match:
    """Groups without parameters do not count, on either side."""
    saved = [Saved(number, key) for number, group in enumerate(saved_groups) for key in group["params"]]
    sizes, saved_sizes = (
        [len(group["params"]) for group in side if group["params"]] for side in (groups, saved_groups)
    )
    # torch.distributed.checkpoint keys the state by name, and leaves `param_names` as they were.
    keyed_by_name = bool(saved) and all(isinstance(entry.key, str) for entry in saved)
    names, saved_names = _names(groups), [entry.key for entry in saved] if keyed_by_name else _names(saved_groups)
    if rename is not None:
        saved_names = _renamed(saved_names, rename, has_names=bool(names))

    if names and saved_names and len(set(saved_names)) == len(saved_names):
        match = _by_name(names, saved_names, saved)
        # Its set_state_dict has already put the keys in this optimizer's order, under the model's own names.
        if rename is not None or not (keyed_by_name and match.missing and sizes == saved_sizes):
            if len(match.missing) == len(names):
                raise ValueError(
                    f"no parameter's name is in the checkpoint: the optimizer has {listing(names)}, and the saved "
                    f"params are {listing(saved_names)}. Give `load_state_dict` a function as `rename`, or to match by "
                    "position, delete `param_names` from the checkpoint's param_groups"
                )
            return match
    if sizes != saved_sizes:
        raise ValueError(
            f"the checkpoint's groups hold {saved_sizes} parameters and the optimizer's {sizes}. "
            "State can follow parameters between groups only if both sides have `param_names`"
        )
    return Match(list(saved), [], [])


def match_buffers(names: list[str], saved_names: list[str], rename: Callable[[str], str] | None) -> dict[str, str]:
    """The saved name of each buffer that has one."""
    if not (names and saved_names):
        return {}
    todays = saved_names if rename is None else _renamed(saved_names, rename, has_names=True)
    found = _by_name(names, todays, [Saved(0, name) for name in saved_names]).found
    return {name: entry.key for name, entry in zip(names, found) if entry is not None}


def _renamed(saved_names: list[str] | None, rename: Callable[[str], str], has_names: bool) -> list[str]:
    if not (saved_names and has_names):
        side = "checkpoint" if has_names else "optimizer"
        raise ValueError(f"`rename` needs a name for each parameter, and the {side} lacks `param_names`")
    renamed = list(map(rename, saved_names))
    if odd := [old for old, new in zip(saved_names, renamed) if not isinstance(new, str)]:
        raise ValueError(f"`rename` must give a name for each, and gave none for {listing(odd)}")
    if shared := [name for name, count in Counter(renamed).items() if count > 1]:
        raise ValueError(f"`rename` gives several parameters the name {listing(shared)}")
    return renamed


def _names(groups: Groups) -> list[str] | None:
    """The parameters' names, or None unless each has a distinct one."""
    names = [name for group in groups for name in group.get("param_names", ())]
    return names if len(set(names)) == len(names) == sum(len(group["params"]) for group in groups) else None


def _unwrapped(names: list[str]) -> list[str]:
    return list(map(without_wrappers, names))


def _without_common_prefix(names: list[str]) -> list[str]:
    """The names without a shared first part, for a model that has become, or was, an attribute of another."""
    names = _unwrapped(names)
    prefix = names[0].partition(".")[0] + "."
    return [name.removeprefix(prefix) for name in names] if all(name.startswith(prefix) for name in names) else names


def _by_name(names: list[str], saved_names: list[str], saved: list[Saved]) -> Match:
    """The first spelling that matches the most parameters."""
    spellings: list[tuple[Callable[[list[str]], list[str]], ...]] = [
        (list, list), (_unwrapped, _unwrapped),
        (_without_common_prefix, _unwrapped), (_unwrapped, _without_common_prefix),
    ]  # fmt: skip
    best: list[Saved | None] = [None] * len(names)
    for spell_ours, spell_saved in spellings:
        ours, lookup = spell_ours(names), dict(zip(spell_saved(saved_names), saved))
        found = list(map(lookup.get, ours))
        if len(lookup) == len(saved) and len(set(ours)) == len(ours) and found.count(None) < best.count(None):
            best = found
        if None not in best:
            break
    taken = set(best)
    missing = [name for name, entry in zip(names, best) if entry is None]
    return Match(best, missing, [name for name, entry in zip(saved_names, saved) if entry not in taken])
