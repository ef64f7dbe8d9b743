"""One rank of a profiled DDP job, in which a cause of slow steps can be planted on one rank.

torchrun --nproc-per-node 4 bench/python/slow_steps.py FOLDER [--cause CAUSE] [--rank N]
scripts/benchmarks/verdicts.py runs it with each cause, and checks what xfer analyze says.
"""

import argparse
import gc
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import xfer.torch  # noqa: F401

WIDTH = 512
BATCH = 64
WARM_UP = 4
CAUSES = ["loader", "operator", "gc", "batch"]


class Batches(Dataset[Tensor]):
    def __init__(self, rows: int, delay: float) -> None:
        self.batch = torch.randn(rows, WIDTH)
        self.delay = delay

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> Tensor:
        time.sleep(self.delay)
        return self.batch.clone()


def train(folder: Path, cause: str | None, steps: int, scale: float) -> float:
    """Returns the mean time of a profiled step, in seconds."""
    layers = [each for _ in range(4) for each in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    rows = BATCH + round(20 * BATCH * scale) * (cause == "batch")
    loader = DataLoader(Batches(rows, 0.06 * scale * (cause == "loader")), batch_size=None)
    unsorted = torch.randn(round(800_000 * scale))
    gc.collect()
    gc.freeze()
    heap = [[index] for index in range(round(3_000_000 * scale) * (cause == "gc"))]

    def save(profile: torch.profiler.profile) -> None:
        profile.export_chrome_trace(str(folder / f"torch{dist.get_rank()}.json"))

    times: list[float] = []
    plan = torch.profiler.schedule(wait=WARM_UP - 1, warmup=1, active=steps, repeat=1)
    with torch.profiler.profile(schedule=plan, on_trace_ready=save, record_shapes=True) as profile:
        batches = iter(loader)
        for _ in range(WARM_UP + steps):
            batch = next(batches)
            if cause == "operator":
                unsorted.sort()
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if heap:
                gc.collect()
            times.append(time.perf_counter())
            profile.step()
    return (times[WARM_UP + steps - 1] - times[WARM_UP]) / (steps - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cause", choices=CAUSES)
    parser.add_argument("--rank", type=int, default=1, help="the one that has the cause")
    parser.add_argument("--scale", type=float, default=1, help="of the cause")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--backend", default="xfer")
    arguments = parser.parse_args()

    os.environ["XFER_TRACE"] = str(arguments.folder)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    dist.init_process_group(arguments.backend)
    cause = arguments.cause if dist.get_rank() == arguments.rank else None
    step = train(arguments.folder, cause, arguments.steps, arguments.scale)
    print(json.dumps({"step_us": 1e6 * step}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
