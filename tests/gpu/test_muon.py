"""Muon's iteration in fp16, with the symmetric product."""

import pytest
import torch

from optim_hparams import optim
from optim_hparams.backends import choice, selfcheck
from optim_hparams.optim import check
from tests.helpers import assert_identical, noise, snapshot
from tests.optim.test_norms_and_matrices import muon_update, textbook

products = pytest.importorskip("optim_hparams.backends.triton.products")
CHECK = selfcheck.check  # before a fixture replaces it


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    """So that small matrices have several, on and off the diagonal, and some that reach over the edge."""
    monkeypatch.setattr(products, "TILE", 16)
    monkeypatch.setattr(products, "DEPTH", 16)


def with_spectrum(values, columns):
    left, right = (
        torch.linalg.qr(noise((size, len(values)), size, torch.float64))[0] for size in (len(values), columns)
    )
    return left * values @ right.T


RANKS = torch.arange(1, 25, dtype=torch.float64)
SPECTRA = {"flat": RANKS**-0.1, "power law": 1 / RANKS, "steep": (-RANKS).exp(), "rank one": 1e-4 + (RANKS == 1)}


def error_of(grad, **arguments):
    return (
        (muon_update(grad.cuda(), torch.float32, **arguments).cpu() - textbook(grad)).norm() / textbook(grad).norm()
    ).item()


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_it_is_nearer_to_float64_than_bf16(spectrum, gpu):
    grad = with_spectrum(SPECTRA[spectrum], 72)
    assert error_of(grad) < error_of(grad, ns_dtype="bf16") / 2


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("shape", "size"), [((24, 24), 1e-6), ((56, 24), 1e6), ((24, 5, 4, 2), 1.0)])
def test_any_shape_and_size_of_gradient(shape, size, backend, gpu):
    grad = noise(shape, 0, torch.float64) * size
    update = muon_update(grad.cuda(), torch.float32, backend=backend).cpu().flatten(1)
    assert (update - textbook(grad.flatten(1))).norm() < 0.02 * update.norm()


@pytest.mark.parametrize(
    "arguments",
    [
        {"matrices": "stack"},
        {"matrices": "flatten", "split": [1, 1], "row_beta": 0.9},
        {"matrices": "flatten", "iteration": "polar_express", "adjust_lr_fn": "match_rms_adamw"},
        *({"matrices": "flatten", "ns_steps": steps} for steps in (0, 1, 7)),
    ],
)
def test_every_setting_gives_the_cpus_update(arguments, gpu):
    grad = noise((2, 8, 24), 0, torch.float64)
    grad[0] *= 1 if arguments["matrices"] == "flatten" else 1e-6  # an expert that is seldom used
    on_gpu, on_cpu = muon_update(grad.cuda(), torch.float32, **arguments).cpu(), muon_update(grad, **arguments)
    assert (on_gpu - on_cpu).norm() < 0.02 * on_cpu.norm()


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_faulty_product_is_caught_before_the_step(backend, gpu, monkeypatch):
    sound, skipped = products.symmetric_product, selfcheck.check
    monkeypatch.setattr(choice, "_warned", set())
    monkeypatch.setattr(
        selfcheck, "check", lambda *args: (CHECK if isinstance(args[1], selfcheck.Product) else skipped)(*args)
    )
    grad = noise((24, 40), 0, torch.float64)
    assert error_of(grad, backend=backend) < 0.02  # the sound one passes

    monkeypatch.setattr(products, "symmetric_product", lambda *args: sound(*args).tril())
    if backend == "auto":
        with pytest.warns(UserWarning, match="matrix product is not used.*scratch tensors"):
            assert error_of(grad) < 0.02
        return
    weight = torch.ones(24, 40, device="cuda")
    weight.grad, optimizer = grad.float().cuda(), optim.Muon([weight], backend=backend)
    before = snapshot(optimizer)
    with pytest.raises(optim.BackendError, match="scratch tensors"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_checking_the_back_ends_is_not_misled_by_the_iteration(gpu, monkeypatch):
    monkeypatch.setattr(check, "available_kernels", lambda: [("triton", "cuda")])
    monkeypatch.setattr(check, "_STEPS", 2)
    assert optim.check_backends(optim.Muon, lr=0.01, clip=1.0)["triton"] < 1e-6
