"""Writes docs/reference/ from the headers' comments and the Python docstrings.

It needs the packages of python/requirements.txt, but no build. After writing the pages, it fails if
a public name has no description. An overload without a comment shares the description of the
overload before it. In Python, a class's docstring also covers its attributes and its constructor.
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
from public import MODULES, PROTOCOLS, ROOT, Declaration, Header, read_headers

FIRST_HEADERS = ["xfer.h", "xfer.hpp", "resources.hpp", "tensor.h", "endpoint.h", "tensor.hpp"]
PREFACE = "# {} reference\n\n`scripts/interface/reference.py` generates this page from {}.\n"
MISSING = "no description"


def entry(signatures: list[str], text: str, members: str = "") -> str:
    code = "<br>".join(f"`{each}`" for each in signatures)
    joint = "" if not text else ": " if len(code) < 50 else "<br>"
    return "- " + textwrap.indent(f"{code}{joint}{text}\n{members}", "  ").lstrip()


def markdown(comment: str) -> str:
    text = re.sub(r"---- (.*?) -{4,}", r"### \1", comment)
    text = re.sub(r"(?m)^- ", "* ", text)  # So that a list does not run into the list of entries.
    return re.sub(r"<xfer/[\w.]+>", r"`\g<0>`", text)


def signature(declaration: Declaration) -> str:
    text = re.sub(r"^typedef XFER_ENUM\((\w+)\)", r"enum \1", declaration.text)
    return re.sub(r"^typedef (?=struct)|\b(XFER_API|static inline|inline) |(?<=_INIT) .*", "", text)


def header_entries(declarations: list[Declaration], c_functions: set[str]) -> dict[int, str]:
    """Returns the entries by line. A C++ wrapper's entry refers to the C functions it calls."""
    groups: list[list[Declaration]] = []
    for each in (each for each in declarations if not each.is_redeclaration):
        if groups and not each.comment and each.name == groups[-1][0].name:
            groups[-1].append(each)
        else:
            groups.append([each])
    entries = {}
    for first, *overloads in groups:
        text = markdown(first.comment) or MISSING
        for name in re.findall(r"xfer_\w+", first.body) if first.scope and first.comment else []:
            if name in c_functions and name not in text:
                text += f" See `{name}`."
        signatures = [signature(each) for each in (first, *overloads)]
        members = "".join(header_entries(first.members, c_functions).values())
        entries[first.cursor.extent.start.line] = entry(signatures, text, members)
    return entries


def header_page(headers: dict[str, Header], *, is_cpp: bool) -> Iterator[str]:
    everything = [each for header in headers.values() for each in header.declarations]
    c_functions = {each.name for each in everything if each.kind == "FUNCTION_DECL"}
    c_functions = {name for name in c_functions if not re.search("_destroy|_last_error", name)}
    for name in dict.fromkeys([*FIRST_HEADERS, *headers]):
        declarations = [each for each in headers[name].declarations if bool(each.scope) == is_cpp]
        entries = header_entries(declarations, c_functions)
        if name.endswith(".hpp") == is_cpp:
            entries |= {n: f"\n{markdown(text)}\n\n" for n, text in headers[name].prose.items()}
        if entries:
            yield f"\n## [`<xfer/{name}>`](../../include/xfer/{name})\n\n"
            yield from (entries[line] for line in sorted(entries))


class CommentsAsDocstrings(griffe.Extension):
    """Describes an attribute by the comment at the end of its line, or on the line before."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        if not attr.docstring and attr.lineno:
            before, line = ["", *attr.module.lines][attr.lineno - 1 : attr.lineno + 1]
            if found := re.search(r"  # (.*)", line) or re.match(r" *# (.*)", before):
                attr.docstring = griffe.Docstring(found[1])


def class_members(owner: griffe.Class) -> Iterator[str]:
    """Yields the class's own members, and then those of each base in turn."""
    for name in dict.fromkeys(name for each in [owner, *owner.mro()] for name in each.members):
        member = owner[name]
        if name == "__init__" and member.lineno and not member.inherited:
            # Only the package can call a constructor that takes one of its private objects.
            if not re.search(r"_native\.|Queue|Operand", member.signature()):
                yield python_entry(member, owner.name, default_text="")
        elif name in PROTOCOLS or not name.startswith("_"):
            needs_text = member.is_function or "property" in member.labels
            if not str(getattr(member, "value", "")).startswith("in_background("):
                yield python_entry(member, name, default_text=MISSING if needs_text else "")


def python_entry(member: griffe.Object | griffe.Alias, name: str, default_text: str) -> str:
    target = member.final_target if isinstance(member, griffe.Alias) else member
    text = target.docstring.value if target.docstring else default_text
    if isinstance(target, griffe.Class):
        private = {base.name for base in target.resolved_bases if "Error" not in base.name}
        bases = ", ".join(str(base) for base in target.bases if str(base) not in private)
        head = f"class {name}({bases})".removesuffix("()")
        return entry([head], text, "".join(class_members(target)))
    if isinstance(target, griffe.Function):
        code = target.signature(return_type=True, name=name).replace("(/, ", "(")
        siblings = target.parent.attributes.values() if target.parent else []
        twins = [each.name for each in siblings if str(each.value) == f"in_background({name})"]
        return entry([code.removesuffix(" -> None"), *(f"{n}(...) -> Future" for n in twins)], text)
    assert isinstance(target, griffe.Attribute)
    code = f"{name}: {target.annotation}" if target.annotation else name
    if target.value and f"self.{name}" not in target.source:  # Not what __init__ assigns.
        code += f" = {target.value}"
    return entry([code], f"{text} It can be set." if target.docstring and target.setter else text)


def python_page(sources: Path) -> Iterator[str]:
    hooks = griffe.load_extensions(CommentsAsDocstrings())
    package = griffe.load("xfer", search_paths=[sources], extensions=hooks, allow_inspection=False)
    for name in MODULES:
        module = package.modules_collection[name]
        yield f"\n## `{name}`\n\n{module.docstring.value}\n\n"
        for public in module.exports:
            if f"{name}.{public}" not in MODULES:
                yield python_entry(module[public], f"{name}.{public}", default_text=MISSING)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=ROOT, help="the source tree")
    root = parser.parse_args().root

    headers = read_headers(root / "include")
    in_headers = "the headers. [api.md](../api.md) is the guide"
    in_cpp = f"{in_headers}. See also [c.md](c.md)"
    in_python = "the docstrings. [python.md](../python.md) is the guide"
    (root / "docs/reference").mkdir(parents=True, exist_ok=True)
    missing: list[str] = []
    for name, language, source, parts in [
        ("c.md", "C", in_headers, header_page(headers, is_cpp=False)),
        ("cpp.md", "C++", in_cpp, header_page(headers, is_cpp=True)),
        ("python.md", "Python", in_python, python_page(root / "python")),
    ]:
        page = re.sub(r"\n{3,}", "\n\n", PREFACE.format(language, source) + "".join(parts))
        (root / "docs/reference" / name).write_text(page)
        for code in re.findall(rf"(?m)- `(.*)`(?:: |<br>){MISSING}$", page):
            missing.append(f"{name}: {MISSING} of {code}\n")
    sys.stderr.writelines(missing)
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main())
