"""Other libraries' checkpoints, tested by taking the next steps with both optimizers."""

import copy

import pytest
import torch

from optim_hparams import optim, registry
from optim_hparams.foreign.table import TABLE
from tests.checkpoint.others import EXACT, OTHERS, SHAPES, make_theirs, share_of_the_move
from tests.helpers import random_params, train


def trained(path, steps=20, **arguments):
    params = random_params(SHAPES)
    source = make_theirs(path, params, **arguments)
    train(source, params, steps)
    return source, params


@pytest.mark.parametrize(("path", "arguments", "ours", "tolerance"), OTHERS)
def test_the_next_steps_are_the_other_librarys(path, arguments, ours, tolerance):
    source, theirs = trained(path, **arguments)
    start, params = copy.deepcopy(theirs), copy.deepcopy(theirs)
    optimizer = ours(params, lr=0.5)
    optimizer.load_state_dict(source.state_dict(), hparams="checkpoint")
    # The first step reads only the saved values, so that even 8-bit state must give the same.
    assert share_of_the_move(train(optimizer, params, [20]), train(source, theirs, [20]), start) < 20 * EXACT
    assert share_of_the_move(train(optimizer, params, [21, 22]), train(source, theirs, [21, 22]), start) < tolerance


@pytest.mark.parametrize(
    ("path", "arguments", "ours", "message"),
    [
        ("timm.optim.lamb.Lamb", {"grad_averaging": False}, optim.Lamb, "grad_averaging=False, which our lamb lacks"),
        ("timm.optim.lion.Lion", {"corrected_weight_decay": True}, optim.Lion, "corrected_weight_decay=True"),
        ("timm.optim.lars.Lars", {"trust_clip": True}, optim.LARS, "trust_clip=True"),
        (
            "transformers.optimization.Adafactor",
            {"relative_step": True, "lr": None},
            optim.AdafactorHF,
            "relative_step",
        ),
        ("bitsandbytes.optim.LAMB", {}, optim.AdamW, "unorm_vec"),
        ("bitsandbytes.optim.Lion", {}, optim.AdamW, "state2"),
        ("bitsandbytes.optim.AdamW", {}, optim.Lion, "another optimizer's"),
        ("bitsandbytes.optim.RMSprop", {}, optim.SGD, "not from SGD"),
        ("bitsandbytes.optim.AdamW", {}, optim.Adam, None),
        ("torch.optim.Adamax", {}, optim.Lamb, "exp_inf"),
    ],
)
def test_what_we_lack_is_refused_by_name(path, arguments, ours, message):
    source, params = trained(path, 2, **arguments)
    optimizer = ours(params, lr=0.01, weight_decay=0.1)
    if message is None:  # this one has a switch for the other's decay
        optimizer.load_state_dict(source.state_dict())
        assert optimizer.param_groups[0]["decoupled_weight_decay"] is True
        return
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(source.state_dict())
    assert not optimizer.state


def test_the_clipping_inside_timms_lamb_is_not_lost_in_silence():
    source, theirs = trained("timm.optim.lamb.Lamb")
    start, params = copy.deepcopy(theirs), copy.deepcopy(theirs)
    with pytest.warns(UserWarning, match="set clip=1"):
        optim.Lamb(params).load_state_dict(source.state_dict(), hparams="checkpoint")
    optimizer = optim.Lamb(params, clip=1.0)
    optimizer.load_state_dict(source.state_dict(), hparams="checkpoint")
    assert share_of_the_move(train(optimizer, params, [20]), train(source, theirs, [20]), start) < EXACT


def test_bitsandbytes_8bit_state_becomes_ours():
    source, params = trained("bitsandbytes.optim.AdamW8bit")
    optimizer = optim.AdamW(params, state_dtype="8bit")
    optimizer.load_state_dict(source.state_dict(), hparams="checkpoint")
    assert optimizer.state[params[0]]["exp_avg_codes"].dtype == torch.uint8


def test_the_table_names_our_optimizers_and_their_rules():
    assert all(registry[own.key].optimizer_cls.rule.name == own.rule for own in TABLE)
