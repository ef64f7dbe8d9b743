"""Prints everything that programs may rely on, one fact per line.

    PYTHONPATH=build/release/python python scripts/interface/record.py build/release

tests/python/interface/interface.txt holds the output. A release may add lines to that file, but may
not remove or change any.
"""

import argparse
import enum
import importlib
import inspect
import re
import subprocess
import typing
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType

from public import MODULES, PROTOCOLS, ROOT, Declaration, read_headers

COMMANDS = [
    "",
    "info",
    "check",
    "status",
    "store serve",
    "store stats",
    "compare",
    "analyze",
    "merge",
]
# Their constructors are private: programs get them from xfer's functions.
MADE_BY_XFER = {"Batch", "Communicator", "CompressionState", "DeviceArray", "Future", "Request"}
MADE_BY_XFER |= {"Array", "Origin", "Peer", "Routing", "StoreResult", "StoreStats"}


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def symbols(build: Path) -> Iterator[str]:
    library = build / "lib/libxfer.so"
    for symbol in output_of("nm", "-D", "--defined-only", "-j", library).split():
        yield f"symbol {symbol}"
    yield from (
        f"soname {n}" for n in re.findall(r"soname: \[(.*)\]", output_of("readelf", "-d", library))
    )


def c_facts(declaration: Declaration) -> Iterator[str]:
    name, cursor, members = declaration.name, declaration.cursor, declaration.members
    value = declaration.text.removeprefix(f"#define {name} ")
    match declaration.kind:
        case "FUNCTION_DECL":
            arguments = ", ".join(each.spelling for each in cursor.type.argument_types()) or "void"
            head = f"{cursor.result_type.spelling} {name}".replace("* ", "*")
            yield f"function {head} ({arguments})"
        case "TYPEDEF_DECL":
            yield f"callback {declaration.text.removeprefix('typedef ')}"
        case "ENUM_DECL":
            yield from (f"constant {each.name} = {each.cursor.enum_value}" for each in members)
        case "STRUCT_DECL":
            for each in members:
                yield f"field {name}: {each.text} at {each.cursor.get_field_offsetof() // 8}"
            if members and members[0].text != "size_t size":  # With that field, a struct may grow.
                yield f"size {name} = {cursor.type.get_size()}"
        case "MACRO_DEFINITION" if name.endswith("_INIT"):
            # Field by field, since a struct that has an initializer may grow.
            for position, field in enumerate(re.findall(r"\{.*?\}|\w[^,]*", value[1:-1])):
                yield f"initializer {name}[{position}] = {field}"
        case "MACRO_DEFINITION":
            if not name.startswith("XFER_VERSION"):
                yield f"constant {name} = {int(value.strip('()'))}"
        case kind:
            raise ValueError(f"{name} is a {kind}, which the record has no form for")


def inline_facts(declarations: list[Declaration], *, in_struct: bool = False) -> Iterator[str]:
    for position, each in enumerate(declarations):
        # A program may initialize the fields of a struct in order.
        order = f" at {position}" if in_struct and each.kind == "FIELD_DECL" else ""
        yield f"inline {each.scope or 'global'}: {each.text}{order}"
        yield from inline_facts(each.members, in_struct=f"struct {each.name}" in each.text)


def header_facts(include: Path) -> Iterator[str]:
    for name, header in read_headers(include).items():
        yield f"header {name}"
        if name.endswith(".hpp") or name == "mpi.h":  # These have no symbols in the library.
            yield from inline_facts(header.declarations)
        else:
            yield from (fact for each in header.declarations for fact in c_facts(each))


def parameters(name: str, function: FunctionType) -> Iterator[str]:
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name in ("self", "cls"):
            continue
        how = f"at {place}" if each.kind <= each.POSITIONAL_OR_KEYWORD else each.kind.description
        yield f"python {name}({each.name}) {how}"
        if each.default is not each.empty:
            yield f"python {name}({each.name}) defaults to {each.default!r}"


