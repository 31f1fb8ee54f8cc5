"""Print a JSON Schema of recipes, for an editor's completion."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from .._decode import field_type
from ..groups.kinds import NO_DECAY_KINDS, OTHER_TOOLS_KINDS
from ..groups.roles import KINDS
from ..hparams import (
    ClipHparams,
    KernelHparams,
    LayerDecayHparams,
    ParamGroupsHparams,
    optimizer_registry,
    scheduler_registry,
)
from ..hparams.base import annotations_of, default_of
from ..hparams.groups import RuleHparams
from ..optim.clip import CLIP_TYPES
from ..optim.options import OPTIONS
from ..tuning.section import AUTO, SearchHparams

Schema = dict[str, Any]

_NULL = {"type": "null"}
_TEXTS = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
_ENDS = {"type": "array", "minItems": 2, "maxItems": 2}
_REFERENCE = {"type": "string", "pattern": r"\$\{"}
# A YAML 1.1 parser hands 1e-3 over as text.
_NUMBER = {"type": ["number", "string"], "pattern": r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$|^\.?inf$|\$\{"}
_SCALARS: dict[Any, Schema] = {
    float: _NUMBER,
    int: _NUMBER,
    str: {"type": "string"},
    bool: {"anyOf": [{"type": "boolean"}, _REFERENCE]},
}


def _any_of(*options: Schema) -> Schema:
    return options[0] if len(options) == 1 else {"anyOf": list(options)}


def _one_or_list(item: Schema) -> Schema:
    return _any_of({"type": "array", "items": item}, item)


def _value(annotation: Any) -> Schema:
    items, is_list, is_optional = field_type(annotation)
    item = _any_of(*(_SCALARS.get(kind, {}) for kind in items))
    value = _one_or_list(item) if is_list else item
    return _any_of(value, _NULL) if is_optional else _any_of(value)


def _section(cls: Any, **special: Schema) -> Schema:
    """Nothing is marked as required, since another file or a flag may supply it."""
    properties = {}
    for field in dataclasses.fields(cls):
        schema = special.get(field.name) or _value(annotations_of(cls)[field.name])
        properties[field.name] = {**schema, "description": field.metadata.get("doc", "")}
        if (default := default_of(field)) is not dataclasses.MISSING:
            properties[field.name]["default"] = default
    described = {"description": (cls.__doc__ or "").strip().partition("\n")[0], "properties": properties}
    return {"type": ["object", "null"], **described, "additionalProperties": False}


def _choice(classes: Mapping[str, Any]) -> Schema:
    properties = {}
    for key, cls in classes.items():
        words = {
            name: _any_of({"enum": list(choices)}, _REFERENCE) for name, choices in getattr(cls, "_words", {}).items()
        }
        properties[key] = _section(cls, **words)
    named = {"type": "object", "properties": properties, "additionalProperties": False, "maxProperties": 1}
    return _any_of(named, {"enum": list(classes)})


def recipe_schema() -> Schema:
    optimizer, schedule = {"$ref": "#/definitions/optimizer"}, {"$ref": "#/definitions/schedule"}
    schedules = _any_of(_one_or_list(schedule), _NULL)
    aliases = [f"{key}_with_warmup" for key in ("cosine", *scheduler_registry)]

    rule = _section(RuleHparams, kind=_one_or_list({"enum": list(KINDS)}))
    rule["properties"]["optimizer"] = optimizer
    for cls in optimizer_registry.values():
        for name, schema in _section(cls)["properties"].items():
            rule["properties"].setdefault(name, {"description": schema["description"]})
    groups = _section(
        ParamGroupsHparams,
        no_decay=_one_or_list({"enum": [*NO_DECAY_KINDS, "all", *OTHER_TOOLS_KINDS]}),
        layer_decay=_any_of(_section(LayerDecayHparams), _NUMBER),
        rules={"type": ["object", "null"], "additionalProperties": rule},
    )
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "optim_hparams recipe",
        "type": "object",
        "properties": {
            "inherits": {**_TEXTS, "description": "Files to build on, relative to this one."},
            "optimizer": optimizer,
            "param_groups": groups,
            "clip": _any_of(_section(ClipHparams, type={"enum": list(CLIP_TYPES)}, scheduler=schedules), _NUMBER),
            "scheduler": schedules,
            "max_duration": {"type": ["string", "integer", "null"], "description": "The run's length, such as 90ep."},
            "search": _section(
                SearchHparams,
                optimizers=_any_of(_one_or_list(optimizer), _NULL),
                space={"type": ["object", "null"], "additionalProperties": {"$ref": "#/definitions/searched"}},
            ),
            "kernel": _section(
                KernelHparams,
                **{name: {"enum": list(option.choices)} for name, option in OPTIONS.items() if option.choices},
            ),
        },
        "definitions": {
            "searched": _any_of(
                {"enum": [AUTO]},
                {"type": "array", "minItems": 1},
                {
                    "type": "object",
                    "properties": {"range": _ENDS, "log_range": _ENDS},
                    "additionalProperties": {"$ref": "#/definitions/searched"},
                },
            ),
            "optimizer": _choice(optimizer_registry),
            "schedule": _choice(
                {k: scheduler_registry[k] for k in (*scheduler_registry, *aliases) if k in scheduler_registry}
            ),
        },
    }


def run(args: argparse.Namespace) -> None:
    print(json.dumps(recipe_schema(), indent=1))
