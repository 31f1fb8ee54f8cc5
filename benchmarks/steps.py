"""One optimizer step: ours beside torch's, for each optimizer, workload and dtype."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from optim_hparams import registry

from . import peers
from .measure import Step, Times, in_turn, seconds, temporary_megabytes
from .workloads import WORKLOADS, Tensors


class Family(NamedTuple):
    """Optimizers that have the same peer."""

    ours: tuple[str, ...]
    peer: Any
    modes: tuple[str, ...]
    states: int
    arguments: dict[str, float]


_ALL_MODES, _MOMENTUM = ("default", "foreach", "fused"), {"momentum": 0.9}
FAMILIES = {
    "adamw": Family(("adamw", "decoupled_adamw"), torch.optim.AdamW, _ALL_MODES, 2, {}),
    "adam": Family(("adam",), torch.optim.Adam, _ALL_MODES, 2, {}),
    "radam": Family(("radam",), torch.optim.RAdam, _ALL_MODES[:2], 2, {"decoupled_weight_decay": True}),
    "sgd": Family(("sgd", "decoupled_sgdw"), torch.optim.SGD, _ALL_MODES, 1, _MOMENTUM),
    "rmsprop": Family(("rmsprop", "rmsprop_tf"), torch.optim.RMSprop, _ALL_MODES[:2], 2, _MOMENTUM),
    "lion": Family(("lion", "decoupled_lionw"), peers.PlainLion, _ALL_MODES[:1], 1, {}),
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
CLIP = " + clip"

_ROUNDS = {"large": 7, "medium": 21, "many": 21}
_WARM_UP = 6  # RAdam's first five steps skip the square root


class Result(NamedTuple):
    times: Times
    first_step: dict[str, float]
    megabytes: dict[str, float]


Results = dict[tuple[str, str, str], Result]  # by family, workload and dtype


def _contenders(name: str, tensors: Tensors, device: str, compiled: bool) -> dict[str, Step]:
    family, params = FAMILIES[name], tensors.params
    arguments = {"lr": 1e-4, "weight_decay": 1e-4, **family.arguments}
    is_half = params[0].dtype == torch.bfloat16
    ours = {key: (key, {}) for key in family.ours}
    ours["bf16 state"] = family.ours[0], {"state_dtype": "bf16", "rounding": "stochastic" if is_half else "nearest"}
    ours["torch back end"] = family.ours[0], {"backend": "torch"}

    steps: dict[str, Step] = {}
    for label, (key, options) in ours.items():
        steps[label] = registry[key].optimizer_cls(params, **arguments, **options).step
        if label != "torch back end":
            steps[label + CLIP] = registry[key].optimizer_cls(params, clip=1.0, **arguments, **options).step
    for mode in family.modes:
        if (name, mode, device, is_half) == ("sgd", "fused", "cpu", True):
            continue  # it skips most of a bf16 update
        peer = family.peer(params, **arguments, **{} if mode == "default" else {mode: True})
        steps[mode] = peer.step
        steps[mode + CLIP] = peers.after_clipping(params, peer.step)
        if mode == "fused":
            steps["grad_scale" + CLIP] = peers.with_grad_scale(params, peer)
    if compiled:
        torch.compiler.reset()
        peer = family.peer(params, **arguments)
        steps["compiled"] = torch.compile(lambda: peer.step())
        steps["compiled" + CLIP] = peers.after_clipping(params, steps["compiled"])
    steps["floor"] = peers.floor(sum(p.numel() for p in params), params[0].element_size(), family.states, device)
    return steps


def _measure(name: str, workload: str, dtype: str, device: str, compiled: bool) -> Result:
    tensors = Tensors(WORKLOADS[workload], device, DTYPES[dtype])
    steps = _contenders(name, tensors, device, compiled)
    first_step = {label: seconds(step, device) for label, step in steps.items()}
    in_turn(steps, device, _WARM_UP if name == "radam" else 1)
    rounds = _ROUNDS[workload] * (3 if name == "adamw" and dtype == "fp32" else 1)
    times = in_turn(steps, device, rounds, before=tensors.next_gradients)
    return Result(times, first_step, {label: temporary_megabytes(step, device) for label, step in steps.items()})


def measure_all(
    device: str, families: Sequence[str], workloads: Sequence[str], dtypes: Sequence[str], compile_for: str
) -> Results:
    results = {}
    for name, workload, dtype in itertools.product(families, workloads, dtypes):
        print(name, workload, dtype, file=sys.stderr, flush=True)
        compiled = compile_for == "all" or (compile_for, dtype) == (name, "fp32")
        results[name, workload, dtype] = _measure(name, workload, dtype, device, compiled)
    return results
