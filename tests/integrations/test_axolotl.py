"""The plugin, on a Trainer that stands in for Axolotl's. The plugin needs only its base class from Axolotl."""

import importlib
import sys
import types
from unittest import mock

import pytest
import torch

from optim_hparams import ConfigError
from tests.integrations.test_transformers import DATA, QUIET, Regression, transformers


class Host(transformers.Trainer):
    """As with LoRA+, the last layer has a higher lr."""

    def create_optimizer(self, *args):
        first, _, last = self.model.layers
        groups = [{"params": first.parameters()}, {"params": last.parameters(), "lr": 0.08}]
        self.optimizer = self.optimizer or torch.optim.AdamW(groups, lr=0.01, weight_decay=0.5)
        return self.optimizer


def trainer_with(file, folder, max_grad_norm=0.0):
    base = types.SimpleNamespace(BasePlugin=object)
    with mock.patch.dict(
        sys.modules, dict.fromkeys(("axolotl", "axolotl.integrations", "axolotl.integrations.base"), base)
    ):
        plugin = importlib.import_module("optim_hparams.integrations.axolotl").Plugin()
    arguments = transformers.TrainingArguments(folder, max_steps=4, max_grad_norm=max_grad_norm, **QUIET)
    trainer = Host(Regression(), arguments, train_dataset=DATA)
    if file is not None:
        plugin.post_trainer_create(file, trainer)
    return trainer


@pytest.mark.parametrize(("file", "max_grad_norm"), [({}, 0.5), ({"clip": 0.5}, 0.0)])
def test_it_reaches_the_hosts_weights_on_our_kernel(file, max_grad_norm, tmp_path):
    ours, stock = trainer_with(file, tmp_path, max_grad_norm), trainer_with(None, tmp_path, 0.5)
    ours.train(), stock.train()
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict())
    assert ours.optimizer.optimizer.backends == {"cpu": 4} and isinstance(ours, Host)


def test_our_sections_apply_on_top_of_the_hosts_groups(tmp_path):
    groups = {"no_decay": ["bias"], "rules": {"half": {"ndim": 2, "lr_mult": 0.5}}}
    trainer = trainer_with({"param_groups": groups, "kernel": {"state_dtype": "bf16"}}, tmp_path, 0.5)
    trainer.train()
    found = {
        name: (own["initial_lr"], own["weight_decay"])
        for own in trainer.optimizer.param_groups
        for name in own["param_names"]
    }
    assert [found[name] for name, _ in trainer.model.named_parameters()] == [
        (0.005, 0.5),
        (0.01, 0),
        (0.04, 0.5),
        (0.08, 0),
    ]
    assert {own["exp_avg"].dtype for own in trainer.optimizer.state.values()} == {torch.bfloat16}
    assert trainer.optimizer.optimizer.clip.threshold == 0.5


def test_two_ways_to_clip_and_a_misspelt_key_are_refused(tmp_path):
    for file, message in (({"clip": 1, "max_grad_norm": 1}, "keep one"), ({"kernel": {"statedtpe": 1}}, "state_dtype")):
        with pytest.raises(ConfigError, match=message):
            trainer_with(file, tmp_path)
