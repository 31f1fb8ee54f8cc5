import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from optim_hparams import ConfigError, Recipe, optim
from tests.helpers import FUSED, assert_identical, mlp, noise, snapshot


class Network(nn.Module):
    """It has a tied weight, a layer that only some batches use, and one that is never used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(80, 64), nn.Linear(64, 80)
        self.hidden, self.sometimes, self.never = (nn.Linear(64, 64) for _ in range(3))
        self.head.weight = self.embed.weight

    def forward(self, seed, recompute=False):
        x = self.embed(torch.arange(6) * 7 + seed)
        x = checkpoint(self.hidden, x, use_reentrant=False) if recompute else self.hidden(x)
        return self.head(self.sometimes(x) if seed % 3 == 0 else x).float().square().mean()


def assert_same_as_ordinary_steps(recipe, dtype=torch.float32):
    runs = []
    for inside in (True, False):
        model = Network().to(dtype)
        optimizer, scheduler = recipe.build(model, 9)
        for step in range(4):
            model(2 * step).backward()  # an earlier micro-batch
            if inside and step != 2:  # the two ways may alternate
                with optimizer.stepping_in_backward():
                    model(2 * step + 1, recompute=True).backward()
                assert all(weight.grad is None for weight in model.parameters())
            else:
                model(2 * step + 1).backward()
                optimizer.step(), optimizer.zero_grad()
            scheduler.step()
        runs.append([snapshot(optimizer), optimizer.backends])
    assert_identical(*runs)


@pytest.mark.parametrize("key", FUSED)
def test_the_weights_are_those_of_an_ordinary_step(key):
    rules = {"hidden": {"kind": "hidden_matrix", "optimizer": {key: {"lr": 0.01}}}}
    assert_same_as_ordinary_steps(Recipe("adamw", {"rules": rules}, scheduler={"linear_decay": {"t_warmup": 1}}))


@pytest.mark.parametrize("clip", ["per_param", "value", "adaptive"])
def test_with_clipping_add_ons_and_low_precision(clip, backend):
    kernel = {"nonfinite": "propagate", "rounding": "stochastic", "state_dtype": "8bit", "backend": backend}
    optimizer = {"adamw": {"cautious": True, "ema_decay": 0.9}}
    assert_same_as_ordinary_steps(
        Recipe(optimizer, clip={"type": clip, "threshold": 0.01}, kernel=kernel), torch.bfloat16
    )


def test_a_gradient_is_freed_before_the_next_layers_is_made():
    model, alive, seen = mlp(), [], []
    optimizer = optim.AdamW(model.parameters())
    model[4].weight.register_post_accumulate_grad_hook(lambda weight: alive.append(weakref.ref(weight.grad)))
    model[0].weight.register_hook(lambda grad: seen.append(alive[0]()))
    with optimizer.stepping_in_backward():
        model(noise((2, 4), 0)).sum().backward()
    assert seen == [None]


def test_step_hooks_run_once_and_no_hook_of_ours_stays():
    model, calls = mlp(), []
    optimizer = optim.SGD(model.parameters(), lr=1)
    optimizer.register_step_pre_hook(lambda own, *_: (calls.append("pre"), own.param_groups[0].update(lr=0.0))[0])
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    with optimizer.stepping_in_backward():
        model(noise((2, 4), 0)).sum().backward()
    assert calls == ["pre", "post"]
    assert_identical(model.state_dict(), mlp().state_dict())
    assert not any(weight._post_accumulate_grad_hooks for weight in model.parameters())


def test_an_error_halfway_says_that_some_parameters_have_stepped():
    model = mlp()
    optimizer = optim.AdamW(model.parameters())
    with pytest.raises(ZeroDivisionError), optimizer.stepping_in_backward():
        1 / 0  # noqa: B018
    hidden = model[:2](noise((2, 4), 0))
    hidden.register_hook(lambda grad: 1 / 0)
    with pytest.raises(RuntimeError, match=r"4 of 8 parameters had stepped.*ZeroDiv"), optimizer.stepping_in_backward():
        model[2:](hidden).sum().backward()


def test_a_second_gradient_is_an_error():
    model = mlp()
    optimizer = optim.AdamW(model.named_parameters())
    with pytest.raises(RuntimeError, match=r"'4\..*second gradient"), optimizer.stepping_in_backward():
        for seed in range(2):
            model(noise((2, 4), seed)).sum().backward()


def test_a_step_inside_the_block_is_refused():
    optimizer = optim.AdamW(mlp().parameters())
    with pytest.raises(RuntimeError, match="takes the place of step"), optimizer.stepping_in_backward():
        optimizer.step()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"clip": 1.0}, "global norm.*per_param"),
        ({"clip": {"type": "value"}}, "nonfinite='propagate'"),
        ({"kernel": {"nonfinite": "raise"}}, "all gradients"),
        ({"param_groups": {"rules": {"last": {"match": "4.*", "optimizer": "nadam"}}}}, "another library's"),
    ],
)
def test_what_needs_all_gradients_is_refused_on_entry(sections, message):
    optimizer, _ = Recipe("adamw", **sections).build(mlp())
    with pytest.raises(ConfigError, match=message), optimizer.stepping_in_backward():
        pytest.fail("the block ran")
