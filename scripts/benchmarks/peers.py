"""Times xfer beside each peer, and reports against the fastest at each size.

    scripts/peers [--operations all_reduce ...] [--links shm tcp] [--plots docs]

A ratio is the peer's time over xfer's, from rounds that alternate.
"""

import argparse
import json
import socket
import statistics
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import peer_runs
from matplotlib import pyplot
from peer_runs import Case, Ratios

COLLECTIVES = "quant_all_reduce all_reduce reduce reduce_scatter broadcast all_gather all_to_all"
COLLECTIVES += " gather scatter sendrecv barrier"
ONE_SIDED = ["put", "get"]
PEERS = ["Open MPI 4", "Open MPI 5", "MPICH 5", "Intel MPI", "Gloo", "UCX"]
TITLES = {"shm": "shared memory", "tcp": "TCP on loopback", "shaped": "TCP at 1 Gbit/s, emulated"}


@dataclass
class Result:
    case: Case
    peers: dict[str, Ratios]
    in_place: Ratios  # Against the fastest MPI.
    limit: Ratios


def lowest(all_ratios: list[Ratios]) -> Ratios:
    sizes = sorted({size for ratios in all_ratios for size in ratios})
    return {size: min(ratios[size] for ratios in all_ratios if size in ratios) for size in sizes}


def measure(cases: list[Case], peers: list[str]) -> Iterator[Result]:
    """The cases have one link."""
    peer_runs.set_up_link(cases[0].link)
    # Tensors are ordinary memory.
    for_gloo = [
        c for c in cases if c.buffers == "user" and c.operation not in ONE_SIDED and c.shapes == 1
    ]
    gloo = peer_runs.beside_gloo(for_gloo) if "Gloo" in peers else {}
    for case in cases:
        if case.operation in ONE_SIDED:
            # ucx_perftest has two ranks, and allocates memory that both can map.
            if "UCX" in peers and case.buffers == "xfer" and case.ranks == 2:
                ucx, memcpy = peer_runs.beside_ucx(case)
                yield Result(case, {"UCX": ucx}, {}, {} if case.link == "shaped" else memcpy)
            continue
        mpis = [mpi for mpi in peer_runs.mpis(case.ranks) if mpi.title in peers]
        ways = {mpi.title: peer_runs.beside_mpi(case, mpi) for mpi in mpis}
        ratios = {title: apart for title, (apart, _) in ways.items()}
        if case in for_gloo and gloo:
            ratios["Gloo"] = gloo[case.operation]
        if ratios:
            in_place = lowest([each for _, each in ways.values()])
            yield Result(case, ratios, in_place, peer_runs.beside_limit(case))


def size_text(size: float) -> str:
    power = max(0, int(size).bit_length() - 1) // 10
    return f"{size / 1024**power:g} {['B', 'KiB', 'MiB', 'GiB'][power]}"


def row_of(runs: tuple[Result, ...]) -> str:
    """Each cell is the median of the runs."""

    def mean(of_runs: list[Ratios]) -> str:
        means = [statistics.geometric_mean(ratios.values()) for ratios in of_runs if ratios]
        return f"{statistics.median(means):.3g}" if means else ""

    case = runs[0].case
    fastest = [lowest(list(run.peers.values())) for run in runs]
    ratio, size = statistics.median_low(min((r, s) for s, r in each.items()) for each in fastest)
    shapes = f", {case.shapes} shapes" if case.shapes > 1 else ""
    cells = [f"`{case.operation}`{shapes}", case.link, case.buffers]
    cells += [mean([run.peers.get(peer, {}) for run in runs]) for peer in PEERS]
    cells += [mean(fastest), f"{ratio:.2f} at {size_text(size)}"]
    cells.append(mean([run.in_place for run in runs]))
    limits = [run.limit[max(run.limit)] for run in runs if any(run.limit)]
    cells.append(f"{statistics.median(limits):.2f}" if limits else "")
    return f"| {' | '.join(cells)} |"


def plot(results: list[Result], picture: Path) -> None:
    """A panel for each result."""
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "xfer", "font.size": 8}
    results = [result for result in results if result.case.operation != "barrier"]
    results = [result for result in results if result.case.shapes == 1]
    rows = -(-len(results) // 4)
    figure = pyplot.figure(figsize=(11, 0.8 + 2.1 * rows), layout="constrained")
    lines = {}
    for index, result in enumerate(results):
        panel = figure.add_subplot(rows, 4, index + 1, xscale="log", yscale="log", ylim=(0.1, 100))
        panel.axhline(1, color="black", linewidth=0.8)
        for peer, ratios in result.peers.items():
            (lines[peer],) = panel.plot([*ratios], [*ratios.values()], f"C{PEERS.index(peer)}")
        limit = "the link's rate" if result.case.link == "shaped" else "memcpy"
        (lines[limit],) = panel.plot([*result.limit], [*result.limit.values()], "k:")
        panel.set_title(f"{result.case.operation}, {result.case.buffers} buffers")
        ticks = [size for size in (16, 1 << 10, 1 << 20, 1 << 26) if size <= result.case.largest]
        panel.set_xticks(ticks, [size_text(size) for size in ticks])
        panel.yaxis.set_major_formatter("{x:g}")
        panel.minorticks_off()
    case = results[0].case
    figure.suptitle(f"{case.ranks} ranks on {TITLES[case.link]}: each peer's time over xfer's")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(picture, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", nargs="+", default=[*COLLECTIVES.split(), *ONE_SIDED])
    parser.add_argument("--links", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--buffers", nargs="+", choices=["user", "xfer"], default=["user", "xfer"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--largest", type=int, default=64, help="size, in MiB")
    parser.add_argument("--runs", type=int, default=1, help="report the median of this many")
    parser.add_argument("--plots", type=Path, help="a folder for peers_LINK.svg, of the last run")
    parser.add_argument("--json", type=Path, help="a file for every ratio")
    arguments = parser.parse_args()
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        # Loopback is down only in a new namespace.
        if probe.connect_ex(("127.0.0.1", 9)) == 0:
            sys.exit("Run scripts/peers, which gives this a network of its own to shape.")

    titles = ["operation", "link", "buffers", *PEERS, "fastest", "lowest", "in place", "limit"]
    print(f"| {' | '.join(titles)} |\n{'| --- ' * len(titles)}|")
    everything = []
    for link in arguments.links:
        model = Case("", link, "", arguments.ranks, arguments.largest << 20)
        cases = [
            replace(model, operation=operation, buffers=buffers)
            for operation in arguments.operations
            for buffers in arguments.buffers
            # A socket copies either kind alike.
            if (link == "shm" and operation != "barrier")
            or buffers == arguments.buffers[-1 if operation in ONE_SIDED else 0]
        ]
        # A program alternates among calls, which matters most where they are small.
        cases += [
            replace(case, shapes=8, largest=min(case.largest, 64 << 10))
            for case in cases
            if case.operation == "all_reduce" and link == "shm"
        ]
        runs = [list(measure(cases, arguments.peers)) for _ in range(arguments.runs)]
        for of_case in zip(*runs, strict=True):
            print(row_of(of_case), flush=True)
        everything += [asdict(result) for run in runs for result in run]
        if arguments.json:
            arguments.json.write_text(json.dumps(everything))
        if arguments.plots:
            plot(runs[-1], arguments.plots / f"peers_{link}.svg")


if __name__ == "__main__":
    main()
