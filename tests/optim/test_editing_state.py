"""What users and trainers write to the state takes effect, in 8 bits too, or is warned of."""

import copy
import pickle

import pytest
import torch

from optim_hparams import optim
from optim_hparams.params.eight_bit import eight_bit_keys
from tests.helpers import assert_identical, noise, random_params, snapshot, through_disk, train


def trained(state_dtype="8bit", steps=3):
    params = random_params([(64, 65), (64, 65)])
    optimizer = optim.AdamW(params, lr=0.1, state_dtype=state_dtype)
    train(optimizer, params, steps)
    return optimizer, params


EDITS = {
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
    assert sum(value.nbytes for value in coded.state[ours[0]].values()) < 2.1 * ours[0].numel()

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
    assert (twin.state[twins[0]]["exp_avg_codes"].any(), optimizer.state[params[0]]["exp_avg"].any()) == (False, True)


@pytest.mark.parametrize("state_dtype", ["8bit", "fp32"])
def test_a_key_that_nothing_reads_is_warned_of_once(state_dtype):
    optimizer, params = trained(state_dtype)
    for weight in params:
        optimizer.state[weight]["state1"] = torch.zeros(64, 65)
    with pytest.warns(UserWarning, match="parameter 0 of group 0 holds 'state1'.*exp_avg, exp_avg_sq") as caught:
        train(optimizer, params, 2)
    assert len(caught) == 1
