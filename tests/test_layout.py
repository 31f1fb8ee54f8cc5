"""Imports go one way."""

import ast
import graphlib
import importlib.util

import pytest

from tests.helpers import ROOT

PACKAGE = ROOT / "optim_hparams"
SHARED = {
    "_errors",
    "_decode",
    "_files",
    "_folders",
    "_nested",
    "_numbers",
    "_callers",
    "_plots",
    "_tables",
    "_signals",
    "_torch",
}  # helpers that import only each other
MAY_IMPORT = {
    "rules": set(),
    "compiler": {"rules"},
    "backends": {"compiler", "rules"},
    "params": {"backends", "compiler", "rules"},
    "step": {"params", "backends", "compiler", "rules"},
    "foreign": set(),
    "migrate": {"params", "compiler"},
    "checkpoint": {"migrate", "step", "params", "compiler", "schedules", "foreign"},
    "optim": {"migrate", "foreign", "schedules", "checkpoint", "step", "params", "backends", "compiler", "rules"},
    "groups": set(),
    "schedules": {"migrate"},
    "hparams": {"migrate", "rules", "optim", "checkpoint", "params", "compiler", "groups", "schedules", "config"},
    "config": {"foreign"},
    **dict.fromkeys(SHARED, frozenset()),
}
for name in ("recipe", "compat", "integrations", "trainer", "tuning", "cli", "__main__", "__init__"):
    MAY_IMPORT[name] = {*MAY_IMPORT, "__version__"}
ONLY_IN = {"yahp": "hparams", "llvmlite": "backends", "triton": "backends", "hydra": "config", "optuna": "tuning"}
ONLY_IN |= {"transformers": "integrations", "lightning": "integrations", "axolotl": "integrations"}


def imported_by(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ([*module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("part", sorted(MAY_IMPORT))
def test_imports_go_one_way(part):
    paths = [*(PACKAGE / part).rglob("*.py"), *PACKAGE.glob(f"{part}.py")]
    assert paths
    for path in paths:
        for top, *rest in imported_by(path):
            assert ONLY_IN.get(top, part) == part or path.stem == top, f"{path} imports {top}"
            assert top != "optim_hparams" or rest[0] in {part, *SHARED, *MAY_IMPORT[part]}, f"{path} imports {rest}"


def test_every_part_has_a_place_in_the_order():
    assert {path.stem for path in PACKAGE.iterdir()} - {"__pycache__", "py"} == set(MAY_IMPORT)


def test_no_files_import_each_other():
    """Not through others either, and not even for types."""

    def file_of(parts):
        candidates = (ROOT.joinpath(*parts[:length]) for length in range(len(parts), 0, -1))
        return next(p for stem in candidates for p in (stem.with_suffix(".py"), stem / "__init__.py") if p.is_file())

    root = PACKAGE / "__init__.py"  # it names everything, lazily
    graph = {
        path: {file_of(parts) for parts in imported_by(path) if parts[0] == "optim_hparams"} - {path, root}
        for path in PACKAGE.rglob("*.py")
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)
