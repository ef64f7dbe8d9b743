#!/usr/bin/env python3
"""Kills, stops and cuts off random ranks of a job that shrinks and grows, and checks all it does.

It also resets, refuses and drops connections. It fails on a long wait, a wrong result, two
memberships of one epoch, an error that names the wrong rank or calls a live one dead, and a
descriptor, mapping, thread or file that is left over. It needs the tests' build, and root to cut
links and to see /dev/shm.

With --healing it only resets and drops single connections, and any failure of the job is a finding.
"""

import argparse
import contextlib
import os
import random
import re
import secrets
import selectors
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # For cluster.py.

import store_chaos
from cluster import BIN, Cluster, Host, can_make_namespaces
from harness import CONFIG, HANG_SECONDS, OWN_SHM, Finding, connection_table, draw, firewall

# A reset passes, as it would from a firewall between the hosts.
RESET = "tcp flags & rst == 0 reject with tcp reset"


def flows_of(host: Host) -> set[tuple[str, str]]:
    """The local and the remote port of each connection to another host."""
    flows = re.findall(r"(\S+):(\d+) +(\S+):(\d+)", connection_table(host))
    return {(near, far) for own, near, other, far in flows if own != other}


@dataclass
class Worker:
    seat: int  # Its rank at the start, which says where it runs.
    host: Host
    process: subprocess.Popen[bytes]
    unread: bytes = b""
    has_ended: bool = False
    was_stopped: bool = False  # Since it last worked, so that its own times mean nothing.
    members: tuple[int, ...] = ()  # The processes of its communicator, while that works.
    events: list[tuple[float, str, str]] = field(default_factory=list)  # Since the last fault.

    def first(self, kind: str) -> tuple[float, str] | None:
        return next(((when, text) for when, what, text in self.events if what == kind), None)


