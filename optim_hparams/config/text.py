"""Reading a file's text, however it was saved."""

from __future__ import annotations

import json
import re
from pathlib import Path

from .._errors import ConfigError, Place, nearest

MAX_BYTES = 2**20
_ODD_SPACE = r"[\xa0\u2000-\u200b\u202f\u3000\ufeff]"

_from_pipes: dict[tuple[int, int, int], bytes] = {}


def _read_bytes(path: Path) -> bytes:
    """A command looks at its file before it loads it, and a pipe gives its content only once."""

    def identity() -> tuple[int, int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino, status.st_mtime_ns

    if path.is_fifo() and identity() in _from_pipes:
        return _from_pipes[identity()]
    with open(path, "rb") as stream:
        raw = stream.read(MAX_BYTES + 1)
    if path.is_fifo():
        _from_pipes[identity()] = raw
    return raw


def read_text(path: Path, named_at: Place | None = None) -> str:
    """`named_at` is where another file refers to this one."""
    try:
        raw = _read_bytes(path)
    except FileNotFoundError:
        siblings = (sibling.name for sibling in path.parent.iterdir()) if path.parent.is_dir() else ()
        guess = nearest(path.name, siblings)
        hint = f"; did you mean {path.with_name(guess)}?" if guess else ""
        raise ConfigError(f"no such file: {path}{hint}", place=named_at) from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', error)}", place=named_at) from None
    if len(raw) > MAX_BYTES:
        raise ConfigError("the file is larger than the limit of 1 MiB", place=Place(str(path)))
    try:
        text = raw.decode(json.detect_encoding(raw))  # UTF-8, -16 or -32, with or without a byte order mark
    except UnicodeDecodeError as error:
        place = Place(str(path), raw.count(b"\n", 0, error.start) + 1)
        raise ConfigError("the file is not UTF-8 or UTF-16 text: save it as UTF-8", place=place) from None
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    # YAML would take such a line for a new top-level key, and those are left alone.
    if odd := re.search(f"^ *{_ODD_SPACE}", text, re.MULTILINE):
        place = Place(str(path), text.count("\n", 0, odd.start()) + 1)
        raise ConfigError("the line starts with a non-breaking or invisible space: indent with spaces", place=place)
    return text


def pasting_fault(line: str) -> str | None:
    """What copying from a web page or a chat has left in a line that cannot be parsed, if anything."""
    if line.lstrip().startswith("```"):
        return "the line is a Markdown code fence: remove it"
    if re.search(_ODD_SPACE, line):
        return "the line holds a non-breaking or invisible space: use a plain one"
    return "the line holds a curly quote: use a straight one" if re.search("[\u2018\u2019\u201c\u201d]", line) else None
