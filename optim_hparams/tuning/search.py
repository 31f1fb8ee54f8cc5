"""A search, read from a file and checked before its first run."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._errors import ConfigError, fold, nearest, under
from ..config import reading
from ..config.flags import Override, parse_overrides
from ..config.node import SEARCH, Node
from ..hparams.base import from_data
from ..hparams.catalog import RegistryCatalog
from ..recipe import Recipe
from .candidates import SHRINK, Candidate, candidates_of, field_of
from .section import SearchHparams, combinations_of


class SourceSnapshot(NamedTuple):
    """A file as it was when the search began, with the arguments of `Recipe.load`."""

    root: Node
    overrides: list[Override]
    section: str | None
    dialect: str | None
    ignore: list[str]

    def read(self, more: Mapping[str, Any]) -> reading.ParsedSource:
        overrides = [*self.overrides, *parse_overrides(more)]
        return reading.read(self.root, overrides, RegistryCatalog(), self.section, self.dialect, self.ignore)

    def recipe(self, more: Mapping[str, Any]) -> Recipe:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they have been shown once
            return Recipe._from_reading(self.read(more))


class Search:
    """A search that has been read and checked, and has not run.

    Attributes:
        description: What makes it this search and no other. Its budget is no part of that, so that it can be raised.
        name: In the database.
        seed: That of the trials. The fresh runs take the following ones.
        beside_recipes: The trainer's own keys, which are written into each recipe that is saved.
    """

    def __init__(self, source: SourceSnapshot, changes: Mapping[str, Any]) -> None:
        """`changes` replace keys of the file's `search` section."""
        node = source.root.find(SEARCH)
        if node is None and (misspelt := nearest(SEARCH, source.root.children, 0.8)) and misspelt not in source.ignore:
            raise source.root.children[misspelt].error(f"did you mean {SEARCH!r}?", misspelt)
        try:
            with under(SEARCH):
                written = None if node is None else reading.resolved(source.root, node).plain()
                is_mapping = isinstance(written, Mapping | None)  # anything else is refused as it is
                section = from_data(SearchHparams, {**(written or {}), **changes} if is_mapping else written)
                if section.optimizers and source.root.find("optimizer") is None and not source.section:
                    source = source._replace(overrides=[*parse_overrides({"optimizer": "adamw"}), *source.overrides])
            self.source = source
            Recipe._from_reading(source.read({}))  # for its errors and warnings
            with under(SEARCH):
                self.candidates = candidates_of(source.recipe, section)
        except ConfigError as error:
            error.place = error.place or (source.root.locate(error.path) if node is not None else None)
            raise
        varied = (key for candidate in self.candidates for key in candidate.space)
        searched = {fold(field_of("weight_decay" if key == SHRINK else key)) for key in varied}
        for key in (".".join(override.path) for override in source.overrides):
            if fold(field_of(key)) in searched:
                warnings.warn(f"the search replaces the {key} that you gave. To keep it, set `space`", stacklevel=4)
        self.trials, self.seeds = section.trials, section.seeds
        self.seed, self.name = 0, ""
        self.beside_recipes: dict[str, Any] = {}

    @property
    def description(self) -> dict[str, Any]:
        of_optimizers = {
            candidate.name: {"recipe": candidate.recipe({}).to_flat(), "space": candidate.space}
            for candidate in self.candidates
        }
        return json.loads(json.dumps({"optimizers": of_optimizers, **self.beside_recipes, "seed": self.seed}))

    def name_after(self, folder_name: str) -> None:
        """The same command on any machine gives the same name."""
        digest = hashlib.sha256(json.dumps(self.description, sort_keys=True).encode()).hexdigest()
        self.name = f"{folder_name[:100]}-{digest[:12]}"

    def trials_of(self, candidate: Candidate) -> int:
        """No more than there are combinations, since a further one would repeat a run."""
        return min(self.trials, combinations_of(candidate.space) or self.trials)

    @property
    def runs(self) -> int:
        return sum(self.trials_of(candidate) + self.seeds for candidate in self.candidates)


def read_search(
    source: Recipe | reading.Source,
    overrides: Any = (),
    changes: Mapping[str, Any] | None = None,
    section: str | None = None,
    dialect: str | None = None,
    ignore: Any = (),
) -> Search:
    root = reading.root_of(source.to_dict() if isinstance(source, Recipe) else source, RegistryCatalog())
    return Search(SourceSnapshot(root, parse_overrides(overrides), section, dialect, list(ignore)), changes or {})
