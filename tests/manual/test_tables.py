"""The manual's reference tables say what the code does."""

import dataclasses
import inspect
import re

import pytest

from optim_hparams import ClipHparams, Recipe, cli, compat, registry, scheduler_registry
from optim_hparams.config.dialects import DIALECTS
from optim_hparams.groups.kinds import NO_DECAY_KINDS, OTHER_TOOLS_KINDS
from optim_hparams.hparams import ParamGroupsHparams, SchedulerHparams, other_libraries
from optim_hparams.hparams.base import default_of
from optim_hparams.hparams.groups import RuleHparams
from optim_hparams.optim.clip import CLIP_TYPES
from optim_hparams.optim.options import OPTIONS, defaults_of
from tests.helpers import FUSED, ROOT
from tests.manual.pages import PAGES, items, sections, table, text_of
from tests.test_layout import MAY_IMPORT, PACKAGE

ADD_ONS, CHOICES = defaults_of("add-on"), {name: option.choices for name, option in OPTIONS.items()}


def names(cls):
    return [field.name for field in dataclasses.fields(cls)]


def spelt(value):
    if isinstance(value, list):
        return f"[{', '.join(map(spelt, value))}]"
    if isinstance(value, float):
        return f"{value:g}".replace("e-0", "e-")
    if value is None:
        return "null"
    return "(required)" if value is dataclasses.MISSING else str(value).lower()


def defaults(cls, without=()):
    fields = (field for field in dataclasses.fields(cls) if field.name not in without)
    return ", ".join(f"{field.name} {spelt(default_of(field))}" for field in fields)


def fused_row(key):
    cls = registry[key]
    style = cls.optimizer_cls.decay_style_of(cls(lr=1)._values())
    return [key, cls.optimizer_cls.__name__, style, defaults(cls, without=ADD_ONS)]


def test_fused_optimizers():
    assert table("optimizers", "Fused optimizers") == list(map(fused_row, FUSED))


def test_add_ons():
    assert [row[:2] for row in table("optimizers", "Add-ons")] == [[name, spelt(off)] for name, off in ADD_ONS.items()]


def test_muons_own_fields():
    listed = {name for row in table("optimizers", "Muon") for name in row[0].split(", ")}
    assert listed == set(names(registry["muon"])) - set(names(registry["sgd"]))


def test_the_packages_and_what_they_may_import():
    rows = table("architecture")
    assert {row[0] for row in rows} == {name for name in MAY_IMPORT if not name.startswith("_")}
    for number, (name, _, imports) in enumerate(rows):
        if imports == "all above":
            assert {row[0] for row in rows[:number]} <= MAY_IMPORT[name]
        else:
            assert set(imports.replace(",", "").split()) == MAY_IMPORT[name]


def test_the_files_that_the_architecture_names_exist():
    paths = re.findall(r"`(\w+/\w+\.py)`", text_of("architecture"))
    assert paths
    assert [path for path in paths if not ((ROOT / path).exists() or (PACKAGE / path).exists())] == []


def test_other_optimizers():
    rows = table("optimizers", "Other libraries' optimizers")
    listed = {key: source for source, keys in rows for key in keys.split(", ")}
    assert listed == {key: registry._sources[key] for key in registry if key not in FUSED}
    assert all(f"`{key}` is not offered" in " ".join(text_of("optimizers").split()) for key in other_libraries.LEFT_OUT)


def test_schedules():
    assert [row[:2] for row in table("schedules", "Shapes")] == [
        [key, defaults(cls, without=names(SchedulerHparams))] for key, cls in scheduler_registry.items()
    ]


@pytest.mark.parametrize(
    ("page", "heading", "expected"),
    [
        ("recipes", "", names(Recipe)),
        ("command", "", cli._COMMANDS),
        ("groups", "", names(ParamGroupsHparams)),
        ("groups", "What does not decay", [*NO_DECAY_KINDS, "all", *OTHER_TOOLS_KINDS]),
        ("groups", "Rules", [*names(RuleHparams), "optimizer"]),
        ("clipping", "Types of clipping", CLIP_TYPES),
        ("clipping", "In a recipe", names(ClipHparams)),
        ("clipping", "Non-finite gradients", CHOICES["nonfinite"]),
        ("precision", "Rounding of 16-bit weights", CHOICES["rounding"]),
        ("precision", "State", CHOICES["state_dtype"]),
        ("optimizers", "Back ends", set(CHOICES["backend"]) - {"auto"}),
        ("moving", "Dialects", DIALECTS),
        ("optimizers", "Options", defaults_of("optimizer", "storage")),
    ],
)
def test_a_table_has_every_choice(page, heading, expected):
    assert {name.split()[0] for row in table(page, heading) for name in row[0].split(", ")} == set(expected)


def test_other_projects_signatures():
    def signature(name):
        thing = getattr(compat, name)
        arguments = inspect.signature(thing.__init__ if isinstance(thing, type) else thing)
        shown = (a.name + ("" if a.default is a.empty else f"={a.default}") for a in arguments.parameters.values())
        return f"{name}({', '.join(shown).removeprefix('self, ')})"

    shown = re.findall(r"\w+\(.*?\)", " ".join(items("moving", "Other projects' functions")))
    assert set(shown) == set(map(signature, compat.__all__))


def test_the_readme_links_every_page():
    assert set(re.findall(r"\(docs/(\w+)\.md\)", sections("README")["Manual"])) == set(PAGES) - {"README"}
