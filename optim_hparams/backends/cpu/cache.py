"""Compiled kernels, in memory and on disk.

The disk holds LLVM IR under a checksum. Numba's own cache would run damaged machine code, and reading it
means starting Numba, which takes longer than everything else in a warm first step.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import threading
from pathlib import Path
from typing import Any

from ..._files import atomic_write

_lock = threading.Lock()
_loaded: dict[str, tuple[int, Any]] = {}  # source -> address, and the engine that owns the code


def kernel(source: str) -> int:
    """The address of the compiled `source`."""
    if source not in _loaded:
        with _lock:
            if source not in _loaded:
                _loaded[source] = _link(*_read_or_compile(source))
    return _loaded[source][0]


def directory() -> Path:
    if chosen := os.environ.get("OPTIM_HPARAMS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "optim_hparams")


@functools.cache
def _host() -> tuple[str, str]:
    """The processor's name and features."""
    from llvmlite import binding

    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def converts_float16() -> bool:
    """Whether the processor has the instructions; without them LLVM calls a library that may not be loaded."""
    return "+f16c" in _host()[1] or platform.machine().lower() in ("arm64", "aarch64")


@functools.cache
def _toolchain() -> bytes:
    """Everything besides the source that decides the compiled code."""
    import llvmlite

    own_code = Path(__file__).with_name("intrinsics.py").read_bytes()
    return repr((llvmlite.__version__, platform.system(), _host())).encode() + own_code


def _read_or_compile(source: str) -> tuple[str, str]:
    key = hashlib.sha256(_toolchain() + source.encode()).hexdigest().encode()
    path = directory() / f"{key[:32].decode()}.ll"

    def seal(content: bytes) -> bytes:
        return hashlib.sha256(key + content).hexdigest().encode()

    with contextlib.suppress(OSError):
        checksum, _, content = path.read_bytes().partition(b"\n")
        if checksum == seal(content):
            name, _, code = content.decode().partition("\n")
            return name, code

    from .intrinsics import compile_to_ir

    name, code = compile_to_ir(source)
    content = f"{name}\n{code}".encode()
    with contextlib.suppress(OSError):  # an unwritable cache costs only the next start's time
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as stream:
            stream.write(seal(content) + b"\n" + content)
    return name, code


def _link(name: str, code: str) -> tuple[int, Any]:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    context = binding.create_context()
    module = binding.parse_assembly(code, context)
    # LLVM aborts the process on a symbol that it cannot find.
    needed = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    if needed:
        raise RuntimeError(f"the compiled kernel is not self-contained: it calls {', '.join(needed)}")
    cpu, features = _host()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(cpu=cpu, features=features, opt=3, jit=True)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine.get_function_address(name), (engine, context)
