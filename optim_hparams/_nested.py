"""Walking nested dicts and lists."""

from collections.abc import Callable, Mapping
from typing import Any


def map_leaves(function: Callable[[Any], Any], data: Any) -> Any:
    """A copy in plain dicts and lists, with `function` applied to everything else."""
    if isinstance(data, Mapping):
        return {key: map_leaves(function, item) for key, item in data.items()}
    return [map_leaves(function, item) for item in data] if isinstance(data, list) else function(data)


def list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """A test for a list or a tuple whose items all pass `is_item`."""
    return lambda value: isinstance(value, list | tuple) and all(map(is_item, value))
