"""Compiles the Triton kernels for GPUs that need not be present, and checks the code.

Run as `python -m tests.backends.compile_triton [--all | --some] TARGET...`, without TRITON_INTERPRET. By default each
switch and each precision is compiled once. --all crosses them, which is slow, and --some takes the 8-bit kernels and
every twelfth other one.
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

from optim_hparams.backends.triton import codegen, kernels, launching, ledger_passes, products
from optim_hparams.compiler.decision import decision
from optim_hparams.compiler.program import LedgerPass
from optim_hparams.compiler.stages import compile_program, gradient_norm_pass, layer_sum_pass
from optim_hparams.rules.value import Per
from tests.helpers import SWITCHES, make

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
F32, F64, BF16, F16, U8 = torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.uint8
PRECISIONS = [  # parameter, state, rounding
    *((F32, state, "nearest") for state in (F32, BF16)),
    *((F64, state, "nearest") for state in (F64, F32, BF16)),
    *itertools.product((BF16, F16), (F32, BF16), ("nearest", "stochastic", "kahan")),
    (F32, U8, "nearest"),
    (BF16, U8, "stochastic"),
    (BF16, U8, "kahan"),
]
PRODUCTS_STACK = {"sm_100": 48}  # bytes. On other targets it has none
TYPES = {"table": "*i64", "columns": "*i64", "tensors": "i32", "everyone": "i32", "width": "i32"}


def programs(crossed):
    variants = []
    for key, switches in [*SWITCHES, ("muon", {})]:
        param = torch.zeros(2, 2)
        optimizer = make(key, [param], **{"momentum": 0.0, **switches} if key == "sgd" else switches)
        settings = optimizer._settings(optimizer.param_groups[0])
        variants.append(optimizer._method().program(param, F32, settings, 0).variant._replace(matrix_dtype=F16))
    pairs = (
        itertools.product(variants, PRECISIONS)
        if crossed
        else [*((own, PRECISIONS[0]) for own in variants), *((variants[0], precision) for precision in PRECISIONS[1:])]
    )
    for (variant, (dtype, state, rounding)), clips in zip(pairs, itertools.cycle([False, False, True])):
        dtypes = {"param_dtype": dtype, "grad_dtype": dtype, "state_dtype": state}
        yield compile_program(variant._replace(**dtypes, rounding=rounding, clips_values=clips))


def compile_for(kernel, target):
    types = {name: TYPES.get(name, "*fp64") for name in kernel.arg_names}
    options = launching.launch_options(TARGETS[target].backend == "hip")
    return triton.compile(ASTSource(kernel, types), target=TARGETS[target], options=options)


def compile_product(target, n, k):
    constants = {"n": n, "k": k, "adds": True, "tile": products.TILE, "depth": products.DEPTH}
    types = dict.fromkeys(("x", "y", "added", "out"), "*fp16") | {"alpha": "fp32", "beta": "fp32"}
    aligned = {(number,): [["tt.divisibility", 16]] for number in range(4)}
    source = ASTSource(products.lower_tiles, types | dict.fromkeys(constants, "constexpr"), constants, aligned)
    return triton.compile(source, target=TARGETS[target], options=products.OPTIONS)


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


def fault_of(walk, target, label):
    """A thread has eight elements of each tensor, so a 128-bit access for every two bytes of an element."""
    compiled = compile_for(kernels.define_kernel(codegen.source(walk, TARGETS[target].backend == "hip")), target)
    if spilled := spills(compiled):
        return f"{target} {label} spills {spilled}"
    if walk.is_tiled:
        return None
    loaded = [instruction.detail for instruction in walk.instructions if instruction.op == "load"]
    widths = [own.dtype.itemsize // 2 if own.per == Per.ELEMENT and not own.per_block else 0 for own in walk.operands]
    wanted = [sum(widths[n] for n in operands) * codegen.strips_at_once(walk) for operands in (loaded, walk.stores)]
    loads, stores = wide_accesses(compiled)
    # More than these would mean that the hint has leaked into the branch for misaligned tensors.
    is_wide = [loads, stores] == wanted if "ptx" in compiled.asm else loads >= wanted[0] and stores >= wanted[1]
    return None if is_wide else f"{target} {label}: {loads} wide loads and {stores} stores, not {wanted}"


def main(arguments):
    compiled = list(programs("--all" in arguments))
    small = {own for program in compiled for own in program.kernels if isinstance(own, LedgerPass)}
    small |= {decision("norm", "skip"), decision("per_param", "propagate"), decision(None, "skip")}
    passes = {walk: program.variant for program in compiled for walk in program.passes}
    passes |= {layer_sum_pass(dtype): "layers" for dtype in (F32, F64)}
    passes |= {gradient_norm_pass(dtype): dtype for dtype in (F32, F64, BF16, F16)}
    passes = list({codegen.source(walk): (walk, label) for walk, label in passes.items()}.values())
    small = sorted(set(map(ledger_passes.source, small)))
    faults = []
    for target in (argument for argument in arguments if not argument.startswith("--")):
        share = slice(None, None, 12 if "--some" in arguments else 1)
        chosen = [*passes[share], *(own for own in passes if own[0].has_blocks and own not in passes[share])]
        faults += filter(None, (fault_of(walk, target, label) for walk, label in chosen))
        for kernel in (kernels.add_chunks, *map(kernels.define_kernel, small[share])):
            assert spills(compile_for(kernel, target)) == 0
        for shape in (768, 3072), (200, 1032):  # both widths are multiples of 8, or the kernel is not used
            if (spilled := spills(compile_product(target, *shape))) > PRODUCTS_STACK.get(target, 0):
                faults.append(f"{target}: the product of {shape} spills {spilled}")
        print(f"{target}: {len(chosen) + len(small[share]) + 2} kernels on Triton {triton.__version__}", flush=True)
    assert not faults, "\n".join(faults)


if __name__ == "__main__":
    main(sys.argv[1:])
