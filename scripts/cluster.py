#!/usr/bin/env python3
"""Runs xfer-bench, or any program, on the hosts of a config file or rank table, on this machine.

Each host is a network namespace with the file's address, joined to the others by veth and a bridge
that leads nowhere else. Without the right to make namespaces, the ranks meet on loopback.
"""

import argparse
import contextlib
import ipaddress
import os
import re
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(os.environ.get("BUILD_DIR", ROOT / "build/release")) / "bin"
PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"

# For Open MPI, if the file's hosts have IPv6 addresses.
SPARE_NET = ipaddress.ip_network("10.78.0.0/24")

Command = Sequence[str | Path]


@dataclass
class Host:
    name: str
    address: str
    ranks: list[int] = field(default_factory=list)
    enter: list[str] = field(default_factory=list)  # Put before a command, runs it there.


def read_hosts(config: Path) -> list[Host]:
    hosts: list[Host] = []
    for line in subprocess.check_output([BIN / "xfer", "check", config], text=True).splitlines():
        if found := re.fullmatch(r"host (.+?)(?: at (\S+))?", line):
            hosts.append(Host(found[1], found[2] or found[1]))
        elif found := re.match(r"  rank (\d+)", line):
            hosts[-1].ranks.append(int(found[1]))
    if not hosts:
        raise ValueError(f"{config} lists no hosts")
    return hosts


def can_make_namespaces() -> bool:
    probe = ["unshare", "--net", "--uts", "true"]
    return subprocess.run(probe, capture_output=True, check=False).returncode == 0


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def administer(enter: list[str], *lines: str) -> None:
    script = "\n".join(lines)
    subprocess.run([*enter, "sh", "-ec", script], env={"PATH": PATH}, check=True, timeout=60)


