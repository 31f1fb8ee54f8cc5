"""State in pinned host memory."""

import copy
import gc
import io
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from benchmarks.workloads import WORKLOADS
from optim_hparams import Recipe, optim
from optim_hparams.backends import torch_ops
from optim_hparams.params.pinned import slabs_for
from tests.gpu.runs import WITH_MUON, Run, steady_step
from tests.helpers import ON_ANY_SHAPE, assert_identical, random_params, through_disk, train

ELEMENTS = 64 * 64  # of the largest parameter
AVERAGED = {"adamw": {"ema_decay": 0.9}}
CASES = {
    **{key: ({"optimizer": {key: {"lr": 0.01}}}, {}, torch.float32) for key in ON_ANY_SHAPE if "decoupled" not in key},
    "muon": ({"optimizer": "adamw", "param_groups": WITH_MUON}, {"state_dtype": "bf16"}, torch.float32),
    "8bit": ({"optimizer": AVERAGED}, {"state_dtype": "8bit", "rounding": "kahan"}, torch.bfloat16),
    "torch": ({"optimizer": AVERAGED}, {"state_dtype": "8bit", "backend": "torch"}, torch.float32),
}


def run_of(name, offload=True):
    sections, kernel, dtype = CASES[name]
    return Run({**sections, "clip": 0.1, "kernel": {**kernel, "offload": offload}}, "cuda", dtype)


def tensors_of(optimizer):
    return [own for state in optimizer.state.values() for own in dict.values(state) if type(own) is torch.Tensor]


@pytest.mark.parametrize("name", CASES)
def test_the_weights_are_the_same_to_the_bit_and_no_large_state_is_on_the_device(name, gpu):
    run, reference = (run_of(name, offload).train(range(2)) for offload in (True, False))
    assert_identical(run.weights(), reference.weights())
    assert all(own.is_pinned() for own in tensors_of(run.optimizer) if own.numel() >= ELEMENTS)
    on_host = sum(own.nbytes for own in tensors_of(run.optimizer) if own.is_pinned())
    memory = run.recipe.plan(run.model).memory()
    assert (memory.host_state, memory.state) == (
        on_host,
        sum(own.nbytes for own in tensors_of(run.optimizer)) - on_host,
    )
    assert name == "torch" or steady_step(gpu, run).waits == []


def swap_in_the_averages(optimizer):
    with optimizer.averaged():
        pass


@pytest.mark.parametrize(
    "touch",
    [
        lambda optimizer: optimizer.state,
        lambda optimizer: optimizer.state_dict(),
        lambda optimizer: optimizer.load_state_dict({"state": {}, "param_groups": optimizer.saved_groups}),
        copy.copy,
        swap_in_the_averages,
    ],
    ids=["reading or dropping", "saving", "loading", "copying", "averaged"],
)
@pytest.mark.parametrize(
    "groups", [{}, {"rules": {"last": {"match": "2.*", "optimizer": AVERAGED}}}], ids=["one", "two"]
)
def test_the_host_waits_before_it_touches_the_state(touch, groups, gpu):
    """Without clipping, whose own wait would hide a missing one."""
    run = Run({"optimizer": AVERAGED, "param_groups": groups, "kernel": {"offload": True}}, "cuda").train([0])
    run.optimizer.saved_groups = run.optimizer.state_dict()["param_groups"]
    run.backward(1)
    with gpu.watching() as seen:
        run.optimizer.step()
        assert seen.waits == []
        touch(run.optimizer)
    assert seen.waits[:1] == ["an event"]


def test_state_stays_alive_until_the_step_has_finished(gpu):
    params = [own.detach().cuda() for own in random_params([(8, 8)])]
    optimizer = optim.AdamW(params, offload=True)
    state = train(optimizer, params, 1) and optimizer.state[params[0]]
    moment = weakref.ref(state["exp_avg"])
    with gpu.watching() as seen:
        optimizer.step()
        state.clear()
        assert moment() is not None and seen.waits == []
        del optimizer
        gc.collect()
    assert moment() is None and seen.waits == ["an event"]


