"""The CPU kernels on Arm, against this machine's. It needs Debian's qemu-user and binutils-aarch64-linux-gnu."""

import functools
import math

import pytest
import torch

from optim_hparams.backends import choice, cpu, selfcheck
from optim_hparams.backends.cpu import jit
from tests.backends.aarch64 import LINKER, QEMU, Aarch64, machine_for, source_of
from tests.helpers import FUSED, assert_identical, make, noise, on_threads, random_params, snapshot

WITH_SUMS = ("lamb", "lars", "adafactor", "adafactor_hf", "muon", "prodigy")
STORAGES = [
    (torch.float64, {"cautious_decay": True, "ema_decay": 0.9}),
    (torch.float32, {"state_dtype": "8bit", "amsgrad": True}),
    (torch.bfloat16, {"state_dtype": "bf16"}),
    (torch.bfloat16, {"state_dtype": "8bit", "rounding": "kahan"}),
    (torch.float16, {}),
    (torch.float16, {"rounding": "kahan"}),
]
CASES = [
    *((key, torch.float32, {"clip": 1.0} if key in WITH_SUMS else {}) for key in FUSED),
    *(("adamw", *storage) for storage in STORAGES),
]


def stepped(key, dtype, options):
    params = random_params([(67, 131), (3, 7)], dtype)
    optimizer = make(key, params, backend="cpu", **options)
    for step in range(2):
        for weight in params:
            weight.grad = noise(weight.shape, step, dtype)
        if key not in WITH_SUMS:
            params[0].grad[step, :5] = torch.tensor([math.nan, math.inf, -0.0, 1e-40, -3e38])
        optimizer.step()
    return snapshot(optimizer)


@pytest.mark.skipif(not (QEMU and LINKER), reason="qemu-aarch64 or its linker is not installed")
@pytest.mark.parametrize(("key", "dtype", "options"), CASES)
def test_the_results_are_this_machines(key, dtype, options, tmp_path, monkeypatch):
    expected, arm = stepped(key, dtype, options), Aarch64(tmp_path)
    monkeypatch.setattr(choice._kernels["cpu"], "_compiled", functools.cache(arm.compile))
    with arm, on_threads(1):
        found = stepped(key, dtype, options)
    assert arm.launches >= 2
    torch.testing.assert_close(found, expected) if key in WITH_SUMS else assert_identical(found, expected)


@pytest.mark.parametrize(("dtype", "options"), STORAGES[3:5])
def test_on_apples_processors_no_kernel_calls_a_library(dtype, options, monkeypatch, no_kernels_yet):
    kernels, compile_here = [], cpu._compile
    monkeypatch.setattr(cpu, "_compile", lambda kernel: kernels.append(kernel) or compile_here(kernel))
    monkeypatch.setattr(selfcheck, "check", lambda *_: None)
    stepped("lamb", dtype, {"clip": 1.0, **options})
    machine = machine_for("arm64-apple-macosx", "apple-m1")
    code = [machine.emit_assembly(jit.optimised(source_of(kernel), machine)) for kernel in kernels]
    assert len(code) > 3 and not any("\tbl\t" in assembly for assembly in code)
