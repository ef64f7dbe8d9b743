#!/usr/bin/env python3
"""Fits the simulated cluster to runs on namespaces, and draws its curves for large jobs.

    scripts/benchmarks/scaling.py measure runs.json     needs root
    scripts/benchmarks/scaling.py fit runs.json
    scripts/benchmarks/scaling.py curves docs/scaling.svg

It needs matplotlib.
"""

import argparse
import itertools
import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For cluster.py.

from cluster import BIN, Cluster, Command
from matplotlib import pyplot

Question = dict[str, Any]
Costs = dict[str, float]

LAYOUTS = [(2, 1), (4, 1), (8, 1), (2, 4), (4, 2)]  # Hosts, and ranks on each.
RATES = {"1gbit": 1e9, "10gbit": 1e10}
SIZES = [256 << 3 * n for n in range(6)]
CALLS = [("all_reduce", name) for name in ("two_shot", "tree", "halving", "hierarchical")]
CALLS += [("all_gather", "one_shot"), ("all_to_all", "one_shot")]
BURST = 256 << 10  # As Cluster.shape() has it.
FRAMING = 1514 / 1448  # Of TCP on Ethernet, as the shaper counts it.


def simulate(questions: list[Question]) -> list[list[dict[str, Any]]]:
    lines = "".join(json.dumps(question) + "\n" for question in questions)
    answers = subprocess.check_output([BIN / "xfer-bench-scaling"], input=lines, text=True)
    return [json.loads(line) for line in answers.splitlines()]


def chosen(answer: list[dict[str, Any]]) -> dict[str, Any]:
    return next(method for method in answer if method["chosen"])


