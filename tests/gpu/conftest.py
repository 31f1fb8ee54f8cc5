import pytest
import torch


@pytest.fixture
def gpu(monkeypatch):
    pytest.importorskip("triton", minversion="3.6")
    if torch.cuda.is_available():
        pytest.skip("Triton is not interpreted here, and tests/backends uses the real GPU")
    from tests.gpu.pretend import PretendGpu

    with PretendGpu().installed(monkeypatch) as pretend:
        yield pretend
