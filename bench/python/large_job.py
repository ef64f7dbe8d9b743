"""Times xfer analyze, and the page that it writes, on the made-up traces of a large job.

python bench/python/large_job.py [--xfer PROGRAM] [--ranks 256] [--megabytes 20]
It needs Selenium and Chromium for the page, and the disk space for one job's traces.
"""

import argparse
import itertools
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from profiles import measure
from selenium import webdriver

# In microseconds. The slow rank spends DELAY longer before each step's work.
WORK, DELAY, TRANSFER = 20_000, 5000, 2000
STEP = WORK + DELAY + TRANSFER
OPERATORS = 2000

Step = Callable[[int, int], Iterator[str]]


def span(category: str, name: str, start: float, length: float, rest: str = "") -> str:
    where = '"pid":0,"tid":7' if category == "kernel" else '"pid":1,"tid":1'
    times = f'"ts":{start},"dur":{length}'
    return f'{{"ph":"X","cat":"{category}","name":"{name}",{where},{times}{rest}}},\n'


def profiled_step(number: int, delay: int, on_gpu: bool) -> Iterator[str]:
    start = number * STEP
    yield span("user_annotation", f"ProfilerStep#{number}", start, STEP)
    yield span("user_annotation", "enumerate(DataLoader)#Iter.__next__", start, delay + 1)
    for index in range(OPERATORS):
        at, n = start + delay + 1 + index * WORK // OPERATORS, number * OPERATORS + index + 1
        shapes = f',"args":{{"External id":{n},"Input Dims":[[32,512],[512]]}}' if on_gpu else ""
        yield span("cpu_op", f"aten::op{index % 200}", at, 4, shapes)
        if on_gpu:
            ids = f',"args":{{"External id":{n},"correlation":{n},"grid":[512,1,1]}}'
            yield span("cuda_runtime", "cudaLaunchKernel", at + 1, 2, ids)
            yield span("kernel", f"void at::kernel{index % 200}<4, float>(float*)", at + 3, 5, ids)
    call = (
        ("kernel", "ncclDevKernel_AllReduce") if on_gpu else ("user_annotation", "gloo:all_reduce")
    )
    yield span(*call, start + delay + WORK, STEP - WORK - delay)


def traced_step(number: int, delay: int) -> Iterator[str]:
    """Short calls, which have no events for their parts."""
    work, late, step = WORK / 100, delay / 100, STEP / 100
    facts = (
        f',"args":{{"group":"0123456789abcdef","format":"fp32","algorithm":"halving",'
        f'"transport":"tcp","op":"sum","seq":{number + 1},"bytes":65536,"wait_us":1.000,'
        f'"transfer_us":18.000,"kernel_us":1.000,"sent":130560,"sent_remote":130560}}'
    )
    yield span("xfer", "all_reduce", number * step + work + late, step - work - late, facts)


KINDS: dict[str, Step] = {
    "PyTorch on a GPU": lambda number, delay: profiled_step(number, delay, on_gpu=True),
    "bare operators": lambda number, delay: profiled_step(number, delay, on_gpu=False),
    "XFER_TRACE": traced_step,
}


def write_job(folder: Path, step: Step, ranks: int, size: int) -> int:
    """Returns the slow rank."""
    usual: list[str] = []
    slow: list[str] = []
    while size > 0:
        number = len(usual)
        usual.append("".join(step(number, 0)))
        slow.append("".join(step(number, DELAY)))
        size -= len(usual[-1])
    texts = ["".join(steps).rstrip(",\n") for steps in (usual, slow)]
    folder.mkdir()
    for rank in range(ranks):
        heading = f'{{"distributedInfo":{{"rank":{rank},"world_size":{ranks}}},"traceEvents":['
        (folder / f"rank{rank}.json").write_text(f"{heading}{texts[rank == ranks // 3]}]}}")
    return ranks // 3


def time_page(page: Path) -> tuple[float, float]:
    """The seconds to open it, and the most that a zoom, a scroll or a tab takes to be drawn."""
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or "chromium"
    for flag in ("headless", "no-sandbox", "no-proxy-server", "disable-background-networking"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost")
    options.add_argument("--window-size=1400,1200")
    actions = [f"byId('zoom-{way}').click()" for way in ("all", "in", "in", "out")]
    actions += ["byId('lanes').scrollTop += 900"]
    actions += [f"location.hash = '{tab}'" for tab in ("breakdown", "steps", "ranks", "timeline")]
    drawn = "requestAnimationFrame(() => requestAnimationFrame(arguments[0]))"
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as browser:
        times = [time.perf_counter()]
        browser.get(page.as_uri())
        for action in ["", *actions]:
            browser.execute_async_script(f"{action}; {drawn}")
            times.append(time.perf_counter())
    return times[1] - times[0], max(b - a for a, b in itertools.pairwise(times[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--xfer", default="build/release/bin/xfer")
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--megabytes", type=float, default=20, help="of each rank's trace")
    arguments = parser.parse_args()
    print(f"{'traces':18}{'seconds':>8}{'MiB':>7}{'page, MB':>10}{'opens, s':>10}{'reacts, s':>11}")
    for name, step in KINDS.items():
        with tempfile.TemporaryDirectory() as scratch:
            job, out = Path(scratch, "job"), Path(scratch, "out")
            slow = write_job(job, step, arguments.ranks, round(arguments.megabytes * 1e6))
            seconds, memory = measure([arguments.xfer, "analyze", job, "-o", out])
            if json.loads(next(out.glob("*.json")).read_text())["straggler"] != slow:
                raise SystemExit(f"{name}: rank {slow} was not found")
            page = next(out.glob("*.html"))
            opens, reacts = time_page(page)
            print(
                f"{name:18}{seconds:8.1f}{memory / 2**20:7.0f}{page.stat().st_size / 1e6:10.1f}"
                f"{opens:10.1f}{reacts:11.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
