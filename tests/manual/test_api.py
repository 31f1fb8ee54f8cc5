"""The API page has every public name, and no other."""

import ast
import dataclasses
import importlib
import re

import pytest
import torch

import optim_hparams
from optim_hparams import optim
from tests.manual.pages import sections, table, text_of
from tests.test_layout import PACKAGE

INTEGRATIONS = [f"integrations.{name}" for name in ("transformers", "lightning", "axolotl", "yahp")]


def names_in(text):
    return set(re.findall(r"`(\w+)[`(]", text))


def exported_by(module):
    """Read from the source, since a trainer may not be installed."""
    path = PACKAGE.joinpath(*module.split("."))
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    return set(ast.literal_eval(re.search(r"^__all__ = (\[.*?])", source, re.DOTALL | re.MULTILINE)[1]))


def members_of(cls, base=object):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return {name for name in {*dir(cls), *fields} - set(dir(base)) if not name.startswith("_")}


@pytest.mark.parametrize("module", ["", "optim", "rules", "hparams", "compat", "trainer", *INTEGRATIONS])
def test_every_exported_name_is_listed(module):
    assert exported_by(module) <= names_in(text_of("api"))


@pytest.mark.parametrize("module", ["optim_hparams", "optim_hparams.optim"])
def test_every_listed_name_exists_and_has_a_docstring(module):
    rows = table("api", module)
    owners = importlib.import_module(module), optim.SGD([torch.zeros(1)])
    for name in (name for row in rows for name in re.sub(r"\(.*?\)", "", row[0]).split(", ")):
        owner = next(owner for owner in owners if hasattr(owner, name))
        assert owner is not owners[0] or getattr(owner, name).__doc__, name


def test_every_public_member_is_listed():
    assert members_of(optim_hparams.Recipe) == {name for row in table("api", "Recipe") for name in row[0].split(", ")}
    assert members_of(optim.ClippingOptimizer, torch.optim.Optimizer) <= names_in(
        sections("api")["optim_hparams.optim"]
    )
    for name, _, described in table("api", "What calls return"):
        cls = getattr(optim_hparams, name)
        foreign_base = next(base for base in cls.__mro__ if not base.__module__.startswith("optim_hparams"))
        assert members_of(cls, foreign_base) <= set(re.findall(r"\w+", described)), name
