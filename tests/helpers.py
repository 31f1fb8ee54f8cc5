import contextlib
import copy
import importlib.util
import io
import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from optim_hparams import registry

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
FUSED = [key for key in registry if registry._sources[key] == "optim_hparams"]
ON_ANY_SHAPE = [key for key in FUSED if key != "muon"]
_TIMM_MODULES = {}

# Between them, these turn on every switch of every rule.
SWITCHES = [
    ("adam", {}),
    ("adam", {"amsgrad": True}),
    ("radam", {}),
    ("sgd", {}),
    ("sgd", {"momentum": 0.9, "dampening": 0.1}),
    ("sgd", {"momentum": 0.9, "nesterov": True}),
    *(
        (key, {"momentum": momentum, "centered": centered, **extra})
        for key, extra in (("rmsprop", {}), ("rmsprop_tf", {}), ("rmsprop_tf", {"lr_in_momentum": False}))
        for momentum in (0.0, 0.9)
        for centered in (False, True)
        if momentum or not extra
    ),
    ("lion", {}),
    ("adamw", {"cautious": True, "cautious_decay": True, "ema_decay": 0.9}),
    ("ademamix", {}),
    ("lamb", {}),
    ("lars", {"nesterov": True}),
    ("adafactor", {}),
    ("adafactor_hf", {"beta1": 0.9, "scale_parameter": True}),
    ("muon", {"row_beta": 0.9}),
]


def make(key, params, **arguments):
    """The optimizer class itself, with momentum where it has one, so that there is state."""
    cls = registry[key].optimizer_cls
    momentum = {"momentum": 0.9} if hasattr(registry[key], "momentum") else {}
    return cls(params, **{"lr": 0.01, "weight_decay": 1e-4, **momentum, **arguments})


def param(values, grad=None, dtype=torch.float32):
    tensor = nn.Parameter(torch.tensor(values, dtype=dtype))
    if grad is not None:
        tensor.grad = torch.tensor(grad, dtype=dtype).expand_as(tensor).clone()
    return tensor


def noise(shape, seed, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator("cpu").manual_seed(seed), device="cpu")
    return values.to(torch.empty(0).device, dtype)


def random_params(shapes=((5, 3), (7,), ()), dtype=torch.float32):
    return [nn.Parameter(noise(shape, 1000 + index, dtype)) for index, shape in enumerate(shapes)]


def set_grads(params, step):
    for index, tensor in enumerate(params):
        tensor.grad = torch.empty_like(tensor).copy_(noise(tensor.shape, 100 * step + index))


def train(optimizer, params, steps, scheduler=None):
    """`steps` is a count or a range. A step's gradients depend only on its number."""
    params = list(params)
    for step in range(steps) if isinstance(steps, int) else steps:
        set_grads(params, step)
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return params


def snapshot(optimizer):
    """Weights and state, to compare with `assert_identical`."""
    params = [tensor.detach() for group in optimizer.param_groups for tensor in group["params"]]
    return copy.deepcopy([params, optimizer.state_dict()["state"]])


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def through_disk(checkpoint):
    stream = io.BytesIO()
    torch.save(checkpoint, stream)
    stream.seek(0)
    return torch.load(stream, weights_only=True)


def mlp(width=6):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, width), nn.LayerNorm(width), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 3)
    )


def convnet(width=6):
    """For images of 3 x 5 x 5. It has a stem, BatchNorm and a depthwise filter."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, width, 3),
        nn.BatchNorm2d(width),
        nn.Conv2d(width, width, 3, groups=width),
        nn.Conv2d(width, width, 1),
        nn.Flatten(),
        nn.Linear(width, 3),
    )


@contextlib.contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def environment(**changes):
    """For a child process. A change to None removes the variable."""
    merged = {**os.environ, "PYTHONPATH": str(ROOT), **changes}
    merged["PATH"] = os.path.dirname(sys.executable) + os.pathsep + merged["PATH"]
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_python(*arguments, cwd=ROOT, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=800)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def timm_optimizer(module, name):
    """timm's own class, imported without the rest of its package, which needs torchvision."""
    if (spec := importlib.util.find_spec("timm")) is None:
        pytest.skip("timm is not installed")
    if f"timm.optim.{module}" not in _TIMM_MODULES:
        packages = {"timm": Path(spec.origin).parent, "timm.optim": Path(spec.origin).parent / "optim"}
        with mock.patch.dict(sys.modules):
            for package, folder in packages.items():
                sys.modules[package] = types.ModuleType(package)
                sys.modules[package].__path__ = [str(folder)]
            _TIMM_MODULES[f"timm.optim.{module}"] = importlib.import_module(f"timm.optim.{module}")
    return getattr(_TIMM_MODULES[f"timm.optim.{module}"], name)


def pairwise(first, second, third):
    """Triples in which each two values of different lists meet. `third` is the shortest."""
    return [(a, b, third[(m + n) % len(third)]) for m, a in enumerate(first) for n, b in enumerate(second)]


def with_all_on_the_cpu_kernel(triples, at):
    """Add the combinations that `pairwise` has left out for that back end, which compiles quickly. It stands `at`."""
    on_cpu = ((*triple[:at], "cpu", *triple[at + 1 :]) for triple in triples)
    return list({repr(triple): triple for triple in (*triples, *on_cpu)}.values())


def skip_if_the_interpreter_mistakes_nan(backend):
    if backend == "triton" and pytest.importorskip("triton").__version__.startswith("3.2."):
        pytest.skip("this Triton's interpreter gives NaN for the minimum of NaN and a number")
