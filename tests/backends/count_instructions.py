"""Counts the instructions for each element in the main loop of AdamW's kernel, as compiled for sm_90.

Run as `python -m tests.backends.count_instructions`, without TRITON_INTERPRET. It needs no GPU.
"""

import json
import re

import torch

from optim_hparams import optim
from optim_hparams.backends.triton import codegen, kernels, launching
from tests.backends.compile_triton import BF16, F32, compile_for

STORAGES = {
    "fp32": (F32, {}),
    "bf16, stochastic": (BF16, {"state_dtype": "bf16", "rounding": "stochastic"}),
    "8bit": (F32, {"state_dtype": "8bit"}),
    "bf16, 8bit, stochastic": (BF16, {"state_dtype": "8bit", "rounding": "stochastic"}),
    "bf16, 8bit, kahan": (BF16, {"state_dtype": "8bit", "rounding": "kahan"}),
}


def main_loop(sass):
    """The length of the shortest way round a loop, among those with the most wide accesses: that of aligned tensors."""
    code, labels = [], {}
    for line in (line.rpartition("\t")[2].strip() for line in sass.splitlines()):
        if re.fullmatch(r"LBB\d+:", line):
            labels[line[:-1]] = len(code)
        else:
            code.append(line)
    targets = [labels[jump[1]] if (jump := re.search(r"BRA.*(LBB\d+)", line)) else None for line in code]

    def cheapest(first, last):
        costs = {last: (0, 1)}  # from an instruction to the loop's end: minus the wide accesses, and the length
        for at in reversed(range(first, last)):
            onward = [targets[at]] if code[at].startswith("BRA") else [at + 1, targets[at]]
            if known := [costs[own] for own in onward if own in costs]:
                wide, length = min(known)
                costs[at] = wide - bool(re.search(r"(LDG|STG)\S*\.(64|128)", code[at])), length + 1
        return costs.get(first, (0, len(code)))

    return min(cheapest(first, last) for last, first in enumerate(targets) if first is not None and first < last)[1]


def per_element(dtype, options):
    weight = torch.zeros(64, 64, dtype=dtype)
    optimizer = optim.AdamW([weight], **options)
    (walk,) = optimizer._method().program(weight, dtype, optimizer._settings(optimizer.param_groups[0]), 0).passes
    compiled = compile_for(kernels.define_kernel(codegen.source(walk)), "sm_90")
    return main_loop(compiled.asm["sass"]) * launching.THREADS / codegen.STRIP


if __name__ == "__main__":
    print(json.dumps({name: per_element(*storage) for name, storage in STORAGES.items()}))
