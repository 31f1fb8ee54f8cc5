"""The optimizers that reduce or work on matrices, against upstream figures and the classes that they stand in for."""

import copy
import json

import pytest
import torch
import torch_optimizer

from optim_hparams import ConfigError, Recipe, optim, registry
from tests.helpers import (
    FIXTURES,
    assert_identical,
    noise,
    on_threads,
    pairwise,
    param,
    random_params,
    snapshot,
    through_disk,
    train,
    with_all_on_the_cpu_kernel,
)

# Each case's `weights` are what its `source` reached in float64, rounded to nine digits.
UPSTREAM = json.loads((FIXTURES / "matrix_trajectories.json").read_text())
CASES = [case for case in UPSTREAM["cases"] if case["optimizer"] in registry]
SHAPES = [(5, 3), (2, 3, 4), (2, 3, 2, 2), (7,), (), (1, 9), (600, 3)]


def assert_follows(case, make, dtype=torch.float64, tolerance=2e-8):
    params = {name: param(UPSTREAM["weights"][name], dtype=dtype) for name in case["weights"]}
    optimizer = make(list(params.values()))
    for factor, grads in zip(UPSTREAM["lr_factors"], UPSTREAM["gradients"]):
        optimizer.param_groups[0]["lr"] = case["hparams"]["lr"] * factor
        for name, weight in params.items():
            weight.grad = torch.tensor(grads[name], dtype=dtype)
        optimizer.step()
    expected = {name: torch.tensor(values, dtype=torch.float64) for name, values in case["weights"].items()}
    torch.testing.assert_close({name: p.double() for name, p in params.items()}, expected, rtol=0, atol=tolerance)
    return optimizer


@pytest.mark.parametrize(
    ("case", "backend", "dtype"),
    with_all_on_the_cpu_kernel(pairwise(CASES, ["torch", "cpu", "triton"], [torch.float64, torch.float32]), at=1),
    ids=lambda own: own["optimizer"] if isinstance(own, dict) else str(own),
    indirect=["backend"],
)
def test_follows_the_upstream_trajectory(case, backend, dtype):
    tolerance = 2e-8 if dtype == torch.float64 else 3e-6
    if case["optimizer"] == "muon" and backend == "triton" and torch.cuda.is_available():
        pytest.skip("on a GPU, the iteration runs in bf16")
    hparams = registry[case["optimizer"]](**case["hparams"])
    optimizer = assert_follows(
        case, lambda params: hparams.initialize_object(params, backend=backend), dtype, tolerance
    )
    assert optimizer.backends == {backend: len(case["weights"])}


def hugging_face_adafactor(params, **arguments):
    optimization = pytest.importorskip("transformers.optimization")
    return optimization.Adafactor(params, relative_step=False, **{"scale_parameter": False, **arguments})


STANDS_IN_FOR = [
    (optim.Lamb, torch_optimizer.Lamb, {"weight_decay": 0.1, "debias": True, "clamp_value": 3}),
    (optim.Lamb, torch_optimizer.Lamb, {"adam": True}),
    (optim.LARS, torch_optimizer.LARS, {"weight_decay": 0.1, "momentum": 0.9, "dampening": 0.2}),
    (optim.LARS, torch_optimizer.LARS, {"momentum": 0.9}),
    (optim.Adafactor, torch.optim.Adafactor, {"weight_decay": 0.1, "maximize": True}),
    (optim.AdafactorHF, hugging_face_adafactor, {"weight_decay": 0.1, "beta1": 0.9, "scale_parameter": True}),
]


