"""The arithmetic, against upstream figures and torch."""

import copy
import inspect
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optim_hparams import ConfigError, optim, registry
from tests.helpers import (
    FIXTURES,
    ON_ANY_SHAPE,
    assert_identical,
    make,
    param,
    random_params,
    set_grads,
    snapshot,
    train,
)

# Each case's `final` is what its `source` (torch, Composer, timm or llm-foundry) produced.
UPSTREAM = json.loads((FIXTURES / "trajectories.json").read_text())
NAMESAKES = ["Adam", "AdamW", "RAdam", "SGD", "RMSprop"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize("case", UPSTREAM["cases"], ids=lambda case: case["optimizer"])
def test_follows_the_upstream_trajectory(case, dtype, tolerance, backend):
    params = [param(values, dtype=dtype) for values in UPSTREAM["params"]]
    groups = [{"params": params[:1]}, {"params": params[1:], **UPSTREAM["second_group"]}]
    optimizer = registry[case["optimizer"]](**case["hparams"]).initialize_object(groups, backend=backend)
    bases = [group["lr"] for group in optimizer.param_groups]
    for factor, grads in zip(UPSTREAM["lr_factors"], UPSTREAM["grads"]):
        for group, base, tensor, grad in zip(optimizer.param_groups, bases, params, grads):
            group["lr"] = base * factor
            tensor.grad = None if grad is None else torch.tensor(grad, dtype=dtype)
        optimizer.step()
    expected = torch.tensor(case["final"], dtype=torch.float64)
    torch.testing.assert_close(torch.stack(params).double(), expected, rtol=0, atol=tolerance)
    assert optimizer.backends == {backend: 2}


@st.composite
def torch_arguments(draw):
    name, unit = draw(st.sampled_from(NAMESAKES)), st.floats(0.01, 0.99)
    arguments = {"lr": draw(st.floats(0, 0.1)), "weight_decay": draw(st.sampled_from([0.0, 0.1]))}
    arguments["maximize"] = draw(st.booleans())
    if name == "SGD":
        arguments |= draw(
            st.sampled_from([{}, {"momentum": 0.5, "dampening": 0.3}, {"momentum": 0.9, "nesterov": True}])
        )
    elif name == "RMSprop":
        arguments |= {
            "alpha": draw(st.floats(0.5, 0.99)),  # near 0, the centered variance is all cancellation
            "momentum": draw(st.sampled_from([0.0, 0.5])),
            "centered": draw(st.booleans()),
        }
    else:
        switch = "decoupled_weight_decay" if name == "RAdam" else "amsgrad"
        arguments |= {
            "betas": (draw(unit), draw(unit)),
            "eps": draw(st.floats(1e-8, 1e-2)),
            switch: draw(st.booleans()),
        }
    return name, arguments


@given(torch_arguments(), st.sampled_from(["torch", "cpu"]))
def test_equals_its_torch_namesake_for_any_settings(case, backend):
    name, arguments = case
    ours, theirs = (random_params(dtype=torch.float64) for _ in range(2))
    train(getattr(optim, name)(ours, backend=backend, **arguments), ours, 8)
    train(getattr(torch.optim, name)(theirs, **arguments), theirs, 8)
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", NAMESAKES)
def test_is_an_instance_of_its_namesake_with_the_same_positional_arguments(name):
    def positional(cls):
        return [p.name for p in inspect.signature(cls).parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD]

    assert positional(getattr(optim, name)) == positional(getattr(torch.optim, name))
    assert isinstance(getattr(optim, name)(random_params(), foreach=True, fused=True), getattr(torch.optim, name))


def test_complex_parameters_step_as_in_torch(backend):
    ours, theirs = (random_params(dtype=torch.complex64) for _ in range(2))
    train(optim.AdamW(ours, backend=backend), ours, 3)
    train(torch.optim.AdamW(theirs), theirs, 3)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("lr", [1e-4, 0.5])
def test_fully_decoupled_decay_ignores_the_base_lr_and_follows_the_schedule(lr, backend):
    weight, held = param([1.0], 0.0), param([1.0], 1.0)
    groups = [{"params": [weight]}, {"params": [held], "lr": 0}]
    with pytest.warns(UserWarning, match="multiplied by 0.99 every step") as caught:
        optimizer = optim.DecoupledAdamW(groups, lr=lr, weight_decay=0.01, backend=backend)
        for _ in range(10):
            optimizer.step()
    assert sum("decoupled" in str(warning.message) for warning in caught) == 1
    assert weight.item() == pytest.approx(0.99**10, abs=1e-5)
    optimizer.param_groups[0]["lr"] = lr / 2
    optimizer.step()
    assert weight.item() == pytest.approx(0.99**10 * 0.995, abs=1e-5)
    assert held.item() == 1.0


def test_decay_ratio_with_a_base_of_zero_a_raised_lr_and_one_cycle():
    weight = param([1.0], 0.0, torch.float64)
    optimizer = optim.DecoupledSGDW([weight], lr=0, weight_decay=1e-4)
    optimizer.param_groups[0]["lr"] = 0.3
    optimizer.step()
    assert weight.item() == 1 - 1e-4

    optimizer = optim.DecoupledSGDW([weight], lr=0.1, weight_decay=1e-4)
    optimizer.param_groups[0]["lr"] = 0.3
    with pytest.warns(UserWarning, match="3 times .* 0.9997"):
        optimizer.step()

    weight.data.fill_(1)
    optimizer = optim.DecoupledSGDW([weight], lr=1e-5, weight_decay=1e-4)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1.0, total_steps=10, div_factor=4)
    optimizer.step()
    assert weight.item() == pytest.approx(1 - 1e-4 / 4, abs=1e-15)


