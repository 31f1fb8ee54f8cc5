"""The instructions that reach memory, and the tensor cores' products."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .machine import Machine
from .ptx import GARBAGE, TYPES, Array, Instruction, Names, Unknown, handles, loose


def _addresses(machine: Machine, operand: str, space: str) -> Array:
    base, _, offset = operand[1:-1].partition("+")
    if space == "global":
        return machine.get(base, "s64") + int(offset or "0", 0)
    inside = (machine.get(base, "u32") + np.uint32(int(offset or "0", 0) % 2**32)).astype("i8")
    return machine.shared_origin + np.where(inside < 1 << 18, inside, -16)


def _read(machine: Machine, space: str, addresses: Array, width: int, lanes: Array) -> Array:
    data = np.zeros((machine.count, width), np.uint8)
    data[lanes] = machine.spaces[space].read(addresses[lanes], width, machine.stamps[lanes])
    return data


def _write(machine: Machine, space: str, addresses: Array, data: Array, lanes: Array) -> None:
    machine.spaces[space].write(addresses[lanes], data.view("u1")[lanes], machine.stamps[lanes])


@handles("ld st", "param global shared v2 v4 v8")
def _load_or_store(machine: Machine, ins: Instruction) -> None:
    (kind,), space = ins.types, ins.modifiers[0]
    if ins.op == "st":
        _write(
            machine,
            space,
            _addresses(machine, ins.args[0], space),
            machine.gathered(ins.args[1], kind),
            machine.active(),
        )
    elif space == "param":
        machine.put(ins.args[0], machine.parameters[ins.args[1][1:-1]].view(TYPES[kind])[:1].repeat(machine.count))
    else:
        width = TYPES[kind].itemsize * (1 if isinstance(ins.args[0], str) else len(ins.args[0]))
        machine.scatter(
            ins.args[0],
            _read(machine, space, _addresses(machine, ins.args[1], space), width, machine.active()).view(TYPES[kind]),
        )


@handles("ldmatrix stmatrix", "sync aligned m8n8 x1 x2 x4 trans shared")
def _move_matrices(machine: Machine, ins: Instruction) -> None:
    """Each of a warp's first lanes gives the address of one row of eight 16-bit numbers. Each register holds two."""
    names, operand = ins.args if ins.op == "ldmatrix" else ins.args[::-1]
    count, lanes, addresses = len(names), machine.active(), _addresses(machine, operand, "shared")
    lanes, turn = (
        lanes[lanes % 32 < 8 * count],
        (lambda x: x.swapaxes(2, 3)) if "trans" in ins.modifiers else (lambda x: x),
    )
    if ins.op == "ldmatrix":
        matrices = turn(_read(machine, "shared", addresses, 16, lanes).view("u2").reshape(-1, 4, 8, 8)[:, :count])
        machine.scatter(
            names, np.ascontiguousarray(matrices).view("u4").reshape(-1, count, 32).swapaxes(1, 2).reshape(-1, count)
        )
    else:
        matrices = np.zeros((machine.count // 32, 4, 8, 8), "u2")
        matrices[:, :count] = turn(_fragments(machine, names))
        _write(machine, "shared", addresses, matrices.reshape(-1, 8), lanes)


def _fragments(machine: Machine, names: Names) -> Array:
    """For each warp and register, an 8 by 8 matrix of 16-bit numbers."""
    return (
        np.stack([machine.get(name, "b32").reshape(-1, 32) for name in names], 1)
        .view("u2")
        .reshape(-1, len(names), 8, 8)
    )


def _left_factor(machine: Machine, names: Names) -> Array:
    """16 rows for each warp. The registers go down, then across."""
    return (
        _fragments(machine, names)
        .view("f2")
        .reshape(-1, len(names) // 2, 2, 8, 8)
        .transpose(0, 2, 3, 1, 4)
        .reshape(-1, 16, 4 * len(names))
    )


def _accumulate(machine: Machine, out: Names, before: Array, left: Array, right: Array) -> None:
    """`right` is transposed. A lane holds two neighbours in each of two rows, for every eight columns."""
    product = (left.astype("f8") @ right.astype("f8").swapaxes(1, 2)).reshape(len(left), 2, 8, -1, 4, 2)
    machine.scatter(out, (before + product.transpose(0, 2, 4, 3, 1, 5).reshape(machine.count, -1)).astype("f4"))
    loose["tensor core"] += 1


@handles("mma", "sync aligned m16n8k16 m16n8k8 row col")
def _warp_product(machine: Machine, ins: Instruction) -> None:
    if ins.types != ["f32", "f16", "f16", "f32"]:
        raise Unknown("these types")
    out, a, b, c = ins.args
    _accumulate(
        machine,
        out,
        machine.gathered(c, "f32"),
        _left_factor(machine, a),
        _fragments(machine, b).view("f2").swapaxes(1, 2).reshape(-1, 8, 8 * len(b)),
    )


def _finished(machine: Machine, groups: list[list[Any]], ins: Instruction) -> Iterator[Any]:
    """Commit or wait, and give the work that is now done."""
    if machine.mask is not None:
        raise Unknown("asynchronous work in blocks that have parted")
    if "commit_group" in ins.modifiers:
        groups.append([])
    while "wait_group" in ins.modifiers and len(groups) - 1 > int(ins.args[0], 0):
        yield from groups.pop(0)


@handles("cp", "async ca cg shared global commit_group wait_group")
def _copy(machine: Machine, ins: Instruction) -> None:
    if "shared" not in ins.modifiers:
        for work in _finished(machine, machine.copies, ins):
            _write(machine, "shared", *work)
        return
    width, lanes, addresses = int(ins.args[2], 0), machine.active(), _addresses(machine, ins.args[0], "shared")
    sizes = machine.get(ins.args[-1], "u32")[lanes]
    if ((sizes != 0) & (sizes != width)).any():
        raise Unknown("a partial copy")
    _write(machine, "shared", addresses, np.full((machine.count, width), GARBAGE, np.uint8), lanes)
    machine.copies[-1].append(
        (
            addresses,
            _read(machine, "global", _addresses(machine, ins.args[1], "global"), width, lanes[sizes != 0]),
            lanes,
        )
    )


@handles("wgmma", "mma_async sync aligned fence commit_group wait_group m64n16k16 m64n32k16 m64n64k16 m64n128k16")
def _warp_group_product(machine: Machine, ins: Instruction) -> None:
    """The sums are made at once, but shared memory counts as being read until the wait."""
    if "mma_async" not in ins.modifiers:
        for addresses, warps in _finished(machine, machine.products, ins):
            machine.spaces["shared"].read(addresses, 16, machine.stamps[warps])
        return
    out, a, b, keeps, *flags = ins.args
    if ins.types != ["f32", "f16", "f16"] or flags[:2] != ["1", "1"] or {*flags[2:]} != {"0"}:
        raise Unknown("these types, or a negated or transposed factor")
    warp_rows = np.arange(machine.count // 32)[:, None] % 4 * 16 + np.arange(16)
    left = _left_factor(machine, a) if isinstance(a, list) else _described(machine, a, warp_rows)
    before = np.where(machine.get(keeps, "pred")[:, None], machine.gathered(out, "f32"), 0)
    _accumulate(machine, out, before, left, _described(machine, b, np.arange(2 * len(out))[None]))


def _described(machine: Machine, name: str, rows: Array) -> Array:
    """For each warp, 16 numbers in each of some rows of the swizzled matrix that a descriptor names."""
    descriptor = machine.get(name, "s64")[::32, None, None]
    if ((mode := descriptor >> 62 & 3) == 0).any() or (descriptor >> 49 & 7).any():
        raise Unknown("this descriptor")
    pitch, rows = 256 >> mode, rows[..., None]
    places = ((descriptor & 0x3FFF) + rows // 8 * (descriptor >> 32 & 0x3FFF) + np.arange(2)) * 16 + rows % 8 * pitch
    addresses = machine.shared_origin[::32, None, None] + (places ^ (places >> 7 & pitch // 16 - 1) << 4)
    warps = machine.lanes[::32].repeat(addresses[0].size)
    machine.products[-1].append((addresses.ravel(), warps))
    return (
        machine.spaces["shared"]
        .read(addresses.ravel(), 16, machine.stamps[warps])
        .view("f2")
        .reshape(len(addresses), -1, 16)
    )
