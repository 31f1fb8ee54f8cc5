"""Users edit parameters and state between steps. The kernels hold addresses, so each edit must be noticed."""

import gc
import importlib.util
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optim_hparams import _torch, optim
from optim_hparams.backends import choice
from tests.helpers import assert_identical, make, noise, param, random_params, set_grads, train


@pytest.fixture(autouse=True, params=["torch's guards", "portable guards"])
def _both_kinds_of_guard(request, monkeypatch):
    if request.param == "portable guards":
        monkeypatch.setattr(_torch, "torch_guards_work", lambda: False)
    else:
        assert _torch.torch_guards_work()


def transposed(tensor):
    order = list(range(tensor.ndim))[::-1]
    return tensor.permute(order).contiguous().permute(order)


def gapped(tensor):
    return tensor.new_zeros((*tensor.shape, 2))[..., 0].copy_(tensor)


def misaligned(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def negative_bit(tensor):
    return torch._neg_view(-tensor)


def made_for_inference(tensor):
    with torch.inference_mode():
        return tensor.clone()


class Marked(torch.Tensor):
    pass


LAYOUTS = [torch.clone, transposed, gapped, misaligned]
# What a gradient or a state may be besides. The last gives zeros that have no memory.
ODDITIES = [
    negative_bit,
    made_for_inference,
    lambda tensor: tensor.as_subclass(Marked),
    lambda tensor: torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype),
]
DTYPES = [torch.float32, torch.float64]


def resize(optimizer, weight, _):
    weight.data = torch.cat([weight.data.flatten(), weight.new_ones(3)])
    optimizer.state.pop(weight, None)


def tie(optimizer, weight, _):
    """Add a parameter on the same memory."""
    optimizer.param_groups[0]["params"].append(weight.detach())


def edit_state(name, change):
    def edit(optimizer, weight, layout):
        if name in optimizer.state.get(weight, {}):
            change(optimizer.state[weight], name, layout)

    return edit


EDITS = [
    lambda optimizer, weight, layout: setattr(weight, "data", layout(weight.data)),
    lambda optimizer, weight, layout: setattr(weight, "data", weight.data.double()),
    lambda optimizer, weight, layout: optimizer.state.pop(weight, None),
    lambda optimizer, weight, layout: optimizer.state.clear(),
    lambda optimizer, weight, layout: optimizer.param_groups[0]["params"].reverse(),
    lambda optimizer, weight, layout: optimizer.param_groups[0].update(amsgrad=True, lr=0.05),
    lambda optimizer, weight, layout: optimizer.load_state_dict(optimizer.state_dict()),
    resize,
    tie,
    lambda optimizer, weight, layout: [
        t.share_memory_()
        for t in optimizer.state.get(weight, {}).values()
        if type(t) is torch.Tensor and not t._is_zerotensor()
    ],
    *(
        edit_state("exp_avg", lambda state, name, _, odd=odd: state.update({name: odd(state[name])}))
        for odd in ODDITIES
    ),
    edit_state("exp_avg", lambda state, name, layout: state.update({name: layout(state[name] / 2)})),
    edit_state("exp_avg_sq", lambda state, name, layout: setattr(state[name], "data", layout(state[name] * 2))),
    edit_state("exp_avg", lambda state, name, layout: state.update({name: state[name].double()})),
    edit_state("step", lambda state, name, layout: state.update({name: 7})),
    edit_state("step", lambda state, name, layout: state.update({name: torch.tensor(4.0)})),
    edit_state("step", lambda state, name, layout: torch.as_tensor(state[name]).add_(3)),
]

tensors = st.tuples(st.lists(st.integers(0, 6), max_size=4), st.sampled_from(LAYOUTS), st.sampled_from(DTYPES))
events = st.tuples(
    st.sampled_from([None, *EDITS]),
    st.integers(0, 3),
    st.sampled_from(LAYOUTS),
    st.sampled_from(["none", "shared", *LAYOUTS, *ODDITIES]),  # the target's gradient
)


