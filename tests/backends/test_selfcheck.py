"""The check on first use, against kernels with faults planted in their source."""

import re

import pytest
import torch

from optim_hparams import optim
from optim_hparams.backends import choice
from optim_hparams.backends.cpu import codegen as cpu_codegen
from tests.helpers import assert_identical, random_params, set_grads, snapshot


def swap_two_numbers(text):
    first, second = re.findall(r"numbers(?:\[| \+ )\d+", text)[-2:]
    return re.sub(rf"({re.escape(first)}|{re.escape(second)})\b", lambda m: second if m[1] == first else first, text)


def replacing(pattern, new):
    return lambda text: re.sub(pattern, new, text)


FAULTS = {
    "swapped numbers": swap_two_numbers,
    "the first tensor's numbers for all": replacing(r"(entry\[6\]|tl\.load\(entry \+ 6\))", "0"),
    "a skipped tail": replacing(r"(entry\[1\]|tl\.load\(entry \+ 1\))", r"(\1 // 8 * 8)"),
    "a write past the end": replacing(r"(entry\[1\]|tl\.load\(entry \+ 1\))", r"(\1 + 1)"),
    "the first chunk twice": replacing(r"start = \(chunk - ", "start = 0 * (chunk - "),
    "an ignored skip": replacing(r"!= 0, stop, start\)", "!= 0, stop, stop)"),
    "a misaligned tensor taken as aligned": replacing(r"(entry\[7\]|address0 = .*)", r"\1 // 16 * 16"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_before_it_touches_a_weight(fault, kernel, monkeypatch, tmp_path):
    codegen = cpu_codegen if kernel == "cpu" else pytest.importorskip("optim_hparams.backends.triton.codegen")
    sound = codegen.source

    def faulty(walk):
        assert FAULTS[fault](sound(walk)) != sound(walk)
        return FAULTS[fault](sound(walk))

    monkeypatch.setenv("OPTIM_HPARAMS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(codegen, "source", faulty)
    monkeypatch.setattr(choice, "_faults", {})
    params = random_params()
    optimizer = optim.AdamW(params, backend=kernel)
    set_grads(params, 0)
    before = snapshot(optimizer)
    with pytest.raises(optim.BackendError, match="on scratch tensors"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(
    "fault", [replacing("masked.exists, ", "masked(slots < 128, "), replacing("minimum", "maximum")]
)
@pytest.mark.parametrize("kernel", ["triton"], indirect=True)
def test_a_fault_in_the_small_kernel_is_caught_too(fault, kernel, monkeypatch):
    from optim_hparams.backends.triton import tallies

    sound = tallies.source
    monkeypatch.setattr(tallies, "source", lambda tally: fault(sound(tally)))
    monkeypatch.setattr(choice, "_faults", {})
    set_grads(params := random_params(), 0)
    with pytest.raises(optim.BackendError, match="on scratch tensors"):
        optim.SGD(params, clip=1.0, backend=kernel).step()


def test_auto_warns_of_a_faulty_kernel_and_steps_without_it(monkeypatch, tmp_path):
    sound = cpu_codegen.source
    monkeypatch.setenv("OPTIM_HPARAMS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu_codegen, "source", lambda walk: swap_two_numbers(sound(walk)))
    monkeypatch.setattr(choice, "_faults", {})
    monkeypatch.setattr(choice, "_warned", set())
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
def test_sound_kernels_of_low_precision_pass(cls, dtype, options, kernel, monkeypatch):
    monkeypatch.setattr(choice, "_faults", {})
    set_grads(params := random_params([(64, 64)], dtype), 0)
    optimizer = cls(params, backend=kernel, **options)
    optimizer.step()
    assert optimizer.backends == {kernel: 1}
