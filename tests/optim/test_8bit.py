import io
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optim_hparams import ConfigError, optim
from optim_hparams.backends.batch import as_one_row
from optim_hparams.backends.choice import choose_backend
from optim_hparams.compiler import storage
from optim_hparams.compiler.program import columns_used
from optim_hparams.compiler.stages import conversion
from optim_hparams.params.state import as_floats
from optim_hparams.rules import Rule
from tests.helpers import (
    FUSED,
    assert_identical,
    make,
    noise,
    random_params,
    skip_if_the_interpreter_mistakes_nan,
    through_disk,
    train,
)

SIZE = 4096


def update_sizes(sizes_at, steps, **arguments):
    """The mean size of each element's update over the last 20 steps: with 8-bit state, and with torch's AdamW."""
    weights = torch.zeros(SIZE), torch.zeros(SIZE)
    arguments = {"lr": 1.0, "weight_decay": 0, **arguments}
    optimizers = optim.AdamW(weights[:1], state_dtype="8bit", **arguments), torch.optim.AdamW(weights[1:], **arguments)
    moved = torch.zeros(2, SIZE)
    for step in range(steps):
        grad = (torch.randn(SIZE) + 0.3) * sizes_at(step)
        for weight, optimizer, total in zip(weights, optimizers, moved):
            weight.zero_().grad = grad
            optimizer.step()
            total += weight.abs() * (step >= steps - 20)
    return moved


EVERY, OTHER = torch.ones(SIZE, dtype=torch.bool), torch.arange(SIZE) % 2 == 0
SPREAD = torch.logspace(-4, 0, 64).repeat(SIZE // 64)


@pytest.mark.parametrize(
    ("sizes_at", "steps", "watched", "arguments"),
    [
        pytest.param(lambda step: 1, 3000, EVERY, {}, id="steady"),
        pytest.param(lambda step: SPREAD, 1500, SPREAD < 1e-3, {}, id="smallest quarter of a wide block"),
        pytest.param(lambda step: 1 - 0.9 * OTHER * (step >= 500), 4000, OTHER, {}, id="tenfold fall"),
        pytest.param(lambda step: 1e-12, 1000, EVERY, {"eps": 1e-20}, id="tiny"),
        pytest.param(lambda step: 1, 2000, EVERY, {"amsgrad": True}, id="amsgrad"),
        pytest.param(lambda step: 1e12, 1000, EVERY, {}, id="huge"),
    ],
)
def test_updates_have_the_size_of_fp32s(sizes_at, steps, watched, arguments):
    ours, theirs = update_sizes(sizes_at, steps, **arguments)[:, watched].mean(1)
    assert 0.85 < ours / theirs < 1.15


def test_elements_whose_gradient_stops_come_to_rest():
    ours, _ = update_sizes(lambda step: 1 - 1.0 * OTHER * (step >= 100), 400)
    assert ours[OTHER].mean() / ours[~OTHER].mean() < 0.002


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), 1e30])
def test_a_non_finite_element_stays_so_and_leaves_its_neighbours_alone(bad, backend):
    runs = []
    for value in (bad, 0.0):
        weight = torch.zeros(SIZE)
        optimizer = optim.Adam([weight], state_dtype="8bit", backend=backend)
        for step in range(3):
            weight.grad = noise((SIZE,), step)
            weight.grad[70] = value if step == 1 else 0.0
            optimizer.step()
        runs.append(as_floats("exp_avg_sq", optimizer.state[weight]))
    assert not runs[0][70].isfinite()
    assert runs[0][70].isnan() == (bad != bad)
    runs[0][70] = 0
    assert_identical(*runs)


class Keeper(optim.FusedOptimizer):
    """Its state is the last gradient, and it moves the weight by the one before."""

    @staticmethod
    def direction(param, grad, state, c):
        before, state.kept = state.kept, grad
        return before

    rule = Rule("keeper", {"kept": 0.375}, lambda group, step: {}, direction=direction)

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 1.0}, state_dtype="8bit", **options)


def kept(values, **options):
    weight = torch.zeros_like(values)
    weight.grad = values
    optimizer = Keeper([weight], **options)
    optimizer.step()
    assert weight.unique().tolist() == [-0.375]
    weight.zero_()
    optimizer.step()
    return -weight


@given(st.integers(-100, 100), st.integers(0, 40), st.booleans(), st.integers(0, 200), st.integers(0, 99))
def test_a_value_is_stored_as_a_close_neighbour_that_is_exact_in_bf16(top, binades, is_signed, extra, seed):
    generator = torch.Generator().manual_seed(seed)
    values = 2 ** (top - binades * torch.rand(SIZE + extra, generator=generator))
    values *= torch.randn(SIZE + extra, generator=generator).sign() if is_signed else 1
    stored = kept(values)
    # A step of the code is an eighth of the value's power of two, down to a floor that follows the block's peak.
    floor = max(2.0 ** (top - (15 if is_signed else 31)), 2.0**-128)
    assert ((stored - values).abs() <= (values.abs() / 8).clamp(min=floor)).all()
    assert_identical(stored.bfloat16().float(), stored)
    assert_identical(kept(stored), stored)
    assert is_signed or (stored[values > 0] > 0).all()


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.permute(2, 0, 1)])
def test_all_back_ends_store_the_same_codes_in_any_dense_layout(layout, kernel):
    values = layout(noise((7, 67, 19), 0) * noise((7, 67, 19), 1).exp())
    assert_identical(kept(values, backend=kernel), kept(values, backend="torch"))


