"""Runs clang-tidy on every source of a finished Ninja build, skipping those that passed before.

A source's verdict is cached under a hash of all that decides it: the linter and its settings, the
compile command, and the contents of every file that the source includes.

Unity sources are checked whole, which reads their headers once. The static analyzer sees only the
main file, so --analyzer takes them apart. That also shows that each source compiles by itself.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "xfer/clang-tidy"

# GCC's precompiled header is of no use to clang, nor are the options that clang lacks.
NOT_FOR_CLANG = re.compile(
    r" -include \S+cmake_pch\S+| -Wno-subobject-linkage| -ffat-lto-objects"
    r"| \S*-m(stringop-strategy|tune-ctrl)=\S+"
)


@dataclass(frozen=True)
class Check:
    command: list[str]
    key: str


@functools.cache
def content_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(bytes(ROOT), b"")).hexdigest()


def included_files(build: Path) -> dict[str, list[Path]]:
    """What the compiler read for each object file, as Ninja recorded it."""
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps"], text=True)
    files = {}
    for entry in listing.strip().split("\n\n"):
        heading, *lines = entry.splitlines()
        files[heading.split(": #deps")[0]] = [build / line.strip() for line in lines]
    return files


def own_sources(path: Path, build: Path) -> list[Path]:
    """The project's sources that are compiled as `path`: none if it is a dependency's."""
    if path.parent.name == "Unity":
        paths = list(map(Path, re.findall(r'#include "(.*)"', path.read_text())))
    else:
        paths = [path]
    return [each for each in paths if each.is_relative_to(ROOT) and not each.is_relative_to(build)]


def checks_of(build: Path, linter: str, with_analyzer: bool) -> Iterator[Check]:
    version = subprocess.check_output([linter, "--version"], text=True)
    included = included_files(build)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        unit = Path(entry["file"])
        if not (sources := own_sources(unit, build)):
            continue
        _, *flags, _, output, _, _ = shlex.split(NOT_FOR_CLANG.sub("", entry["command"]))
        candidates = (folder / ".clang-tidy" for folder in sources[0].parents)
        settings = [each for each in candidates if each.is_relative_to(ROOT) and each.exists()]
        options = ["--quiet", f"--config-file={settings[0]}"]
        if not with_analyzer:
            options.append("--checks=-clang-analyzer-*,-bugprone-suspicious-include")
        contents = [content_hash(each) for each in (*settings, *included[output])]
        for path in sources if with_analyzer else [unit]:
            command = [linter, *options, str(path), "--", *flags]
            # Without the checkout's own path, so that another checkout finds the verdict.
            facts = [version, shlex.join(command).replace(str(ROOT), ""), *contents]
            yield Check(command, hashlib.sha256("\n".join(facts).encode()).hexdigest())


def passes(check: Check) -> bool:
    result = subprocess.run(check.command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        (CACHE / check.key).touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("linter", help="the clang-tidy program")
    parser.add_argument("build", type=Path, help="the build folder")
    parser.add_argument("--analyzer", action="store_true", help="adds the static analyzer")
    arguments = parser.parse_args()
    build, linter = arguments.build.resolve(), arguments.linter

    CACHE.mkdir(parents=True, exist_ok=True)
    checks = list(checks_of(build, linter, arguments.analyzer))
    stale = [check for check in checks if not (CACHE / check.key).exists()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(pool.map(passes, stale)).count(False)
    print(f"clang-tidy: {len(checks)} sources, {len(stale)} checked anew, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
