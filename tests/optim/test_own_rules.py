import math

import numpy as np
import pytest
import torch

from optim_hparams import optim
from optim_hparams.rules import (
    Rule,
    State,
    UnsupportedOperationError,
    maximum,
    mean,
    minimum,
    norm,
    on_matrices,
    sign,
    sqrt,
    total,
    where,
)
from tests.helpers import assert_identical, noise, param, random_params, set_grads, snapshot, through_disk, train
from tests.manual.pages import saved_file
from tests.optim.test_norms_and_matrices import UPSTREAM, assert_follows

StableAdamW = saved_file("extending", "stable_adamw.py")["StableAdamW"]


def optimizer_class(update):
    class Mine(optim.FusedOptimizer):
        rule = Rule("mine", {"a": 0.5, "b": 2.0}, lambda group, step: {"lr": group["lr"], "t": step}, update)

        def __init__(self, params, lr=0.25, **options):
            super().__init__(params, {"lr": lr}, **options)

    return Mine


def every_operation(p, g, state, c):
    a, b = state.a, state.b
    state.a, state.b = b, p  # stores that are other tensors' loads
    picked = where(g > 0, 1.0, -2.0) + where(c.t > 1, a, 0.125) + (g <= a) + where(g != 0, 1 / (1 + abs(g)), b)
    return -(c.lr - p) + picked * sign(g) - minimum(g, 0.1) ** 3 / sqrt(2 + maximum(0, g) ** 0.5) + g / (c.t + 1)


def test_every_operation_gives_float64_arithmetics_result(backend):
    weight, grad = noise((67,), 0, torch.float64), noise((67,), 1, torch.float64)
    p, g, a, b = weight.cpu().numpy().copy(), grad.cpu().numpy(), 0.5, 2.0
    weight.grad = grad
    optimizer = optimizer_class(every_operation)([weight], backend=backend)
    for t in (1, 2, 3):
        optimizer.step()
        picked = np.where(g > 0, 1.0, -2.0) + (a if t > 1 else 0.125) + (g <= a) + 1 / (1 + abs(g))
        new = (
            p
            - 0.25
            + picked * np.sign(g)
            - np.minimum(g, 0.1) ** 3 / np.sqrt(2 + np.maximum(0, g) ** 0.5)
            + g / (t + 1)
        )
        p, a, b = new, b, p
    np.testing.assert_allclose(weight.cpu().numpy(), p, rtol=1e-12)
    np.testing.assert_allclose(optimizer.state[weight]["b"].cpu().numpy(), b, rtol=1e-12)


@pytest.mark.parametrize("state_dtype", ["fp32", "bf16"])
def test_a_state_may_be_set_to_a_plain_number(state_dtype, backend):
    def update(p, g, state, c):
        state.a = c.t
        return p - g

    weight = param([1.0, 2.0], 1.0)
    optimizer = optimizer_class(update)([weight], backend=backend, state_dtype=state_dtype)
    optimizer.step(), optimizer.step()
    assert {name: value.tolist() for name, value in optimizer.state[weight].items()} == {"step": 2, "a": [2, 2]}


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda p, g, state, c: p - torch.tanh(g), "torch.tanh"),
        (lambda p, g, state, c: p - np.exp(g), "numpy.exp"),
        (lambda p, g, state, c: p - math.exp(g), "math module"),
        (lambda p, g, state, c: p - g.norm(), r"\.norm"),
        (lambda p, g, state, c: p if g > 0 else -p, "`if`"),
        (lambda p, g, state, c: p - g**0.3, "no power other than"),
        (lambda p, g, state, c: p % 2, "%"),
    ],
)
def test_an_operation_that_the_kernels_lack_is_named(update, message):
    weight = param([1.0], 1.0)
    with pytest.raises(UnsupportedOperationError, match=message):
        optimizer_class(update)([weight]).step()
    assert weight.item() == 1


def test_an_undeclared_state_and_a_missing_return_are_named():
    with pytest.raises(AttributeError, match=r"state\.m"):
        optimizer_class(lambda p, g, state, c: p - state.m)([param([1.0], 1.0)]).step()
    with pytest.raises(TypeError, match="must return"):
        optimizer_class(lambda p, g, state, c: None)([param([1.0], 1.0)]).step()


