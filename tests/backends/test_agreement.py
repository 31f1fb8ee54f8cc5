"""Each kernel against the torch back end."""

import pytest
import torch

from optim_hparams import Clip, optim
from optim_hparams.backends import choice, selfcheck
from optim_hparams.backends.torch_ops import pieces, sums
from tests.helpers import (
    SWITCHES,
    assert_identical,
    make,
    noise,
    on_threads,
    pairwise,
    random_params,
    snapshot,
    train,
    with_all_on_the_cpu_kernel,
)

PRECISIONS = [
    (torch.float64, {}),
    (torch.float32, {"state_dtype": "bf16"}),
    (torch.float64, {"state_dtype": "bf16"}),
    (torch.bfloat16, {}),
    (torch.bfloat16, {"rounding": "stochastic", "state_dtype": "bf16"}),
    (torch.bfloat16, {"rounding": "kahan"}),
    (torch.float16, {"rounding": "stochastic"}),
    (torch.float16, {"rounding": "kahan", "state_dtype": "bf16"}),
]


MATRICES = ("adafactor", "adafactor_hf", "muon")


def assert_agrees(kernel, key, arguments, sizes, dtype=torch.float32, steps=2):
    """The tensors lie in one buffer, off the 16-byte grid and on it, with guard elements between them."""
    runs = []
    for backend in (kernel, "torch"):
        memory = noise((sum(sizes) + len(sizes),), 0, dtype)
        guards = memory.clone()
        params = [part[:-1] for part in memory.split([size + 1 for size in sizes])]
        params = [part.view(1 + 2 * (len(part) % 3 == 0), -1) for part in params] if key in MATRICES else params
        optimizer = make(key, params, backend=backend, **arguments)
        train(optimizer, params, steps)
        ends = torch.tensor(sizes).add(1).cumsum(0) - 1
        assert_identical(memory[ends], guards[ends])
        runs.append(snapshot(optimizer))
    # A difference in fp32's last bit can round to the next 16-bit number.
    is_coarse = dtype.itemsize == 2 or arguments.get("state_dtype") == "bf16"
    holds_fp32 = dtype == torch.float32 or arguments.get("state_dtype") == "fp32"
    tolerance = 2**-6 if is_coarse else 1e-5 if holds_fp32 else 1e-12
    torch.testing.assert_close(*runs, rtol=tolerance, atol=tolerance)
    if is_coarse:
        assert (torch.cat(runs[0][0]).float() - torch.cat(runs[1][0]).float()).abs().gt(1e-5).float().mean() < 0.01


def test_sizes_around_the_vector_block_and_chunk_widths(kernel):
    widths = (8, 16, 64, 256, 1024, 4096, 32768)
    assert_agrees(
        kernel, "adamw", {"clip": 1.0}, [0, 1, *(width + offset for width in widths for offset in (-1, 0, 1))]
    )


@pytest.mark.parametrize(("key", "switches"), SWITCHES)
def test_every_switch(key, switches, kernel):
    momentum = {"momentum": 0.0} if key == "sgd" else {}
    assert_agrees(kernel, key, {**momentum, **switches}, [1032, 5], steps=7)


@pytest.mark.parametrize(
    ("precision", "clip", "kernel"),
    with_all_on_the_cpu_kernel(pairwise(PRECISIONS, [None, "per_param", "value"], ["cpu", "triton"]), at=2),
    indirect=["kernel"],
)
def test_every_precision(precision, clip, kernel):
    dtype, options = precision
    assert_agrees(kernel, "adamw", {"clip": clip and Clip(clip, 0.5), **options}, [1031, 70], dtype)


def precisions_for(number):
    """Each switch meets each dtype, state dtype and rounding, and all the switches together every mixture of those."""
    halves = pairwise(
        ["nearest", "stochastic", "kahan"],
        ["fp32", "bf16"],
        [torch.bfloat16, torch.float16][:: 1 if number % 4 < 2 else -1],
    )
    chosen = [halves[2 * n + (number + (n == 0)) % 2] for n in range(3)]
    of_16_bits = [(dtype, {"state_dtype": state, "rounding": rounding}) for rounding, state, dtype in chosen]
    return [
        *of_16_bits,
        (torch.float32, {"state_dtype": "bf16"}),
        (torch.float64, {"state_dtype": ("auto", "fp32", "bf16")[number % 3]}),
    ]


@pytest.mark.parametrize(
    ("key", "switches", "dtype", "options"),
    [(*switch, *precision) for number, switch in enumerate(SWITCHES) for precision in precisions_for(number)],
)
@pytest.mark.parametrize("kernel", ["triton"], indirect=True)
def test_switches_and_precisions_pairwise_on_triton(key, switches, dtype, options, kernel, monkeypatch):
    monkeypatch.setattr(selfcheck, "check", lambda *_: None)  # interpreted, it would take several times as long
    monkeypatch.setattr(choice, "_faults", {})
    momentum = {"momentum": 0.0} if key == "sgd" else {}
    assert_agrees(kernel, key, {**momentum, **switches, **options}, [1032], dtype)


def test_the_number_of_threads_changes_no_bit():
    runs = []
    for threads in (1, 2, 5):
        with on_threads(threads):
            params = random_params([(300_001,), (70_000,), (3,)], torch.bfloat16)
            optimizer = optim.AdamW(params, clip=1.0, rounding="stochastic", state_dtype="bf16", backend="cpu")
            train(optimizer, params, 2)
            runs.append([snapshot(optimizer), float(optimizer._stepper.grad_norm)])
    assert_identical(runs[1:], runs[:1] * 2)


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.permute(2, 0, 1), lambda x: x[:, ::2], lambda x: x[:1, :, ::3]]
)
def test_the_torch_back_end_cuts_large_tensors_without_changing_the_result(view, monkeypatch):
    runs = []
    for limit in (2**18, 7, 50):
        monkeypatch.setattr("optim_hparams.backends.torch_ops.piece_limit", lambda device, limit=limit: limit)
        params = [view(noise((4, 6, 9), 0, torch.bfloat16)), noise((3,), 1, torch.bfloat16)]
        optimizer = optim.SGD(params, lr=2**-9, rounding="stochastic", backend="torch", clip=Clip("value", 1))
        train(optimizer, params, 2)
        runs.append([params, optimizer.grad_norm])
        assert max(piece[0].numel() for piece in pieces.split(params[:1], limit)) <= limit
    assert_identical(runs[1:], runs[:1] * 2)


def test_norms_for_devices_without_float64():
    grads = [noise((1000,), 0) * 1e25, torch.zeros(3), torch.zeros(0), noise((5,), 1, torch.float16)]
    expected = torch.stack([grad.double().square().sum() for grad in grads])
    torch.testing.assert_close(sums.scaled_squares([grad.float() for grad in grads]), expected, rtol=1e-6, atol=0)
