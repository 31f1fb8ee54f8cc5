import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optim_hparams import Clip, optim
from optim_hparams.step import skipping
from optim_hparams.step.binding import Binding
from tests.helpers import assert_identical, random_params, run_python, set_grads, snapshot, train

triton = pytest.importorskip("triton")
from optim_hparams.backends.triton import TritonBackend  # noqa: E402

on_triton = pytest.mark.parametrize("kernel", ["triton"], indirect=True)


@pytest.mark.skipif(tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6), reason="checked from Triton 3.6")
@pytest.mark.parametrize("target", ["sm_90", "--some sm_80", "--some sm_100", "--some gfx942"])
def test_kernels_compile_with_128_bit_accesses_and_no_spills(target):
    output = run_python("-m", "tests.backends.compile_triton", *target.split(), TRITON_INTERPRET=None)
    assert "kernels on Triton" in output


class Operations(TorchDispatchMode):
    """Records the torch operations outside launches; the interpreter runs its own inside them."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names, self.launches, self._inside = [], 0, False
        launch = TritonBackend._start

        def counted(*arguments):
            self.launches, self._inside = self.launches + 1, True
            launch(*arguments)
            self._inside = False

        monkeypatch.setattr(TritonBackend, "_start", counted)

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
    with Operations(monkeypatch):
        optimizer.step()  # torch's guards notice the mode, so this one binds again

    # As on a busy GPU: no result is there yet, and waiting for one is an error.
    monkeypatch.setattr(skipping.Readback, "is_ready", lambda self: False)
    monkeypatch.setattr(skipping.Readback, "wait", lambda self: pytest.fail("the step waited"))
    monkeypatch.setattr(Binding, "bind", lambda *_: pytest.fail("a parameter was bound again"))
    with Operations(monkeypatch) as operations:
        optimizer.step()
        operations.names, operations.launches = [], 0
        optimizer.step()
    assert operations.launches == launches
    assert "_local_scalar_dense" not in operations.names
    assert len(operations.names) <= (80 if clip else 8)  # whatever the number of tensors


@on_triton
@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize("poisoned", [(1,), (2, 3), (1, 2, 3), (2, 4)])
def test_skips_that_are_learnt_late_give_the_same_bits(poisoned, kernel, monkeypatch):
    """The bias correction and the random bits depend on the count, which the host does not yet know."""
    runs = []
    for is_ready in (True, False):
        monkeypatch.setattr(skipping.Readback, "is_ready", lambda self, is_ready=is_ready: is_ready)
        params = random_params()
        optimizer = optim.AdamW(params, lr=0.1, clip=1.0, state_dtype="bf16", backend=kernel)
        for step in range(6):
            set_grads(params, step)
            params[0].grad[0] = float("nan") if step in poisoned else 1
            params[1].grad = params[1].grad if step % 2 == 0 else None
            optimizer.step()
        runs.append(snapshot(optimizer))
        assert (optimizer.skipped_steps, optimizer.state[params[0]]["step"]) == (len(poisoned), 6 - len(poisoned))
    assert_identical(*runs)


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
