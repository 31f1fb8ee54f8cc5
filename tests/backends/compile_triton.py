"""Compiles the Triton kernels for GPUs that need not be present, and checks the code.

Run as `python -m tests.backends.compile_triton [--all] TARGET...`, without TRITON_INTERPRET. By default each switch
and each precision is compiled once; --all crosses them, which takes some minutes a target.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from optim_hparams.backends.program import Variant, build_program
from optim_hparams.backends.table import ADDRESSES
from optim_hparams.backends.triton import kernels, source
from optim_hparams.optim.layout import signature
from tests.helpers import SWITCHES, make

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
F32, F64, BF16, F16 = torch.float32, torch.float64, torch.bfloat16, torch.float16
PRECISIONS = [  # parameter, state, rounding
    *((F32, state, "nearest") for state in (F32, BF16)),
    *((F64, state, "nearest") for state in (F64, F32, BF16)),
    *itertools.product((BF16, F16), (F32, BF16), ("nearest", "stochastic", "kahan")),
]
CLIPS = [(None, False), ("norm", True), ("per_param", True), ("value", True), (None, True), ("norm", False)]
TYPES = {"table": "*i64", "spans": "*i64", "owners": "*i32"}


def programs(crossed):
    rules = []
    for key, switches in SWITCHES:
        optimizer = make(key, [torch.zeros(1)], **{"momentum": 0.0, **switches} if key == "sgd" else switches)
        rules.append((optimizer.rule, signature(optimizer.rule.coefficients(optimizer.param_groups[0], 1))))
    pairs = (
        itertools.product(rules, PRECISIONS)
        if crossed
        else [*((rule, PRECISIONS[0]) for rule in rules), *((rules[1], precision) for precision in PRECISIONS[1:])]
    )
    for (rule, (dtype, state, rounding)), clip in zip(pairs, itertools.cycle(CLIPS)):
        yield build_program(Variant(*rule, dtype, dtype, state, rounding, *clip))


def compile_for(kernel, target):
    types = {name: TYPES.get(name, "*fp64") for name in kernel.arg_names}
    options = source.launch_options(TARGETS[target].backend == "hip")
    return triton.compile(ASTSource(kernel, types), target=TARGETS[target], options=options)


def wide_accesses(compiled):
    """The numbers of 128-bit loads and stores."""
    if "ptx" in compiled.asm:
        patterns = (rf"{op}\.global\S*\.(?:v4\.[bf]32|v2\.[bf]64)" for op in ("ld", "st"))
        return [len(re.findall(pattern, compiled.asm["ptx"])) for pattern in patterns]
    return [len(re.findall(rf"global_{op}_dwordx4", compiled.asm["amdgcn"])) for op in ("load", "store")]


def spills(compiled):
    if "ptx" not in compiled.asm:
        return int(re.search(r"\.vgpr_spill_count:\s*(\d+)", compiled.asm["amdgcn"])[1])
    tool = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.run([tool, "-res-usage", file.name], capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])


def check(kernel, target, loaded, stored, label):
    """A thread has eight elements of each tensor, so a 128-bit access for every two bytes of an element."""
    compiled = compile_for(kernel, target)
    loads, stores = wide_accesses(compiled)
    wanted = [sum(dtype.itemsize // 2 for dtype in dtypes) for dtypes in (loaded, stored)]
    is_wide = [loads, stores] == wanted if "ptx" in compiled.asm else loads >= wanted[0] and stores >= wanted[1]
    assert is_wide, f"{target} {label}: {loads} wide loads and {stores} stores, not {wanted}"
    assert spills(compiled) == 0, f"{target} {label} spills"


def main(arguments):
    for target in (argument for argument in arguments if argument != "--all"):
        count = 0
        for count, program in enumerate(programs("--all" in arguments), 1):  # noqa: B007
            stored = [program.dtypes[tensor] for tensor in program.stores]
            check(kernels.define_kernel(source.update_source(program)), target, program.dtypes, stored, program.variant)
        for dtype in (F32, F64, BF16, F16):
            check(kernels.define_kernel(source.measure_source(dtype, ADDRESSES + 4)), target, [dtype], [], dtype)
        assert spills(compile_for(kernels.sum_spans, target)) == 0
        print(f"{target}: {count} update kernels and 5 norm kernels on Triton {triton.__version__}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