@pytest.mark.parametrize(("ours", "theirs", "arguments"), STANDS_IN_FOR)
def test_equals_its_upstream_class_on_any_number_of_dimensions(ours, theirs, arguments, backend):
    mine, others = random_params(SHAPES, torch.float64), random_params(SHAPES, torch.float64)
    optimizer = ours(mine, lr=0.01, backend=backend, **arguments)
    train(optimizer, mine, 3), train(theirs(others, lr=0.01, **arguments), others, 3)
    torch.testing.assert_close(mine, others, rtol=1e-11, atol=1e-12)
    assert not isinstance(theirs, type) or isinstance(optimizer, theirs)


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize(("ours", "theirs", "arguments"), STANDS_IN_FOR)
def test_checkpoints_pass_both_ways(ours, theirs, arguments, ours_first):
    first, second = (ours, theirs) if ours_first else (theirs, ours)
    params = random_params(SHAPES, torch.float64)
    source = first(params, lr=0.01, **arguments)
    train(source, params, 3)
    copies = copy.deepcopy(params)
    target = second(copies, lr=0.01, **arguments)
    target.load_state_dict(through_disk(source.state_dict()))
    # torch-optimizer raises its betas to our fp32 count in fp32.
    torch.testing.assert_close(
        train(target, copies, range(3, 6)), train(source, params, range(3, 6)), rtol=1e-6, atol=1e-6
    )


@pytest.mark.parametrize("shape", [(1030, 300), (3, 4200), (2, 515, 260), (700, 1, 1)])
@pytest.mark.parametrize("backend", ["torch", "cpu", "triton"], indirect=True)
def test_rows_and_columns_add_up_across_tiles_and_pieces(shape, backend):
    if backend == "triton" and not torch.cuda.is_available():
        shape = {(1030, 300): (520, 9), (3, 4200): (3, 600), (2, 515, 260): (2, 5, 260), (700, 1, 1): (9, 1, 1)}[shape]
    ours, theirs = random_params([shape], torch.float64), random_params([shape], torch.float64)
    train(optim.Adafactor(ours, backend=backend), ours, 2), train(torch.optim.Adafactor(theirs), theirs, 2)
    torch.testing.assert_close(ours, theirs, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("key", ["lamb", "lars", "adafactor", "adafactor_hf", "muon"])
def test_the_number_of_threads_changes_no_bit(key, backend, monkeypatch):
    # On some processors, torch's own matrix products round differently with each number of threads.
    monkeypatch.setattr(optim.muon, "orthogonalised", on_threads(1)(optim.muon.orthogonalised))
    runs = []
    for threads in (1, 2, 3):
        with on_threads(threads):
            params = random_params([(96, 64)] * 9 if key == "muon" else [(1100, 300), (70_000, 2), (70_000,)])
            hparams = registry[key](weight_decay=0.1, cautious=key != "adafactor_hf")
            optimizer = hparams.initialize_object(params, backend=backend)
            train(optimizer, params, 2)
            runs.append(snapshot(optimizer))
    assert_identical(runs[1:], runs[:1] * 2)


@pytest.mark.parametrize("key", ["lamb", "lars", "adafactor", "adafactor_hf", "muon"])
def test_zero_weights_zero_gradients_and_empty_tensors_stay_finite(key, backend):
    params = [torch.zeros(3, 4), torch.ones(3, 4), torch.zeros(0, 4)]
    params[0].grad, params[1].grad, params[2].grad = torch.ones(3, 4), torch.zeros(3, 4), torch.zeros(0, 4)
    registry[key](weight_decay=0.1).initialize_object(params, backend=backend).step()
    assert all(tensor.isfinite().all() for tensor in params)
    assert params[0].max() < 0


def test_a_channels_last_convolution_is_factored_by_its_logical_rows():
    theirs = random_params([(4, 3, 5, 2)])
    ours = [theirs[0].detach().clone(memory_format=torch.channels_last)]
    train(optim.Adafactor(ours), ours, 3), train(torch.optim.Adafactor(theirs), theirs, 3)
    torch.testing.assert_close(ours, theirs)


def test_lamb_adapts_only_where_there_is_decay_if_asked_and_takes_an_infinite_clamp():
    recipe = Recipe.load({"optimizer": {"lamb": {"debias": True, "always_adapt": False, "clamp_value": ".inf"}}})
    assert Recipe.load(recipe.to_dict()) == recipe
    ours, theirs = random_params(dtype=torch.float64), random_params(dtype=torch.float64)
    train(recipe.optimizer.initialize_object(ours), ours, 3), train(torch.optim.Adam(theirs, eps=1e-6), theirs, 3)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)