def measure_layout(hosts: int, each: int, rate: str, folder: Path) -> Iterator[Question]:
    places = [
        {"address": f"10.77.0.{host + 1}", "ranks": list(range(host * each, (host + 1) * each))}
        for host in range(hosts)
    ]
    config, report = folder / "job.json", folder / "report.json"
    config.write_text(json.dumps({"version": 1, "hosts": places}))
    with Cluster(config) as cluster:
        for host in cluster.hosts:
            cluster.shape(host, rate)
        for operation, algorithm in CALLS:
            if (algorithm == "hierarchical" and each == 1) or (
                algorithm == "halving" and hosts < 4
            ):
                continue
            runs = [
                {"hosts": hosts, "ranks_per_host": each, "rate": rate, "operation": operation}
                | {"bytes": size, "calls": max(1, min(50, (2 << 20) // size))}
                | {"settings": {"algorithm": algorithm}}
                for size in SIZES
            ]
            cases = [
                {"operation": operation, "schema": "h2h", "buffers": "user", "rounds": 3}
                | {"minbytes": run["bytes"], "maxbytes": run["bytes"], "iters": run["calls"]}
                for run in runs
            ]
            config.write_text(json.dumps({"version": 1, "hosts": places, "cases": cases}))
            command: Command = [BIN / "xfer-bench", "--config", config, "--json", report]
            ranks = cluster.run_ranks(
                [*command, "--rank", "{rank}", "-w", "0", "-c", "0"],
                {"XFER_ALGORITHM": algorithm},
                600,
            )
            if any(rank.returncode for rank in ranks):
                sys.exit("".join(rank.stderr for rank in ranks))
            for run, case in zip(runs, json.loads(report.read_text())["cases"], strict=True):
                yield run | {"time_us": case["series"][0]["rows"][0]["out_of_place"]["time_us"]}


def measure(arguments: argparse.Namespace) -> None:
    passes: list[list[Question]] = [[] for _ in range(arguments.passes)]
    with tempfile.TemporaryDirectory() as folder:
        for runs, (hosts, each), rate in itertools.product(passes, LAYOUTS, RATES):
            runs.extend(measure_layout(hosts, each, rate, Path(folder)))
    cores = int(subprocess.check_output(["nproc"]))
    merged = [
        run | {"shared_cores": cores, "time_us": [each[index]["time_us"] for each in passes]}
        for index, run in enumerate(passes[0])
    ]
    arguments.file.write_text(json.dumps(merged))


def errors_of(costs: Costs, runs: list[Question]) -> list[float]:
    """The simulated times over the measured ones."""
    network = {key: costs[key] for key in ("latency", "message", "byte")}
    questions = [
        run
        | {"network": network | {"wire": 8e9 / RATES[run["rate"]] * FRAMING}, "burst": BURST}
        | {"shared_memory": {"byte": costs["shared byte"]}, "hand_over": costs["hand_over"]}
        | {"operand_byte": costs["operand_byte"]}
        for run in runs
    ]
    answers = zip(simulate(questions), runs, strict=True)
    return [
        chosen(answer)["time_us"] / statistics.median(run["time_us"]) for answer, run in answers
    ]


def fitted(runs: list[Question]) -> Costs:
    """By a pattern search, on the sum of the errors' logarithms."""

    def loss(costs: Costs) -> float:
        return sum(abs(math.log(error)) for error in errors_of(costs, runs))

    costs = {"latency": 2000, "message": 8000, "byte": 0.3, "hand_over": 2000}
    costs |= {"shared byte": 0.08, "operand_byte": 0.03}
    # A cost can stand in for another of its unit, so those also move against each other.
    moves = [{key: 1} for key in costs]
    for alike in (["latency", "message", "hand_over"], ["byte", "shared byte", "operand_byte"]):
        moves += [{up: 1, down: -1} for up, down in itertools.combinations(alike, 2)]
    least = loss(costs)
    for step, move, sign in itertools.product((2, 1.5, 1.2, 1.2, 1.05), moves, (1, -1)):
        while True:
            trial = costs | {key: costs[key] * step ** (sign * by) for key, by in move.items()}
            if (found := loss(trial)) > 0.999 * least:
                break
            costs, least = trial, found
    return costs


def fit(arguments: argparse.Namespace) -> None:
    runs = json.loads(arguments.file.read_text())
    # As on a chessboard of sizes and sweeps.
    halves = [[r for i, r in enumerate(runs) if (i + i // len(SIZES)) % 2 == h] for h in (0, 1)]
    costs = fitted(halves[0])
    print("In ns:", ", ".join(f"{key} {value:.3g}" for key, value in costs.items()))
    titles = "runs left out of the fit | count | median error | within 20% | worst"
    print(f"| {titles} | a pass within 20% of the last |\n{'| --- ' * 6}|")
    judged = list(zip(halves[1], errors_of(costs, halves[1]), strict=True))
    groups = {"all": judged}
    for run, error in judged:
        groups.setdefault(f"{run['hosts']} hosts of {run['ranks_per_host']}", []).append(
            (run, error)
        )
    for run, error in sorted(judged, key=lambda pair: pair[0]["bytes"]):
        groups.setdefault(f"{run['bytes']:,} bytes", []).append((run, error))
    for name, group in groups.items():
        errors = [abs(error - 1) for _, error in group]
        within = sum(error <= 0.2 for error in errors) / len(errors)
        figures = f"{statistics.median(errors):.0%} | {within:.0%} | {max(errors):.0%}"
        pairs = [pair for run, _ in group for pair in itertools.pairwise(run["time_us"])]
        steady = statistics.fmean(abs(b / a - 1) <= 0.2 for a, b in pairs) if pairs else math.nan
        print(f"| {name} | {len(errors)} | {figures} | {steady:.0%} |")


def name_of(method: dict[str, Any]) -> str:
    if method["keeps_order"] and method["algorithm"] != "chain":
        return "in rank order by host"
    return str(method["algorithm"]) + (" by host" if method["by_host"] else "")


def curves(arguments: argparse.Namespace) -> None:
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "xfer", "font.size": 8}
    figure, panels = pyplot.subplots(2, 3, figsize=(11, 6), sharex=True, layout="constrained")
    operations = "all_reduce quant_all_reduce broadcast all_gather reduce_scatter all_to_all"
    sizes = [64 << 4 * n for n in range(6)]
    print("| operation | ranks | chosen, from bytes | over the best, at most | most peers |")
    print("| --- " * 5 + "|")
    for panel, operation in zip(panels.flat, operations.split(), strict=True):
        for color, ranks in enumerate(arguments.ranks):
            job = {"hosts": ranks // 8, "ranks_per_host": 8, "operation": operation}
            job |= {"max_messages": arguments.max_messages}
            own = [
                size
                for size in sizes
                if "all_reduce" in operation or operation == "broadcast" or size >= 4 * ranks
            ]
            answers = simulate([job | {"bytes": size, "rivals_within": 2} for size in own])
            points = {
                s: a for s, a in zip(own, answers, strict=True) if any(m["chosen"] for m in a)
            }
            picks = {size: chosen(answer) for size, answer in points.items()}
            if not picks:
                continue
            times = [pick["time_us"] for pick in picks.values()]
            panel.plot(picks.keys(), times, f"C{color}.-", label=f"{ranks:,} ranks")
            thin = simulate([job | {"bytes": size, "oversubscription": 4} for size in picks])
            panel.plot(picks.keys(), [chosen(answer)["time_us"] for answer in thin], f"C{color}:")
            spans = itertools.groupby(picks.items(), lambda each: name_of(each[1]))
            choices = ", ".join(f"{name} ({next(group)[0]:,})" for name, group in spans)
            regret = max(picks[s]["time_us"] / m["time_us"] for s, a in points.items() for m in a)
            peers = max(pick["network_peers"] for pick in picks.values())
            print(
                f"| `{operation}` | {ranks:,} | {choices} | {regret:.2f} | {peers:,} |", flush=True
            )
        panel.set(title=operation, xscale="log", yscale="log", xlabel="bytes", ylabel="µs")
        panel.grid(alpha=0.3)
    panels.flat[0].legend(frameon=False)
    figure.suptitle(
        "Simulated: 8 ranks and 10 Gbit/s a host. Dotted: racks of 16, oversubscribed 4 times"
    )
    figure.savefig(arguments.file, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    steps = {"measure": measure, "fit": fit, "curves": curves}
    parser.add_argument("step", choices=steps)
    parser.add_argument("file", type=Path)
    parser.add_argument("--passes", type=int, default=3, help="of all runs; their median counts")
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 512, 4096])
    parser.add_argument(
        "--max-messages", type=int, default=20_000_000, help="in one simulated call"
    )
    arguments = parser.parse_args()
    steps[arguments.step](arguments)


if __name__ == "__main__":
    main()