def test_rounding_is_unbiased():
    values = torch.tensor([1.0, 0.3, -0.011, 2.0**-17]).repeat(20_000)
    torch.testing.assert_close(kept(values).view(-1, 4).mean(0), values[:4], rtol=0.05, atol=0)


def test_rounding_errors_are_not_shared_between_states_steps_or_a_whole_block():
    weight = torch.zeros(SIZE)
    weight.grad = torch.full_like(weight, 1.03)  # between two codes, as its square is
    optimizer = optim.Adam([weight], betas=(0.0, 0.0), state_dtype="8bit")
    stored = []
    for _ in range(300):
        optimizer.step()
        stored.append(torch.stack([as_floats(name, optimizer.state[weight]) for name in ("exp_avg", "exp_avg_sq")]))
    first, second = torch.stack(stored, 1)
    assert first.mean(0).sub(1.03).abs().max() < 0.02  # every element is unbiased on its own
    for pair in ((first, second), (first[1:], first[:-1])):
        assert torch.stack([side.flatten() for side in pair]).corrcoef()[0, 1].abs() < 0.1
    assert first.view(-1, 64).mean(1).sub(1.03).abs().max() < 0.02  # a block does not round one way together


@pytest.mark.parametrize(("key", "name"), list(zip(FUSED, itertools.cycle(["torch", "cpu", "torch"]))))
def test_every_optimizer_stays_close_to_its_fp32_self(key, name):
    ours, exact = random_params([(70, 61)]), random_params([(70, 61)])
    arguments = {"beta1": 0.9} if key == "adafactor_hf" else {}
    optimizer = make(key, ours, state_dtype="8bit", backend=name, **arguments)
    train(optimizer, ours, 10), train(make(key, exact, backend="torch", **arguments), exact, 10)
    assert (ours[0] - exact[0]).norm() < (0.35 if "lion" in key else 0.12) * (
        random_params([(70, 61)])[0] - exact[0]
    ).norm()


@pytest.mark.parametrize("key", FUSED)
def test_every_optimizer_finds_its_blocks_in_a_permuted_weight(key):
    def moved(layout, state_dtype):
        weight = noise((32, 32, 3, 3), 0).contiguous(memory_format=layout)
        optimizer = make(key, [weight], state_dtype=state_dtype, backend="torch")
        for step in range(1, 6):
            weight.grad = noise(weight.shape, step) * torch.logspace(0, 1, 9).view(3, 3)
            optimizer.step()
        return weight - noise(weight.shape, 0)

    exact = moved(torch.contiguous_format, "fp32")
    usual, permuted = (moved(own, "8bit").dist(exact) for own in (torch.contiguous_format, torch.channels_last))
    assert permuted <= 1.5 * usual + 1e-4 * exact.norm()


def test_a_rule_with_rows_and_columns_takes_8_bit_compensation(kernel):
    runs = [random_params([(100, 100)], torch.bfloat16) for _ in range(2)]
    for params, backend in zip(runs, (kernel, "torch")):
        train(optim.Adafactor(params, rounding="kahan", state_dtype="8bit", backend=backend), params, 2)
    torch.testing.assert_close(*runs, atol=1e-4, rtol=2**-7)


