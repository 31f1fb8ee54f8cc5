import os

import pytest

from tests.helpers import ROOT, run_python
from tests.typing.examples import write_examples

# Examples reuse names such as `optimizer`. The trainers are left unread, since reading them takes minutes.
SETTINGS = """
[mypy]
follow_imports = silent
check_untyped_defs = True
allow_redefinition = True
local_partial_types = True
warn_unused_ignores = True
[mypy-accelerate.*,bitsandbytes.*,datasets.*,lightning.*,peft.*,transformers.*,trl.*,torchtitan.*,llamafactory.*,llvmlite.*,triton.*,sklearn.*,sympy.*]
follow_imports = skip
ignore_missing_imports = True
"""


def test_the_manuals_examples_pass_mypy_as_a_users_code(tmp_path):
    pytest.importorskip("mypy")
    files = write_examples(tmp_path)
    assert {"page_README.py", "usage.py"} < set(files)
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    report = run_python("-m", "mypy", "--cache-dir", os.devnull, *files, cwd=tmp_path, MYPYPATH=ROOT, PYTHONPATH=None)
    assert f"no issues found in {len(files)} source files" in report
