"""The compiled kernels in the emulator. `python -m tests.gpu.emulator` runs all of its cases."""

from tests.backends.test_triton import on_recent_triton
from tests.helpers import run_python


@on_recent_triton
def test_a_few_cases_of_each_kind():
    assert "15 of 15 hold" in run_python("-m", "tests.gpu.emulator", "quick", TRITON_INTERPRET=None)
