import pytest
import torch

from optim_hparams import Clip, ConfigError, optim, registry
from tests.helpers import assert_identical, make, noise, param, random_params, set_grads, snapshot, train

SHAPES = ((5, 3), (2, 3, 2, 2), (7,), (), (0,))


def clip_by_hand(kind, threshold, params):
    if kind == "norm":
        torch.nn.utils.clip_grad_norm_(params, threshold)
    for tensor in params:
        if kind == "per_param":
            torch.nn.utils.clip_grad_norm_([tensor], threshold)
        elif kind == "value":
            torch.nn.utils.clip_grad_value_([tensor], threshold)
        elif kind == "adaptive":
            for weights, grads in zip(tensor.data, tensor.grad) if tensor.ndim > 1 else [(tensor.data, tensor.grad)]:
                grads *= min(1, threshold * max(weights.norm(), 1e-3) / max(grads.norm(), 1e-6))


def assert_clips_as_by_hand(kind, make_ours, make_theirs):
    ours, theirs = (random_params(SHAPES, torch.float64) for _ in range(2))
    optimizer, reference = make_ours(ours, Clip(kind, 0.7, exclude=ours[2:3])), make_theirs(theirs)
    for step in range(3):
        set_grads(ours, step), set_grads(theirs, step)
        untouched = [tensor.grad.clone() for tensor in ours]
        optimizer.step()
        clip_by_hand(kind, 0.7, theirs[:2] + theirs[3:])
        reference.step()
        assert_identical([tensor.grad for tensor in ours], untouched)
        counted = torch.cat([grad.flatten() for grad in untouched[:2] + untouched[3:]])
        torch.testing.assert_close(optimizer.grad_norm.cpu(), counted.norm().cpu())
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("kind", ["norm", "per_param", "value", "adaptive"])
def test_each_kind_equals_clipping_by_hand(kind, backend):
    arguments = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    assert_clips_as_by_hand(
        kind,
        lambda params, clip: optim.SGD(params, clip=clip, backend=backend, **arguments),
        lambda params: torch.optim.SGD(params, **arguments),
    )


@pytest.mark.parametrize("kind", ["norm", "per_param", "value", "adaptive"])
def test_another_librarys_optimizer_is_clipped_too(kind):
    assert_clips_as_by_hand(
        kind, lambda params, clip: registry["adagrad"]().initialize_object(params, clip=clip), torch.optim.Adagrad
    )


@pytest.mark.parametrize("way", ["plain", "closure", "scaled", "unscaled first"])
def test_the_norm_spans_groups(way, backend):
    first, second = param([0.0]), param([0.0])
    optimizer = optim.SGD([{"params": [first]}, {"params": [second]}], lr=1, clip=1, backend=backend)
    scaler = torch.amp.GradScaler(first.device.type, init_scale=1024, enabled="scaled" in way)

    def backward():
        scaler.scale((3 * first + 4 * second).sum()).backward()

    if way == "closure":
        optimizer.step(backward)
    else:
        backward()
        if way == "unscaled first":
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
    assert [first.item(), second.item(), optimizer.grad_norm.item()] == pytest.approx([-0.6, -0.8, 5])


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("options", [{"clip": 1.0}, {"nonfinite": "skip"}, {"nonfinite": "raise"}])
def test_one_bad_gradient_changes_nothing(options, steps_before, bad, backend):
    params = random_params()
    optimizer = make("adamw", zip("abc", params), backend=backend, **options)
    train(optimizer, params, steps_before)
    before = snapshot(optimizer)
    set_grads(params, 9)
    params[1].grad[3] = bad
    raises = options.get("nonfinite") == "raise"
    with pytest.raises(optim.NonFiniteGradientError, match="'b'") if raises else pytest.warns(match="'b'"):
        optimizer.step()
        assert optimizer.skipped_steps == 1
    assert_identical(snapshot(optimizer), before)


