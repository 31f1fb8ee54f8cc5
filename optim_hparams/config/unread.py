"""Finding the keys of a file that plainly concern optimisation, and that its reader did not read."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from .._errors import fold
from .node import Node

Path = tuple[str, ...]

# A key counts if its words hold one of these...
_PLAIN = re.compile(
    r"\b(lrs?|learning ?rate|weight ?decay|(max ?)?grad(ients?)? ?(clip\w*|norm)|clip\w* grad\w*"
    r"|adam (beta\d?s?|eps\w*)|state dtype|nonfinite|cautious"
    r"|(un)?(freeze|freezing|frozen)|trainable"  # what is trained at all
    r"|(bits?|paged) (adam|optim|lion)\w*|(adam|optim|lion)\w* (state )?(in )?(bits?|paged))\b"  # 8-bit state
)
# ...or if they give the run's length and no other, as `max_train_steps` does and `save_steps` does not...
_LENGTH = re.compile(r"((max|num|n|total|train|training) )+(steps?|iters?|iterations|updates|epochs?)|epochs")
_TRAINING_BLOCKS = re.compile(r"train|fit|optim|solver|run$|hyper|args|param")  # an evaluation has a length too
# ...or if they hold one of these and are otherwise all neutral. So `clip_model` and `noise_scheduler` do not count.
_TOPICS = frozenset(
    "decay wd warmup warmups warm cooldown sched schedule scheduler schedulers clip clipping ema optim".split()  # noqa: SIM905
)
_NEUTRAL = frozenset(
    """
    algorithm args batches conf config end epoch epochs factor final frac fraction global init initial iter iterations
    iters kwargs layer layerwise max min milestones mode name no norm num param params pct percent proportion rate ratio
    samples start step steps style t threshold tokens type up updates use val value
    """.split()  # noqa: SIM905
)
_WHOLE_KEYS = ("maxnorm", "modelema", "optimwrapper")
_AT_THE_TOP = ("momentum", "betas", "beta1", "beta2")  # deeper down they may be a batch norm's, or a diffusion's
_EMA_SWITCHES = ("ema", "useema", "modelema")
_OTHERS_BLOCKS = re.compile(r"profil|hydra|wandb|logg")
_OFF = re.compile(r"none|null|false|no|off|-1(\.0*)?|", re.IGNORECASE)
_ZERO = re.compile(r"0+(\.0*)?")


def _words(key: str) -> list[str]:
    return re.findall(
        r"[a-z]+(?:\d+(?![\db]))?", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", key[:200]).lower()
    )


def concerns_optimisation(key: str, node: Node, blocks: Path) -> bool:
    """`blocks` are the keys above it."""
    words = _words(key)
    if _LENGTH.fullmatch(" ".join(words)):
        return not blocks or _TRAINING_BLOCKS.search(fold(blocks[-1])) is not None
    if words == ["clip"]:  # as often as not, it is the model of that name
        return re.match(r"[\d.]", str(node.value)) is not None
    is_topic = not _TOPICS.isdisjoint(words) and _TOPICS.union(_NEUTRAL).issuperset(words)
    is_known = fold(key) in _WHOLE_KEYS or (not blocks and fold(key) in _AT_THE_TOP)
    return is_topic or is_known or bool(_PLAIN.search(" ".join(words)))


def is_off(key: str, node: Node) -> bool:
    """A decay of 0 is not off, since the optimizer's own default may not be 0."""
    if isinstance(node.value, dict | list):
        enabled = node.find("enabled")
        return not node.value or (enabled is not None and is_off("enabled", enabled))
    text = str(node.value).strip()
    is_zero = _ZERO.fullmatch(text) is not None and fold(key) not in ("weightdecay", "wd")
    return node.problem is None and (is_zero or _OFF.fullmatch(text) is not None)


def unread_keys(root: Node, read: Collection[Path], used: Collection[int] = ()) -> list[str]:
    """The dotted paths. `read` has folded paths, and `used` the ids of values that YAML's aliases brought along."""
    partly_read = {path[:length] for path in read for length in range(len(path))}
    seen: set[int] = set()

    def walk(node: Node, path: Path, folded: Path) -> Iterator[str]:
        if not isinstance(node.value, dict | list) or id(node.value) in seen:  # an alias repeats a block
            return
        seen.add(id(node.value))
        items = node.value.items() if isinstance(node.value, dict) else enumerate(node.value)
        switches = [(key, child) for key, child in node.children.items() if fold(key) in _EMA_SWITCHES]
        ema_is_off = any(is_off(key, child) for key, child in switches)
        for key, child in ((str(key), child) for key, child in items):
            here = (*folded, fold(key))
            if ema_is_off and "ema" in _words(key):  # such as ema_params
                continue
            if here in read or id(child.value) in used or is_off(key, child):
                continue
            if here not in partly_read and concerns_optimisation(key, child, path):
                yield ".".join((*path, key))
            elif not _OTHERS_BLOCKS.search(here[-1]):
                yield from walk(child, (*path, key), here)

    return [] if () in read else list(walk(root, (), ()))


def value_ids(node: Node) -> Iterator[int]:
    """The ids of the texts under `node`. A YAML alias gives the very object that its anchor holds."""
    if isinstance(node.value, dict | list):
        for child in node.value.values() if isinstance(node.value, dict) else node.value:
            yield from value_ids(child)
    elif isinstance(node.value, str) and len(node.value) > 1 and node.place and node.place.line:
        yield id(node.value)