def run_script(specs, script, backend, reference):
    """The reference is bound anew at every step and gets plain gradients, so it relies on no check under test."""
    params = [layout(noise(shape, seed, dtype)) for seed, (shape, layout, dtype) in enumerate(specs)]
    optimizer = optim.AdamW(params, lr=0.1, clip=2.0, backend=backend)
    for step, (edit, index, layout, gradient) in enumerate(script):
        target = params[index % len(params)]
        optimizer.zero_grad()
        if edit is not None:
            edit(optimizer, target, layout)
        for seed, weight in enumerate(optimizer.param_groups[0]["params"]):
            weight.grad = layout(noise(weight.shape, 10 * step + seed, weight.dtype))
        if gradient == "shared":
            alike = (p for p in params if (p.shape, p.dtype) == (target.shape, target.dtype))
            target.grad = next(alike).grad
        else:
            target.grad = None if gradient == "none" else gradient(target.grad)
        if reference:
            optimizer._binding = None
            target.grad = (
                None
                if gradient == "none"
                else torch.zeros(target.shape, dtype=target.dtype) + target.grad.as_subclass(torch.Tensor)
            )
        for _ in range(4):  # so that the next edit meets a plan that is in steady use
            optimizer.step()
    return [
        [
            tensor.as_subclass(torch.Tensor) * 1
            for tensor in (weight, *map(torch.as_tensor, optimizer.state.get(weight, {}).values()))
        ]
        for weight in params
    ]


