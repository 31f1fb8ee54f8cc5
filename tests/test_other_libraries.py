"""The undocumented names that we use of other libraries are still in their sources."""

import importlib.util
import re
from pathlib import Path

import pytest

USED = {
    "bitsandbytes/optim/optimizer.py": [
        r"self\.mng = ", r"self\.pid2config = ", r"self\.module_weight_config_triple = ", r"self\.is_paged = ",
        r'"__bnb', *(rf'args\["{name}"\] = ' for name in ("optim_bits", "min_8bit_size", "max_unorm", "skip_zeros")),
        *(rf'state\["{name}{n}"\] = ' for name in ("state", "qmap", "absmax") for n in (1, 2)),
    ],
    "torchao/optim/adam.py": [r"self\.bf16_stochastic_round = ", r"self\.block_size = ", r"class _AdamW\("],
    "lightning/pytorch/core/optimizer.py": [r"self\._optimizer = optimizer"],
    "lightning/pytorch/tuner/lr_finder.py": [r"class _ExponentialLR\(", r"def lr\(self\)"],
    "lightning/pytorch/callbacks/finetuning.py": [r"optimizer\.add_param_group\("],
    "accelerate/accelerator.py": [r'getattr\(scheduler, "_is_accelerate_prepared", False\)'],
    "accelerate/optimizer.py": [r"self\.optimizer = optimizer"],
    "accelerate/state.py": [r"def is_initialized\(", r"self\.sync_gradients = "],
    "transformers/trainer.py": [r"def _load_optimizer_and_scheduler\(self, checkpoint"],
}  # fmt: skip


@pytest.mark.parametrize("file", USED)
def test_the_names_are_there(file):
    package, _, inside = file.partition("/")
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"{package} is not installed")
    if package == "torchao" and not (Path(spec.origin).parent / "optim").is_dir():
        pytest.skip("this torchao is older than its `optim` package")
    source = (Path(spec.origin).parent / inside).read_text(encoding="utf-8")
    assert [pattern for pattern in USED[file] if not re.search(pattern, source)] == []
