import pytest
from accelerate.state import AcceleratorState, GradientState

from tests.helpers import ROOT
from tests.manual.pages import Reader


@pytest.fixture
def reader(tmp_path, monkeypatch, scratch_registry):
    """In a folder that stands in for a clone."""
    for name in ("docs", "examples", "yamls"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    AcceleratorState._reset_state(reset_partial_state=True)  # which an earlier test's Trainer has set for the process
    GradientState._reset_state()
    return Reader()
