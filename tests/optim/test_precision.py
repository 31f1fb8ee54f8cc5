import pytest
import torch

from optim_hparams import optim
from tests.helpers import assert_identical, noise, param, random_params, train

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("size", [7, 64, 65])
def test_every_16_bit_element_is_updated(dtype, size, backend):
    weight = param([1.0] * size, 1.0, dtype)
    optim.SGD([weight], lr=0.5, backend=backend).step()
    assert weight.tolist() == [0.5] * size


@pytest.mark.parametrize("dtype", HALVES)
def test_nearest_rounds_every_16_bit_number_as_torch_does(dtype, backend):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    weight, grad = every.clone(), every.roll(-900)
    weight.grad = grad
    optim.SGD([weight], lr=0.5, backend=backend, rounding="nearest").step()
    assert_identical(weight, (every.float() - 0.5 * grad.float()).to(dtype))


@pytest.mark.parametrize("state_dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(("rounding", "expected"), [("nearest", 1.0), ("kahan", 0.9), ("stochastic", 0.9)])
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_small_updates_to_bf16_weights_add_up(rounding, expected, state_dtype, backend):
    weight = param([1.0] * 512, 1.0, torch.bfloat16)
    optimizer = optim.AdamW(
        [weight], lr=1e-4, weight_decay=0, rounding=rounding, state_dtype=state_dtype, backend=backend
    )
    for _ in range(1000):
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(expected, abs=3e-3)


def test_bf16_state_does_not_stall():
    weight = param([0.0] * 4096, 1.0)
    optimizer = optim.Adam([weight], state_dtype=torch.bfloat16)
    for _ in range(1500):
        optimizer.step()
    average = optimizer.state[weight]["exp_avg_sq"]
    assert average.dtype == torch.bfloat16
    assert average.float().mean().item() == pytest.approx(1 - 0.999**1500, rel=5e-3)  # rounded to nearest: 0.25


def test_fp16_adam_neither_divides_by_zero_nor_forgets_small_gradients(backend):
    half, full = param([0.0, 0.0], dtype=torch.float16), param([0.0, 0.0])
    optimizers = optim.Adam([half], backend=backend), torch.optim.Adam([full])
    for size in (1e-3, 0.0):
        for weight, optimizer in zip((half, full), optimizers):
            weight.grad = torch.tensor([size, 0.0], dtype=weight.dtype)
            optimizer.step()
    torch.testing.assert_close(half.float(), full.data, rtol=2e-3, atol=0)


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (torch.bfloat16, 1.5, 2**-7),
        (torch.bfloat16, -1.5, 2**-7),
        (torch.float16, 1.5, 2**-10),
        (torch.float16, -(2**-20), 2**-24),
    ],
)
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype, start, spacing, backend):
    count = 40_000
    weight = param([start] * count, -1.0, dtype)
    optim.SGD([weight], lr=0.3 * spacing, rounding="stochastic", backend=backend).step()
    moved = (weight.double() - start) / spacing
    assert set(moved.tolist()) == {0.0, 1.0}
    assert moved.mean().item() == pytest.approx(0.3, abs=4 * (0.21 / count) ** 0.5)
    assert abs(torch.corrcoef(torch.stack([moved[1:], moved[:-1]]))[0, 1]) < 0.02


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rounding", ["stochastic", "kahan"])
def test_rounding_keeps_nan_and_infinities(dtype, rounding, backend):
    weight = param([float("nan"), float("inf"), float("-inf"), 0.0], 0.0, dtype)
    expected = weight.detach().clone()
    optimizer = optim.SGD([weight], rounding=rounding, backend=backend)
    optimizer.step(), optimizer.step()
    assert_identical(weight.data, expected)


def test_all_back_ends_draw_the_same_bits_whatever_torchs_seed(kernel):
    results = []
    for seed, backend in enumerate((kernel, "torch")):
        torch.manual_seed(seed)
        weight = noise((8, 9, 8, 8), 0, torch.bfloat16).contiguous(memory_format=torch.channels_last)
        # Powers of two keep the arithmetic exact, so only the rounding could differ.
        train(optim.SGD([weight], lr=2**-9, rounding="stochastic", backend=backend), [weight], 3)
        results.append(weight)
    assert_identical(*results)


def test_tensors_steps_and_seeds_draw_different_bits():
    params = [param([1.5] * 256, 1.0, torch.bfloat16) for _ in range(2)]
    optimizer = optim.SGD(params, lr=2**-8, rounding="stochastic")
    seen = set()
    for seed, step in ((0, 0), (0, 1), (1, 0)):
        optimizer.param_groups[0]["rounding_seed"] = seed
        for weight in params:
            weight.data.fill_(1.5)
            optimizer.state[weight]["step"] = torch.tensor(float(step))
        optimizer.step()
        seen |= {tuple(weight.tolist()) for weight in params}
    assert len(seen) == 6


def test_rounding_without_a_16_bit_weight_draws_a_warning():
    params = random_params()
    with pytest.warns(UserWarning, match="no effect"):
        train(optim.SGD(params, rounding="kahan"), params, 1)
