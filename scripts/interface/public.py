"""Says what is public, and reads the headers with libclang, for record.py and reference.py.

A declaration's text is cut from the source, so it does not depend on libclang's version.
"""

import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from clang.cindex import Cursor, TranslationUnit  # type: ignore[import-untyped]

ROOT = Path(__file__).resolve().parents[2]
MODULES = [
    "xfer",
    "xfer.ascend",
    "xfer.torch",
    "xfer.torch.token_switch",
    "xfer.torch.transport",
    "xfer.mooncake",
    "xfer.torchft",
    "xfer.transformers",
    "xfer.accelerate",
]
# The special methods that are public. So is __init__, in a class that programs construct.
PROTOCOLS = {"__await__", "__bool__", "__contains__", "__cuda_array_interface__", "__enter__"}

INTERNAL_NAMES = re.compile(r"detail|XFER_API|XFER_ENUM|XFER_\w+_H(PP)?")
COMMENT_MARKS = re.compile(r"(?m) *\*/$|^ *(/\*|\*|///?<?) ?")


@dataclass
class Declaration:
    cursor: Cursor
    kind: str  # The name of its CursorKind.
    name: str
    scope: str  # Such as "xfer::Store", or "" for the global scope.
    text: str  # On one line, with default values, and without a body.
    body: str  # The code from the end of `text` to the next declaration.
    comment: str
    members: list["Declaration"]

    @property
    def is_redeclaration(self) -> bool:
        """Whether it is a forward declaration, a specialization or a method outside its class."""
        is_forward = self.kind == "CLASS_DECL" and not self.cursor.is_definition()
        return is_forward or f"struct {self.name}<" in self.text or f"::{self.name}(" in self.text


class Header:
    """The public declarations of one file, and the comments that belong to no declaration."""

    def __init__(self, path: Path, unit: TranslationUnit, cursors: list[Cursor]) -> None:
        self._code = bytearray(path.read_bytes())  # Its comments are blanked out below.
        self._comments: dict[int, str] = {}  # By the line that each describes.
        for token in unit.get_tokens(extent=unit.get_extent(str(path), (0, len(self._code)))):
            if token.kind.name == "COMMENT":
                start, end = token.extent.start, token.extent.end
                is_trailing = self._code[start.offset - start.column + 1 : start.offset].strip()
                text = self._comments.pop(start.line, "")
                if not re.match(r"\W+(NOLINT|clang-format)", token.spelling):
                    text += COMMENT_MARKS.sub("", token.spelling) + "\n"
                self._comments[start.line if is_trailing else end.line + 1] = text
                self._code[start.offset : end.offset] = b" " * (end.offset - start.offset)

        lines = ["", *path.read_text().splitlines()]
        self.prose = {
            number: text.strip()
            for number, text in self._comments.items()
            if text and (not lines[number] or lines[number].startswith("#ifndef"))
        }
        self.declarations = list(self._read(cursors, "", len(self._code)))

    def _read(self, cursors: list[Cursor], scope: str, scope_end: int) -> Iterator[Declaration]:
        starts = [each.extent.start.offset for each in cursors]
        for cursor, following in zip(cursors, [*starts[1:], scope_end], strict=False):
            kind, start, end = cursor.kind.name, cursor.extent.start, cursor.extent.end.offset
            if not is_public(cursor):
                continue
            inner = f"{scope}::{cursor.spelling}".strip(":")
            if kind in ("NAMESPACE", "LINKAGE_SPEC"):
                yield from self._read(list(cursor.get_children()), inner, end)
                continue
            # From the start of the line, because an extent leaves out attributes.
            text = self._code[start.offset - start.column + 1 : end].decode()
            members = []
            if kind.startswith(("CLASS_", "STRUCT_DECL", "ENUM_DECL")):
                text = text.partition("{")[0]
                members = list(self._read(list(cursor.get_children()), inner, end))
            text = " ".join(text.replace("\\\n", "").split()).replace("( ", "(")
            comment = self._comments.get(start.line, "").strip()
            body = self._code[end:following].decode()
            yield Declaration(cursor, kind, cursor.spelling, scope, text, body, comment, members)


def is_public(cursor: Cursor) -> bool:
    kind = cursor.kind.name
    if kind == "TYPEDEF_DECL" and cursor.underlying_typedef_type.spelling.endswith(cursor.spelling):
        return False  # In `typedef struct x {...} x`, the struct stands for both.
    return (
        (cursor.kind.is_declaration() or kind == "MACRO_DEFINITION")
        and not kind.endswith(("_PARAMETER", "ACCESS_SPEC_DECL", "FRIEND_DECL"))
        and cursor.access_specifier.name not in ("PRIVATE", "PROTECTED")
        and not INTERNAL_NAMES.fullmatch(cursor.spelling)
    )


def read_headers(include: Path) -> dict[str, Header]:
    """Parses all the headers in `include`/xfer, and returns them by file name."""
    paths = sorted((include / "xfer").iterdir())
    # The libclang wheel has no stddef.h, so the compiler's is used.
    builtins = subprocess.check_output(["cc", "-print-file-name=include"], text=True).strip()
    unit = TranslationUnit.from_source(
        "all.cc",
        ["-std=c++20", f"-I{include}", f"-isystem{builtins}"],
        unsaved_files=[
            ("all.cc", "".join(f"#include <xfer/{path.name}>\n" for path in paths)),
            (str(include / "mpi.h"), "typedef int MPI_Comm;"),  # So that MPI is not needed.
        ],
        options=TranslationUnit.PARSE_SKIP_FUNCTION_BODIES
        | TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD,
    )
    if errors := [str(each) for each in unit.diagnostics if each.severity >= each.Error]:
        raise ValueError("\n".join(["the headers do not compile:", *errors]))
    cursors: dict[str, list[Cursor]] = {}
    for cursor in unit.cursor.get_children():
        cursors.setdefault(str(cursor.location.file), []).append(cursor)
    return {path.name: Header(path, unit, cursors[str(path)]) for path in paths}
