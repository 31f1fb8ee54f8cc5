"""From LLVM code to a function in memory. It is quick enough that nothing is kept on disk."""

from __future__ import annotations

import functools
import platform
import threading
from typing import Any

from llvmlite import binding

_lock = threading.Lock()
_compiled: dict[str, tuple[int, Any]] = {}  # by source: the function's address, and what owns its code


@functools.cache
def _host() -> tuple[str, str]:
    """The processor's name and features."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def register_lanes() -> int:
    """How many floats a vector register holds. Where that is four, two registers serve as one."""
    return 16 if "+avx512f" in _host()[1] else 8


def converts_float16() -> bool:
    """Whether the processor has the instructions; without them LLVM calls a library that may not be loaded."""
    return "+f16c" in _host()[1] or platform.machine().lower() in ("arm64", "aarch64")


def optimised(source: str, machine: Any, context: Any = None) -> Any:
    """The code is vectorised already, so a light pipeline will do."""
    module = binding.parse_assembly(source, context)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def address_of(source: str) -> int:
    """The address of the function `kernel` in `source`, which is compiled the first time."""
    with _lock:
        if source not in _compiled:
            cpu, features = _host()
            target, context = binding.Target.from_triple(binding.get_process_triple()), binding.create_context()
            machine = target.create_target_machine(cpu=cpu, features=features, opt=2, jit=True)
            engine = binding.create_mcjit_compiler(optimised(source, machine, context), machine)
            engine.finalize_object()
            _compiled[source] = engine.get_function_address("kernel"), (engine, context)
        return _compiled[source][0]
