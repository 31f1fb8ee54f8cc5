import contextlib
import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers fill the cores already, and spinning threads would fight
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=100, **_COMMON)
settings.register_profile("thorough", max_examples=3000, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _quick_interpreter(request, monkeypatch):
    """Interpreted, the check before a kernel's first use takes far longer than a test. tests/backends keeps it."""
    from optim_hparams.backends import selfcheck

    if request.path.parent.name != "backends" and not torch.cuda.is_available():
        check = selfcheck.check
        monkeypatch.setattr(selfcheck, "check", lambda kernel, *rest: kernel.name == "triton" or check(kernel, *rest))


def _on_its_device(name):
    """With a GPU, the triton tests create their tensors there; without one they are interpreted."""
    if name == "triton":
        pytest.importorskip("triton")
    is_gpu = name == "triton" and torch.cuda.is_available()
    with torch.device("cuda") if is_gpu else contextlib.nullcontext():
        yield name


@pytest.fixture(params=["torch", "cpu", "triton"])
def backend(request):
    yield from _on_its_device(request.param)


@pytest.fixture(params=["cpu", "triton"])
def kernel(request):
    yield from _on_its_device(request.param)


@pytest.fixture
def bound(monkeypatch):
    """The position of each parameter that is bound from now on."""
    from optim_hparams.step.binding import Binding

    positions, bind = [], Binding._bind_one
    monkeypatch.setattr(Binding, "_bind_one", lambda self, n, *rest: positions.append(n) or bind(self, n, *rest))
    return positions


@pytest.fixture
def no_kernels_yet(monkeypatch):
    """As in a new process, each kernel is written and checked when it is first used."""
    from optim_hparams.backends import choice

    for name, empty in ("_kernels", {}), ("_faults", {}), ("_warned", set()):
        monkeypatch.setattr(choice, name, empty)


@pytest.fixture
def write(tmp_path):
    def write(content, name="run.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def scratch_registry():
    """Whatever a test registers is gone afterwards."""
    from optim_hparams import registry, scheduler_registry

    saved = [
        (own, {name: value.copy() if hasattr(value, "copy") else value for name, value in vars(own).items()})
        for own in (registry, scheduler_registry)
    ]
    yield registry
    for own, attributes in saved:
        vars(own).update(attributes)


def pytest_collection_finish():
    """Each collection of garbage would walk every library that the tests have imported."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_sessionfinish():
    gc.unfreeze()