class Job(contextlib.ExitStack):
    """The workers, and what they have said."""

    def __init__(self, transport: str, heartbeat: float, wait_limit: float, staging: str) -> None:
        super().__init__()
        self.cluster = self.enter_context(Cluster(CONFIG, loopback=transport == "shm"))
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.selector = self.enter_context(selectors.DefaultSelector())
        self.variables = {
            "XFER_HEARTBEAT_TIMEOUT": str(heartbeat),
            "XFER_STAGING_SIZE": staging,
            "TMPDIR": str(self.folder),
            **({"XFER_HOST_ID": "one"} if transport == "shm" else {}),
            **({"XFER_FABRIC_PROVIDER": "tcp;ofi_rxm"} if transport == "fabric" else {}),
        }
        self.has_namespaces = can_make_namespaces()
        self.workers: dict[int, Worker] = {}
        self.epochs: dict[int, tuple[int, ...]] = {}
        self.log: list[str] = []
        self.leak_checks = 0
        self.wait_limit = wait_limit
        self.longest_waits: defaultdict[str, float] = defaultdict(float)
        self.callback(self._kill_all)
        for host in self.cluster.hosts:
            for seat in host.ranks:
                self.start(seat, host, "init")

    def start(self, seat: int, host: Host, way: str = "join") -> Worker:
        wrappers = [*host.enter, *OWN_SHM] if self.has_namespaces else []
        process = subprocess.Popen(
            [*wrappers, str(BIN / "chaos_worker"), str(CONFIG), str(self.cluster.size), way],
            env=self.cluster.environment | self.variables | {"XFER_RANK": str(seat)},
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.workers[seat] = Worker(seat, host, process)
        assert process.stdout
        self.selector.register(process.stdout, selectors.EVENT_READ, self.workers[seat])
        return self.workers[seat]

    def end(self, worker: Worker, *, gently: bool = False) -> None:
        assert worker.process.stdin
        if not gently:
            worker.process.kill()
        worker.process.stdin.close()
        self.wait(lambda: worker.has_ended)
        if worker.process.wait() != (0 if gently else -signal.SIGKILL):
            raise Finding(f"seat {worker.seat} ended with status {worker.process.returncode}")

    def is_whole(self) -> bool:
        pids = sorted(worker.process.pid for worker in self.workers.values())
        views = {worker.members for worker in self.workers.values()}
        return len(views) == 1 and sorted(views.pop()) == pids

    def wait(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not is_done():
            if time.monotonic() > deadline:
                raise Finding("the job hangs")
            self.listen(0.1)

    def sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self.listen(left)

    def listen(self, seconds: float) -> None:
        for key, _ in self.selector.select(seconds):
            worker: Worker = key.data
            piece = os.read(key.fd, 65536)
            *lines, worker.unread = (worker.unread + piece).split(b"\n")
            for line in lines:
                self._hear(worker, line.decode(errors="replace"))
            if not piece:
                self.selector.unregister(key.fd)
                assert worker.process.stdin and worker.process.stdout
                worker.process.stdout.close()
                worker.has_ended = True
                if not worker.process.stdin.closed:
                    raise Finding(f"seat {worker.seat} ended with status {worker.process.wait()}")

    def _hear(self, worker: Worker, line: str) -> None:
        self.log.append(f"seat {worker.seat}, pid {worker.process.pid}: {line}")
        when, kind, text = [*line.split(" ", 2), "", ""][:3]
        if kind == "waited" and not worker.was_stopped:
            seconds, call = text.split()
            self.longest_waits[call] = max(self.longest_waits[call], float(seconds))
            if float(seconds) > self.wait_limit:
                raise Finding(f"seat {worker.seat} has waited {seconds} s in a {call}")
        if kind not in {"seated", "working", "failed", "shrunk", "out", "clean"}:
            return
        worker.events.append((float(when), kind, text))
        worker.members = ()
        self.leak_checks += kind == "clean"
        if kind == "working":
            worker.was_stopped = False
            epoch, pids = text.split()
            worker.members = tuple(map(int, pids.split(",")))
            if self.epochs.setdefault(int(epoch), worker.members) != worker.members:
                raise Finding(f"epoch {epoch} has two memberships")

    def _kill_all(self) -> None:
        for worker in self.workers.values():
            with worker.process:
                worker.process.kill()


class Chaos:
    def __init__(self, job: Job, seed: int, heartbeat: float, *, only_healing: bool) -> None:
        self.job = job
        self.dice = random.Random(seed)
        self.heartbeat = heartbeat
        self.counts: Counter[str] = Counter()
        self.times: defaultdict[str, list[float]] = defaultdict(list)
        self.faults = [self.kill, self.kill, self.kill_two, self.kill_in_growing, self.leave]
        self.faults += [self.stop, self.stop_briefly]
        if not job.cluster.loopback:
            self.faults += [self.cut_host, self.cut_link, self.cut_one_way, self.refuse_host]
            self.faults += [self.reset_connection, self.black_hole_connection]
        self.only_healing = only_healing
        if only_healing:
            self.faults = [self.reset_connection, self.black_hole_connection]

    def run(self, count: int) -> None:
        job = self.job
        job.wait(job.is_whole)
        for fault in draw(self.dice, self.faults, count):
            job.sleep(self.dice.uniform(0, 0.02))
            job.wait(job.is_whole)
            job.log = [*job.log[-60:], f"{time.monotonic():.6f} --- {fault.__name__}"]
            for worker in job.workers.values():
                worker.events.clear()
            fault()
            job.wait(job.is_whole)
            self.counts[fault.__name__.replace("_", " ")] += 1
        if self.only_healing and len(job.epochs) > 1:
            raise Finding("the job has had to shrink")
        for worker in job.workers.values():
            job.end(worker, gently=True)
        if files := list(job.folder.iterdir()):
            raise Finding(f"files are left: {files}")

    def pick(self, count: int) -> list[Worker]:
        return self.dice.sample(list(self.job.workers.values()), count)

    def await_survivors(self, victims: list[Worker]) -> list[Worker]:
        others = [worker for worker in self.job.workers.values() if worker not in victims]
        gone = {victim.process.pid for victim in victims}
        self.job.wait(lambda: any(each.members and not gone & {*each.members} for each in others))
        return others

    def measure(self, name: str, victim: Worker, strike: Callable[[], None]) -> None:
        """For a fault that every survivor must name."""
        rank = victim.members.index(victim.process.pid)
        struck = time.monotonic()
        strike()
        others = self.await_survivors([victim])
        self.job.wait(lambda: all(each.first("shrunk") or each.first("out") for each in others))
        failures = [found for each in others if (found := each.first("failed"))]
        for _, text in failures:
            if str(rank) not in text[1 : text.index("]")].split(","):
                raise Finding(f"rank {rank} is not named in: {text}")
        known = max(when for when, _ in failures)
        shrunk = max(found[0] for each in others if (found := each.first("shrunk")))
        self.times[f"from a {name} to the last survivor's error"].append(known - struck)
        self.times[f"from that to its shrunk communicator, after a {name}"].append(shrunk - known)

    def kill(self) -> None:
        (victim,) = self.pick(1)
        self.measure("kill", victim, lambda: self.job.end(victim))
        self.job.start(victim.seat, victim.host)

    def kill_two(self) -> None:
        victims = self.pick(2)
        for victim in victims:
            self.job.end(victim)
            self.job.sleep(self.dice.uniform(0, 0.04))
        for victim in victims:
            self.job.start(victim.seat, victim.host)

    def kill_in_growing(self) -> None:
        (first,) = self.pick(1)
        self.job.end(first)
        self.await_survivors([first])
        self.job.start(first.seat, first.host)
        self.job.sleep(self.dice.uniform(0, 0.6) ** 2)
        (second,) = self.pick(1)
        self.job.end(second)
        self.job.start(second.seat, second.host)

    def leave(self) -> None:
        (leaver,) = self.pick(1)
        self.job.end(leaver, gently=True)
        self.job.start(leaver.seat, leaver.host)

    def stop(self) -> None:
        (victim,) = self.pick(1)
        victim.was_stopped = True
        self.measure("stop", victim, lambda: victim.process.send_signal(signal.SIGSTOP))
        victim.process.send_signal(signal.SIGCONT)

    def stop_briefly(self) -> None:
        """Also for about the heartbeat timeout, so that it wakes while the others shrink."""
        (victim,) = self.pick(1)
        victim.was_stopped = True
        victim.process.send_signal(signal.SIGSTOP)
        self.job.sleep(self.heartbeat * self.dice.uniform(0.3, 1.3))
        victim.process.send_signal(signal.SIGCONT)
        self.job.sleep(self.heartbeat / 5)

    @contextlib.contextmanager
    def filtered(self, hosts: list[Host], rule: str) -> Iterator[None]:
        """With `rule` for what comes to the hosts. All ranks live, and none may be called dead."""
        with firewall(hosts, f"iif eth0 {rule}"):
            yield
        for worker in self.job.workers.values():
            if false := [text for _, _, text in worker.events if "has ended" in text]:
                raise Finding(f"a live rank is called dead: {false[0]}")

    def drop_or_reject(self) -> str:
        return self.dice.choice(["drop", "drop", "reject"])

    def isolate(self, rule: str) -> None:
        host = self.dice.choice(self.job.cluster.hosts)
        with self.filtered([host], rule):
            self.await_survivors([each for each in self.job.workers.values() if each.host is host])
            self.job.sleep(self.dice.choice([0, 0, 1.5]))  # Long enough for its ranks to give up.

    def cut_host(self) -> None:
        self.isolate(self.drop_or_reject())

    def refuse_host(self) -> None:
        self.isolate(RESET)

    def part(self, *, is_both_ways: bool) -> None:
        """Both hosts still reach the third, and the link may come back at any stage."""
        pair = self.dice.sample(self.job.cluster.hosts, 2)
        rule = f"ip saddr {{ {pair[0].address}, {pair[1].address} }} {self.drop_or_reject()}"
        with self.filtered(pair if is_both_ways else pair[:1], rule):
            self.job.sleep(self.heartbeat * self.dice.uniform(0.3, 2))
        self.job.sleep(self.heartbeat)

    def cut_link(self) -> None:
        self.part(is_both_ways=True)

    def cut_one_way(self) -> None:
        self.part(is_both_ways=False)

    def spoil_connection(self, name: str, verdict: str) -> None:
        """Any one, for control or for data, at one end or both. It may be one that is idle."""
        hosts = self.job.cluster.hosts
        host = self.dice.choice(hosts)
        flow = self.dice.choice(sorted(flows_of(host)))
        near, far = flow
        rule = f"tcp sport . tcp dport {{ {near} . {far}, {far} . {near} }} {verdict}"
        struck = time.monotonic()
        with self.filtered(self.dice.choice([[host], hosts]), rule):
            while flow in flows_of(host) and time.monotonic() < struck + 2 * self.heartbeat:
                self.job.sleep(0.02)
            if flow not in flows_of(host):
                self.times[f"from a {name} to its socket's end"].append(time.monotonic() - struck)
            self.job.sleep(0.05)
        failures = [found for each in self.job.workers.values() if (found := each.first("failed"))]
        if failures and self.only_healing:
            raise Finding(f"a {name} has failed the job: {failures[0][1]}")

    def reset_connection(self) -> None:
        self.spoil_connection("reset", RESET)

    def black_hole_connection(self) -> None:
        self.spoil_connection("black hole", "drop")

    def report(self) -> None:
        kinds = ", ".join(f"{count} {name}" for name, count in sorted(self.counts.items()))
        print(f"{self.counts.total()} faults: {kinds}")
        print(f"{max(self.job.epochs)} epochs, {self.job.leak_checks} checks for leaks")
        for name, times in sorted(self.times.items()):
            print(
                f"{name}, {len(times)} times: median {1e3 * statistics.median(times):.0f} ms,",
                end=" ",
            )
            print(f"longest {1e3 * max(times):.0f} ms")
        for call, seconds in sorted(self.job.longest_waits.items()):
            print(f"the longest {call}: {seconds / self.heartbeat:.2f} heartbeat timeouts")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transport", choices=["shm", "tcp", "fabric", "store"])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--healing", action="store_true", help="for tcp and fabric")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--heartbeat", type=float, default=2, help="XFER_HEARTBEAT_TIMEOUT")
    parser.add_argument(
        "--wait-limit", type=float, default=2, help="for any call, in heartbeat timeouts"
    )
    arguments = parser.parse_args()
    print(f"{arguments.transport}, seed {arguments.seed}", flush=True)
    if arguments.transport == "store":
        return store_chaos.run(
            arguments.faults, arguments.seed, arguments.heartbeat, arguments.wait_limit
        )
    wait_limit = arguments.wait_limit * arguments.heartbeat
    # Little staging gives many chunks to fail between. Only large chunks are borrowed for a replay.
    staging = "32M" if arguments.healing else "2M"
    with Job(arguments.transport, arguments.heartbeat, wait_limit, staging) as job:
        if arguments.healing and job.cluster.loopback:
            parser.error("--healing needs tcp or fabric, and root for network namespaces")
        chaos = Chaos(job, arguments.seed, arguments.heartbeat, only_healing=arguments.healing)
        try:
            chaos.run(arguments.faults)
        except Finding as finding:
            print(*job.log[-150:], sep="\n", file=sys.stderr)
            print(f"chaos.py: after {chaos.counts.total()} faults, {finding}", file=sys.stderr)
            return 1
        chaos.report()
    return 0


if __name__ == "__main__":
    sys.exit(main())
