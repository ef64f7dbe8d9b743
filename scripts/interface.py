"""Lists all that programs may rely on, one fact a line, as interface.txt records it.

    PYTHONPATH=build/release/python python scripts/interface.py build/release > interface.txt

A release may add lines to that file. It may neither remove nor change one.
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType

ROOT = Path(__file__).resolve().parents[1]
# mpi.h is all inline, and needs MPI.
HEADERS = sorted(path for path in (ROOT / "include/xfer").glob("*.h") if path.name != "mpi.h")
MODULES = ["xfer", "xfer.ascend", "xfer.torch"]
COMMANDS = ["", "info", "check", "status", "store serve", "store stats", "compare", "analyze"]


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def symbols(build: Path) -> Iterator[str]:
    library = build / "lib/libxfer.so"
    for symbol in output_of("nm", "-D", "--defined-only", "-j", library).split():
        yield f"symbol {symbol}"
    yield from (
        f"soname {n}" for n in re.findall(r"soname: \[(.*)\]", output_of("readelf", "-d", library))
    )


def c_printers(code: str) -> Iterator[str]:
    """Statements that print each constant's value, and each field's type and place."""
    enums = "".join(re.findall(r"XFER_ENUM\(\w+\) \{(.*?)\}", code, re.DOTALL))
    macros = re.findall(r"^#define (XFER_(?!VERSION)\w+) \(?-?\d", code, re.MULTILINE)
    for name in [*re.findall(r"XFER_\w+", enums), *macros]:
        yield f'printf("constant {name} = %lld\\n", (long long){name});'
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", code, re.DOTALL):
        fields = [" ".join(field.split()) for field in body.split(";")[:-1]]
        for field in fields:
            for member in re.findall(r"(\w+)(?:\[.*?\])?(?:,|$)", field):
                yield f'printf("field {name}: {field} at %zu\\n", offsetof({name}, {member}));'
        if fields[0] != "size_t size":  # One that carries its size may grow.
            yield f'printf("size {name} = %zu\\n", sizeof({name}));'


def c_facts() -> Iterator[str]:
    code = re.sub(r"/\*.*?\*/", "", "".join(path.read_text() for path in HEADERS), flags=re.DOTALL)
    includes = "".join(f'#include "{path}"\n' for path in [*HEADERS, "stdio.h"])
    with tempfile.TemporaryDirectory() as name:
        source, program, prototypes = (Path(name, each) for each in ("a.c", "a", "a.txt"))
        source.write_text(f"{includes}int main(void) {{ {''.join(c_printers(code))} }}")
        output_of("gcc", f"-I{ROOT}/include", "-aux-info", prototypes, source, "-o", program)
        yield from output_of(program).splitlines()
        for prototype in re.findall(r"\*/ extern (.*\bxfer_\w+ \(.*);", prototypes.read_text()):
            yield f"function {prototype}"
    for callback in re.findall(r"typedef ([^;{]*\(\*xfer_\w+\)[^;]*);", code):
        yield f"callback {' '.join(callback.split())}"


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
    elif isinstance(value, type) and value.__module__.startswith("xfer"):
        members: dict[str, object] = {}
        for base in reversed(value.__mro__):
            members |= vars(base) if base.__module__.startswith("xfer") else {}
        if dataclasses.is_dataclass(value):
            members = dict.fromkeys(each.name for each in dataclasses.fields(value)) | members
        for member, inner in members.items():
            if not member.startswith("_") or member == "__init__":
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
    settings = output_of(build / "bin/xfer", "info", "--markdown")
    yield from (f"setting {key}" for key in re.findall(r"^\| `(\w+)`", settings, re.MULTILINE))


def wire_version() -> Iterator[str]:
    header = (ROOT / "src/bootstrap/admission.h").read_text()
    yield from (f"wire version {each}" for each in re.findall(r"kProtocolVersion = (\d+)", header))


def facts(build: Path) -> list[str]:
    found = {*symbols(build), *c_facts(), *flags(build), *wire_version()}
    for name in MODULES:
        found.update(module_facts(importlib.import_module(name)))
    return sorted(found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build with the benchmark")
    print("\n".join(facts(parser.parse_args().build)))
