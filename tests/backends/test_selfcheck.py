"""The check on first use, against kernels with faults planted in their source."""

import importlib
import re

import pytest
import torch

from optim_hparams import optim
from optim_hparams.backends.addresses import ADDRESSES, NUMBERS, SPAN, UNITS
from optim_hparams.backends.cpu import passes
from optim_hparams.backends.cpu.builder import I64, Builder
from optim_hparams.compiler.columns import GRADIENT_SCALE, NORM, PROCEED
from tests.helpers import assert_identical, random_params, set_grads, snapshot

pytestmark = pytest.mark.usefixtures("no_kernels_yet")


def replacing(pattern, new):
    return lambda text: re.sub(pattern, new, text)


def reading(column, change, kind="i64"):
    """The CPU kernel gets another value for one word of a tensor's entry in the table, or of its numbers."""

    def word(builder, base, index, as_kind=I64, sound=Builder.word):
        value = sound(builder, base, index, as_kind)
        is_meant = base is not builder.request and (index, str(as_kind)) == (column, kind)
        return change(builder, value) if is_meant else value

    return word


def aligned(builder, pointer):
    return builder.inttoptr(builder.and_(builder.ptrtoint(pointer, I64), I64(-16)), pointer.type)


# In Triton's source, and in what the CPU kernel reads.
FAULTS = {
    "a wrong number": (
        replacing(rf"numbers \+ {GRADIENT_SCALE}\)", f"numbers + {NORM})"),
        reading(GRADIENT_SCALE, lambda b, x: b.fmul(x, x), "double"),
    ),
    "the first tensor's numbers for all": (
        replacing(rf"tl\.load\(entry \+ {NUMBERS}\)", "0"),
        reading(NUMBERS, lambda b, x: I64(0)),
    ),
    "a skipped tail": (
        replacing(rf"(tl\.load\(entry \+ {UNITS}\))", r"(\1 // 8 * 8)"),
        reading(UNITS, lambda b, x: b.and_(x, I64(-8))),
    ),
    "a write past the end": (
        replacing(rf"(tl\.load\(entry \+ {UNITS}\))", r"(\1 + 1)"),
        reading(UNITS, lambda b, x: b.add(x, I64(1))),
    ),
    "chunks that are too short": (
        replacing(r"start = \(chunk - ", "start = 0 * (chunk - "),
        reading(SPAN, lambda b, x: b.lshr(x, I64(1))),
    ),
    "an ignored skip": (
        replacing(r"!= 0, stop, start\)", "!= 0, stop, stop)"),
        reading(PROCEED, lambda b, x: x.type(1), "double"),
    ),
    "a misaligned tensor taken as aligned": (
        replacing(r"(address0 = .*)", r"\1 // 16 * 16"),
        reading(ADDRESSES, aligned, "ptr"),
    ),
}


def plant(monkeypatch, module, fault):
    sound = module.source

    def faulty(*args):
        assert fault(sound(*args)) != sound(*args)
        return fault(sound(*args))

    monkeypatch.setattr(module, "source", faulty)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_before_it_touches_a_weight(fault, kernel, monkeypatch):
    if kernel == "cpu":
        monkeypatch.setattr(Builder, "word", FAULTS[fault][1])
    else:
        plant(monkeypatch, pytest.importorskip("optim_hparams.backends.triton.codegen"), FAULTS[fault][0])
    params = random_params()
    optimizer = optim.AdamW(params, backend=kernel)
    set_grads(params, 0)
    before = snapshot(optimizer)
    with pytest.raises(optim.BackendError, match="on scratch tensors"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        ("triton", replacing("masked.exists, ", "masked(slots < 128, ")),
        ("triton", replacing("minimum", "maximum")),
        ("cpu", replacing("fadd", "fsub")),
    ],
    indirect=["kernel"],
)
def test_a_fault_in_a_ledger_pass_is_caught_too(fault, kernel, monkeypatch):
    plant(monkeypatch, importlib.import_module(f"optim_hparams.backends.{kernel}.ledger_passes"), fault)
    set_grads(params := random_params(), 0)
    with pytest.raises(optim.BackendError, match="on scratch tensors"):
        optim.SGD(params, clip=1.0, backend=kernel).step()


def test_auto_warns_of_a_faulty_kernel_and_steps_without_it(monkeypatch):
    plant(monkeypatch, passes, replacing("fsub", "fadd"))
    weight = torch.ones(70)
    weight.grad = torch.ones(70)
    optimizer = optim.SGD([weight], lr=0.25)
    with pytest.warns(UserWarning, match="scratch tensors"):
        optimizer.step()
    assert (weight.tolist(), optimizer.backends) == ([0.75] * 70, {"torch": 1})


@pytest.mark.parametrize(
    ("cls", "dtype", "options"),
    [
        (optim.AdamW, torch.float32, {"state_dtype": "8bit"}),
        (optim.AdamW, torch.bfloat16, {"state_dtype": "8bit", "rounding": "kahan", "cautious": True}),
        (optim.SGD, torch.float16, {"state_dtype": "bf16", "rounding": "stochastic", "momentum": 0.9}),
    ],
)
def test_sound_kernels_of_low_precision_pass(cls, dtype, options, kernel):
    set_grads(params := random_params([(64, 64)], dtype), 0)
    optimizer = cls(params, backend=kernel, **options)
    optimizer.step()
    assert optimizer.backends == {kernel: 1}