def python_facts(name: str, value: object) -> Iterator[str]:
    yield f"python {name}"
    function = getattr(value, "__func__", value)
    if isinstance(function, FunctionType):
        yield from parameters(name, function)
    elif isinstance(value, enum.Enum):
        yield f"python {name} = {value.value!r}"
    elif isinstance(value, property) and value.fset:
        yield f"python {name} may be set"
    elif typing.get_origin(value) is typing.Literal:
        yield from (f"python {name} may be {each!r}" for each in typing.get_args(value))
    elif isinstance(value, type) and value.__module__.startswith("xfer"):
        yield from class_facts(name, value)


def class_facts(name: str, value: type) -> Iterator[str]:
    members: dict[str, object] = {}
    for base in reversed(value.__mro__):
        if base.__module__.startswith("xfer"):
            members |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
        if base is not value and issubclass(base, Exception):
            yield f"python {name} is a {base.__name__}"
    special = PROTOCOLS if value.__name__ in MADE_BY_XFER else PROTOCOLS | {"__init__"}
    for member, inner in members.items():
        if not member.startswith("_") or member in special:
            yield from python_facts(f"{name}.{member}", inner)


def module_facts(module: ModuleType) -> Iterator[str]:
    for name in module.__all__:
        yield from python_facts(f"{module.__name__}.{name}", getattr(module, name))


def flags(build: Path) -> Iterator[str]:
    for command in ["xfer-bench", *(f"xfer {each}".strip() for each in COMMANDS)]:
        program, *words = command.split()
        manual = output_of(build / "bin" / program, *words, "--help")
        for names in re.findall(r"^ {2,}(-[\w-]+(?:, *-[\w-]+)*)", manual, re.MULTILINE):
            yield from (f"flag {command} {each.strip()}" for each in names.split(","))


def settings(build: Path) -> Iterator[str]:
    table = output_of(build / "bin/xfer", "info", "--markdown")
    for key, values in re.findall(r"^\| `(\w+)` \| (.*?) \|", table, re.MULTILINE):
        yield f"setting {key}"
        if re.fullmatch(r"([a-z]\w+, )*[a-z]\w+ or [a-z]\w+", values):
            yield from (f"setting {key} may be {each}" for each in re.split(", | or ", values))


def config_keys() -> Iterator[str]:
    """Those of a file's sections, each of which is named by the function that reads it."""
    source = (ROOT / "src/config/config_file.cc").read_text()
    for section, body in re.findall(r"^\S.* read_(\w+)\(.*\{\n((?:(?: .*)?\n)*)", source, re.M):
        for keys in re.findall(r"allow_only\(Keys\{(.*?)\}", body, re.DOTALL):
            yield from (f"config key {section} {key}" for key in re.findall(r'"(\w+)"', keys))
    header = (ROOT / "src/config/config_file.h").read_text()
    (keys,) = re.findall(r"kCaseKeys = \{(.*?)\}", header, re.DOTALL)
    yield from (f"config key case {key}" for key in re.findall(r'"(\w+)"', keys))


def metrics() -> Iterator[str]:
    (table,) = re.findall(r"kMetrics = (.*?);$", (ROOT / "tools/store.cc").read_text(), re.S | re.M)
    yield from (f"metric xfer_store_{name}" for name in re.findall(r'\{"(\w+)"', table))


def wire_version() -> Iterator[str]:
    header = (ROOT / "src/net/wire.h").read_text()
    yield from (f"wire version {each}" for each in re.findall(r"kProtocolVersion = (\d+)", header))


def facts(build: Path) -> list[str]:
    found = {*symbols(build), *header_facts(ROOT / "include"), *wire_version()}
    found |= {*flags(build), *settings(build), *config_keys(), *metrics()}
    for name in MODULES:
        found.update(module_facts(importlib.import_module(name)))
    return sorted(found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build with the benchmark")
    print("\n".join(facts(parser.parse_args().build)))