def textbook(x, polynomials=((3.4445, -4.775, 2.0315),) * 5, divisor=None):
    """One matrix's update before lr, in float64."""
    scale, is_tall = max(1, x.shape[0] / x.shape[1]) ** 0.5, x.shape[0] > x.shape[1]
    x = (x.T if is_tall else x).double() / (divisor or x.norm())
    for a, b, c in polynomials:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return (x.T if is_tall else x) * scale


def muon_update(grad, dtype=torch.float64, **arguments):
    weight = torch.zeros_like(grad, dtype=dtype)
    weight.grad = grad.to(dtype)
    optim.Muon([weight], lr=1, momentum=0, **arguments).step()
    return -weight.double()


@pytest.mark.parametrize("shape", [(64, 64), (64, 80), (64, 256), (300, 40)])
@pytest.mark.parametrize(("ns_dtype", "tolerance"), [("auto", 5e-5), ("bf16", 5e-2)])
def test_muons_iteration_is_close_to_float64(shape, ns_dtype, tolerance):
    grad = noise(shape, 0, torch.float64)
    error = muon_update(grad, torch.float32, ns_dtype=ns_dtype) - textbook(grad)
    assert error.norm() / textbook(grad).norm() < tolerance


def test_muon_flattens_convolutions_stacks_experts_and_splits_fused_weights():
    grad = noise((4, 6, 3, 2), 0, torch.float64)
    torch.testing.assert_close(muon_update(grad), textbook(grad.flatten(1)).view_as(grad))
    experts, fused = grad[..., 0].clone(), grad.view(12, 12)[:, :5].clone()
    torch.testing.assert_close(muon_update(experts, matrices="stack"), torch.stack(list(map(textbook, experts))))
    expected = torch.cat(list(map(textbook, fused.split([8, 2, 2]))))
    torch.testing.assert_close(muon_update(fused, split=[8, 2, 2]), expected)
    expected = torch.cat(list(map(textbook, fused.T.split([8, 2, 2], 1))), 1)
    torch.testing.assert_close(muon_update(fused.T.contiguous(), split=[8, 2, 2]), expected)


def test_polar_express_takes_all_singular_values_close_to_one():
    grad = noise((32, 96), 0, torch.float64) * torch.logspace(-1, 0, 32)[:, None]
    update = muon_update(grad, iteration="polar_express")
    torch.testing.assert_close(update, textbook(grad, optim.muon.POLAR_EXPRESS, 1.02 * grad.norm() + 1e-6))
    assert (torch.linalg.svdvals(update) - 1).abs().max() < 0.16


@pytest.mark.parametrize("split", [None, [3, 5]])
def test_normuon_evens_out_the_rows_and_keeps_the_norm(split, backend):
    weight, expected = torch.zeros(6, 8, dtype=torch.float64), torch.zeros(6, 8, dtype=torch.float64)
    optimizer = optim.Muon([weight], 1, 0, 0, row_beta=0.9, split=split, ns_dtype="fp32", backend=backend)
    averages = torch.zeros(2, 6, 1, dtype=torch.float64)
    for step in range(3):
        weight.grad = noise((6, 8), step, torch.float64)
        optimizer.step()
        for part, target, average in zip(weight.grad.split(split or 8, 1), expected.split(split or 8, 1), averages):
            update = textbook(part)
            average.lerp_(update.square().mean(1, keepdim=True), 0.1)
            evened = update / (average.sqrt() + 1e-10)
            target -= evened * update.norm() / evened.norm()
    torch.testing.assert_close(weight, expected, rtol=0, atol=1e-4)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="no Muon")
