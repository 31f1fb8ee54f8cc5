"""Tensors that ordinary torch code produces, and that a kernel must not take at face value."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from optim_hparams import Clip, optim
from tests.helpers import assert_identical, param, random_params, set_grads, snapshot, train


def either(backend):
    """For tensors that no kernel takes, `auto` stands in for a kernel's name."""
    return "torch" if backend == "torch" else "auto"


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("clip", [None, 1.0, Clip("adaptive")])
def test_a_gradient_without_memory_steps_as_zeros(clip, steps_before, backend):
    runs = []
    for lazy in (True, False):
        (weight,) = random_params([(5000,)])
        optimizer = optim.AdamW([weight], clip=clip, backend=backend)
        train(optimizer, [weight], steps_before)
        weight.grad = torch._efficientzerotensor(5000, device=weight.device) if lazy else torch.zeros(5000)
        optimizer.step()
        runs.append(snapshot(optimizer))
    assert_identical(*runs)


def test_the_gradient_of_a_sign_steps_as_zeros(backend):
    weight = param([1.0, -2.0])
    weight.sgn().sum().backward()
    optim.SGD([weight], lr=1, weight_decay=0.5, backend=backend).step()
    assert weight.tolist() == [0.5, -1.0]


def test_a_gradient_with_the_negative_bit_keeps_its_sign_after_an_ordinary_step(backend):
    weight = param([0.0], 1.0)
    optimizer = optim.SGD([weight], lr=1, backend=backend)
    optimizer.step()
    weight.grad = torch.tensor([2j]).conj().imag
    optimizer.step()
    assert weight.item() == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_two_parameters_on_one_storage_both_step(dtype, backend):
    memory = torch.zeros(3, dtype=dtype)
    first, second = torch.nn.Parameter(memory), torch.nn.Parameter(memory)
    optimizer = optim.SGD([first, second], lr=1, backend=either(backend))
    for grads in ((4, None), (None, 1), (4, 1), (4, 1)):  # they meet only after each has been bound
        first.grad, second.grad = (size and torch.full_like(memory, size) for size in grads)
        optimizer.step()
    assert memory.tolist() == [-15] * 3


def test_two_parameters_may_share_one_gradient_object(backend):
    first, second = param([0.0]), param([0.0])
    optimizer = optim.SGD([first, second], lr=1, clip=100, backend=backend)
    for _ in range(4):
        first.grad, second.grad = torch.autograd.grad((first + second).sum() * 2, [first, second])
        optimizer.step()
    assert (first.item(), second.item()) == (-8, -8)


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("what", ["parameter", "state"])
def test_a_tensor_subclass_steps_through_its_own_operations(what):
    ours, theirs = random_params(), random_params()
    ours = [tensor.detach().as_subclass(Marked) for tensor in ours] if what == "parameter" else ours
    optimizer, reference = optim.AdamW(ours, clip=100), torch.optim.AdamW(theirs)
    train(optimizer, ours, 1)
    for state in optimizer.state.values():
        state["exp_avg"] = state["exp_avg"].as_subclass(Marked)
    train(optimizer, ours, range(1, 3)), train(reference, theirs, 3)
    torch.testing.assert_close([tensor.as_subclass(torch.Tensor) for tensor in ours], theirs)
    assert optimizer.backends == {"torch": 3}


@pytest.mark.parametrize("cls", [optim.AdamW, optim.Adafactor, optim.Muon])
@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")])
def test_tensors_without_values_get_their_state(mode, cls):
    with mode():
        model = torch.nn.Linear(3, 2, bias=False)
        optimizer = cls(model.parameters(), clip=1.0)
        for _ in range(2):
            model(torch.ones(3)).sum().backward()
            optimizer.step()
    count, *moments = optimizer.state[model.weight].values()
    assert count.item() == 2
    assert {(type(moment), moment.device) for moment in moments} == {(type(model.weight.grad), model.weight.device)}


def test_a_sparse_parameter_is_refused_by_name():
    weight = torch.eye(3).to_sparse().requires_grad_()
    weight.grad = torch.eye(3).to_sparse()
    with pytest.raises(ValueError, match=r"'w'.*sparse_coo.*to_dense"):
        optim.SGD([("w", weight)]).step()


def test_all_state_may_be_offloaded_by_freeing_its_storage(backend):
    ours, theirs = random_params(), random_params()
    optimizer = optim.AdamW(zip("abc", ours), backend=backend)
    train(optimizer, ours, 2)
    tensors = [tensor for state in optimizer.state.values() for tensor in state.values()]
    copies = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"'a'.*freed"):
        optimizer.step()
    for tensor, saved in zip(tensors, copies):
        tensor.untyped_storage().resize_(saved.nbytes)
        tensor.copy_(saved)
    assert_identical(train(optimizer, ours, range(2, 4)), train(optim.AdamW(theirs, backend=backend), theirs, 4))


def test_shared_state_stays_shared():
    params = random_params()
    optimizer = optim.AdamW(params)
    train(optimizer, params, 1)
    shared = [tensor.share_memory_() for tensor in optimizer.state[params[0]].values()]
    train(optimizer, params, 2)
    assert all(a is b and a.is_shared() for a, b in zip(shared, optimizer.state[params[0]].values()))
    assert shared[0].item() == 3


@pytest.mark.parametrize("how", ["step", "load", "assignment"])
def test_state_that_is_made_under_inference_mode_steps_outside_it(how, backend):
    ours, theirs = random_params(), random_params()
    optimizer = optim.AdamW(ours, backend=backend)
    set_grads(ours, 0)
    with torch.inference_mode(how == "step"):
        optimizer.step()
    with torch.inference_mode():
        if how == "load":
            optimizer.load_state_dict(optimizer.state_dict())
        for state in optimizer.state.values() if how == "assignment" else ():
            state.update({name: tensor.clone() for name, tensor in state.items()})
    assert_identical(train(optimizer, ours, range(1, 3)), train(optim.AdamW(theirs, backend=backend), theirs, 3))


def test_a_huge_float64_gradient_is_finite(backend):
    params = [param([0.0], size, torch.float64) for size in (3e160, 4e160)] + [param([0.0], 1.0)]
    optimizer = optim.SGD(params, lr=1, clip=1.0, backend=backend)
    optimizer.step()
    assert [params[0].item(), params[1].item(), optimizer.grad_norm.item()] == pytest.approx([-0.6, -0.8, 5e160])