@pytest.mark.parametrize("offload", [True, False])
def test_a_run_can_switch_and_the_checkpoints_are_the_same(offload, gpu):
    first, second, twin = (
        run_of("8bit", offload).train(range(2)),
        run_of("8bit", not offload),
        run_of("8bit", not offload),
    )
    saved, files = through_disk(first.optimizer.state_dict()), [io.BytesIO(), io.BytesIO()]
    for own, file in zip((first, twin.train(range(2))), files):
        torch.save(own.optimizer.state_dict(), file)
    assert len(files[0].getvalue()) == len(files[1].getvalue())
    assert_identical(saved["state"], through_disk(twin.optimizer.state_dict())["state"])
    second.model.load_state_dict(first.model.state_dict()), second.optimizer.load_state_dict(saved)
    assert_identical(second.train([2]).weights(), first.train([2]).weights())


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_state_is_made_loaded_and_stepped_without_being_whole_on_the_device(backend, gpu, monkeypatch):
    monkeypatch.setattr(torch_ops, "piece_limit", lambda device: 512)
    params = [own.detach().cuda() for own in random_params([(128, 64)] * 2)]
    train(optim.AdamW(params, backend=backend), params, 1)  # for the gradients
    gc.collect()
    optimizer, before = optim.AdamW(params, offload=True, backend=backend), gpu.bytes_in_use()
    with gpu.watching() as seen:
        optimizer.step()
        optimizer.load_state_dict(through_disk(optimizer.state_dict()))
    assert seen.peak_bytes - before < params[0].nbytes


def test_a_rule_offloads_only_its_parameters_and_a_resting_average_advances(gpu):
    rules = {"rules": {"first": {"match": "0.*", "offload": True}}}
    run, reference = (Run({"optimizer": AVERAGED, "param_groups": own}, "cuda").train([0]) for own in (rules, {}))
    for own in (run, reference):
        own.model[0].requires_grad_(False)
        assert steady_step(gpu, own).waits == []
    averages = [
        [own.optimizer.state[own.model[n].weight]["weight_average"] for n in (0, 2)] for own in (run, reference)
    ]
    assert [own.is_pinned() for own in averages[0]] == [True, False]
    assert_identical(averages[0][0], averages[1][0].cpu())


def test_memory_that_cannot_be_pinned_changes_nothing(gpu, monkeypatch):
    run, empty = run_of("adamw"), torch.empty

    def no_pinning(*args, **kwargs):
        if kwargs.get("pin_memory") and kwargs["dtype"] == torch.float32:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*args, **kwargs)

    monkeypatch.setattr(torch, "empty", no_pinning)
    needed = 8 * sum(own.numel() for own in run.model.parameters())
    with pytest.raises(RuntimeError, match=f"needs {needed:,} bytes of pinned"):
        run.train([0])
    assert_identical(run.weights(), run.start)
    assert not run.optimizer.state


def test_weights_on_the_cpu_are_unaffected_and_the_plan_tells_the_two_apart():
    params, expected = random_params(), random_params()
    assert_identical(train(optim.AdamW(params, offload=True), params, 2), train(optim.AdamW(expected), expected, 2))
    memory = Recipe("adamw", kernel={"offload": True}).plan(nn.Linear(32, 32, bias=False, device="meta")).memory()
    assert tuple(memory) == (4096, 4096, 4) and str(memory).endswith("on the device; state 8 KiB on the host")


@given(st.lists(st.integers(0, 10**7), min_size=1, max_size=30))
def test_slabs_are_powers_of_two_and_hold_each_tensor_once_and_apart(sizes):
    slabs = slabs_for(sizes)
    assert sorted(index for _, members in slabs for index, _ in members) == list(range(len(sizes)))
    for size, members in slabs:
        ends = [start + sizes[index] for index, start in members]
        assert size.bit_count() == 1 and all(
            end <= next_ for end, next_ in zip(ends, [*(at for _, at in members[1:]), size])
        )


def test_gpt2s_state_wastes_little_where_torchs_rounding_would_waste_half_as_much_again():
    sizes = [4 * torch.Size(shape).numel() for shape in WORKLOADS["large"]] * 2
    assert sum(1 << (size - 1).bit_length() for size in sizes) > 1.5 * sum(sizes)
    assert sum(size for size, _ in slabs_for(sizes)) < 1.03 * sum(sizes)
