"""The fenced blocks of the README and the docs."""

import re
import textwrap
from typing import NamedTuple

from running import SOURCE


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def blocks_in(page, text):
    for found in re.finditer(r"(?ms)^ *(```+|~~~+) *(\S*).*?\n(.*?)^ *\1 *$", text):
        line = text.count("\n", 0, found.start()) + 1
        yield Block(page, line, found[2], textwrap.dedent(found[3]))


BLOCKS = [
    block
    for path in [SOURCE / "README.md", *sorted(SOURCE.glob("docs/**/*.md"))]
    for block in blocks_in(path.name, path.read_text())
]
