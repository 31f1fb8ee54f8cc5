"""Cards and devices off the plain path, as the pretend GPU imitates them."""

import itertools
import types

import pytest
import torch
from torch import Tensor, nn

from optim_hparams import ConfigError, Recipe, optim
from optim_hparams.backends import devices, selfcheck
from optim_hparams.params.eight_bit import eight_bit_keys
from tests.gpu.runs import WITH_MUON, Run, distance
from tests.helpers import (
    assert_identical,
    mlp,
    noise,
    random_params,
    run_python,
    skip_if_the_interpreter_mistakes_nan,
    snapshot,
    train,
)
from tests.optim.test_norms_and_matrices import muon_update, textbook

products = pytest.importorskip("optim_hparams.backends.triton.products")
CHECK = selfcheck.check  # before a fixture replaces it
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("card", "shape", "dtype", "is_tritons"),
    [
        ("sm_90", (16, 48), torch.float16, True),
        ("gfx942", (16, 48), torch.float16, True),
        ("gfx90a:sramecc+:xnack-", (16, 48), torch.bfloat16, False),
        ("sm_75", (16, 48), torch.float16, False),
        ("sm_90", (16, 147), torch.float16, False),
        ("sm_90", (15, 48), torch.float16, False),
    ],
)
def test_muons_iteration_suits_the_card_and_the_width(card, shape, dtype, is_tritons, gpu, monkeypatch):
    gpu.become(card)
    seen, sound, baddbmm = set(), products.symmetric_product, torch.baddbmm
    monkeypatch.setattr(products, "symmetric_product", lambda x, *rest: seen.add((x.dtype, True)) or sound(x, *rest))
    monkeypatch.setattr(
        torch, "baddbmm", lambda x, *rest, **more: seen.add((x.dtype, False)) or baddbmm(x, *rest, **more)
    )
    grad = noise(shape, 0, torch.float64)
    update = muon_update(grad.cuda(), torch.float32).cpu()
    assert seen == {(dtype, is_tritons)}
    assert (update - textbook(grad)).norm() < 0.03 * update.norm()


def exact_product(x, y, added=None, alpha=1.0, beta=0.0):
    result = alpha * torch.bmm(x.float(), y.float().mT, out=x.new_empty(len(x), x.shape[1], y.shape[1]).float())
    return (result if added is None else result + beta * added).half()


def test_the_products_check_finds_flushed_subnormals_also_under_autocast(gpu):
    def flushing(x, *rest):
        return exact_product(x * (x.abs() >= 2**-14), *rest)

    with torch.autocast("cpu", torch.bfloat16):
        CHECK(None, selfcheck.Product(exact_product, 16, 1200), CUDA)
        with pytest.raises(RuntimeError, match="wrong results"):
            CHECK(None, selfcheck.Product(flushing, 16, 1200), CUDA)


def test_the_products_check_brings_no_matrix_to_the_host_and_takes_one_large_one(gpu, monkeypatch):
    monkeypatch.setattr(selfcheck, "_PRODUCT_ELEMENTS", 2**10)
    monkeypatch.setattr(Tensor, "numpy", None)
    with gpu.watching() as seen:
        CHECK(None, selfcheck.Product(lambda x, *rest: exact_product(x, *rest), 128, 128), CUDA)
    assert seen.peak_bytes < 30 * 128 * 128


def test_a_gradient_that_steps_inside_backward_is_kept_for_the_steps_stream(gpu):
    run = Run({"optimizer": "adamw"}, "cuda")
    with run.optimizer.stepping_in_backward():
        run.loss(0).backward()
    assert gpu.recorded_streams == ["the only stream"] * 6


@pytest.mark.parametrize("state_dtype", ["fp32", "8bit"])
def test_offloaded_state_stays_on_the_host_when_lightning_moves_it(state_dtype, gpu):
    moving = pytest.importorskip("lightning.fabric.utilities.optimizer")
    recipe = {"optimizer": "adamw", "kernel": {"offload": True, "state_dtype": state_dtype}}
    whole, resumed = Run(recipe, "cuda").train(range(2)), Run(recipe, "cuda")
    resumed.model.load_state_dict(whole.model.state_dict())
    resumed.optimizer.load_state_dict(whole.optimizer.state_dict())
    moving._optimizer_to_device(resumed.optimizer, CUDA)
    state = resumed.optimizer.state[resumed.model[0].weight]
    assert state["exp_avg" if state_dtype == "fp32" else eight_bit_keys("exp_avg")[0]].is_pinned()
    assert_identical(resumed.train([2]).weights(), whole.train([2]).weights())


def test_trainer_on_several_gpus_reads_offloaded_state_onto_the_host(gpu, tmp_path, monkeypatch):
    mixin = pytest.importorskip("optim_hparams.integrations.transformers.mixin")
    run = Run({"optimizer": "adamw", "kernel": {"offload": True}}, "cuda").train(range(2))
    loaded = {}
    monkeypatch.setattr(torch, "load", lambda path, map_location, **_: loaded.update({path.name: map_location}))
    for name in ("optimizer.pt", "scheduler.pt"):
        (tmp_path / name).touch()
    part = types.SimpleNamespace(load_state_dict=lambda saved: None)
    trainer = types.SimpleNamespace(
        _our_optimizer=run.optimizer, optimizer=part, lr_scheduler=part, is_fsdp_enabled=False, _recipe_scheduler=None
    )
    mixin.RecipeMixin._load_optimizer_and_scheduler(trainer, tmp_path)
    assert loaded == {"optimizer.pt": "cpu", "scheduler.pt": "cpu"}


