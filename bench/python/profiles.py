"""Times xfer compare on large traces that it makes, and beside msprof-analyze on an Ascend profile.

python3 bench/python/profiles.py [--xfer PROGRAM] [--ascend FOLDER --msprof PROGRAM]
"""

import argparse
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

Command = list[str | Path]


def operator(name: int, start: int, rest: str = "") -> str:
    head = f'{{"ph":"X","cat":"cpu_op","name":"aten::op{name}","pid":1,"tid":1'
    return f'{head},"ts":{start},"dur":9{rest}}},\n'


def launches(seed: int) -> Iterator[str]:
    """As PyTorch writes them: an operator, its launch, the flow and the kernel."""
    chance = random.Random(seed)
    for n in range(1, 1 << 40):
        start, name = 4458676522690 + 10 * n, chance.randrange(200) if n % 97 == 0 else n % 200
        host, device = f'"pid":1,"tid":1,"ts":{start + 1}', f'"pid":0,"tid":7,"ts":{start + 5}.125'
        yield (
            operator(name, start, f',"args":{{"External id":{n},"Input Dims":[[32,{name}],[]]}}')
            + f'{{"ph":"X","cat":"cuda_runtime","name":"cudaLaunchKernel",{host},"dur":3,'
            f'"args":{{"External id":{n},"cbid":211,"correlation":{n}}}}},\n'
            f'{{"ph":"s","id":{n},{host},"cat":"ac2g","name":"ac2g"}},\n'
            f'{{"ph":"X","cat":"kernel","name":"void at::native::kernel{name}<4, float>(float*)",'
            f'{device},"dur":{4 + chance.random():.3f},"args":{{"External id":{n},"device":0,'
            f'"stream":7,"correlation":{n},"grid":[512,1,1],"block":[128,1,1]}}}},\n'
            f'{{"ph":"f","id":{n},{device},"cat":"ac2g","name":"ac2g","bp":"e"}},\n'
        )


def unrelated(seed: int) -> Iterator[str]:
    """The hardest to align, and the most operators for a file's size."""
    chance = random.Random(seed)
    return (operator(chance.randrange(50), 10 * n) for n in range(1 << 40))


def write(path: Path, events: Iterator[str], size: int, count: int) -> Path:
    with path.open("w") as file:
        size -= file.write("[")
        while size > 0 and count > 0:
            size, count = size - file.write(next(events)), count - 1
    return path


def measure(command: Command) -> tuple[float, int]:
    """Seconds, and the most bytes of memory."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status != 0:
        raise RuntimeError(f"{command} has failed")
    return time.perf_counter() - start, usage.ru_maxrss << 10


def time_large(xfer: str, work: Path, scale: float) -> None:
    most, *counts = (round(scale * n) for n in (10**9, 250_000, 1_000_000, 4_000_000))
    cases = [("launches", launches, most, 1 << 40), ("unrelated", unrelated, most, 1 << 40)]
    cases += [("unrelated", unrelated, 1 << 40, n) for n in counts]
    print(f"{'two traces of':24}{'MB each':>8}{'seconds':>9}{'MB of memory':>14}")
    for name, events, size, count in cases:
        paths = [write(work / f"{seed}.json", events(seed), size, count) for seed in (1, 2)]
        seconds, memory = measure([xfer, "compare", *paths, "-o", work / "out"])
        label = f"{count:,} {name}" if count < 1 << 40 else name
        print(f"{label:24}{paths[0].stat().st_size / 1e6:8.0f}{seconds:9.1f}{memory / 1e6:14.0f}")
        shutil.rmtree(work / "out")


def time_ascend(xfer: str, msprof: str, profile: Path, work: Path) -> None:
    base, other = (
        shutil.copytree(profile, work / f"{name}_ascend_pt", copy_function=shutil.copyfile)
        for name in "ab"
    )
    commands: list[Command] = [
        [xfer, "compare", base, other],
        [msprof, "compare", "-bp", base, "-d", other],
    ]
    rounds = [[measure([*each, "-o", work / "out"])[0] for each in commands] for _ in range(7)]
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    ratios = [peer / own for own, peer in rounds]
    print(
        f"xfer {ours:.3f} s, msprof-analyze {theirs:.2f} s: {statistics.median(ratios):.0f} times",
        end="",
    )
    print(f" faster ({min(ratios):.0f} to {max(ratios):.0f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--xfer", default="build/release/bin/xfer")
    parser.add_argument("--scale", type=float, default=1, help="of the traces that it makes")
    parser.add_argument("--msprof", default="msprof-analyze")
    parser.add_argument("--ascend", type=Path, help="an *_ascend_pt folder, to time that alone")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        if arguments.ascend:
            time_ascend(arguments.xfer, arguments.msprof, arguments.ascend, Path(work))
        else:
            time_large(arguments.xfer, Path(work), arguments.scale)


if __name__ == "__main__":
    main()
