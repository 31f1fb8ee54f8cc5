import json

import pytest
import torch

from optim_hparams import optim
from tests.helpers import random_params, run_python

triton = pytest.importorskip("triton")
on_recent_triton = pytest.mark.skipif(
    tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6), reason="checked from Triton 3.6"
)


@on_recent_triton
@pytest.mark.parametrize("target", ["sm_90", "--some sm_80 sm_100 gfx942"])
def test_kernels_compile_with_128_bit_accesses_and_no_spills(target):
    output = run_python("-m", "tests.backends.compile_triton", *target.split(), TRITON_INTERPRET=None)
    assert "kernels on Triton" in output


@pytest.mark.skipif(not triton.__version__.startswith("3.9."), reason="each release compiles to other instructions")
def test_the_main_loop_has_few_instructions_for_each_element():
    counts = json.loads(run_python("-m", "tests.backends.count_instructions", TRITON_INTERPRET=None))
    most = {"fp32": 44, "bf16, stochastic": 87, "8bit": 100, "bf16, 8bit, stochastic": 112, "bf16, 8bit, kahan": 145}
    assert [name for name in most if not most[name] / 2 < counts[name] <= most[name]] == [], counts


def test_graph_capture_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        optim.AdamW(random_params()).step()
