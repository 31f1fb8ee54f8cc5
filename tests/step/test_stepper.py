"""Threads, signals, loss scalers and edits of the groups."""

import copy
import faulthandler
import gc
import signal
import sys
import threading

import pytest
import torch

from optim_hparams import Clip, Recipe, optim
from optim_hparams.backends.cpu import threads
from optim_hparams.step.plan import LaunchPlan
from tests.helpers import assert_identical, mlp, param, random_params, run_python, set_grads, snapshot, train


def test_threads_take_turns_and_keep_their_gradients_alive():
    weight = torch.zeros(300_000)
    optimizer = optim.SGD([weight], lr=1)

    def work():
        for _ in range(50):
            weight.grad = torch.ones(300_000)  # which frees the one that the other thread may be reading
            optimizer.step()

    workers = [threading.Thread(target=work) for _ in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert (weight.unique().tolist(), optimizer.state[weight]["step"]) == ([-100], 100)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_update_waits_until_the_step_is_whole(number, monkeypatch):
    ours, theirs = ([*random_params(), *random_params(dtype=torch.float64)] for _ in range(2))
    optimizer, reference = optim.AdamW(ours), optim.AdamW(theirs)
    train(optimizer, ours, 1), train(reference, theirs, 2)
    run, before = threads.run, signal.signal(number, signal.default_int_handler)
    monkeypatch.setattr(threads, "run", lambda *arguments: (run(*arguments), signal.raise_signal(number)))
    try:
        with pytest.raises(KeyboardInterrupt):
            train(optimizer, ours, range(1, 2))
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    assert_identical(snapshot(optimizer), snapshot(reference))


WITH_FAULTHANDLER = """
import faulthandler, signal, sys, torch
from optim_hparams import optim
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
faulthandler.register(signal.SIGTERM, sys.stdout, chain=True)
weight = torch.ones(1)
weight.grad = torch.ones(1)
optim.SGD([weight], backend="torch").step()
signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.skipif(not hasattr(faulthandler, "register"), reason="not on Windows")
def test_faulthandler_survives_a_step():
    output = run_python("-c", WITH_FAULTHANDLER)
    assert "most recent call first" in output and output.endswith("handled\n")


@pytest.mark.parametrize(("switch", "bindings"), [("maximize", 1), ("cautious_decay", 1), ("amsgrad", 2)])
def test_a_switch_that_flips_binds_again_only_for_new_state(switch, bindings, backend, bound):
    runs = []
    for binds_anew in (True, False):
        params, bound[:] = random_params(), []
        optimizer = optim.AdamW([{"params": params[:1]}, {"params": params[1:]}], lr=0.1, backend=backend)
        for step in range(6):
            optimizer.param_groups[0][switch] = step % 2 == 1
            optimizer._binding = None if binds_anew else optimizer._binding
            train(optimizer, params, [step])
        runs.append(snapshot(optimizer))
    assert_identical(*runs)
    assert sorted(bound) == [0] * bindings + [1, 2]


def test_a_changing_set_of_gradients_binds_each_parameter_once(backend, bound):
    ours, theirs = random_params([(3,)] * 6), random_params([(3,)] * 6)
    optimizer, reference = optim.AdamW(ours, backend=backend), torch.optim.AdamW(theirs)
    for step, present in enumerate(torch.rand(12, 6) < 0.6):
        for params, own in ((ours, optimizer), (theirs, reference)):
            set_grads(params, step)
            for weight, is_present in zip(params, present):
                weight.grad = weight.grad if is_present else None
            own.step()
    torch.testing.assert_close(ours, theirs)
    assert sorted(bound) == list(range(6))


def test_plans_for_ever_new_sets_of_gradients_do_not_pile_up():
    def plans():
        return sum(type(each) is LaunchPlan for each in gc.get_objects())

    params = random_params([(1,)] * 6)
    train(optimizer := optim.SGD(params), params, 1)
    gc.collect()
    before = plans()
    for present in range(1, 2**6):
        for position, weight in enumerate(params):
            weight.grad = torch.ones(1) if present >> position & 1 else None
        optimizer.step()
    assert 0 < plans() - before <= 4


def test_a_steady_step_makes_no_plan_and_few_calls(monkeypatch):
    params = random_params()
    train(optimizer := optim.AdamW(params, clip=1.0), params, 3)
    monkeypatch.setattr(LaunchPlan, "__init__", None)
    optimizer.param_groups[0]["lr"], optimizer.clip, calls = 0.5, 2.0, []
    sys.setprofile(lambda frame, event, _: calls.append(event))
    try:
        optimizer.step()
    finally:
        sys.setprofile(None)
    assert calls.count("call") <= 150


@pytest.mark.parametrize("clip", [None, 1.0, Clip("value", 0.5), Clip("adaptive", 0.1)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_with_fused_true_a_loss_scaler_steps_even_fp16_weights(dtype, clip, backend):
    weight, plain = param([1.0, 2.0], dtype=dtype), param([1.0, 2.0], dtype=dtype)
    optimizer = optim.SGD([weight], lr=0.125, momentum=0.5, clip=clip, fused=True, backend=backend)
    reference = optim.SGD([plain], lr=0.125, momentum=0.5, clip=clip, backend=backend)
    scaler = torch.amp.GradScaler(weight.device.type, init_scale=256)
    for slope in (3.0, float("inf"), 2.0):
        optimizer.zero_grad(), reference.zero_grad()
        scaler.scale((slope * weight).float().sum()).backward()
        scaler.step(optimizer), scaler.update()
        if slope < 4:
            (slope * plain).sum().backward()
            reference.step()
    torch.testing.assert_close(snapshot(optimizer), snapshot(reference))
    assert (optimizer.skipped_steps, scaler.get_scale()) == (0, 128)
    assert not getattr(reference, "_step_supports_amp_scaling", False)  # or Lightning would refuse to clip


@pytest.mark.parametrize("by_name", [True, False])
def test_a_parameter_that_replaces_an_excluded_one_is_excluded(by_name):
    first, second = param([0.0], 4.0), param([0.0], 4.0)
    optimizer = optim.SGD([("a", first), ("b", second)], lr=1, clip=Clip("value", 1, ["b" if by_name else second]))
    optimizer.step()
    optimizer.param_groups[0]["params"][:] = first, second = param([0.0], 4.0), param([0.0], 4.0)
    optimizer.step()
    assert (first.item(), second.item()) == (-1, -4)


def test_a_recipes_exclusions_survive_a_swap_of_all_parameters():
    optimizer, _ = Recipe({"sgd": {"lr": 1}}, clip={"type": "value", "exclude": "*bias"}).build(torch.nn.Linear(1, 1))
    optimizer.param_groups[0]["params"] = weight, bias = [param([[0.0]], 4.0), param([0.0], 4.0)]
    optimizer.step()
    assert (weight.item(), bias.item()) == (-1, -4)


def test_a_group_that_is_appended_by_hand_steps():
    first, second = param([0.0], 1.0), param([0.0], 1.0)
    optimizer = optim.DecoupledSGDW([first], lr=1)
    optimizer.step()
    optimizer.param_groups.append({**optimizer.defaults, "params": [second], "lr": 0.5})
    optimizer.step()
    assert (first.item(), second.item()) == (-2, -0.5)


@pytest.mark.parametrize("other", ["sgd", "nadam"])
def test_the_groups_and_state_of_several_optimizers_can_be_edited(other):
    model = mlp()
    optimizer, _ = Recipe("adamw", {"rules": {"last": {"match": "4.*", "optimizer": other}}}).build(model)
    train(optimizer, model.parameters(), 1)
    before, dropped = copy.deepcopy(model), optimizer.param_groups.pop()
    train(optimizer, model.parameters(), 1)
    assert (model[4].bias.equal(before[4].bias), model[0].bias.equal(before[0].bias)) == (True, False)

    optimizer.param_groups = [{**optimizer.param_groups[0], "lr": 0.0}, dropped]
    optimizer.state = type(optimizer.state)(dict)
    before = copy.deepcopy(model)
    train(optimizer, model.parameters(), 1)
    assert (model[4].bias.equal(before[4].bias), model[0].bias.equal(before[0].bias)) == (False, True)
    assert [state["step"] for state in optimizer.state.values()] == [1] * 8
    assert ("mu_product" in optimizer.state[model[4].bias]) == (other == "nadam")


def test_loading_keeps_the_checkpoints_names_and_its_state_under_other_keys():
    source, target = optim.AdamW(zip("abc", random_params())), optim.AdamW(random_params())
    source.state["epoch"] = {"count": torch.tensor(3)}
    target.load_state_dict(source.state_dict())
    assert (target.param_groups[0]["param_names"], target.state["epoch"]) == (list("abc"), {"count": 3})
    train(target, target.param_groups[0]["params"], 2)
    assert target.state_dict()["state"]["epoch"] == {"count": 3}


def test_adamw_has_torchs_defaults():
    ours, theirs = optim.AdamW(random_params()).defaults, torch.optim.AdamW(random_params()).defaults
    assert {key: ours[key] for key in theirs} == theirs
