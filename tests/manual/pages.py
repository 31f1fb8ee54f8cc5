"""Reading the manual's code blocks and tables, and running the blocks as a reader would."""

import contextlib
import io
import re
import subprocess
import sys
import warnings
from pathlib import Path

import yaml

from optim_hparams import Recipe, cli
from optim_hparams.hparams import registration, schedule_registry
from tests.helpers import ROOT, environment

# `doctor` gets a process of its own, since this one has Triton interpreted.
PLAIN_COMMAND = r"optim-hparams (?!doctor)([-\w.:/= ]+?)(?: > (\S+))?"
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
INSTALLS = "python3 -m venv"  # how the README's commands begin; .ci/run runs those


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def sections(page):
    """The text under each second-level heading. What comes before the first is under ""."""
    parts = re.split(r"^## (.*)$", text_of(page), flags=re.MULTILINE)
    return dict(zip(["", *parts[1::2]], parts[::2]))


def saved_file(page, name):
    """What the page's block for the file `name` defines."""
    names = {"__name__": Path(name).stem}
    exec(next(code for _, code in FENCE.findall(text_of(page)) if code.startswith(f"# {name}\n")), names)
    return names


def tables(text):
    """Each table's rows, as lists of cells without their backticks."""
    bodies = (found.splitlines()[2:] for found in re.findall(r"^(?:\|.*\n)+", text, re.MULTILINE))
    return [[[cell.strip().replace("`", "") for cell in line[1:-1].split("|")] for line in body] for body in bodies]


def table(page, heading=""):
    """The rows of all of a section's tables."""
    return [row for rows in tables(sections(page)[heading]) for row in rows]


def items(page, heading=""):
    """What each item of a section's lists begins with in backticks, up to its colon."""
    return [item.replace("`", "") for item in re.findall(r"^- (`.*?`):", sections(page)[heading], re.MULTILINE)]


def run_here(words, redirected):
    """Our command's output. Starting a new Python for it would take longer than most commands."""
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors), warnings.catch_warnings():
        warnings.simplefilter("default")
        assert cli.main(words.split()) == 0, errors.getvalue()
    if redirected:
        Path(redirected).write_text(output.getvalue(), encoding="utf-8")
    return errors.getvalue() + ("" if redirected else output.getvalue())


class Reader:
    """Runs blocks in the working directory.

    A block whose first line is a comment with a file's name is saved as that file. A `text` block must be in the
    output of the block before it. In a `sample` block the figures vary, so only its first line must be.
    """

    def __init__(self):
        self.names = {"__name__": "__main__"}
        self._output = ""

    def follow(self, text):
        for language, code in FENCE.findall(text):
            if named := re.match(r"# (\w+\.(?:py|yaml|toml))\n", code):
                Path(named[1]).write_text(code, encoding="utf-8")
            else:
                getattr(self, f"_{language}")(code)

    def _python(self, code):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(code, self.names)
        self._output = output.getvalue()

    def _sh(self, code):
        if code.startswith(INSTALLS):
            return
        commands = [re.fullmatch(PLAIN_COMMAND, line) for line in code.splitlines()]
        if all(commands):
            self._output = "".join(run_here(*command.groups()) for command in commands)
            return
        # A function, so that the commands work in a checkout that is not installed.
        script = f'optim-hparams() {{ "{sys.executable}" -m optim_hparams "$@"; }}\n{code}'
        done = subprocess.run(
            ["bash", "-ec", script], env=environment(TRITON_INTERPRET=None), capture_output=True, text=True, timeout=800
        )
        self._output = done.stdout + done.stderr
        assert done.returncode == 0, self._output

    def _text(self, code):
        for line in code.splitlines():
            assert line in self._output, self._output

    def _sample(self, code):
        assert " ".join(code.splitlines()[0].split()) in " ".join(self._output.split()), self._output

    def _diagram(self, code):
        for path in re.findall(r"\w+/\w+\.py", code):
            assert (ROOT / "optim_hparams" / path).exists()

    def _yaml(self, code):
        Recipe.load(yaml.safe_load(code))

    def _toml(self, code):
        if not (group := re.search(r'\[project.entry-points."(.*)"]', code)):
            Path("block.toml").write_text(code, encoding="utf-8")
            Recipe.load("block.toml")
            return
        assert group[1] in (registration.ENTRY_POINT_GROUP, schedule_registry.ENTRY_POINT_GROUP)
        for module, name in re.findall(r'= "(\w+):(\w+)"', code):
            assert hasattr(sys.modules[module], name)