def test_check_backends_passes_a_sound_rule_and_catches_a_difference():
    assert optim.check_backends(optim.Lion, lr=0.01)["cpu"] < 1e-5

    def uneven(params, backend):
        return optim.Lion(params, lr=0.01 if backend == "torch" else 0.02, backend=backend)

    with pytest.raises(AssertionError, match="cpu kernel"):
        optim.check_backends(uneven)


def with_direction(direction, states=None, **more):
    class Mine(optim.FusedOptimizer):
        rule = Rule("mine", states or {}, lambda group, step: {"lr": group["lr"]}, direction=direction, **more)
        decay_style = "scaled"

        def __init__(self, params, lr=0.25, weight_decay=0.0, **options):
            super().__init__(params, {"lr": lr, "weight_decay": weight_decay}, **options)

    return Mine


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 2e-8), (torch.float32, 3e-6)])
def test_the_manuals_stable_adamw_follows_the_upstream_trajectory(dtype, tolerance, backend):
    (case,) = (case for case in UPSTREAM["cases"] if case["optimizer"] == "stable_adamw")
    assert_follows(case, lambda params: StableAdamW(params, backend=backend, **case["hparams"]), dtype, tolerance)


def every_reduction(p, g, state, c):
    state.rows = state.rows + norm(g, "row")
    state.columns = 0.5 * state.columns + mean(g * p, "column")
    state.whole = state.whole + total(abs(g))
    nested = norm(g - mean(g)) + mean(state.rows, "matrix") + total(g * g, "matrix")
    return c.lr * (g / state.rows + state.columns + p / nested + g / state.whole)


SMALL = {"rows": State(1.0, "row"), "columns": State(0.5, "column", keepdim=False), "whole": State(2.0, "tensor")}
Reducing = with_direction(every_reduction, SMALL)


def test_every_reduction_gives_float64_arithmetics_result(backend):
    weights = random_params([(5, 3), (2, 3, 4), (7,)], torch.float64)
    expected = [torch.atleast_2d(weight.detach().clone()) for weight in weights]
    states = [(1.0, 0.5, 2.0)] * 3
    optimizer = Reducing(weights, weight_decay=0.1, backend=backend)
    for step in range(3):
        train(optimizer, weights, [step])
        for n, (weight, p, (rows, columns, whole)) in enumerate(zip(weights, expected, states)):
            g = torch.atleast_2d(weight.grad)
            rows = rows + g.norm(dim=-1, keepdim=True)
            columns = 0.5 * columns + (g * p).mean(-2, keepdim=True)
            whole = whole + g.abs().sum()
            nested = (g - g.mean()).norm() + rows.mean(-2, keepdim=True) + (g * g).sum((-2, -1), keepdim=True)
            expected[n] = p * (1 - 0.25 * 0.1) - 0.25 * (g / rows + columns + p / nested + g / whole)
            states[n] = rows, columns, whole
    torch.testing.assert_close([torch.atleast_2d(weight) for weight in weights], expected, rtol=1e-12, atol=1e-12)
    shapes = {name: value.shape for name, value in optimizer.state[weights[1]].items()}
    assert shapes == {"step": (), "rows": (2, 3, 1), "columns": (2, 4), "whole": (1, 1, 1)}


def test_a_matrix_call_gets_its_group_and_keeps_state_of_its_own_shape(backend):
    def whitened(stack, group, gram):
        gram += stack @ stack.mT
        return group["lr"] * torch.linalg.solve(gram + torch.eye(gram.shape[-1]), stack)

    states = {"gram": State(shape=lambda group, shape: (shape[0], shape[0]))}
    make = with_direction(lambda p, g, state, c: on_matrices(whitened, 2 * g, gram=state.gram), states)
    weights = random_params([(3, 4), (3, 4), (6, 5)], torch.float64)
    expected, grams = [weight.detach().clone() for weight in weights], [0, 0, 0]
    optimizer = make(weights, backend=backend)
    for step in range(2):
        for n, weight in enumerate(train(optimizer, weights, [step])):
            grams[n] = grams[n] + 4 * weight.grad @ weight.grad.T
            expected[n] -= 0.25 * (grams[n] + torch.eye(len(weight))).inverse() @ (2 * weight.grad)
    torch.testing.assert_close([weights, [optimizer.state[weight]["gram"] for weight in weights]], [expected, grams])


