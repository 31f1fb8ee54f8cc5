"""Parsing a kernel's PTX, and launching it."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from . import arithmetic, transfers  # noqa: F401  # they register the instructions
from .machine import Machine
from .memory import Memory
from .ptx import BITS, HANDLERS, TYPES, Grid, Instruction, Spans, Unknown

LANES_AT_ONCE = 8192


class Kernel:
    """One parsed entry. `reached` says which instructions some thread has run."""

    def __init__(self, text: str) -> None:
        text = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", text.split(".section")[0], flags=re.M)
        head, body = text[text.index(".entry") :].split("{", 1)
        self.parameters = re.findall(r"\.param \.(\w+)[^,)]*?(\w+)\s*[,)]", head)
        self.threads = int(re.search(r"\.(?:req|max)ntid (\d+)", head)[1])
        self.code, self.labels, self.declared = [], {}, {}
        for statement in body.split(";")[:-1]:
            before, statement = re.fullmatch(r"((?:[\s{}]|[$\w]+:(?!:))*)(.*)", statement, re.S).groups()
            self.labels |= dict.fromkeys(re.findall(r"[$\w]+", before), len(self.code))
            if statement.startswith(".reg"):
                kind, names = re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", statement, re.S).groups()
                for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", names):
                    dtype = TYPES[kind] if kind == "pred" else BITS[TYPES[kind].itemsize]
                    self.declared |= dict.fromkeys(
                        [f"{name}{n}" for n in range(int(count))] if count else [name], dtype
                    )
            elif statement and not statement.startswith(".pragma"):
                self.code.append(self._parse(" ".join(statement.split())))
        self.targets = {self.labels[ins.args[0]] for ins in self.code if ins.op == "bra"}
        self.reached = np.zeros(len(self.code), bool)

    @staticmethod
    def _parse(text: str) -> Instruction:
        guard, name, rest = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", text).groups()
        op, *words = name.split(".")
        modifiers = [word for word in words if word not in TYPES]
        if op not in HANDLERS or not HANDLERS[op][1].issuperset(modifiers):
            raise Unknown(text)
        args = [
            arg[1:-1].split(",") if arg[0] == "{" else arg
            for arg in re.findall(r"\{.*?\}|[^,]+", rest.replace(" ", ""))
        ]
        return Instruction(guard, op, modifiers, [word for word in words if word in TYPES], args, text[:160])

    def launch(self, grid: Grid, arguments: Sequence[float], shared_bytes: int, spans: Spans) -> None:
        """`arguments` are numbers and addresses. `spans` are the `(start, stop)` of the memory that it may touch."""
        values = {
            name: np.array([value], "f4" if isinstance(value, float) else "i8").view("u1")
            for (_, name), value in zip(self.parameters, arguments, strict=True)
        }
        memory, blocks, at_once = Memory("global", spans), int(np.prod(grid)), LANES_AT_ONCE // self.threads
        with np.errstate(all="ignore"):
            for first in range(0, blocks, at_once):
                Machine(self, grid, np.arange(first, min(first + at_once, blocks)), values, shared_bytes, memory).run()
