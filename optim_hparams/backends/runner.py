"""Taking a batch through a program's stages."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compiler.program import PARAM, PROCEED, Pass, Program
from ..rules.reductions import MatrixCall
from ..rules.value import Per, Value
from .batch import Backend, Batch, Numbers, beside, library_of
from .small_values import SmallValues


class LocalSum(NamedTuple):
    """A sum over this process's shards. Whoever runs the program adds the other ranks' to it, in place."""

    values: Tensor
    sizes: np.ndarray  # how many of them belong to each parameter
    kept: Per
    summed: Per  # what the terms had one number for


# Applies a matrix call's function to stacked inputs and states. Under sharding it first makes the matrices whole.
CallOnMatrices = Callable[[Callable[..., Tensor], Tensor, dict[str, Tensor]], Tensor]


def run_stages(
    program: Program, backend: Backend, batch: Batch, numbers: Numbers, whole_shapes: np.ndarray, call: CallOnMatrices
) -> Generator[list[LocalSum], None, list[Numbers]]:
    """Run one stage each time that it is advanced, and yield that stage's sums. It returns what the program records."""
    *early, (last,) = (stage.passes for stage in program.stages)
    if not early and not last.inputs and not last.extra_numbers and not program.small_stores:
        return backend.run(last, batch, numbers)
    small = SmallValues(program, batch, numbers, whole_shapes)
    called: dict[Value, Sequence[Tensor]] = {}
    own_states: dict[str, Tensor] = {}

    def run(walk: Pass, outputs: dict[str, Sequence[Tensor]]) -> list[Numbers]:
        inputs = {
            operand.name: called.get(value) or small.for_each_tensor(value, operand.per)
            for operand in walk.operands
            if (value := walk.inputs.get(operand.name)) is not None
        }
        extra = [beside(small.get(value, Per.TENSOR).double()[:, None], numbers) for value in walk.extra_numbers]
        own_numbers = library_of(numbers).hstack([numbers, *extra]) if extra else numbers
        return backend.run(walk, batch.including(inputs | outputs), own_numbers)

    for stage in program.stages[:-1]:
        first = batch.tensors[PARAM][0]
        shape = len(batch.shapes), *first.shape
        # A pass that the device skips writes nothing, and a function must not be given leftovers.
        allocate = torch.zeros if isinstance(numbers, Tensor) else torch.empty
        stacks = {name: allocate(shape, dtype=program.variant.real, device=batch.device) for name in stage.calls}
        sums = {value: small.add_up(value) for value in stage.small_sums}
        for walk in stage.passes:
            results = run(walk, {name: stack.unbind() for name, stack in stacks.items()})
            sums |= {value: small.learn(value, result) for value, result in zip(walk.results, results)}
        for name, value in stage.calls.items():
            called[value] = _call(value.detail, stacks.pop(name), batch, own_states, call).unbind()
        yield [LocalSum(result, batch.sizes(value.per), value.per, value.args[0].per) for value, result in sums.items()]

    recorded = run(last, {})
    small.store_states()
    for name, stack in own_states.items():
        proceed = beside(numbers[0, PROCEED : PROCEED + 1] != 0, stack)[0]
        states = list(batch.tensors[name])
        torch._foreach_copy_(states, torch.where(proceed, stack, torch.stack(states)).unbind())
    return recorded


def _call(spec: MatrixCall, stack: Tensor, batch: Batch, own_states: dict[str, Tensor], call: CallOnMatrices) -> Tensor:
    """The function works on copies of its states, which are stored once the last stage has run."""
    for _, name in spec.states:
        own_states.setdefault(name, torch.stack(list(batch.tensors[name])))
    shape, dtype = stack.shape, stack.dtype
    kind = batch.device.type  # a step that is called under autocast keeps its precision
    is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    with torch.autocast(kind, enabled=False) if is_cast else nullcontext():
        result = call(spec.function, stack, {keyword: own_states[name] for keyword, name in spec.states})
    if not isinstance(result, Tensor) or result.shape != shape or result.device != batch.device:
        raise ValueError(f"the function of on_matrices must return a tensor of shape {tuple(shape)} on {batch.device}")
    return result.resolve_neg().to(dtype).contiguous()