def normalised_momentum(g, state):
    state.m = 0.5 * state.m + g
    return state.m / norm(state.m)


THE_SAME_RULE = {
    "direction": {"direction": lambda p, g, state, c: c.lr * normalised_momentum(g, state)},
    "update": {"direction": None, "update": lambda p, g, state, c: p - c.lr * normalised_momentum(g, state)},
    "places_decay": {
        "direction": lambda p, g, state, c: c.lr * c.with_decay(normalised_momentum(g, state), 0.1),
        "places_decay": True,
    },
}


@pytest.mark.parametrize("form", THE_SAME_RULE)
def test_the_add_ons_wrap_a_rule_in_any_form(form):
    (weight,) = random_params([(9, 5)], torch.float64)
    p, m = weight.detach().clone(), 0
    average = p.clone()
    make = with_direction(states={"m": 0.0}, **THE_SAME_RULE[form])
    optimizer = make([weight], weight_decay=0.1, cautious=True, cautious_decay=True, ema_decay=0.75)
    for step in range(4):
        train(optimizer, [weight], [step])
        m = 0.5 * m + weight.grad
        agrees = (m * weight.grad > 0).double()
        p = p - 0.25 * (m / m.norm() * agrees / agrees.mean() + 0.1 * p * (m * p >= 0))
        average += 0.25 * (p - average)
    assert 0 < agrees.mean() < 1
    torch.testing.assert_close(weight, p, rtol=1e-12, atol=1e-12)
    with optimizer.averaged():
        torch.testing.assert_close(weight, average, rtol=1e-12, atol=1e-12)


def test_8bit_state_tracks_fp32_and_resumes_exactly():
    def start(state_dtype):
        weights = random_params([(64, 130)])
        return StableAdamW(weights, lr=0.01, state_dtype=state_dtype), weights

    (exact,), (coded, (weight,)) = train(*start("fp32"), 10), start("8bit")
    train(coded, [weight], 10)
    moved = exact - random_params([(64, 130)])[0]
    assert 0 < (weight - exact).norm() < 0.1 * moved.norm()  # one code's rounding is up to 1/8 of its value
    assert sum(value.nbytes for value in dict.values(coded.state[weight])) < 2.15 * weight.numel()

    resumed, (twin,) = start("8bit")
    twin.data.copy_(weight)
    resumed.load_state_dict(through_disk(coded.state_dict()))
    train(coded, [weight], range(10, 13)), train(resumed, [twin], range(10, 13))
    assert_identical(snapshot(resumed), snapshot(coded))


@pytest.mark.parametrize(
    ("direction", "error", "message"),
    [
        (lambda p, g, state, c: g * mean(mean(g, "row"), "column"), UnsupportedOperationError, "per row cannot"),
        (lambda p, g, state, c: g * mean(g, "rows"), ValueError, "'rows'"),
        (lambda p, g, state, c: setattr(state, "rows", g), UnsupportedOperationError, "is per row, but is set per"),
        (lambda p, g, state, c: norm(g), TypeError, "a value per element"),
        (lambda p, g, state, c: c.with_decay(g, 0.1), TypeError, "places_decay=True"),
        (lambda p, g, state, c: on_matrices(lambda stack, group: stack[0], g), ValueError, "tensor of shape"),
    ],
)
def test_a_mistake_in_a_direction_is_named_and_changes_nothing(direction, error, message):
    weights = random_params([(3, 2)])
    set_grads(weights, 0)
    optimizer = with_direction(direction, SMALL)(weights, backend="torch")
    with pytest.raises(error, match=message):
        optimizer.step()
    assert_identical([weights, dict(optimizer.state)], [random_params([(3, 2)]), {}])
