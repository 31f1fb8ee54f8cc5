import pytest
import torch
from torch.nn.functional import mse_loss

from optim_hparams import optim
from tests.integrations.reference import INPUTS, TARGETS, by_torch, network

accelerate = pytest.importorskip("accelerate")


def fit(model, optimizer, scaler=None):
    for lr in by_torch()[1]:
        optimizer.param_groups[0]["lr"] = lr
        loss = mse_loss(model(INPUTS), TARGETS)
        (scaler.scale(loss) if scaler else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), by_torch()[0])


@pytest.mark.parametrize("cls", [optim.AdamW, torch.optim.AdamW])
def test_set_clip_reaches_through_the_wrapper(cls):
    model = network()
    optimizer = accelerate.Accelerator(cpu=True).prepare(cls(model.parameters()))
    optim.set_clip(optimizer, 0.5)
    fit(model, optimizer)


def test_with_a_loss_scaler_another_librarys_optimizer_must_be_reached_before_it_is_wrapped():
    accelerate.Accelerator(cpu=True)
    model, scaler = network(), torch.amp.GradScaler("cpu")
    bare = torch.optim.AdamW(model.parameters())
    with pytest.raises(RuntimeError, match=r"before accelerator\.prepare"):
        optim.set_clip(accelerate.optimizer.AcceleratedOptimizer(bare, scaler=scaler), 0.5)
    optim.set_clip(bare, None)
    optimizer = accelerate.optimizer.AcceleratedOptimizer(bare, scaler=scaler)
    optim.set_clip(optimizer, 0.5)
    fit(model, optimizer, scaler)
