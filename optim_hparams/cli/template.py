"""Print a commented recipe for an optimizer."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from .._errors import printable
from ..config.yaml_io import dump
from ..hparams import KernelHparams, MuonHparams
from ..hparams.base import default_of
from ..hparams.catalog import RegistryCatalog

_BESIDE_MUON = """\
# Muon takes only the hidden matrices, so AdamW gets the other parameters.
optimizer:
  adamw: {lr: 1e-3}

param_groups:
  rules:
    hidden_matrices:
      kind: hidden_matrix
      optimizer:
        muon:"""
_GROUPS = """
# param_groups:
#   no_decay: [bias, norm, embedding]
#   rules:
#     head: {match: "head.*", lr_mult: 10}
"""
_OPTIONAL_SECTIONS = f"""
# The other sections are optional, and one that is absent does nothing.
{_GROUPS}
# clip: 1.0

# scheduler:
#   cosine_decay: {{t_warmup: 5%, alpha_f: 0.1}}
# max_duration: 15ep

# For `optim-hparams tune`:
# search:
#   optimizers: [adamw, lion, muon, sgd]
#   space: {{lr: auto, weight_decay: auto}}
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="an optimizer, as `list` shows it")


def _field_lines(cls: Any) -> list[str]:
    settings, comments = [], []
    for field in dataclasses.fields(cls):
        value, comment = default_of(field), field.metadata.get("doc", "")
        if value is dataclasses.MISSING:
            value, comment = field.metadata.get("template_default", value), f"Required. {comment}"
        settings.append(dump({field.name: None if value is dataclasses.MISSING else value}).strip())
        comments.append(printable(comment))
    width = max(map(len, settings), default=0)
    return [f"{setting:{width}}  # {comment}" for setting, comment in zip(settings, comments)]


def run(args: argparse.Namespace) -> None:
    catalog = RegistryCatalog()
    cls = catalog.hparams_class(args.name)
    key, sections = catalog.key("optimizer", args.name), _OPTIONAL_SECTIONS
    if cls is MuonHparams:
        print(_BESIDE_MUON, *(f"          {line}" for line in _field_lines(cls)), sep="\n")
        sections = sections.replace(_GROUPS, "")
    else:
        print(f"optimizer:\n  {key}:", *(f"    {line}" for line in _field_lines(cls)), sep="\n")
    print(sections)
    if cls._is_fused():
        print("# kernel:", *(f"#   {line}" for line in _field_lines(KernelHparams)), sep="\n")
