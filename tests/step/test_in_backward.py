import contextlib
import functools
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from optim_hparams import ConfigError, Recipe, optim
from optim_hparams.optim import in_backward
from tests.helpers import FUSED, assert_identical, mlp, noise, param, snapshot


@pytest.fixture(autouse=True)
def _as_in_a_large_model(monkeypatch):
    """Otherwise all the gradients of these small ones would step together."""
    monkeypatch.setattr(in_backward, "_LEAST_BYTES", 0)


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


@pytest.mark.parametrize("key", [key for key in FUSED if key != "prodigy"])
def test_the_weights_are_those_of_an_ordinary_step(key):
    rules = {"hidden": {"kind": "hidden_matrix", "optimizer": {key: {"lr": 0.01}}}}
    assert_same_as_ordinary_steps(Recipe("adamw", {"rules": rules}, scheduler={"linear_decay": {"t_warmup": 1}}))


@pytest.mark.parametrize(
    ("clip", "backend"),
    [("per_param", "torch"), ("value", "torch"), ("adaptive", "torch"), ("per_param", "cpu"), ("adaptive", "triton")],
    indirect=["backend"],
)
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


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_stopping_the_program_halfway_says_so_too(error):
    def stop(grad):
        raise error

    model = mlp()
    optimizer = optim.AdamW(model.parameters())
    hidden = model[:2](noise((2, 4), 0))
    hidden.register_hook(stop)
    says = pytest.warns if error is SystemExit else functools.partial(pytest.raises, error)
    stops = pytest.raises(error) if error is SystemExit else contextlib.nullcontext()
    with says(match="4 of 8 parameters had stepped"), stops, optimizer.stepping_in_backward():
        model[2:](hidden).sum().backward()


def test_gradients_that_had_not_stepped_are_back_after_an_error(monkeypatch):
    monkeypatch.setattr(in_backward, "_LEAST_BYTES", 2**20)
    model = mlp()
    optimizer = optim.AdamW(model.parameters())
    hidden = model[:2](noise((2, 4), 0))
    hidden.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError), optimizer.stepping_in_backward():
        model[2:](hidden).sum().backward()
    assert_identical(model.state_dict(), mlp().state_dict())
    assert model[4].bias.grad.tolist() == [2, 2, 2]


def test_the_gradients_that_wait_are_a_small_share_of_the_model(bound):
    layers = [nn.Linear(8, 8, bias=False) for _ in range(240)]
    model, grads, waiting = nn.Sequential(*layers), [], []
    for layer in layers:
        layer.weight.register_hook(lambda grad: waiting.append(sum(own() is not None for own in grads)))
        layer.weight.register_post_accumulate_grad_hook(lambda weight: grads.append(weakref.ref(weight.grad)))
    optimizer = optim.SGD(model.parameters())
    for _ in range(3):
        with optimizer.stepping_in_backward():
            model(noise((2, 8), 0)).sum().backward()
    assert 0 < max(waiting) * 64 * 4 <= 0.1 * 240 * 64
    assert len(bound) == 240


def test_the_recorded_norm_leaves_out_what_the_clip_excludes():
    counted, excluded = param([0.0]), param([0.0])
    optimizer = optim.SGD([counted, excluded], clip=optim.Clip("value", 9, [excluded]), nonfinite="propagate")
    with optimizer.recording() as record, optimizer.stepping_in_backward():
        (3 * counted + 4 * excluded).sum().backward()
    assert record.flat()["grad_norm"] == 3


@pytest.mark.parametrize(("version", "is_refused"), [("2.11.0", True), ("2.13.0", False)])
def test_offloaded_shards_are_refused_where_torch_does_not_wait_for_their_gradients(version, is_refused, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    monkeypatch.setattr(in_backward, "is_distributed", lambda: True)
    monkeypatch.setattr(in_backward.dist, "get_world_size", lambda: 1)
    monkeypatch.setattr("optim_hparams.params.sharding.is_dtensor", lambda tensor: hasattr(tensor, "device_mesh"))
    weight = param([1.0])
    weight._local_tensor, weight.device_mesh = weight.data, types.SimpleNamespace(device_type="cuda")
    refusal = pytest.raises(ConfigError, match="offloaded parameter 'w'") if is_refused else contextlib.nullcontext()
    with refusal, optim.SGD([("w", weight)], lr=1).stepping_in_backward():
        weight.sum().backward()
    assert weight.item() == (1 if is_refused else 0)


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
