"""How much a steady step asks of a GPU: launches, copies and torch operations, for GPT-2's tensors at a tiny width."""

import pytest
import torch

from benchmarks.workloads import gpt2_shapes
from optim_hparams import optim
from optim_hparams.optim import in_backward
from optim_hparams.step import matrices, plan

SHAPES = gpt2_shapes(64, 256)
MATRICES = [shape for shape in SHAPES[2:] if len(shape) == 2]


def operations(gpu, make, shapes, inside_backward=False):
    gpu.runs_kernels = False
    params = [torch.zeros(shape, device="cuda", requires_grad=True) for shape in shapes]
    optimizer = make(params)
    for _ in range(3):
        with gpu.watching() as autograds:
            torch.autograd.backward(params, params)
        if inside_backward:
            optimizer.zero_grad()
        with gpu.watching() as seen:
            if inside_backward:
                with optimizer.stepping_in_backward():
                    torch.autograd.backward(params, params)
            else:
                optimizer.step()
        optimizer.zero_grad()
    assert (optimizer.backends, seen.waits) == ({"triton": len(shapes)}, [])
    return (seen.operations - autograds.operations if inside_backward else seen.operations).total()


@pytest.mark.parametrize(
    ("make", "shapes", "most"),
    [
        (optim.AdamW, SHAPES, 2),
        (lambda params: optim.AdamW(params, clip=1.0), SHAPES, 7),
        (lambda params: optim.Lamb(params, clip=1.0), SHAPES, 12),
        (lambda params: optim.Adafactor(params, clip=1.0), SHAPES, 50),
        (lambda params: optim.Muon(params, clip=1.0), MATRICES, 130),
    ],
)
def test_the_operations_are_few_and_do_not_grow_with_the_model(make, shapes, most, gpu):
    assert operations(gpu, make, shapes * 2) == operations(gpu, make, shapes) <= most


def test_inside_backward_each_batch_of_gradients_takes_two(gpu, monkeypatch):
    assert operations(gpu, optim.AdamW, SHAPES, inside_backward=True) == 2
    monkeypatch.setattr(in_backward, "_LEAST_BYTES", 4 * 10 * 64 * 64)
    assert operations(gpu, optim.AdamW, [(64, 64)] * 100, inside_backward=True) == 2 * 10


def test_muons_passes_run_once_for_each_round(gpu, monkeypatch):
    def muon(room):
        monkeypatch.setattr(matrices, "_ROUND_BYTES_ON_DEVICE", room)
        return operations(gpu, optim.Muon, [(16, 16)] * 4 + [(8, 8)] * 4)

    # A round has five launches of its own. Five iterations of a square stack take three products each, and a copy.
    assert muon(2 * (4 * 256 + 4 * 64)) == 1 + 5 + 2 * 15
    assert muon(2 * 2 * 256) == 1 + 3 * (5 + 15)


def test_a_switch_that_flips_keeps_both_plans(gpu, monkeypatch):
    gpu.runs_kernels, made, make = False, [], plan.LaunchPlan._prepare
    monkeypatch.setattr(plan.LaunchPlan, "_prepare", lambda *arguments: (made.append(1), make(*arguments))[1])
    weight = torch.zeros(3, device="cuda")
    weight.grad, optimizer = torch.ones_like(weight), optim.Adam([weight])
    for step in range(6):
        optimizer.param_groups[0]["amsgrad"] = step % 2 == 0
        optimizer.step()
    assert len(made) == 2
