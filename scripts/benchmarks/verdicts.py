#!/usr/bin/env python3
"""Plants five causes of slow steps in real jobs of 4 ranks, and checks what xfer analyze says.

The ranks are on four emulated hosts. A cause must be named first, on the right rank, and its cost
must be within 20% of what a step takes longer than in the healthy runs. No healthy run may have a
cause. Run it with a Python that has PyTorch and xfer.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from cluster import BIN, ROOT, Cluster

TOLERANCE = 0.2
EXPECTED = {
    "loader": "data_loader",
    "operator": "operator",
    "gc": "outside_operators",
    "link": "link",
    "batch": "uneven_work",
}


@dataclass
class Run:
    cause: str | None
    rank: int
    step_us: float  # By the job's own clock.
    report: dict[str, Any]


def run(folder: Path, cause: str | None, rank: int, rate: str, flags: list[str]) -> Run:
    command = [sys.executable, str(ROOT / "bench/python/slow_steps.py"), str(folder), *flags]
    with Cluster(ROOT / "configs/four_hosts.yaml") as cluster:
        if cause == "link":
            cluster.shape(cluster.hosts[rank], rate)
        elif cause:
            command += ["--cause", cause, "--rank", str(rank)]
        variables = cluster.launcher_variables() | {"XFER_HOST_ID": "host{rank}"}
        results = cluster.run_ranks(command, variables, timeout=300)
    if any(each.returncode for each in results):
        sys.exit("".join(each.stderr for each in results))
    step = statistics.mean(json.loads(each.stdout)["step_us"] for each in results)
    report = folder.with_suffix(".json")
    subprocess.run(
        [BIN / "xfer", "analyze", folder, "--json", report], stdout=subprocess.DEVNULL, check=True
    )
    return Run(cause, rank, step, json.loads(report.read_text()))


def judge(each: Run, healthy_us: float) -> bool:
    """Prints the run's line of the table."""
    first = each.report["causes"][0] if each.report["causes"] else None
    line = f"{each.cause or 'nothing':9}{each.step_us / 1000:9.1f}"
    line += f"{each.report['waiting_share']:9.0%}  "
    is_right = (first is None) == (each.cause is None)
    if first:
        line += f"{first['cause']:18}{first['ranks']:6}{first['cost_us'] / 1000:9.1f}"
    if first and each.cause:
        slowdown = each.step_us - healthy_us
        error = first["cost_us"] / slowdown - 1
        line += f"{slowdown / 1000:13.1f}{error:+7.0%}  {first['name']}"
        named = (first["cause"], first["ranks"]) == (EXPECTED[each.cause], str(each.rank))
        is_right = named and abs(error) <= TOLERANCE
    print(line.rstrip() + ("" if is_right else "  WRONG"))
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to slow_steps.py.", allow_abbrev=False
    )
    parser.add_argument("--rounds", type=int, default=2, help="each has all causes, on other ranks")
    parser.add_argument("--causes", nargs="+", choices=EXPECTED, default=list(EXPECTED))
    parser.add_argument("--rate", default="400mbit", help="of the slow link")
    parser.add_argument("--keep", type=Path, help="a folder for the traces")
    arguments, flags = parser.parse_known_args()

    runs: list[Run] = []
    with tempfile.TemporaryDirectory() as scratch:
        for turn, planted in enumerate(arguments.causes * arguments.rounds):
            for cause in (None, planted):
                folder = (arguments.keep or Path(scratch)) / f"{cause or 'healthy'}{turn}"
                runs.append(run(folder, cause, (turn + 1) % 4, arguments.rate, flags))
    healthy_us = statistics.median(each.step_us for each in runs if each.cause is None)
    print("planted   step, ms  waiting  named first       rank   cost, ms  slowdown, ms  error")
    verdicts = [judge(each, healthy_us) for each in runs]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