@pytest.mark.parametrize("ours_first", [True, False])
def test_muon_in_bf16_follows_torchs_and_shares_its_checkpoints(ours_first):
    makers = [lambda params: optim.Muon(params, lr=0.02), lambda params: torch.optim.Muon(params, lr=0.02)]
    first, second = makers if ours_first else makers[::-1]
    params = random_params([(16, 24), (24, 16)])
    source = first(params)
    train(source, params, 3)
    copies = copy.deepcopy(params)
    target = second(copies)
    target.load_state_dict(through_disk(source.state_dict()))
    assert isinstance(source, torch.optim.Muon) and isinstance(target, torch.optim.Muon)
    # Each step moves a weight by about 0.004, and torch's iteration has bf16's error.
    torch.testing.assert_close(
        train(target, copies, range(3, 6)), train(source, params, range(3, 6)), rtol=0, atol=1e-3
    )


def test_autocast_does_not_reach_muons_iteration():
    runs = [random_params([(16, 16), (16, 64)]) for _ in range(2)]
    for params, is_cast in zip(runs, (False, True)):
        with torch.autocast("cpu", enabled=is_cast):
            train(optim.Muon(params), params, 2)
    assert_identical(*runs)


def test_muon_keeps_small_updates_to_bf16_weights():
    weight, exact = torch.ones(32, 32, dtype=torch.bfloat16), torch.ones(32, 32)
    weight.grad = noise((32, 32), 0, torch.bfloat16)
    exact.grad = weight.grad.float()
    optimizers = optim.Muon([weight], weight_decay=0, rounding="kahan"), optim.Muon([exact], weight_decay=0)
    for _ in range(100):
        optimizers[0].step(), optimizers[1].step()
    assert (exact - 1).abs().max() > 0.03
    torch.testing.assert_close(weight.float(), exact, rtol=0, atol=2**-8)


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((5,), {}, "'w'.*only matrices.*hidden_matrix"),
        ((2, 3, 4), {}, "stack if that is 2 matrices"),
        ((6, 4), {"split": [2, 3]}, "adds up to 5"),
        ((6, 4), {"split": [0, 6]}, "split"),
        ((6, 4), {"iteration": "polar"}, "polar_express"),
        ((6, 4), {"iteration": "polar_express", "ns_steps": 6}, "ns_steps"),
        ((6, 4), {"iteration": "polar_express", "ns_coefficients": (1, 2, 3)}, "would be ignored"),
    ],
)
def test_what_muon_cannot_take_is_refused(shape, arguments, message):
    with pytest.raises(ConfigError, match=message):
        optim.Muon([("w", torch.zeros(shape))], **arguments)


@pytest.mark.parametrize(
    "edit", [{"iteration": "polar"}, {"ns_dtype": "float32"}, {"ns_steps": 2.5}, {"split": [1, 1]}]
)
def test_a_bad_edit_of_muons_settings_stops_the_step_before_it_begins(edit):
    params = [torch.ones(3, 4)]
    optimizer = optim.Muon(params)
    train(optimizer, params, 1)
    before = snapshot(optimizer)
    optimizer.param_groups[0].update(edit)
    with pytest.raises(ValueError, match=next(iter(edit))):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_adafactor_hf_takes_the_usual_call_for_t5_and_refuses_a_relative_step():
    assert optim.AdafactorHF(random_params(), relative_step=False, warmup_init=False).defaults["lr"] == 1e-3
    with pytest.raises(ConfigError, match="relative_step: not supported"):
        optim.AdafactorHF(random_params(), relative_step=True)
    with pytest.raises(ConfigError, match="AdamW always has True"):
        optim.AdamW(random_params(), decoupled_weight_decay=False)


@pytest.mark.parametrize("more", [{}, {"row_beta": 0.9}])
def test_spectral_unclamped_scales_the_lr_below_1_too(more):
    moves = []
    for scaling in ("original", "spectral_unclamped"):
        weight = torch.zeros(4, 16)
        moves += train(optim.Muon([weight], adjust_lr_fn=scaling, **more), [weight], 1)
    torch.testing.assert_close(moves[1], moves[0] * (4 / 16) ** 0.5)
