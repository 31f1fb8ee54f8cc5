"""Groups whose tensors another tool has replaced with flat shards, as DeepSpeed's ZeRO does."""

import pytest
import torch

from optim_hparams import ConfigError, optim
from tests.helpers import assert_identical, random_params, train


def flattened(cls, shapes=((4, 3), (3, 5)), **options):
    optimizer = cls(params := random_params(shapes), lr=0.1, **options)
    optimizer.param_groups[0]["params"] = [shard := torch.cat([own.detach().flatten() for own in params]).chunk(2)[0]]
    return optimizer, shard


@pytest.mark.parametrize(
    ("cls", "options"),
    [(cls, {}) for cls in (optim.Lamb, optim.Adafactor, optim.Muon, optim.Prodigy)]
    + [(optim.AdamW, own) for own in ({"clip": 1.0}, {"cautious": True}, {"nonfinite": "skip"})]
    + [(optim.Lamb, {"shapes": [(4,), (6,)]})],
)
def test_what_needs_whole_tensors_is_refused(cls, options):
    optimizer, shard = flattened(cls, **options)
    before = shard.clone()
    with pytest.raises(ConfigError, match="flat shards"):
        train(optimizer, [shard], 1)
    assert_identical(shard, before)


def test_an_elementwise_step_is_right_but_its_average_cannot_reach_the_model():
    optimizer, shard = flattened(optim.AdamW, ema_decay=0.9)
    expected = [shard.clone()]
    torch.testing.assert_close(train(optimizer, [shard], 2), train(torch.optim.AdamW(expected, lr=0.1), expected, 2))
    with pytest.raises(RuntimeError, match="flat shards"), optimizer.averaged():
        pytest.fail("the block was entered")


def test_a_vector_that_replaces_a_vector_is_no_shard():
    optimizer = optim.Lamb(random_params([(4,)]), clip=1.0)
    optimizer.param_groups[0]["params"] = grown = random_params([(6,)])
    assert not torch.equal(train(optimizer, grown, 1)[0], random_params([(6,)])[0])
