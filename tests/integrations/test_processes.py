import sys

import pytest

from tests.helpers import run_python

IMPORTS = """
import sys, torch, optim_hparams, optim_hparams.integrations
optim_hparams.Recipe.load({"learning_rate": 0.1, "num_train_epochs": 1}).build(torch.nn.Linear(1, 1), 5)
print(sorted({"transformers", "lightning", "accelerate"} & set(sys.modules)))
"""


def test_no_trainer_is_imported_unless_its_integration_is():
    assert run_python("-c", IMPORTS) == "[]\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_two_processes_give_the_weights_of_one(tmp_path):
    pytest.importorskip("transformers"), pytest.importorskip("lightning")
    run_python("-m", "tests.integrations.two_processes", tmp_path, OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo")
    assert sorted(path.name for path in tmp_path.glob("passed.*")) == ["passed.0", "passed.1"]
