"""A parameter's 8-bit state: its keys, converting it, and the tensor through which users see and edit it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..backends.batch import as_one_row
from ..backends.choice import choose_backend
from ..backends.memory import is_dense, is_plain
from ..compiler import storage
from ..compiler.program import BLOCK, columns_used
from ..compiler.stages import conversion
from .operands import has_values, local


def eight_bit_keys(name: str) -> list[str]:
    return [operand.name for operand in storage.operands(name, torch.uint8)]


def eight_bit_names(state: Mapping[Any, Any]) -> list[str]:
    """Those of the states that have codes and scales."""
    suffix = eight_bit_keys("")[0]
    names = (key.removesuffix(suffix) for key in state if isinstance(key, str) and key.endswith(suffix))
    return [name for name in names if eight_bit_keys(name)[1] in state]


def check_eight_bit(name: str, state: Mapping[str, Any]) -> None:
    keys = eight_bit_keys(name)
    codes, scales = (local(state.get(key)) for key in keys)
    are_tensors = isinstance(codes, Tensor) and isinstance(scales, Tensor)
    is_right = are_tensors and (codes.dtype, scales.dtype) == (torch.uint8, torch.int16)
    if not (is_right and is_dense(codes) and scales.shape == (-(-codes.numel() // BLOCK),)):
        needed = f"uint8 {keys[0]!r}, and an int16 {keys[1]!r} for every 64"
        raise ValueError(f"its 8-bit state {name!r} is damaged: it needs {needed}")


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """It is exact in bf16 too."""
    floats = torch.empty_like(codes, dtype=dtype)
    _convert([local(codes), scales.to(local(codes).device).contiguous()], [local(floats)])
    return floats


def encode(floats: Tensor, codes: Tensor, scales: Tensor) -> None:
    """To the nearest values. `floats` lie in memory as `codes` do."""
    beside_the_codes = scales.to(local(codes).device)  # offloaded codes are on the host, and their scales are not
    _convert([local(floats)], [local(codes), beside_the_codes])
    if beside_the_codes is not scales:
        scales.copy_(beside_the_codes)


def _convert(source: list[Tensor], target: list[Tensor]) -> None:
    if not has_values(source[0]):
        return
    kernel_pass = conversion(source[0].dtype, target[0].dtype)
    operands = (*storage.operands("source", source[0].dtype), *storage.operands("target", target[0].dtype))
    tensors = {operand.name: [own] for operand, own in zip(operands, source + target)}
    obstacle = None if all(map(is_plain, source + target)) else "a subclass"
    backend = choose_backend("auto", [kernel_pass], source[0].device, obstacle)
    backend.run_once(kernel_pass, tensors, as_one_row(source[:1]), np.ones((1, columns_used(kernel_pass))))


def _whole(floats: Tensor) -> Tensor:
    return floats


class Decoded(Tensor):
    """What stands under a state's own name, such as `exp_avg`, while it is held in 8 bits.

    It has no memory of its own. An operation on it decodes the state, and one in place encodes the result again.
    Pickles name this class.

    Attributes:
        owner: The `id` of the parameter in whose state it was put. Anywhere else, it is a value that was assigned.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    codes: Tensor
    scales: Tensor
    owner: int | None
    _part: Callable[[Tensor], Tensor]  # from all the values to the view of them that this is

    def __new__(
        cls,
        codes: Tensor,
        scales: Tensor,
        owner: int | None = None,
        part: Callable[[Tensor], Tensor] = _whole,
        shape: torch.Size | None = None,
    ) -> Decoded:
        with torch.inference_mode(False):
            hollow = local(codes).new_empty((), dtype=torch.float32).expand(codes.shape if shape is None else shape)
            self = Tensor._make_subclass(cls, hollow)
        self.codes, self.scales, self.owner, self._part = codes, scales, owner, part
        return self

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return 0

    def floats(self) -> Tensor:
        return self._part(decode(self.codes, self.scales))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, Decoded) and function.is_view:
            return first._viewed(lambda floats: function(floats, *args[1:], **kwargs))
        is_moved = function is torch.ops.aten._to_copy.default and kwargs.get("dtype") in (None, torch.float32)
        if is_moved and isinstance(first, Decoded) and first._part is _whole:  # as trainers do with all state
            device = kwargs.get("device")
            return Decoded(first.codes.to(device, copy=True), first.scales.to(device, copy=True))

        given = dict(zip((own.name for own in function._schema.arguments), args)) | kwargs
        written = [
            given.get(own.name) for own in function._schema.arguments if own.alias_info and own.alias_info.is_write
        ]
        wholes: dict[int, Tensor] = {}

        def values(own: Decoded) -> Tensor:
            if id(own.codes) not in wholes:
                wholes[id(own.codes)] = decode(own.codes, own.scales)
            return own._part(wholes[id(own.codes)])

        result = function(*tree_map_only(Decoded, values, args), **tree_map_only(Decoded, values, kwargs))
        tree_map_only(Decoded, lambda own: encode(wholes[id(own.codes)], own.codes, own.scales), written)
        return written[0] if len(written) == 1 and isinstance(result, Tensor) else result

    def _viewed(self, view: Callable[[Tensor], Any]) -> Any:
        """A view must write through to the codes too."""
        earlier, sample = self._part, view(self.floats())
        if isinstance(sample, Tensor):
            return Decoded(self.codes, self.scales, None, lambda floats: view(earlier(floats)), sample.shape)
        return [self._viewed(lambda floats, n=n: view(floats)[n]) for n in range(len(sample))]  # type: ignore[misc]

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """A copy, which is read-only since a write to it would not reach the state."""
        array = self.floats().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.floats().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Decoded({self.floats()})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (Decoded, (self.codes, self.scales)) if self._part is _whole else self.floats().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return Decoded(*copy.deepcopy((self.codes, self.scales), memo)) if self._part is _whole else self.floats()


def as_held(state: Mapping[str, Any], param: Tensor | None) -> dict[str, Any]:
    """`state` without the `Decoded` tensors that only show its codes. One that was assigned becomes plain floats."""
    held = dict(state)
    for name, value in state.items():
        if isinstance(value, Decoded):
            codes = state.get(eight_bit_keys(name)[0])
            if codes is not None and (value.codes is codes or value.owner == id(param)):
                del held[name]
            else:
                held[name] = value.floats()
    return held
