"""Threads as NumPy lanes, each with its own registers and program counter."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from .memory import Memory
from .ptx import BITS, GARBAGE, HANDLERS, TYPES, Array, Fault, Grid, Instruction, Names, Unknown

NAN32, NAN16 = np.uint32(0x7FFFFFFF).view("f4"), np.uint16(0x7FFF).view("f2")

COLLECTIVE = {"bar", "shfl", "redux", "ldmatrix", "stmatrix", "mma", "wgmma"}


def flushed(x: Array) -> Array:
    return np.where(abs(x) < np.finfo(x.dtype).tiny, np.copysign(x.dtype.type(0), x), x)


class Machine:
    """Some blocks of one launch. `mask` holds the lanes that take the instruction in hand, or is None for all."""

    def __init__(
        self, kernel: Any, grid: Grid, blocks: Array, parameters: dict[str, Array], shared_bytes: int, memory: Memory
    ) -> None:
        self.kernel, self.parameters, self.count, self.mask = kernel, parameters, len(blocks) * kernel.threads, None
        self.lanes = np.arange(self.count)
        local_block, thread = np.divmod(self.lanes, kernel.threads)
        block, zeros = blocks[local_block], self.lanes * 0
        special = {"%tid.x": thread, "%tid.y": zeros, "%tid.z": zeros, "%laneid": thread % 32, "global_smem": zeros}
        for axis, size, index in zip("xyz", grid, np.unravel_index(block, grid, order="F")):
            special |= {f"%ctaid.{axis}": index, f"%nctaid.{axis}": zeros + size}
        self.registers, self.constants = {name: value.astype("u4") for name, value in special.items()}, {}
        self.stamps = (block + 1) << 32 | thread // 32
        stride = (shared_bytes + 2047) & -1024
        self.buffer = np.full(len(blocks) * stride + 1024, GARBAGE, np.uint8)
        starts = (self.buffer.ctypes.data + 1023 & -1024) + stride * np.arange(len(blocks))
        self.shared_origin = starts[local_block]
        self.spaces = {
            "global": memory,
            "shared": Memory("shared", [(start, start + shared_bytes) for start in starts]),
        }
        self.copies, self.products = [[]], [[]]  # groups of asynchronous work; the last is not yet committed

    def run(self) -> None:
        """The lanes that are furthest behind go first, so that those which a branch has parted meet again."""
        code, targets, reached = self.kernel.code, self.kernel.targets, self.kernel.reached
        counters, waiting = np.zeros(self.count, int), np.zeros(self.count, bool)
        while (free := (counters < len(code)) & ~waiting).any():
            at = int(counters[free].min())
            here = counters == at
            waiting[here] = False
            is_all, is_parted = here.all(), self._parted(here, counters, self.kernel.threads).any()
            while True:
                ins = code[at]
                if is_parted and ins.op in COLLECTIVE:
                    early = self._parted(
                        here, counters, self.kernel.threads if ins.op == "bar" and "warp" not in ins.modifiers else 32
                    )
                    counters[early], waiting[early], here = at, True, here & ~early
                    if not here.any():
                        break
                self.mask = None if is_all else here
                if ins.guard:
                    self.mask = here & self.get(ins.guard, "pred")
                if ins.op in ("bra", "ret"):
                    reached[at], counters[here] = True, at + 1
                    counters[here if self.mask is None else self.mask] = (
                        self.kernel.labels[ins.args[0]] if ins.args else len(code)
                    )
                    break
                if not ins.guard or self.mask.any():
                    reached[at] = True
                    try:
                        HANDLERS[ins.op][0](self, ins)
                    except (Fault, Unknown) as error:
                        raise type(error)(f"{error}, in `{ins.text}`") from None
                at += 1
                if at in targets:
                    counters[here] = at
                    break
        if waiting.any():
            raise Fault(f"not all threads reach `{code[counters[waiting][0]].text}`")

    def _parted(self, here: Array, counters: Array, size: int) -> Array:
        """The lanes here whose group of `size` has a live lane elsewhere."""
        return here & (~here & (counters < len(self.kernel.code))).reshape(-1, size).any(1).repeat(size)

    def get(self, name: str, kind: str) -> Array:
        dtype, value = TYPES[kind], self.registers.get(name)
        if value is None:
            if name[0] == "!":
                return ~self.get(name[1:], kind)
            value = self.constants.get((name, kind))
            if value is None:
                value = self.constants[name, kind] = self._constant(name, dtype)
        return (value if value.itemsize == dtype.itemsize else value.astype(BITS[dtype.itemsize])).view(dtype)

    def _constant(self, name: str, dtype: np.dtype[Any]) -> Array:
        if name in self.kernel.declared:
            number = 0 if dtype == np.bool_ else int.from_bytes([GARBAGE] * 8, "little")
        elif re.fullmatch(r"0[fd][0-9A-F]+", name) and len(name) == 2 + 2 * dtype.itemsize:
            number = int(name[2:], 16)
        elif re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)U?", name) and dtype.kind != "f":
            number = int(name.rstrip("U"), 0)
        else:
            raise Unknown(f"the operand {name}")
        return np.full(self.count, number % 2**64, "u8").astype(bool if dtype == np.bool_ else BITS[dtype.itemsize])

    def put(self, name: str, value: Array) -> None:
        """A narrower value is extended by its own sign. Arrays in registers are never changed in place."""
        if name == "_":
            return
        dtype = self.kernel.declared[name]
        value = (
            value.view(dtype)
            if value.itemsize == dtype.itemsize
            else (value.view(BITS[value.itemsize]) if value.dtype.kind == "f" else value).astype(dtype)
        )
        if self.mask is not None:
            value = np.where(
                self.mask, value, self.registers[name] if name in self.registers else self._constant(name, dtype)
            )
        self.registers[name] = value

    def floats(self, name: str, kind: str, ins: Instruction) -> Array:
        """Packed pairs come out side by side, and bf16 as fp32."""
        value, single = self.get(name, kind), kind.removesuffix("x2")
        value = value if single == kind else np.ascontiguousarray(value).view(TYPES[single])
        value = (value.astype("u4") << 16).view("f4") if single == "bf16" else value
        return flushed(value) if "ftz" in ins.modifiers and single != "f64" else value

    def put_floats(self, name: str, value: Array, kind: str, ins: Instruction) -> None:
        single = kind.removesuffix("x2")
        if (single == "bf16" and value.dtype != "f4") or (single == "f64" and ins.op == "fma"):
            raise Unknown("this rounding")
        value = value.astype("f4" if single == "bf16" else TYPES[single], copy=False)
        value = flushed(value) if "ftz" in ins.modifiers and single != "f64" else value
        if single != "f64" and (is_nan := value != value).any():
            value = np.where(is_nan, NAN16 if single == "f16" else NAN32, value)
        if single == "bf16":
            bits = value.view("u4")
            value = np.where(is_nan, 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("u2")
        self.put(name, value.view(TYPES[kind]))

    def gathered(self, names: Names, kind: str) -> Array:
        return np.stack([self.get(name, kind) for name in ([names] if isinstance(names, str) else names)], 1)

    def scatter(self, names: Names, values: Array) -> None:
        for name, column in zip(
            [names] if isinstance(names, str) else names, np.ascontiguousarray(values.T), strict=True
        ):
            self.put(name, column)

    def active(self) -> Array:
        return self.lanes if self.mask is None else np.flatnonzero(self.mask)
