"""torch's own ways to drive an optimizer, each of which must end on torch's weights."""

import pytest
import torch
from torch.nn.functional import mse_loss

from optim_hparams import Recipe, optim, register_optimizer
from tests.helpers import run_python
from tests.integrations.reference import INPUTS, RECIPE, TARGETS, by_torch, network

recipe = Recipe.load({**RECIPE, "max_duration": 8})


def test_a_loss_scaler():
    model = network()
    optimizer, scheduler = recipe.build(model)
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(8):
        optimizer.zero_grad()
        scaler.scale(mse_loss(model(INPUTS), TARGETS)).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    torch.testing.assert_close(model.state_dict(), by_torch()[0])


def test_gradient_accumulation():
    model = network()
    optimizer, scheduler = recipe.build(model)
    for _ in range(8):
        optimizer.zero_grad()
        for x, y in zip(INPUTS.chunk(2), TARGETS.chunk(2)):
            (mse_loss(model(x), y) / 2).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(model.state_dict(), by_torch()[0])


def test_closures_and_hooks():
    model = network()
    optimizer, scheduler = recipe.build(model)
    norms = []
    optimizer.register_step_post_hook(lambda optimizer, args, kwargs: norms.append(optimizer.grad_norm))

    def closure():
        optimizer.zero_grad()
        loss = mse_loss(model(INPUTS), TARGETS)
        loss.backward()
        return loss

    for _ in range(8):
        optimizer.step(closure)
        scheduler.step()
    assert len(norms) == 8
    torch.testing.assert_close(model.state_dict(), by_torch()[0])


def test_torch_compile_and_a_tensor_lr():
    model = network()
    optimizer = optim.AdamW(model.parameters(), lr=torch.tensor(0.05), clip=0.5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)

    @torch.compile(backend="aot_eager")  # any backend; this one needs no C++ compiler
    def train_step():
        optimizer.zero_grad()
        mse_loss(model(INPUTS), TARGETS).backward()
        optimizer.step()

    for _ in range(8):
        train_step()
        scheduler.step()
    torch.testing.assert_close(model.state_dict(), by_torch()[0])


def test_set_clip_on_torchs_optimizer():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    optim.set_clip(optimizer, 0.5)
    for _ in range(8):
        optimizer.zero_grad()
        mse_loss(model(INPUTS), TARGETS).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(model.state_dict(), by_torch()[0])


def test_a_registered_optimizer(scratch_registry):
    AdamW8bit = pytest.importorskip("bitsandbytes.optim").AdamW8bit
    register_optimizer("bnb_adamw", AdamW8bit)
    model = network()
    optimizer, scheduler = Recipe({"bnb_adamw": {"lr": 0.05}}, clip=0.5, scheduler="cosine_decay").build(model, 8)
    for _ in range(8):
        optimizer.zero_grad()
        mse_loss(model(INPUTS), TARGETS).backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(model.state_dict(), by_torch()[0])


APP = """
import hydra, torch
from optim_hparams import Recipe


@hydra.main(config_path=".", config_name="run", version_base=None)
def main(config):
    print(Recipe.load(config).build(torch.nn.Linear(1, 1))[0].defaults["lr"])


main()
"""


def test_a_hydra_application_with_its_own_overrides(write, tmp_path):
    pytest.importorskip("hydra")
    write("peak: 1\noptimizer:\n  adamw:\n    lr: ${peak}\n")
    assert run_python(write(APP, "app.py"), "peak=0.25", cwd=tmp_path) == "0.25\n"
