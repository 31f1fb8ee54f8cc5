import copy
import math
import statistics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optim_hparams import ConfigError, Recipe
from optim_hparams.optim import TooManySkipsError
from tests.helpers import assert_identical, snapshot, through_disk

pytestmark = pytest.mark.filterwarnings("ignore:skipped a step")

CALM = [1.0, 2.0, 3.0, 2.0]  # with 2 standard deviations, the limit is 2 + 2 √(2/3) = 3.633


def build(optimizer="adamw", max_skips=None, **clip):
    model = torch.nn.Linear(1, 1, dtype=torch.float64)
    clip = {"threshold": 0, "spike_sigma": 2, "spike_window": 8, **clip}
    return Recipe(optimizer, clip=clip, kernel={"max_skips": max_skips}).build(model)[0]


def feed(optimizer, norms):
    """Step with each global norm, and give whether the weights stayed."""
    weight, bias = optimizer.param_groups[0]["params"]
    stayed = []
    for norm in norms:
        before = weight.item()
        weight.grad, bias.grad = torch.full_like(weight, 0.6 * norm), torch.full_like(bias, 0.8 * norm)
        optimizer.step()
        stayed.append(weight.item() == before)
    return stayed


@pytest.mark.parametrize("threshold", [0, 1])
@pytest.mark.parametrize("key", ["adamw", "adamax"])
def test_a_spike_changes_nothing_and_is_explained(key, threshold):
    optimizer = build(key, threshold=threshold)
    feed(optimizer, CALM)
    before = snapshot(optimizer)
    with pytest.warns(RuntimeWarning, match=r"norm 50 .* limit of 3\.633.*'bias' \(40\), .*'weight' \(30\)"):
        feed(optimizer, [50])
    assert_identical(snapshot(optimizer), before)
    assert optimizer.skipped_steps == 1


@settings(max_examples=40)
@given(st.integers(4, 10), st.lists(st.floats(0.1, 100) | st.just(math.nan), max_size=24, unique=True), st.data())
def test_skips_follow_the_definition_across_a_resume(window, norms, data):
    known, expected = [], []
    for norm in norms:
        recent = known[-window:]
        limit = statistics.mean(recent) + 1.37 * statistics.stdev(recent) if len(recent) >= window // 2 else math.inf
        expected.append(not norm <= limit)
        known += [] if math.isnan(norm) else [norm]
    first, second = (build("sgd", spike_sigma=1.37, spike_window=window) for _ in range(2))
    stop = data.draw(st.integers(0, len(norms)))
    stayed = feed(first, norms[:stop])
    second.load_state_dict(through_disk(first.state_dict()))
    assert stayed + feed(second, norms[stop:]) == expected
    assert second.skipped_steps == sum(expected)


def test_nothing_is_a_spike_until_half_a_window_is_known():
    assert feed(build(), [*CALM[:3], 1000]) == [False] * 4


def test_a_lasting_rise_is_accepted():
    assert feed(build(), [*CALM, 50, 50, 50])[4:] == [True, False, False]


@pytest.mark.parametrize("key", ["adamw", "adamax"])
def test_a_copy_and_a_checkpoint_keep_the_window(key):
    feed(optimizer := build(key), CALM)
    (loaded := build(key)).load_state_dict(through_disk(optimizer.state_dict()))
    assert [feed(own, [4]) for own in (copy.deepcopy(optimizer), loaded)] == [[True], [True]]


@pytest.mark.parametrize("bad", [[math.nan] * 3, [50, math.inf, 5000]])
@pytest.mark.parametrize("resumes", [False, True])
def test_max_skips_counts_skips_in_a_row(bad, resumes):
    optimizer = build(max_skips=3)
    feed(optimizer, [*CALM, math.nan, math.nan, 1, *bad[:2]])
    if resumes:
        saved, optimizer = through_disk(optimizer.state_dict()), build(max_skips=3)
        optimizer.load_state_dict(saved)
    before = snapshot(optimizer)
    with pytest.raises(TooManySkipsError, match="3 steps in a row"):
        feed(optimizer, bad[2:])
    assert_identical(snapshot(optimizer), before)
    assert (feed(optimizer, [1]), optimizer.skipped_steps) == ([False], 5)


def test_max_skips_with_nothing_that_skips_is_a_warning():
    with pytest.warns(UserWarning, match="max_skips has no effect"):
        build(max_skips=3, spike_sigma=None)


@pytest.mark.parametrize("fields", [{"spike_sigma": -1}, {"spike_window": 1}, {"max_skips": 0}])
def test_senseless_settings_are_refused(fields):
    with pytest.raises(ConfigError, match=next(iter(fields))):
        build(**fields)
