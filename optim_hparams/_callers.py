"""Recognising a caller that leaves no other trace."""

from __future__ import annotations

import inspect
import sys


def _modules_up_to(module: str) -> list[str] | None:
    """Those of the calls that lie between one in `module` and this. None if there is no such call."""
    between: list[str] = []
    frame = inspect.currentframe() if module in sys.modules else None
    while frame is not None:
        if f"{(name := str(frame.f_globals.get('__name__')))}.".startswith(f"{module}."):
            return between
        between.append(name)
        frame = frame.f_back
    return None


def is_called_from(module: str) -> bool:
    """`module` may be a package, too."""
    return _modules_up_to(module) is not None


def is_built_inside_zero() -> bool:
    """Whether a ZeroRedundancyOptimizer is building its shard."""
    return is_called_from("torch.distributed.optim.zero_redundancy_optimizer")


# torch.distributed.checkpoint loads into a fresh `state_dict()`, and fails on any key that the saved one lacks. So in
# these places, it must be shown only the keys that earlier releases wrote.


def is_for_distributed_load() -> bool:
    """Whether its `load` was given the object itself."""
    return is_called_from("torch.distributed.checkpoint.state_dict_loader")


def is_for_distributed_helper() -> bool:
    """Whether its `get_state_dict` is asking, which serves both saving and loading."""
    return is_called_from("torch.distributed.checkpoint.state_dict")


def is_for_distributed_wrapper() -> bool:
    """Whether its `save` was given a trainer's wrapper, which will be loaded as an object too.

    A wrapper may flatten the groups. Its `load` then mistakes a checkpoint that has a key which it is not shown for
    one of torch 2.3.
    """
    between = _modules_up_to("torch.distributed.checkpoint.state_dict_saver") or ()
    return any(name.partition(".")[0] not in ("torch", "optim_hparams") for name in between)
