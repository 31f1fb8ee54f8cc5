"""A driver for Triton that runs compiled kernels in the emulator, on the pretend GPU's memory.

Triton itself still specialises the arguments, compiles, caches, and checks the need for shared memory.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import triton
from triton.backends import backends
from triton.backends.compiler import GPUTarget

from tests.gpu.pretend import PretendGpu

from .kernel import Kernel
from .ptx import Fault

_SHARED_KIB = {80: 163, 90: 227}  # the most that a block may have

kernels: dict[str, Kernel] = {}  # by their PTX
faults: list[Exception] = []  # the check before a kernel's first use swallows them
edit: Callable[[str], str] | None = None  # changes a kernel's PTX before each launch, to plant a fault
_sm = [90]


@contextlib.contextmanager
def on(sm: int) -> Iterator[None]:
    _sm.append(sm)
    try:
        yield
    finally:
        _sm.pop()


class _Launcher:
    def __init__(self, gpu: PretendGpu, source: Any, metadata: Any) -> None:
        self._gpu, self._shared_bytes = gpu, metadata.shared
        self._kinds = ["constexpr" if name in source.constants else kind for name, kind in source.signature.items()]

    def __call__(self, x: int, y: int, z: int, stream: int, text: str, *rest: Any) -> None:
        arguments = rest[4:]  # after Triton's metadata and hooks
        self._gpu.launch(functools.partial(self._run, (x, y, z), edit(text) if edit else text), arguments, {})

    def _run(self, grid: tuple[int, int, int], text: str, *arguments: Any) -> None:
        values = [
            value.data_ptr() if kind[0] == "*" else float(value) if kind == "fp32" else int(value)
            for kind, value in zip(self._kinds, arguments, strict=True)
            if kind != "constexpr"
        ]
        try:
            if grid[0] >= 2**31 or max(grid[1:]) >= 2**16:
                raise Fault(f"a grid of {grid} is too large")
            kernel = kernels[text] = kernels.get(text) or Kernel(text)
            scratch = [0] * (len(kernel.parameters) - len(values))
            kernel.launch(grid, values + scratch, self._shared_bytes, self._gpu.reachable.tolist())
        except Exception as error:
            faults.append(error)
            raise


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """For a process in which Triton is not interpreted."""
    compiler = backends["nvidia"].compiler
    with pytest.MonkeyPatch.context() as patch, PretendGpu().installed(patch) as gpu:
        patch.setattr(compiler, "make_cubin", lambda self, text, *_: text.encode())  # the PTX stands for the binary
        patch.setattr(compiler, "hash", lambda self: f"emulated-{self.target.arch}")  # apart from a real GPU's cache
        utils = types.SimpleNamespace(
            get_device_properties=lambda sm: {"max_shared_mem": _SHARED_KIB[sm] * 1024},
            load_binary=lambda name, binary, *_: (name, binary.decode(), 0, 0, 1024),
            unload_module=lambda module: None,
        )
        driver = types.SimpleNamespace(
            get_current_device=lambda: _sm[-1],  # Triton keeps each device's kernels apart
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", _sm[-1], 32),
            launcher_cls=functools.partial(_Launcher, gpu),
            utils=utils,
        )
        triton.runtime.driver.set_active(driver)
        yield
