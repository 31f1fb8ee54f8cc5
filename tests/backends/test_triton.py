import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optim_hparams import Clip, optim
from optim_hparams.optim import skipping
from tests.helpers import random_params, run_python, set_grads, train

triton = pytest.importorskip("triton")
from optim_hparams.backends.triton import TritonBatch  # noqa: E402

on_triton = pytest.mark.parametrize("kernel", ["triton"], indirect=True)


@pytest.mark.skipif(tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6), reason="checked from Triton 3.6")
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_kernels_compile_with_128_bit_accesses_and_no_spills(target):
    assert "33 update kernels" in run_python("-m", "tests.backends.compile_triton", target, TRITON_INTERPRET=None)


class Operations(TorchDispatchMode):
    """Records the torch operations outside launches; the interpreter runs its own inside them."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names, self.launches, self._inside = [], 0, False
        launch = TritonBatch._launch

        def counted(*arguments):
            self.launches, self._inside = self.launches + 1, True
            launch(*arguments)
            self._inside = False

        monkeypatch.setattr(TritonBatch, "_launch", counted)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not self._inside:
            self.names.append(function.__name__.split(".")[0])
        return function(*args, **(kwargs or {}))


@on_triton
@pytest.mark.parametrize(("clip", "launches"), [(None, 1), (1.0, 3), (Clip("per_param"), 3), (Clip("value"), 3)])
def test_launches_and_never_waits_for_them(clip, launches, kernel, monkeypatch):
    params = random_params([(3,)] * 6)
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.1, "weight_decay": 0}]
    optimizer = optim.DecoupledAdamW(groups, clip=clip, backend=kernel)
    train(optimizer, params[:3], 1)  # so that the step counts differ too
    train(optimizer, params, 1)
    set_grads(params, 2)
    optimizer.state_dict()

    # As on a busy GPU: the result is not there yet, and waiting for it is an error.
    monkeypatch.setattr(skipping.Readback, "is_ready", lambda self: False)
    monkeypatch.setattr(skipping.Readback, "wait", lambda self: pytest.fail("the step waited"))
    monkeypatch.setattr("optim_hparams.optim.binding.watch", lambda *_: pytest.fail("the layout was rebuilt"))
    prepare, operations = optimizer._prepare, Operations(monkeypatch)
    monkeypatch.setattr(optimizer, "_prepare", lambda *arguments: (prepare(*arguments), operations.__enter__()))
    try:
        optimizer.step()
    finally:
        operations.__exit__(None, None, None)
    assert operations.launches == launches
    copies = {"empty", "lift_fresh", "_to_copy", "copy_", "_pin_memory", "is_pinned", "_record_function_exit"}
    assert set(operations.names) <= copies


@on_triton
def test_one_launch_for_each_dtype(kernel, monkeypatch):
    params = [*random_params(), *random_params(dtype=torch.bfloat16)]
    optimizer = optim.AdamW(params, backend=kernel)
    train(optimizer, params, 1)
    operations = Operations(monkeypatch)
    train(optimizer, params, 1)
    assert operations.launches == 2


def test_graph_capture_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        optim.AdamW(random_params()).step()