def test_another_librarys_optimizer_skips_too():
    params = random_params()
    optimizer = registry["yogi"]().initialize_object(params, clip=1.0)
    train(optimizer, params, 1)
    before = snapshot(optimizer)
    params[0].grad[0] = float("nan")
    with pytest.warns(match="parameter 0 of group 0"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("options", [{}, {"clip": 0}, {"clip": 1.0, "nonfinite": "propagate"}])
def test_propagate_does_as_torch(options, backend):
    weight = param([1.0, 1.0], [float("nan"), 1.0])
    optim.SGD([weight], lr=1, backend=backend, **options).step()
    assert weight.isnan().tolist() == [True, bool(options.get("clip"))]


@pytest.mark.parametrize(("dtype", "size", "tolerance"), [(torch.float32, 1e20, 1e-6), (torch.float16, 40000, 1e-3)])
def test_huge_finite_gradients_are_clipped_and_not_skipped(dtype, size, tolerance, backend):
    weight = param([0.0] * 4, size, dtype)
    optimizer = optim.SGD([weight], lr=1, clip=1.0, backend=backend)
    optimizer.step()
    assert weight.float().norm().item() == pytest.approx(1, abs=tolerance)
    assert optimizer.grad_norm.item() == pytest.approx(2 * size)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_norm_of_a_large_tensor_is_exact(dtype, backend):
    weight = torch.zeros(50257, 768, dtype=dtype)
    weight.grad = noise(weight.shape, 0, dtype)
    optimizer = optim.SGD([weight], clip=1.0, backend=backend)
    optimizer.step()
    assert optimizer.grad_norm.dtype == torch.float32
    assert optimizer.grad_norm.item() == pytest.approx(weight.grad.double().norm().item(), rel=1e-6)


def test_the_norm_spans_dtypes_and_back_ends(backend):
    strided = torch.zeros(4)[::2]
    strided.grad = torch.tensor([4.0, 0.0])
    params = [param([0.0], 3.0, torch.bfloat16), param([0.0], 12.0, torch.float64), strided]
    optimizer = optim.SGD(
        params if backend != "triton" else params[:2], lr=1, clip=1.0, backend="auto" if backend == "cpu" else backend
    )
    optimizer.step()
    norm = 13 if backend != "triton" else 153**0.5
    assert (optimizer.grad_norm.item(), params[1].item()) == pytest.approx((norm, -12 / norm))


def test_the_threshold_can_be_reassigned_and_globs_exclude_by_name():
    body, head = param([0.0], 4.0), param([0.0], 4.0)
    optimizer = optim.SGD([("body", body), ("head.weight", head)], lr=1, clip=Clip("value", 1, "head.*"))
    optimizer.step()
    optimizer.clip = None
    optimizer.step()
    assert (body.item(), head.item(), optimizer.grad_norm) == (-5, -8, None)


@pytest.mark.parametrize(
    ("clip", "message"),
    [
        (lambda: -1, "at least 0"),
        (lambda: True, "number"),
        (lambda: Clip("nrom"), "did you mean 'norm'"),
        (lambda: Clip(exclude=["hed"]), "nearest is 'head'"),
        (lambda: Clip(exclude=[torch.zeros(1)]), "not a parameter"),
    ],
)
def test_bad_clipping_is_refused(clip, message):
    with pytest.raises(ConfigError, match=message):
        optim.SGD([("head", param([0.0]))], clip=clip())


def test_a_switch_of_the_kind_of_clipping_takes_effect_in_a_steady_run(backend):
    params = [param([0.0], 3.0), param([0.0], 3.0)]
    optimizer = optim.SGD(params, lr=1, backend=backend)
    for kind, size in ("norm", 0.5**0.5), ("per_param", 1), ("norm", 0.5**0.5), ("value", 1), ("norm", 0.5**0.5):
        optimizer.clip = Clip(kind, 1.0)
        for _ in range(3):
            before = params[0].item()
            optimizer.step()
            assert before - params[0].item() == pytest.approx(size, rel=1e-5)
