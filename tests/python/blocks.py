"""The fenced blocks of the README and the docs."""

import re
import textwrap
from typing import NamedTuple

import pytest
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
CLAIMED = set()


def claim(page, phrase):
    """The text of the page's one block that has the phrase."""
    found = [block for block in BLOCKS if block.page == page and phrase in block.text]
    assert len(found) == 1, f"{page} has {len(found)} blocks with {phrase!r}"
    CLAIMED.add(found[0])
    return found[0].text


def covers(page, phrase):
    return pytest.mark.parametrize("text", [claim(page, phrase)], ids=[page])


def unclaimed():
    return [each for each in BLOCKS if each.language != "sh" and each not in CLAIMED]


def execute(text, **names):
    exec(text, names)
    return names
