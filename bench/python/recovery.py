"""Times torchft from a replica's SIGKILL to the survivors' next committed step, beside Gloo.

python bench/python/recovery.py 2>torchft.log
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.queues import Queue

import torch
import torchft
from torch._C._distributed_c10d import TCPStore
from torchft.coordination import LighthouseServer

from xfer.torchft import ProcessGroupXfer

REPLICAS = 3
TIMEOUT = timedelta(seconds=5)  # torchft's default is 60 s, which Gloo's slowest cases would take.
GROUPS: dict[str, Callable[[], torchft.process_group.ProcessGroup]] = {
    "gloo": lambda: torchft.ProcessGroupGloo(TIMEOUT),
    # As on hosts of their own, the replicas use TCP and cannot see each other's processes.
    "xfer, hosts": lambda: ProcessGroupXfer(TIMEOUT, host_id=str(os.getpid())),
    "xfer, tcp": lambda: ProcessGroupXfer(TIMEOUT, transport="tcp"),
    "xfer": lambda: ProcessGroupXfer(TIMEOUT),
}
FORK = multiprocessing.get_context("fork")


def serve_lighthouse(tick_ms: int, ports: "Queue[str]") -> None:
    server = LighthouseServer("127.0.0.1:0", min_replicas=2, quorum_tick_ms=tick_ms)
    ports.put(server.address().rpartition(":")[2])
    signal.pause()


def work(
    name: str, replica: int, victim: int, port: str, count: int, times: "Queue[float]"
) -> None:
    torch.set_num_threads(1)
    store, gradient = (
        TCPStore("localhost", 0, None, True, wait_for_workers=False),
        torch.zeros(count),
    )
    manager = torchft.Manager(
        GROUPS[name](),
        load_state_dict=lambda _: None,
        state_dict=dict,
        min_replica_size=2,
        replica_id=str(replica),
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        hostname="localhost",
        lighthouse_addr=f"http://localhost:{port}",
    )
    steps_of_all, has_reported = 0, False
    while True:
        manager.start_quorum()
        taking_part = manager.num_participants()
        if replica == victim and steps_of_all == 10:
            times.put(time.monotonic())
            times.close()
            times.join_thread()
            os.kill(os.getpid(), signal.SIGKILL)
        manager.allreduce(gradient).wait()
        if not manager.should_commit():
            continue
        steps_of_all += taking_part == REPLICAS
        if steps_of_all >= 9 and taking_part < REPLICAS and not has_reported:
            times.put(time.monotonic())
            has_reported = True


def seconds_to_recover(name: str, victim: int, count: int, tick_ms: int) -> float:
    """Of the slower survivor."""
    ports: Queue[str] = FORK.Queue()
    times: Queue[float] = FORK.Queue()
    processes = [FORK.Process(target=serve_lighthouse, args=(tick_ms, ports))]
    try:
        processes[0].start()
        port = ports.get(timeout=60)
        for replica in range(REPLICAS):
            arguments = (name, replica, victim, port, count, times)
            processes.append(FORK.Process(target=work, args=arguments))
            processes[-1].start()
        killed, *commits = (times.get(timeout=60) for _ in range(REPLICAS))
        return max(commits) - killed
    finally:
        for process in processes:
            process.kill()
            process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, default=4 << 20, help="of the gradient")
    # With the default of 100 ms, the wait for the next tick hides what the backends take.
    parser.add_argument("--tick-ms", type=int, default=2, help="of the lighthouse")
    parser.add_argument("--rounds", type=int, default=15, help="each replica is the victim in turn")
    arguments = parser.parse_args()
    os.environ.update(XFER_INTERFACE="lo", GLOO_SOCKET_IFNAME="lo")

    rounds = [
        {
            name: seconds_to_recover(name, round % REPLICAS, arguments.elements, arguments.tick_ms)
            for name in GROUPS
        }
        for round in range(arguments.rounds)
    ]
    print(f"{'':12}{'median ms':>10}{'least':>8}{'most':>8}{'gloo/this':>11}")
    for name in GROUPS:
        ms = [1e3 * each[name] for each in rounds]
        ratio = statistics.median(each["gloo"] / each[name] for each in rounds)
        print(f"{name:12}{statistics.median(ms):10.0f}{min(ms):8.0f}{max(ms):8.0f}{ratio:11.2f}")


if __name__ == "__main__":
    main()
