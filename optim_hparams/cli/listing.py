"""List the optimizers and schedules."""

from __future__ import annotations

import argparse

from ..hparams import optimizer_registry, scheduler_registry
from ..hparams.base import annotations_of
from ..hparams.catalog import RegistryCatalog
from ..hparams.other_libraries import LEFT_OUT
from .common import print_table


def run(args: argparse.Namespace) -> None:
    catalog = RegistryCatalog()
    optimizers = (
        (key, catalog.source(key), "yes" if cls._is_fused() else "no", ", ".join(annotations_of(cls)))
        for key, cls in optimizer_registry.items()
    )
    print_table(("optimizer", "source", "fused", "fields"), optimizers)
    print()
    print_table(("not offered", "because"), LEFT_OUT.items())
    print()
    print_table(
        ("schedule", "fields"), ((key, ", ".join(annotations_of(cls))) for key, cls in scheduler_registry.items())
    )
