"""Times xfer beside each MPI, in each of its configurations, and reports against the fastest.

    scripts/peers [--operations all_reduce ...] [--links shm tcp] [-- FLAGS OF XFER-BENCH]

Within a run, xfer's rounds and the peer's alternate. At each size, the lowest ratio counts.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PREFIXES = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "xfer/peers"
OPERATIONS = "quant_all_reduce all_reduce reduce reduce_scatter broadcast all_gather all_to_all"
OPERATIONS += " gather scatter sendrecv"
TIME_LIMIT = 900  # Seconds, for each run.

ON_LOOPBACK = {
    "XFER_INTERFACE": "lo",
    "XFER_DEVICE_TYPE": "emulated",
    "UCX_NET_DEVICES": "lo",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}


@dataclass(frozen=True)
class Peer:
    title: str
    build: str
    launcher: list[str]
    configurations: dict[str, list[dict[str, str]]]  # By link.


def peers(ranks: int) -> list[Peer]:
    binding = ["--bind-to", "core" if ranks <= (os.cpu_count() or 1) else "none"]
    open_mpi = ["--oversubscribe", *binding]
    tcp = {"OMPI_MCA_btl": "self,tcp"}
    ucx = {"OMPI_MCA_pml": "ucx", "OMPI_MCA_opal_common_ucx_tls": "any"}
    ucx["OMPI_MCA_opal_common_ucx_devices"] = "any"
    apart = {"MPIR_CVAR_NOLOCAL": "1", "UCX_TLS": "self,tcp"}
    return [
        Peer("Open MPI 4", "release", ["mpirun", *open_mpi], {"shm": [{}], "tcp": [tcp]}),
        Peer(
            "Open MPI 5",
            "openmpi5",
            [str(PREFIXES / "openmpi5/bin/mpirun"), *open_mpi],
            {"shm": [{"OMPI_MCA_btl": "self,sm"}, ucx], "tcp": [tcp]},
        ),
        Peer(
            "MPICH 5",
            "mpich",
            [str(PREFIXES / "mpich/bin/mpiexec"), "-localhost", "127.0.0.1", *binding],
            {
                "shm": [{"MPIR_CVAR_CH4_CMA_ENABLE": each} for each in "01"],
                "tcp": [apart | {"MPIR_CVAR_CH4_NETMOD": each} for each in ("ofi", "ucx")],
            },
        ),
    ]


def ratios_of(command: list[str], variables: dict[str, str]) -> dict[int, float]:
    """The peer's time over xfer's, by size."""
    with tempfile.NamedTemporaryFile("r") as report:
        result = subprocess.run(
            [*command, "--json", report.name],
            env=os.environ | ON_LOOPBACK | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=TIME_LIMIT,
            check=False,
        )
        if result.returncode != 0:
            sys.exit(f"{variables} {' '.join(command)} has failed:\n{result.stderr}")
        rows = json.load(report)["series"][0]["rows"]
    return {row["bytes"]: row["out_of_place"]["ratio"] for row in rows}


def measure(ranks: int, link: str, flags: list[str]) -> dict[str, dict[int, float]]:
    lowest: dict[str, dict[int, float]] = defaultdict(dict)
    for peer in peers(ranks):
        program = ROOT / "build" / peer.build / "bin/xfer-bench"
        command = [*peer.launcher, "-n", str(ranks), str(program), *flags]
        for variables in peer.configurations[link]:
            for size, ratio in ratios_of(command, variables | {"XFER_TRANSPORT": link}).items():
                for title in (peer.title, "the fastest"):
                    lowest[title][size] = min(ratio, lowest[title].get(size, ratio))
    return lowest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", nargs="+", default=OPERATIONS.split())
    parser.add_argument("--links", nargs="+", choices=["shm", "tcp"], default=["shm", "tcp"])
    parser.add_argument("--buffers", nargs="+", choices=["user", "xfer"], default=["user", "xfer"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("flags", nargs="*", help="for xfer-bench, in place of the usual sizes")
    arguments = parser.parse_args()

    titles = [*(peer.title for peer in peers(arguments.ranks)), "the fastest"]
    print(f"| operation | link | buffers | {' | '.join(titles)} | lowest, at bytes |")
    print("| --- " * (len(titles) + 4) + "|")
    for operation in arguments.operations:
        sizes = "-b 1K -e 64M -f 4" if operation.startswith("quant") else "-b 8 -e 256M -f 4"
        for link in arguments.links:
            for buffers in arguments.buffers:
                flags = [operation, "--schema", "h2h", "--vs", "mpi", "--buffers", buffers]
                ratios = measure(arguments.ranks, link, flags + (arguments.flags or sizes.split()))
                means = [f"{statistics.geometric_mean(ratios[t].values()):.2f}" for t in titles]
                ratio, size = min((ratio, size) for size, ratio in ratios["the fastest"].items())
                cells = [f"`{operation}`", link, buffers, *means, f"{ratio:.2f} at {size:,}"]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
