"""What users and trainers write to the state takes effect, in 8 bits too, or is warned of."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optim_hparams import optim
from optim_hparams.params import eight_bit
from optim_hparams.params.eight_bit import eight_bit_keys
from tests.helpers import assert_identical, noise, random_params, snapshot, through_disk, train


def trained(state_dtype="8bit", steps=3):
    params = random_params([(64, 65), (64, 65)])
    optimizer = optim.AdamW(params, lr=0.1, state_dtype=state_dtype)
    train(optimizer, params, steps)
    return optimizer, params


def bytes_held(state):
    return sum(value.nbytes for value in (*dict.values(state), *(floats.tensor for floats in state.floats.values())))


def assign_data(state, other):
    state["exp_avg"].data = torch.zeros(64, 65)


EDITS = {
    "assign its data": assign_data,
    "contiguous": lambda state, other: state["exp_avg"].contiguous().zero_(),
    "a transposed view": lambda state, other: state["exp_avg"].T[3].neg_(),
    "a copy of it": lambda state, other: state["exp_avg"].T.reshape(-1).zero_(),
    "numpy": lambda state, other: state["exp_avg"].numpy().fill(0),
    "assign": lambda state, other: state.update(exp_avg=torch.zeros(64, 65)),
    "assign another's": lambda state, other: state.update(exp_avg=other["exp_avg"].clone()),
    "assign a product": lambda state, other: state.update(exp_avg=state["exp_avg"] * 0.5),
    "zero": lambda state, other: state["exp_avg"].zero_(),
    "prune": lambda state, other: state["exp_avg"].mul_(state["exp_avg"].abs() > 0.1),
    "through data": lambda state, other: state["exp_avg"].data.mul_(0.5),
    "rows": lambda state, other: state["exp_avg"][:10].zero_(),
    "a flat view": lambda state, other: state["exp_avg"].view(-1)[::3].zero_(),
    "a chunk": lambda state, other: state["exp_avg"].chunk(2)[1].neg_(),
    "a mask": lambda state, other: state["exp_avg"].__setitem__(noise((64, 65), 0) > 0, 0.0),
    "out": lambda state, other: torch.mul(state["exp_avg"], 0.5, out=state["exp_avg"]),
    "foreach": lambda state, other: torch._foreach_mul_([state["exp_avg"]], 0.5),
    "move": lambda state, other: state.update({key: value.to("cpu", copy=True) for key, value in state.items()}),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_8bit_state_has_the_effect_that_it_has_on_floats(edit):
    """These edits give values that 8 bits hold exactly."""
    (coded, ours), (plain, theirs) = trained(), trained("fp32")
    plain.load_state_dict(coded.state_dict())
    theirs[0].data.copy_(ours[0])
    for optimizer, params in ((coded, ours), (plain, theirs)):
        EDITS[edit](*(optimizer.state[weight] for weight in params))
    saved = through_disk(coded.state_dict())
    train(coded, ours, [3]), train(plain, theirs, [3])
    assert_identical(ours[0], theirs[0])
    assert bytes_held(coded.state[ours[0]]) < 2.1 * ours[0].numel()

    resumed, params = trained()
    resumed.load_state_dict(saved)
    assert_identical(train(resumed, params, [3]), ours)


@pytest.mark.parametrize("state_dtype", ["8bit", "fp32"])
def test_codes_that_are_assigned_take_effect(state_dtype):
    (source, theirs), (optimizer, ours) = trained(steps=5), trained(state_dtype)
    optimizer.state[ours[0]].update({key: source.state[theirs[0]][key].clone() for key in eight_bit_keys("exp_avg")})
    train(optimizer, ours, [3])
    expected = 0.9 * source.state[theirs[0]]["exp_avg"] + 0.1 * ours[0].grad
    torch.testing.assert_close(optimizer.state[ours[0]]["exp_avg"].clone(), expected, rtol=0.13, atol=1e-4)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_of_8bit_state_are_their_own(duplicate):
    optimizer, params = trained()
    twin, twins = duplicate((optimizer, params))
    assert_identical(snapshot(twin), snapshot(optimizer))
    twin.state[twins[0]]["exp_avg"].zero_()
    assert [bool(each.state_dict()["state"][0]["exp_avg_codes"].any()) for each in (twin, optimizer)] == [False, True]


@pytest.mark.parametrize("state_dtype", ["8bit", "fp32"])
def test_a_key_that_nothing_reads_is_warned_of_once(state_dtype):
    optimizer, params = trained(state_dtype)
    for weight in params:
        optimizer.state[weight]["state1"] = torch.zeros(64, 65)
    with pytest.warns(UserWarning, match="parameter 0 of group 0 holds 'state1'.*exp_avg, exp_avg_sq") as caught:
        train(optimizer, params, 2)
    assert len(caught) == 1


KEEPERS = {"itself": lambda m: m, "data": lambda m: m.data, "rows": lambda m: m[5:9], "detached": lambda m: m.detach()}


@given(
    st.lists(
        st.tuples(st.sampled_from([*EDITS, *KEEPERS, "step", "save", "halve kept"]), st.integers(0, 3)), max_size=9
    )
)
def test_the_same_random_edits_give_the_same_8bit_and_fp32_state(actions):
    """With a momentum of 1 and no gradient, a step leaves the state as it is. So nothing is ever rounded."""
    runs = []
    for state_dtype in ("8bit", "fp32"):
        params = random_params([(64, 65)] * 4)
        optimizer = optim.Adam(params, lr=0, betas=(1 - 1e-12, 0.5), state_dtype=state_dtype)
        train(optimizer, params, 1)
        for number, weight in enumerate(params):
            optimizer.state[weight]["exp_avg"].copy_(noise(weight.shape, number).mul(4).round().clamp(-15, 15))
            weight.grad.zero_()
        kept = []
        for action, number in actions:
            state, other = (optimizer.state[params[n % 4]] for n in (number, number + 1))
            if action in EDITS:
                EDITS[action](state, other)
            elif action in KEEPERS:
                kept.append(KEEPERS[action](state["exp_avg"]))
            elif action == "halve kept":
                kept = [tensor.mul_(0.5) for tensor in kept]
            else:
                optimizer.step() if action == "step" else optimizer.state_dict()
        optimizer.step()
        runs.append([kept, [optimizer.state[weight]["exp_avg"] for weight in params]])
    torch.testing.assert_close(*runs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("between", ["nothing", "save", "walk"])
def test_small_edits_add_up(between):
    params = random_params([(64, 65)] * 4)
    train(optimizer := optim.AdamW(params, state_dtype="8bit"), params, 3)
    before = optimizer.state[params[0]]["exp_avg"].norm()
    for _ in range(50):
        optimizer.state[params[0]]["exp_avg"].mul_(0.97)
        if between == "save":
            optimizer.state_dict()
        for state in optimizer.state.values() if between == "walk" else ():
            state["exp_avg"].sum()
    assert optimizer.state[params[0]]["exp_avg"].norm() / before == pytest.approx(0.97**50, rel=0.08)


def test_a_tensor_that_is_kept_follows_the_steps():
    (optimizer, ours), (untouched, theirs) = trained(), trained()
    kept = optimizer.state[ours[0]]["exp_avg"]
    assert type(kept) is torch.Tensor
    assert_identical(train(optimizer, ours, [3, 4]), train(untouched, theirs, [3, 4]))
    assert_identical(kept, untouched.state[theirs[0]]["exp_avg"])
    assert_identical(snapshot(optimizer), snapshot(untouched))


@pytest.mark.parametrize("how", ["assign", "data"])
def test_a_parameter_may_be_resized_with_its_moments(how):
    (coded, ours), (plain, theirs) = trained(), trained("fp32")
    plain.load_state_dict(coded.state_dict())
    theirs[0].data.copy_(ours[0])
    for optimizer, params in ((coded, ours), (plain, theirs)):
        params[0].data, state = params[0].data.repeat(2, 1), optimizer.state[params[0]]
        for name in ("exp_avg", "exp_avg_sq"):
            longer = state[name].repeat(2, 1)
            state.update({name: longer}) if how == "assign" else setattr(state[name], "data", longer)
        train(optimizer, params, [3])
    assert_identical(ours[0], theirs[0])
    assert coded.state[ours[0]]["exp_avg_codes"].shape == (128, 65)


def test_a_loop_over_rows_converts_the_state_once(monkeypatch):
    optimizer, params = trained()
    conversions, convert = [], eight_bit._convert
    monkeypatch.setattr(eight_bit, "_convert", lambda *args: conversions.append(1) or convert(*args))
    for row in range(64):
        for weight in params:
            optimizer.state[weight]["exp_avg"][row] = optimizer.state[weight]["exp_avg_sq"][row] = 0
    assert len(conversions) <= 8
    assert not optimizer.state_dict()["state"][1]["exp_avg_sq_codes"].any()


def test_a_walk_over_all_state_does_not_keep_it_decoded():
    params = random_params([(64, 65)] * 20)
    train(optimizer := optim.AdamW(params, state_dtype="8bit"), params, 2)
    before = snapshot(optimizer)
    for state in optimizer.state.values():
        for key, value in state.items():  # as Lightning does
            state[key] = value.to("cpu")
    assert sum(bool(state.floats) for state in optimizer.state.values()) <= 2
    assert_identical(snapshot(optimizer), before)
    assert not any(state.floats for state in optimizer.state.values())
