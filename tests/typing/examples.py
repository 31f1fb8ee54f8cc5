"""The manual's Python as files for a type checker: `python -m tests.typing.examples FOLDER`."""

import re
import shutil
import sys
from pathlib import Path

from tests.manual.pages import FENCE, PAGES, sections, text_of

SEPARATE_SECTIONS = ("trainers",)  # each goes on from the page's opening, and not from the section before


def programs_of(page):
    if page not in SEPARATE_SECTIONS:
        return {page: text_of(page)}
    parts = sections(page)
    return {f"{page}_{number}": parts[""] + text for number, text in enumerate(list(parts.values())[1:], 1)}


def write_examples(folder):
    """A page's blocks become one module. A block that names its file becomes that file."""
    for page in PAGES:
        for name, text in programs_of(page).items():
            blocks = []
            for code in (code for language, code in FENCE.findall(text) if language == "python"):
                if named := re.match(r"# (\w+\.py)\n", code):
                    (folder / named[1]).write_text(code, encoding="utf-8")
                else:
                    blocks.append(code)
            if blocks:
                (folder / f"page_{name}.py").write_text("\n".join(blocks), encoding="utf-8")
    shutil.copy(Path(__file__).with_name("usage.py"), folder)
    return sorted(path.name for path in folder.glob("*.py"))


if __name__ == "__main__":
    write_examples(Path(sys.argv[1]))
