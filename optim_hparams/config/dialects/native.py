"""Our own sections, in a file whose other top-level keys belong to the trainer."""

from __future__ import annotations

from ..._errors import fold, nearest
from ..node import SECTIONS, Node
from .view import View

_NEAR_MISS = 0.83  # one wrong letter in `kernel`, but not `min_duration` for `max_duration`


def read(view: View) -> dict[str, Node]:
    sections = {name: node for name in SECTIONS if (node := view.child(name)) is not None}
    for name in sections:
        view.mark_read(name)
    absent = [name for name in (*SECTIONS, "inherits") if name not in sections]
    for key, node in view.node.children.items():
        if meant := _misspelt(key, absent):
            raise node.error(f"did you mean {meant!r}? If this key is the trainer's own, name it in `ignore`", key)
    if "optimizer" in sections:
        _refuse_stray_fields(view, sections["optimizer"])
    return sections


def _misspelt(key: str, names: list[str]) -> str | None:
    folded = fold(key)
    if not 3 <= len(folded) <= 16 or folded == "lrscheduler":  # no typo, but another tool's key
        return None
    swapped = (name for name in names if sorted(fold(name)) == sorted(folded) or folded == f"{name}ping")
    return next(swapped, None) or nearest(key, names, _NEAR_MISS)


def _refuse_stray_fields(view: View, optimizer: Node) -> None:
    """`optimizer: adamw` beside `lr: 3e-4` would train with the default lr."""
    if isinstance(optimizer.value, str):
        name = view.resolver.resolve(optimizer, (*view.path, "optimizer")).value
    elif len(optimizer.children) == 1 and not next(iter(optimizer.children.values())).value:
        name = next(iter(optimizer.children))
    else:
        return
    if isinstance(name, str) and view.catalog.key("optimizer", name):
        fields = view.catalog.fields("optimizer", name)
        for field in fields:
            if not fields[field].is_keyword_only and (stray := view.node.find(field)) is not None:
                problem = f"this belongs under the optimizer's name: `optimizer: {{{name}: {{{field}: ...}}}}`"
                raise stray.error(problem, field)
        view.note_if_set(*fields)
