import math

import numpy as np
import pytest
import torch

from optim_hparams import optim
from optim_hparams.rules import Rule, UnsupportedOperationError, maximum, minimum, sign, sqrt, where
from tests.helpers import noise, param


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
        (lambda p, g, state, c: p - g**0.3, "power"),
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