def test_nan_has_one_code_whatever_its_sign_bit():
    """Processors differ in that bit, and the check before a kernel's first use compares codes."""
    weight = torch.zeros(SIZE)
    weight.grad = torch.tensor([float("nan"), -float("nan"), -1, 1]).repeat(SIZE // 4)
    optimizer = Keeper([weight])
    optimizer.step()
    assert weight.grad[:2].signbit().tolist() == [False, True]
    assert optimizer.state[weight]["kept_codes"][:2].unique().tolist() == [0x79]


def test_kahan_compensation_takes_8_bits_and_still_adds_up():
    weight = torch.ones(SIZE, dtype=torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    optimizer = optim.AdamW([weight], lr=1e-4, weight_decay=0, rounding="kahan", state_dtype="8bit")
    for _ in range(1000):
        optimizer.step()
    assert optimizer.state[weight]["compensation_codes"].dtype == torch.uint8
    assert weight.float().mean().item() == pytest.approx(0.9, abs=3e-3)


def test_adam_takes_little_over_two_bytes_in_memory_and_on_disk():
    params = random_params([(512, 768), (768,)])
    optimizer = optim.AdamW(params, state_dtype="8bit")
    train(optimizer, params, 1)
    torch.save(optimizer.state_dict(), stream := io.BytesIO())
    in_memory = sum(tensor.nbytes for state in optimizer.state.values() for tensor in dict.values(state))
    assert in_memory <= stream.tell() <= 2.15 * sum(tensor.numel() for tensor in params)


@pytest.mark.parametrize(("saved", "loaded"), list(itertools.permutations(["torch", "fp32", "bf16", "8bit"], 2)))
def test_a_checkpoint_of_any_storage_loads_into_any_other(saved, loaded):
    def build(kind, layout):
        params = [noise((8, 9, 8, 9), 0).contiguous(memory_format=layout)]
        return params[0], torch.optim.AdamW(params) if kind == "torch" else optim.AdamW(params, state_dtype=kind)

    weight, source = build(saved, torch.channels_last)
    train(source, [weight], 3)
    other, target = build(loaded, torch.contiguous_format)
    if (saved, loaded) == ("8bit", "torch"):  # it must not take the codes for moments
        target.load_state_dict(source.state_dict())
        with pytest.raises(KeyError, match="exp_avg"):
            train(target, [other], 1)
        return
    target.load_state_dict(through_disk(source.state_dict()))
    for name in ("exp_avg", "exp_avg_sq"):
        found, right = (as_floats(name, own.state[p]).float() for own, p in ((target, other), (source, weight)))
        rtol = {"8bit": 2**-4, "bf16": 2**-8}.get(loaded, 0) * (saved != "8bit")
        torch.testing.assert_close(found, right, rtol=rtol, atol=2e-5 * (loaded == "8bit"))


def test_8_bit_state_follows_a_change_of_layout():
    weight = noise((8, 9, 8, 9), 0)
    optimizer = optim.SGD([weight], momentum=0.5, state_dtype="8bit")
    train(optimizer, [weight], 1)
    before = optimizer.state[weight]["momentum_buffer"].clone()
    weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    weight.grad = torch.zeros_like(weight)
    optimizer.step()
    torch.testing.assert_close(as_floats("momentum_buffer", optimizer.state[weight]), before / 2, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.pop("exp_avg_scales"),
        lambda state: state.update(exp_avg_scales=torch.ones(3, dtype=torch.int16)),
    ],
)
def test_damaged_8_bit_state_is_refused(damage):
    params = random_params([(SIZE,)])
    optimizer = optim.AdamW(params, state_dtype="8bit")
    train(optimizer, params, 1)
    damage(optimizer.state[params[0]])
    for action in (optimizer.step, lambda: optimizer.load_state_dict(optimizer.state_dict())):
        with pytest.raises(ValueError, match="8-bit state 'exp_avg' is damaged"):
            action()


@pytest.mark.parametrize(("key", "switch"), [("rmsprop", "centered"), ("rmsprop_tf", "centered")])
def test_what_cannot_be_trusted_in_8_bits_is_refused_with_the_reason(key, switch):
    with pytest.raises(ConfigError, match=f"{switch}: 8-bit state cannot be trusted here: it "):
        make(key, random_params(), state_dtype="8bit", **{switch: True})


@pytest.mark.parametrize("kernel", ["triton"], indirect=True)
def test_the_gpus_shorter_arithmetic_gives_the_same_codes_and_values(kernel):
    """For every code under every scale, and for blocks of any size with zeros, subnormal numbers, inf and NaN."""
    skip_if_the_interpreter_mistakes_nan(kernel)

    def converted(backend, source, target):
        walk = conversion(source[0].dtype, target[0].dtype, is_stochastic=False)
        operands = (*storage.operands("source", source[0].dtype), *storage.operands("target", target[0].dtype))
        target = [tensor.clone() for tensor in target]
        tensors = {operand.name: [own] for operand, own in zip(operands, source + target)}
        chosen = choose_backend(backend, [walk], source[0].device, None)
        chosen.run_once(walk, tensors, as_one_row(source[:1]), np.ones((1, columns_used(walk))))
        return target

    scales = torch.cat([torch.arange(1, 225), 256 + torch.arange(1, 241)]).short().repeat_interleave(4)
    coded = [torch.arange(256).byte().repeat(len(scales) // 4), scales]
    assert_identical(*(converted(own, coded, [torch.zeros(len(coded[0]))]) for own in (kernel, "torch")))

    peaks = torch.arange(-150, 127).repeat(4)[:, None]
    values = torch.ldexp(1 + torch.rand(len(peaks), 64).double(), peaks - torch.randint(40, (len(peaks), 64))).float()
    values[::2] *= noise(values[::2].shape, 0).sign()
    odd = torch.tensor([0.0, -0.0, 1e-45, -1e-45, math.inf, -math.inf, math.nan, -math.nan])
    values[::3, 5] = odd.repeat(len(peaks))[: len(values[::3])]
    empty = [torch.zeros(values.numel(), dtype=torch.uint8), torch.zeros(len(values), dtype=torch.int16)]
    assert_identical(*(converted(own, [values.flatten()], empty) for own in (kernel, "torch")))
