"""The step's CUDA branches. Each run agrees with the CPU's, mixes no devices, and does not wait for its own work."""

import contextlib

import pytest
import torch
import yaml

from optim_hparams import optim
from optim_hparams.backends import batch
from optim_hparams.step import plan
from tests.gpu.runs import WITH_MUON, Run, distance, steady_step
from tests.helpers import ON_ANY_SHAPE, ROOT, assert_identical, random_params, set_grads, snapshot, train

EIGHT_BITS = {"state_dtype": "8bit", "rounding": "stochastic"}
NORMUON = {"rules": {"hidden": {"ndim": 2, "optimizer": {"muon": {"ns_dtype": "fp32", "row_beta": 0.9}}}}}
RECIPES = {
    **{key: {"optimizer": {key: {"lr": 0.01}}, "clip": 0.1} for key in ON_ANY_SHAPE},
    "muon": {"optimizer": "adamw", "param_groups": WITH_MUON, "clip": 0.1},
    "normuon": {"optimizer": "adamw", "param_groups": NORMUON, "clip": 0.1},
    **{
        kind: {"optimizer": "adamw", "clip": {"type": kind, "threshold": 0.01, "exclude": ["2.*"]}}
        for kind in ("per_param", "value", "adaptive")
    },
    "spikes": {"optimizer": "adamw", "clip": {"spike_sigma": 6}},
    "add-ons": {"optimizer": {"adamw": {"cautious": True, "ema_decay": 0.9}}},
}


@pytest.mark.parametrize("name", RECIPES)
def test_it_agrees_with_the_cpu_and_does_not_wait(name, gpu):
    run, reference = (Run(RECIPES[name], device).train(range(2)) for device in ("cuda", "cpu"))
    assert distance(run, reference) < 1e-4
    assert steady_step(gpu, run).waits == []
    assert run.optimizer.backends == {"triton": 6}


@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
def test_bf16_weights_with_8bit_state_have_the_cpus_bits(rounding, gpu):
    recipe = {"optimizer": "adamw", "kernel": {"state_dtype": "8bit", "rounding": rounding}}
    run, reference = (Run(recipe, device, torch.bfloat16).train(range(3)) for device in ("cuda", "cpu"))
    torch.testing.assert_close(
        snapshot(run.optimizer), snapshot(reference.optimizer), rtol=0, atol=0, check_device=False
    )
    assert steady_step(gpu, run).waits == []


@pytest.mark.parametrize(("name", "tolerance"), [("decoupled_adamw", 1e-4), ("muon", 2e-2)])
def test_shipped_recipes_run_on_triton(name, tolerance, gpu):
    """Muon iterates in fp16 there, and in fp32 on the CPU."""
    recipe = yaml.safe_load((ROOT / "yamls" / f"{name}.yaml").read_text()) | {"max_duration": None}
    run, reference = (Run(recipe, device).train(range(4)) for device in ("cuda", "cpu"))
    assert distance(run, reference) < tolerance
    assert (steady_step(gpu, run).waits, run.optimizer.backends) == ([], {"triton": 6})


def with_a_cpu_parameter(run):
    run.optimizer.add_param_group({"params": [("extra", extra := torch.ones(3))]})
    extra.grad = torch.ones(3)


@pytest.mark.parametrize(
    ("sections", "prepare", "block"),
    [
        ({"kernel": {"nonfinite": "raise"}}, None, None),
        ({"kernel": {"backend": "torch"}}, None, None),
        ({"param_groups": {"rules": {"last": {"match": "2.*", "optimizer": "nadam"}}}}, None, None),
        ({}, with_a_cpu_parameter, None),
        ({}, None, optim.recording),
    ],
)
def test_what_the_manual_says_waits_is_still_right(sections, prepare, block, gpu):
    runs = [Run({"optimizer": "adamw", "clip": 0.1, **sections}, device).train([0]) for device in ("cpu", "cuda")]
    for run in runs:
        run.backward(1)
        if prepare:
            prepare(run)
        with gpu.watching() as seen, block(run.optimizer) if block else contextlib.nullcontext():
            run.optimizer.step()
    assert seen.waits
    assert distance(*runs) < 1e-4
    torch.testing.assert_close(*(run.optimizer.grad_norm.cpu() for run in runs))


def test_inside_backward_it_gives_the_same_bits_and_does_not_wait(gpu):
    inside, ordinary = (Run({"optimizer": "adamw", "kernel": EIGHT_BITS}, "cuda", torch.bfloat16) for _ in range(2))
    for step in range(3):
        loss = inside.loss(step)
        with gpu.watching() as seen, inside.optimizer.stepping_in_backward():
            loss.backward()
    assert_identical(snapshot(inside.optimizer), snapshot(ordinary.train(range(3)).optimizer))
    assert seen.waits == []


def test_a_loss_scaler_decides_on_the_device(gpu):
    weight = torch.ones(3, device="cuda")
    optimizer = optim.SGD([weight], lr=1, fused=True)
    for found_inf in (0.0, 1.0, 0.0):
        weight.grad = torch.full((3,), 256.0, device="cuda")
        optimizer.grad_scale, optimizer.found_inf = (torch.tensor(own, device="cuda") for own in (1024.0, found_inf))
        with gpu.watching() as seen:
            optimizer.step()
    assert (weight.tolist(), optimizer.skipped_steps, optimizer.state[weight]["step"]) == ([0.5] * 3, 0, 2)
    assert seen.waits == []