def test_where_addresses_are_handles_tensors_are_bound_once(gpu, bound, monkeypatch):
    gpu.become("mps")
    handles, data_ptr = {}, Tensor.data_ptr

    def handle(tensor):  # they lie closer together than the tensors are long
        return handles.setdefault(data_ptr(tensor), 4096 + 16 * len(handles)) if gpu.holds(tensor) else data_ptr(tensor)

    monkeypatch.setattr(Tensor, "data_ptr", handle)
    run = Run({"optimizer": "adamw", "clip": 0.1}, "cuda").train(range(4))
    assert (bound, run.optimizer.backends) == (list(range(6)), {"torch": 6})
    assert distance(run, Run({"optimizer": "adamw", "clip": 0.1}, "cpu").train(range(4))) < 1e-4


def test_without_addresses_shared_memory_is_still_stepped_in_turn(gpu):
    gpu.become("mps")
    memory = torch.ones(6, device="cuda")
    params = [memory[:4], memory[2:]]
    for weight in params:
        weight.grad = torch.ones_like(weight)
    optim.SGD(params, lr=0.25, weight_decay=1).step()
    assert memory.tolist() == [0.5, 0.5, 0.125, 0.125, 0.5, 0.5]


@pytest.mark.parametrize(
    "recipe",
    [
        *({"optimizer": key, "clip": 0.1} for key in ("adamw", "lamb", "adafactor", "prodigy", "yogi")),
        {"optimizer": "adamw", "clip": {"type": "adaptive", "threshold": 0.01}, "param_groups": WITH_MUON},
    ],
)
def test_a_device_without_float64(recipe, gpu):
    gpu.become("xpu")
    with pytest.raises(RuntimeError, match="no float64"):
        torch.ones(1, device="cuda").double()
    on_device, on_cpu = (Run(recipe, device).train(range(3)) for device in ("cuda", "cpu"))
    assert distance(on_device, on_cpu) < 1e-3


def test_an_unknown_device_is_assumed_to_have_nothing():
    assert devices.abilities_of(torch.device("hpu")) == (False, False, False, False)


_ON_LAZY = """
import torch, torch._lazy.ts_backend
from optim_hparams import optim
torch._lazy.ts_backend.init()
cases = {optim.AdamW: {"clip": 1.0, "ema_decay": 0.9}, optim.Lamb: {}, optim.Adafactor: {}}
for cls, options in (cases | {optim.Muon: {"ns_dtype": "fp32"}}).items():
    runs = []
    for device in "lazy", "cpu":
        torch.manual_seed(0)
        params = [torch.randn(4, 6).to(device) for _ in range(2)]
        optimizer = cls(params, lr=0.1, **options)
        for step in range(3):
            for weight in params:
                weight.grad = torch.randn(4, 6).to(device)
            optimizer.step()
            torch._lazy.mark_step()
        runs.append([weight.cpu() for weight in params])
        print(optimizer.backends)
    torch.testing.assert_close(*runs)
"""


def test_torchs_lazy_device():
    """In a process of its own, since that back end cannot be taken down again."""
    assert run_python("-c", _ON_LAZY).split("\n")[:2] == ["{'torch': 2}", "{'cpu': 2}"]


def test_a_grad_scaler_without_any_gradient():
    optimizer, scaler = optim.AdamW(random_params(), fused=True), torch.amp.GradScaler("cpu")
    before = snapshot(optimizer)
    scaler.scale(torch.ones(1))
    scaler.step(optimizer)
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize(("key", "clip"), itertools.product(["adamw", "lamb", "adafactor"], [None, 1.0]))
def test_transformers_tensor_parallel_shards_are_not_taken_for_wholes(key, clip):
    model = mlp()
    model[2]._hf_tp_plan, model[2]._hf_device_mesh = "colwise", types.SimpleNamespace(size=lambda: 2)
    optimizer = Recipe(key).build(nn.Sequential(model))[0]
    if key == "adamw" and clip != 1.0:
        optimizer.clip = clip
        train(optimizer, model.parameters(), 1)
        assert len(optimizer.state) == 8
        return
    with pytest.raises(ConfigError, match="tensor parallelism"):
        optimizer.clip = clip
        train(optimizer, model.parameters(), 1)


def test_inf_and_nan_have_the_same_codes_on_every_back_end(backend):
    skip_if_the_interpreter_mistakes_nan(backend)
    weight = torch.zeros(4096)
    weight.grad = torch.ones(4096)
    weight.grad[:3] = torch.tensor([3.38e38, torch.nan, torch.inf])
    (optimizer := optim.SGD([weight], momentum=0.9, state_dtype="8bit", backend=backend)).step()
    assert optimizer.state[weight]["momentum_buffer_codes"][:3].tolist() == [240, 249, 248]