class Cluster(contextlib.ExitStack):
    """The namespaces have no names, and go with the last process in them."""

    def __init__(self, config: Path, *, loopback: bool = False) -> None:
        super().__init__()
        self.hosts = read_hosts(config)
        self.size = sum(len(host.ranks) for host in self.hosts)
        self.loopback = loopback or not can_make_namespaces()
        self.environment = {**os.environ, "XFER_TOKEN": secrets.token_hex(16)}
        self._switch: list[str] = []

    def __enter__(self) -> Self:
        if self.loopback:
            self.environment |= {
                "XFER_RENDEZVOUS": f"127.0.0.1:{free_port()}",
                "XFER_INTERFACE": "lo",
                "XFER_PORT_RANGE": "any",
            }
            return self
        self.environment.pop("XFER_INTERFACE", None)  # It names one of this machine's.
        self._switch = self._new_namespace("switch")
        administer(self._switch, "ip link add hub up type bridge mcast_snooping 0")
        for index, host in enumerate(self.hosts):
            address = ipaddress.ip_address(host.address)
            host.enter = self._new_namespace(f"host{index}")
            administer(
                self._switch,
                f"ip link add port{index} type veth peer name eth0 netns {host.enter[2]}",
                f"ip link set port{index} master hub up",
            )
            with_prefix = f"{address}/24" if address.version == 4 else f"{address}/64 nodad"
            administer(host.enter, f"ip address add {with_prefix} dev eth0", "ip link set eth0 up")
        return self

    def _new_namespace(self, name: str) -> list[str]:
        # Its keeper ends when its input does, also if this process is killed.
        script = f"echo {name} >/proc/sys/kernel/hostname; ip link set lo up; echo; read -r _"
        keeper = subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": PATH},
        )
        if not self.enter_context(keeper).stdout.readline():  # type: ignore[union-attr]
            raise OSError("could not make a network namespace")
        return ["nsenter", "--target", str(keeper.pid), "--net", "--uts"]

    def shape(self, host: Host, rate: str) -> None:
        """Limits what the host sends."""
        if self.loopback:
            raise OSError("only a link between namespaces can be shaped, and that needs root")
        limit = f"tbf rate {shlex.quote(rate)} burst 256kb latency 50ms"
        administer(host.enter, f"tc qdisc add dev eth0 root {limit}")

    def run_ranks(
        self, command: Command, variables: Mapping[str, str] = {}, timeout: float | None = None
    ) -> list[subprocess.CompletedProcess[str]]:
        """Starts the ranks from the last down. "{rank}" stands for each one's number."""
        with contextlib.ExitStack() as stack:
            started = []
            places = [(rank, host) for host in self.hosts for rank in host.ranks]
            for rank, host in sorted(places, key=lambda place: -place[0]):
                words = [str(word).replace("{rank}", str(rank)) for word in command]
                own = {key: text.replace("{rank}", str(rank)) for key, text in variables.items()}
                if "RANK" in own:
                    own["LOCAL_RANK"] = str(host.ranks.index(rank))
                out, err = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
                process = subprocess.Popen(
                    [*host.enter, *words], env=self.environment | own, stdout=out, stderr=err
                )
                stack.enter_context(process)
                stack.callback(process.kill)
                started.append((process, out, err))
            results = []
            for process, out, err in reversed(started):
                status = process.wait(timeout)
                out.seek(0)
                err.seek(0)
                results.append(subprocess.CompletedProcess(command, status, out.read(), err.read()))
            return results

    def launcher_variables(self) -> dict[str, str]:
        """What torchrun would give each rank, for run_ranks()."""
        (first,) = (host for host in self.hosts if 0 in host.ranks)
        interface = "lo" if self.loopback else "eth0"
        return {
            "RANK": "{rank}",
            "WORLD_SIZE": str(self.size),
            "MASTER_ADDR": "127.0.0.1" if self.loopback else first.address,
            "MASTER_PORT": str(free_port()),
            "GLOO_SOCKET_IFNAME": interface,
            "XFER_INTERFACE": interface,
        }

    def mpirun(
        self, command: Command, timeout: float | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Has Open MPI launch the ranks, each on its host, as it would through ssh."""
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        options = ["--bind-to", "none", "-n", str(self.size)]
        if self.size > len(os.sched_getaffinity(0)):
            options += ["--mca", "mpi_yield_when_idle", "1"]
        if not self.loopback:
            options += self._prepare_launch(folder)
        prepared = 'source "$0" && set_up_mpi && exec "$@"'
        launch = [
            "bash",
            "-c",
            prepared,
            str(ROOT / "scripts/setup/prepare.sh"),
            "mpirun",
            *options,
        ]
        return subprocess.run(
            [*self._switch, *launch, *map(str, command)],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )

    def _prepare_launch(self, folder: Path) -> list[str]:
        # It needs one IPv4 address on each host, and hangs where there are two.
        has_ipv4 = ipaddress.ip_address(self.hosts[0].address).version == 4
        net = (
            ipaddress.ip_interface(f"{self.hosts[0].address}/24").network if has_ipv4 else SPARE_NET
        )
        administer(self._switch, f"ip address replace {net[-2]}/24 dev hub")
        cases: list[str] = []
        seats: dict[int, str] = {}
        for index, host in enumerate(self.hosts):
            address = host.address if has_ipv4 else str(net[index + 1])
            administer(host.enter, f"ip address replace {address}/24 dev eth0")
            cases.append(f'{address}) shift; exec {shlex.join(host.enter)} sh -c "$*" ;;')
            seats |= dict.fromkeys(host.ranks, address)
        agent = folder / "agent"
        agent.write_text("\n".join(["#!/bin/sh", "case $1 in", *cases, "esac", ""]))
        agent.chmod(0o700)
        (folder / "seats").write_text("".join(f"{seats[rank]}\n" for rank in sorted(seats)))
        options = ["--hostfile", str(folder / "seats"), "--map-by", "seq"]
        for name, value in {
            "plm_rsh_agent": str(agent),
            "plm_rsh_no_tree_spawn": "1",
            "btl": "self,vader,tcp",
            "oob_tcp_if_include": str(net),
            "btl_tcp_if_include": str(net),
            # Its daemons would all put their picture of the machine in one place.
            "rtc": "^hwloc",
        }.items():
            options += ["--mca", name, value]
        return options


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other arguments go to xfer-bench.", allow_abbrev=False
    )
    parser.add_argument("config", type=Path)
    parser.add_argument("--mpirun", action="store_true", help="launch with it, as --vs mpi needs")
    parser.add_argument("--rate", help="of what each host sends, as tc writes it: 1gbit")
    parser.add_argument("--loopback", action="store_true", help="make no namespaces")
    parser.add_argument(
        "--run", nargs=argparse.REMAINDER, help="another program, in an environment like torchrun's"
    )
    arguments, rest = parser.parse_known_args()

    command: Command = [BIN / "xfer-bench", "--config", arguments.config.resolve(), *rest]
    with Cluster(arguments.config, loopback=arguments.loopback) as cluster:
        for host in cluster.hosts if arguments.rate else []:
            cluster.shape(host, arguments.rate)
        if arguments.run:
            results = cluster.run_ranks(arguments.run, cluster.launcher_variables())
        elif arguments.mpirun:
            results = [cluster.mpirun(command)]
        else:
            results = cluster.run_ranks([*command, "--rank", "{rank}"])
    for result in results:
        sys.stdout.write(result.stdout)
        sys.stderr.write(result.stderr)
    return max(abs(result.returncode) for result in results)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"cluster.py: {error}")