def on_gpu(params):
    return [tensor.detach().cuda() for tensor in params]


@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize("poisoned", [(0,), (1,), (2, 3), (2, 5)])
@pytest.mark.parametrize("key", ["adamw", "adafactor", "muon"])
def test_skips_that_are_learnt_a_step_later_give_the_cpus_run(key, poisoned, gpu):
    """The bias correction and the random bits depend on the count, which must have been taken back by then."""
    runs = []
    for params in (on_gpu(random_params([(3, 4), (2, 5)])), random_params([(3, 4), (2, 5)])):
        arguments = {"row_beta": 0.9, "ns_dtype": "fp32"} if key == "muon" else {}
        make = {"adamw": optim.AdamW, "adafactor": optim.Adafactor, "muon": optim.Muon}[key]
        optimizer = make(params, lr=0.1, clip=1.0, state_dtype="bf16", **arguments)
        for step in range(6):
            set_grads(params, step)
            params[0].grad[0] = float("nan") if step in poisoned else 1
            params[1].grad = params[1].grad if step % 2 == 0 else None
            optimizer.step()
        runs.append(snapshot(optimizer))
        assert (optimizer.skipped_steps, optimizer.state[params[0]]["step"]) == (len(poisoned), 6 - len(poisoned))
    torch.testing.assert_close(*runs, check_device=False)


@pytest.mark.parametrize("learnt_by", ["step", "state_dict", "skipped_steps"])
def test_a_skip_is_reported_when_it_is_learnt(learnt_by, gpu):
    params = on_gpu(random_params())
    optimizer = optim.AdamW(zip("abc", params), clip=1.0)
    train(optimizer, params, 2)
    params[1].grad[0] = float("nan")
    optimizer.step()
    with pytest.warns(RuntimeWarning, match="skipped a step: the gradient of parameter 'b'"):
        if learnt_by == "step":
            train(optimizer, params, 1)
        else:
            optimizer.state_dict() if learnt_by == "state_dict" else optimizer.skipped_steps
    assert optimizer.state[params[0]]["step"] == 2 + (learnt_by == "step")


@pytest.mark.filterwarnings("ignore:skipped")
def test_state_that_is_zeroed_just_after_a_skip_starts_afresh(gpu):
    params = on_gpu(random_params())
    optimizer = optim.AdamW(params, clip=1.0)
    train(optimizer, params, 3)
    params[0].grad[0] = float("nan")
    optimizer.step()
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()
    train(optimizer, params, 1)
    assert [state["step"] for state in optimizer.state.values()] == [1, 1, 1]


def test_a_spike_is_skipped_on_the_device(gpu):
    weight = torch.zeros(1, device="cuda")
    optimizer = optim.SGD([weight], lr=1, clip=optim.Clip(threshold=0, spike_sigma=3, spike_window=4))
    with pytest.warns(RuntimeWarning, match="norm 50 is a spike"):
        for size in (1.0, 2.0, 1.0, 50.0, 2.0):
            weight.grad = torch.full((1,), size, device="cuda")
            optimizer.step()
    assert (weight.item(), optimizer.skipped_steps) == (-6, 1)


def test_a_planted_wait_is_seen(gpu, monkeypatch):
    run, decide = Run(RECIPES["adamw"], "cuda").train([0]), plan.LaunchPlan.decide
    monkeypatch.setattr(
        plan.LaunchPlan, "decide", lambda self, policy: (decide(self, policy), self.ledger.tensor[0, 0].item())
    )
    assert steady_step(gpu, run).waits == ["_local_scalar_dense"]


def test_a_planted_wait_for_the_steps_own_decision_is_seen(gpu, monkeypatch):
    run = Run(RECIPES["adamw"], "cuda").train([0])
    monkeypatch.setattr("optim_hparams.backends.ledger.Readback.needs_waiting", False)
    assert steady_step(gpu, run).waits == ["an event"]


def test_a_planted_host_tensor_is_seen(gpu, monkeypatch):
    make = batch.Scratch.__init__
    monkeypatch.setattr(
        batch.Scratch, "__init__", lambda self, sizes, dtype, device: make(self, sizes, dtype, torch.device("cpu"))
    )
    with pytest.raises(Exception, match="reached for host memory"):
        Run(RECIPES["adafactor"], "cuda").train([0])
    with pytest.raises(RuntimeError, match="two devices"):
        torch.ones(3, device="cuda") + torch.ones(3)


@pytest.mark.parametrize("state_dtype", ["fp32", "8bit"])
def test_loading_from_the_host_needs_no_room_for_a_second_state(state_dtype, gpu):
    shapes = [(64, 64)] * 8
    on_host, params = random_params(shapes), on_gpu(random_params(shapes))
    source, optimizer = (optim.AdamW(own, state_dtype=state_dtype) for own in (on_host, params))
    train(source, on_host, 3), train(optimizer, params, 1)
    before = gpu.bytes_in_use()
    with gpu.watching() as seen:
        optimizer.load_state_dict(source.state_dict())
    assert seen.peak_bytes - before <= 2 * 4 * 64 * 64
    torch.testing.assert_close(snapshot(optimizer)[1], snapshot(source)[1], rtol=0, atol=0, check_device=False)
    assert all(state.get("exp_avg_codes", state["exp_avg"]).is_cuda for state in optimizer.state.values())