def test_radam_gives_each_group_its_own_step_size(backend):
    first, second = param([1.0], 1.0), param([1.0], 1.0)
    optimizer = optim.RAdam([{"params": [first]}, {"params": [second], "lr": 0}], lr=0.1, backend=backend)
    for _ in range(10):
        optimizer.step()
    assert (first.item(), second.item()) == (pytest.approx(0.48096, abs=1e-5), 1.0)


@pytest.mark.parametrize(("arguments", "expected"), [({}, 0.970833), ({"decoupled_weight_decay": False}, 0.985600)])
def test_radam_decay(arguments, expected, backend):
    weight = param([1.0], 0.01)
    optimizer = optim.RAdam([weight], lr=0.01, weight_decay=0.1, backend=backend, **arguments)
    for _ in range(20):
        optimizer.step()
    assert weight.item() == pytest.approx(expected, abs=2e-6)


def test_rmsprop_tf_starts_at_one_and_keeps_lr_in_its_momentum(backend):
    weight = param([1.0], 0.1, torch.float64)
    optimizer = optim.RMSpropTF([weight], lr=0.1, eps=1e-3, momentum=0.9, backend=backend)
    optimizer.step()
    assert weight.item() == pytest.approx(0.98947077, abs=1e-8)
    optimizer.param_groups[0]["lr"] = 0.01
    optimizer.step()
    assert weight.item() == pytest.approx(0.97888533, abs=1e-8)


def test_an_infinite_weight_without_decay_stays_infinite(backend):
    mask = param([float("-inf"), 1.0], [0.0, 1.0])
    optim.SGD([mask], lr=0.5, backend=backend).step()
    assert mask.tolist() == [float("-inf"), 0.5]


@pytest.mark.parametrize("key", ON_ANY_SHAPE)
def test_a_parameter_without_a_gradient_is_untouched_and_uncounted(key):
    params = random_params()
    optimizer = make(key, params)
    train(optimizer, params[1:], 2)
    assert_identical(params[0], random_params()[0])
    assert params[0] not in optimizer.state
    train(optimizer, params, 1)
    assert [optimizer.state[tensor]["step"].item() for tensor in params] == [1, 3, 3]


def test_backward_through_a_graph_from_before_the_step_raises(backend):
    weight = param([2.0], 1.0)
    loss = (weight * weight).sum()
    optim.AdamW([weight], backend=backend).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("key", ["sgd", "decoupled_sgdw"])