@pytest.mark.parametrize("name", ["torch", "cpu", "triton"])
def test_any_shapes_strides_and_edits_give_the_result_of_a_fresh_start(name, monkeypatch):
    if name != "cpu" and not _torch.torch_guards_work():
        pytest.skip("the guards do not depend on the back end")
    if name == "triton" and (torch.cuda.is_available() or not importlib.util.find_spec("triton")):
        pytest.skip("the edits are written for the CPU, where Triton must be interpreted")
    monkeypatch.setitem(choice._KERNEL_FOR_DEVICE, "cpu", name)  # so that `auto` takes it wherever it can

    @settings(max_examples=settings.default.max_examples // (16 if name == "triton" else 1))
    @given(st.lists(tensors, min_size=1, max_size=4), st.lists(events, min_size=2, max_size=6))
    def check(specs, script):
        runs = run_script(specs, script, "auto", False), run_script(specs, script, "torch", True)
        torch.testing.assert_close(*runs, rtol=1e-5, atol=1e-5, check_stride=False)

    check()


@pytest.mark.parametrize("edited", ["weight", "step", "exp_avg", "exp_avg_sq"])
def test_new_memory_under_the_same_tensor_is_noticed_in_a_steady_run(edited):
    ours, theirs = random_params(), random_params()
    optimizer, reference = optim.AdamW(ours), torch.optim.AdamW(theirs)
    train(optimizer, ours, 5), train(reference, theirs, 7)
    tensor = ours[1] if edited == "weight" else optimizer.state[ours[1]][edited]
    old, tensor.data = tensor.data, tensor.data.clone()
    before = old.clone()
    train(optimizer, ours, range(5, 7))
    torch.testing.assert_close(ours, theirs)
    assert_identical(old, before)


def test_channels_last_with_a_contiguous_gradient_and_loaded_state(backend):
    ours, theirs = noise((4, 3, 5, 2), 0), noise((4, 3, 5, 2), 0)
    reference = torch.optim.AdamW([theirs])
    train(reference, [theirs], 2)
    ours = theirs.clone(memory_format=torch.channels_last)
    optimizer = optim.AdamW([ours], backend=backend)
    optimizer.load_state_dict(reference.state_dict())
    for seed in (5, 6):
        ours.grad = theirs.grad = noise(ours.shape, seed)
        optimizer.step(), reference.step()
    torch.testing.assert_close(ours, theirs)
    assert optimizer.backends == {backend: 1}


def test_a_view_with_gaps_goes_to_torch_and_its_neighbours_are_untouched(kernel):
    memory = torch.ones(8)
    view = memory[::2]
    view.grad = torch.ones(4)
    with pytest.raises(optim.BackendError, match=f"'{kernel}'.*'view'.*gaps"):
        optim.SGD([("view", view)], backend=kernel).step()
    optimizer = optim.SGD([view], lr=1)
    optimizer.step()
    assert (memory.tolist(), optimizer.backends) == ([0, 1] * 4, {"torch": 1})


def test_parameters_that_share_memory_are_both_stepped():
    memory = torch.zeros(100_000)
    params = [memory[:70_000], memory[30_000:], torch.zeros(3)]
    for weight in params:
        weight.grad = torch.ones_like(weight)
    optimizer = optim.SGD(params, lr=1)
    optimizer.step()
    assert (memory[[0, 50_000, -1]].tolist(), optimizer.backends) == ([-1, -2, -1], {"torch": 2, "cpu": 1})


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_converting_the_model_after_the_first_step(dtype, backend):
    model = torch.nn.Linear(3, 2)
    optimizer = optim.AdamW(model.parameters(), backend=backend)
    train(optimizer, model.parameters(), 1)
    moment = optimizer.state[model.weight]["exp_avg"].clone()
    model.to(dtype)
    train(optimizer, model.parameters(), range(1, 2))
    state = optimizer.state[model.weight]
    assert (state["step"], state["exp_avg"].dtype) == (2, torch.promote_types(dtype, torch.float32))
    torch.testing.assert_close(state["exp_avg"].float(), 0.9 * moment + 0.1 * model.weight.grad.float())


def free(tensor, size=0):
    tensor.untyped_storage().resize_(size)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weight, state: state["exp_avg"].resize_(3), "state 'exp_avg' is \\(3,\\)"),
        (lambda weight, state: state.update(exp_avg=0.0), "state 'exp_avg' is a float"),
        (lambda weight, state: setattr(weight, "data", torch.zeros(9000)), "its gradient is \\(5000,\\)"),
        (lambda weight, state: setattr(weight.grad, "data", torch.zeros(2)), "its gradient is \\(2,\\)"),
        (lambda weight, state: setattr(weight, "data", torch.zeros(1).expand(5000)), "expanded"),
        (lambda weight, state: free(weight), "storage of the parameter"),
        (lambda weight, state: free(weight.grad), "storage of its gradient"),
        (lambda weight, state: free(weight.grad, 16), "storage of its gradient"),
        (lambda weight, state: free(state["exp_avg_sq"], 16), "storage of its state"),
        (lambda weight, state: state["step"].fill_(float("nan")), "step count"),
    ],
)
def test_damage_is_refused_before_any_weight_changes(damage, message, backend):
    healthy, weight = params = random_params([(3,), (5000,)])
    optimizer = make("adamw", zip(("healthy", "weight"), params), backend=backend)
    train(optimizer, params, 1)
    before = healthy.detach().clone()
    damage(weight, optimizer.state[weight])
    with pytest.raises(ValueError, match=f"'weight'.*{message}"):
        optimizer.step()
    assert_identical(healthy.data, before)
    assert optimizer.state[healthy]["step"] == 1


def test_swapping_a_step_counts_data_is_noticed():
    weight = param([0.0], 1.0)
    optimizer = optim.Adam([weight])
    optimizer.step()
    optimizer.state[weight]["step"].data = torch.tensor(41.0)
    optimizer.step()
    assert optimizer.state[weight]["step"] == 42


def test_the_optimizer_keeps_no_gradient_or_dropped_state_alive(backend):
    params = random_params()
    optimizer = optim.AdamW(params, clip=1.0, backend=backend)
    set_grads(params, 0)
    optimizer.step()
    references = [weakref.ref(params[0].grad), weakref.ref(optimizer.state[params[0]]["exp_avg"])]
    optimizer.zero_grad()
    optimizer.state.clear()
    gc.collect()
    assert [reference() for reference in references] == [None, None]
