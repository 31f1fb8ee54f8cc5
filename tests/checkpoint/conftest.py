import pytest
import torch


@pytest.fixture(autouse=True)
def _without_compiling():
    """torchao compiles its step, which takes long and changes no result."""
    with torch.compiler.set_stance("force_eager"):
        yield