@pytest.mark.parametrize("arguments", [{"momentum": 0, "weight_decay": 0}, {}, {"clip": 0.1}])
def test_sparse_gradients_step_as_dense_ones(key, arguments):
    results = []
    for sparse in (True, False):
        torch.manual_seed(0)
        table = torch.nn.Embedding(9, 3, sparse=sparse)
        optimizer = make(key, table.parameters(), **arguments)
        for rows in ([1, 1, 4], [4, 7], [0]):
            optimizer.zero_grad()
            table(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
        results.append(table.weight)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("key", [key for key in ON_ANY_SHAPE if "sgd" not in key])
def test_sparse_gradients_are_refused_by_name_before_anything_changes(key):
    dense, table = param([1.0], 1.0), param([[1.0], [2.0]])
    table.grad = torch.ones(2, 1).to_sparse()
    optimizer = make(key, [("dense", dense), ("table", table)])
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=rf"'table'.*sparse.*{type(optimizer).__name__}"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(
    "bad", [{"lr": -1}, {"lr": float("nan")}, {"betas": (0.9,)}, {"betas": (0.9, 1)}, {"amsgrad": "no"}, {"clip": 1.0}]
)
def test_a_group_with_a_bad_value_is_refused(bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        optim.AdamW([{"params": random_params(), **bad}])


def test_a_value_that_goes_bad_later_stops_the_step():
    params = random_params()
    optimizer = optim.AdamW([{"params": params[:1]}, {"params": params[1:]}])
    train(optimizer, params, 1)
    before = snapshot(optimizer)
    optimizer.param_groups[1]["lr"] = float("nan")
    with pytest.raises(ConfigError, match="lr"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"capturable": True}, "capturable"),
        ({"differentiable": True}, "differentiable"),
        ({"state_dtype": torch.float16}, "underflows"),
        ({"backend": "tritan"}, "did you mean 'triton'"),
        ({"weight_decy": 1}, "did you mean 'weight_decay'"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(arguments, message):
    with pytest.raises((ConfigError, TypeError), match=message):
        optim.AdamW(random_params(), **arguments)


def test_groups_are_copied_checked_for_typos_and_may_mix_named_with_unnamed():
    first, second, third = random_params()
    given = {"params": [("first", first)], "name": "mine"}
    optimizer = optim.AdamW([given])
    assert list(given) == ["params", "name"]
    with pytest.warns(UserWarning, match="did you mean 'weight_decay'"):
        optimizer.add_param_group({"params": second, "weight_decy": 0})
    assert [len(group["param_names"]) for group in optimizer.param_groups] == [1, 1]
    with pytest.raises(ValueError, match="twice"):
        optimizer.add_param_group({"params": [third, third]})


def test_closures_hooks_and_a_tensor_lr():
    weight, lr, calls = param([1.0]), torch.tensor(0.5), []
    optimizer = optim.SGD([weight], lr=lr)
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        optimizer.zero_grad()
        weight.sum().backward()
        return "loss"

    assert optimizer.step(closure) == "loss"
    lr.fill_(0.25)
    optimizer.step(closure)
    assert (weight.item(), calls) == (0.25, ["before", "after"] * 2)


def test_accumulated_gradients_step_as_their_sum():
    ours, theirs = random_params(), random_params()
    for _ in range(3):
        sum(tensor.square().sum() for tensor in ours).backward()
    for tensor in theirs:
        tensor.grad = 6 * tensor.detach()
    optim.AdamW(ours).step()
    torch.optim.AdamW(theirs).step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiled", ["model", "step"])
def test_works_with_torch_compile(compiled):
    results = []
    for compiling in (True, False):
        model = torch.nn.Linear(3, 2)
        model.load_state_dict(dict(zip(("weight", "bias"), random_params([(2, 3), (2,)]))))
        forward = torch.compile(model, backend="aot_eager") if compiling and compiled == "model" else model
        optimizer = optim.DecoupledAdamW(forward.parameters(), lr=0.1, clip=0.5)

        def step(x, forward=forward, optimizer=optimizer):
            forward(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        step = torch.compile(step, backend="aot_eager") if compiling and compiled == "step" else step
        for scale in range(1, 5):
            step(torch.ones(2, 3) * scale)
        assert optimizer.backends == {"cpu": 2}
        results.append(copy.deepcopy(model.state_dict()))
    torch.testing.assert_close(*results)


def test_the_grad_scaler_skipping_the_first_step_leaves_momentum_unstarted():
    weight = param([1.0], dtype=torch.float32)
    optimizer, scaler = optim.SGD([weight], lr=0.1, momentum=0.9, dampening=0.5), torch.amp.GradScaler("cpu")
    for slope in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(slope * weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.item() == torch.tensor(0.9).item()


def test_a_multiplier_of_zero_means_no_update_no_decay_and_no_share_in_the_norm():
    held, free = param([1.0], 100.0), param([1.0], 0.5)
    optimizer = optim.SGD(
        [{"params": [held], "lr_mult": 0}, {"params": [free], "weight_decay": 0}], lr=1, weight_decay=0.1, clip=1.0
    )
    optimizer.step()
    assert (held.item(), free.item(), optimizer.grad_norm.item()) == (1.0, 0.5, 0.5)


def test_a_step_with_no_gradient_at_all_does_nothing():
    params = random_params()
    optimizer = optim.AdamW(params, clip=1.0)
    optimizer.step()
    assert (optimizer.backends, optimizer.grad_norm.item(), len(optimizer.state)) == ({}, 0, 0)
    set_grads(params, 0)
    optimizer.step()
    assert optimizer.backends == {"cpu": 3}
