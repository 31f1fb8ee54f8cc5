import importlib.util
import multiprocessing
import sys
import threading

import pytest
import torch

from optim_hparams import optim
from optim_hparams.backends import choice
from optim_hparams.backends.cpu import jit, threads
from tests.helpers import assert_identical, on_threads, param, random_params, run_python, train

LARGE = [(200_000,), (70_000,)]


def halve(**options):
    weight = param([1.0] * 70, 1.0)
    optimizer = optim.SGD([weight], lr=0.5, **options)
    optimizer.step()
    assert weight.tolist() == [0.5] * 70
    return optimizer.backends


@pytest.mark.parametrize(("library", "name"), [("llvmlite", "cpu"), ("triton", "triton")])
def test_a_missing_library(library, name, no_kernels_yet, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.setitem(choice._KERNEL_FOR_DEVICE, "cpu", name)
    with pytest.raises(optim.BackendError, match=f"{library} is not installed"):
        halve(backend=name)
    with pytest.warns(UserWarning, match=f"{library} is not installed"):
        assert halve() == {"torch": 1}
    assert halve() == {"torch": 1}  # and no second warning


def test_one_kernel_that_fails_to_build_leaves_the_others_on(no_kernels_yet, monkeypatch):
    address_of = jit.address_of
    monkeypatch.setattr(jit, "address_of", lambda source: address_of(source.replace("fdiv", "no_such")))
    params = random_params()
    optimizer = optim.AdamW(params)
    with pytest.warns(UserWarning, match="no_such"):
        train(optimizer, params, 1)
    assert (optimizer.backends, halve()) == ({"torch": 3}, {"cpu": 1})


@pytest.mark.parametrize("value", ["1", "true", "ON", "yes", "0", "false", ""])
def test_the_interpreter_switch_is_read_as_triton_reads_it(value, monkeypatch):
    knobs = pytest.importorskip("triton.knobs")
    monkeypatch.setenv("TRITON_INTERPRET", value)
    assert choice.triton_is_interpreted() == knobs.runtime.interpret


def result_of_three_steps():
    params = random_params(LARGE)
    return [tensor.detach() for tensor in train(optim.AdamW(params, clip=1.0, backend="cpu"), params, 3)]


@pytest.fixture
def two_threads():
    with on_threads(2):
        yield


@pytest.mark.parametrize("openmp", [True, False])
def test_two_optimizers_on_two_threads(openmp, two_threads, monkeypatch):
    expected, results = result_of_three_steps(), []
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_parallel", lambda: None)
    workers = [
        threading.Thread(target=lambda: results.extend(result_of_three_steps() for _ in range(5))) for _ in range(2)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert_identical(results, [expected] * 10)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
def test_a_forked_data_loader_may_step_too(two_threads):
    expected = result_of_three_steps()
    loader = torch.utils.data.DataLoader(
        range(2),
        num_workers=1,
        multiprocessing_context="fork",
        collate_fn=lambda _: result_of_three_steps(),
        timeout=120,
    )
    for result in loader:
        assert_identical([result, result_of_three_steps()], [expected] * 2)


FORK_THEN_IMPORT = """
import os, signal, torch
torch.set_num_threads(2)
params = [torch.ones(20_000) for _ in range(8)]
for param in params:
    param.grad = torch.ones(20_000)
torch.ones(1_000_000).sum()  # starts OpenMP's threads, which the child will lack
if os.fork() == 0:
    signal.alarm(100)
    from optim_hparams import optim
    optimizer = optim.AdamW(params, lr=0.5, weight_decay=0, clip=1.0)
    optimizer.step()
    print(round(params[-1][-1].item(), 3), optimizer.backends, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_may_be_the_first_to_use_the_package():
    assert run_python("-c", FORK_THEN_IMPORT, OMP_NUM_THREADS=2) == "0.5 {'cpu': 8}\n"


def test_all_threads_flush_denormals_as_the_calling_one_does(two_threads):
    def result():
        weight = torch.zeros(2_000_000)
        weight.grad = gradient
        optimizer = optim.Adam([weight], backend="cpu")
        optimizer.step()
        return optimizer.state[weight]["exp_avg_sq"].view(torch.int32)

    gradient = torch.full((2_000_000,), 1e-19)  # a thousandth of its square is denormal
    assert result().count_nonzero() == 2_000_000
    try:
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush")
        assert result().count_nonzero() == 0
    finally:
        torch.set_flush_denormal(False)
    assert result().count_nonzero() == 2_000_000


def test_importing_loads_no_compiler():
    lazy = [name for name in ("llvmlite", "triton", "transformers", "lightning") if importlib.util.find_spec(name)]
    script = f"""
import sys, torch
if torch.__version__ < "2.7":  # where this imports Triton itself
    import torch.distributed.checkpoint.state_dict
before = set(sys.modules)
from optim_hparams import *
Recipe({{"adamw": {{"lr": 0.1}}}})
print([name for name in {lazy} if name in set(sys.modules) - before])"""
    assert run_python("-c", script) == "[]\n"
