"""Runs a test's body in several processes."""

import functools
import inspect
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import threading
import time
import traceback
from pathlib import Path

import xfer

FORK = multiprocessing.get_context("fork")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _serve(body, rank, pipe):
    try:
        pipe.send((True, body(rank)))
    except BaseException:
        pipe.send((False, f"on rank {rank}:\n{traceback.format_exc()}"))


def run_processes(size, body, killed=()):
    """Returns what body(rank) does in each of `size` processes. Those in `killed` must die."""
    started, results = {}, [None] * size
    try:
        for rank in range(size):
            reader, writer = FORK.Pipe(duplex=False)
            process = FORK.Process(target=_serve, args=(body, rank, writer))
            process.start()
            writer.close()
            started[reader] = (rank, process)
        waiting, failures = list(started), []
        while waiting and (
            ready := multiprocessing.connection.wait(waiting, 2 if failures else None)
        ):
            for reader in ready:
                waiting.remove(reader)
                rank, process = started[reader]
                try:
                    passed, results[rank] = reader.recv()
                except EOFError:
                    passed, results[rank] = rank in killed, f"rank {rank} has died"
                if not passed:
                    failures.append(results[rank])
        assert not failures, "\n".join(failures)
        for rank, process in started.values():
            process.join(30)
            assert process.exitcode == (-signal.SIGKILL if rank in killed else 0), rank
        return results
    finally:
        for _, process in started.values():
            process.kill()
            process.join()


def place_to_meet():
    """Lets the ranks of one test find each other, apart from all others, without a port."""
    os.environ["TORCHELASTIC_RUN_ID"] = f"{os.getpid()}-{time.monotonic_ns()}"


def run_ranks(size, body, killed=(), **settings):
    """The same for body(comm)."""
    place_to_meet()

    def connected(rank):
        with xfer.init(rank=rank, world_size=size, **settings) as comm:
            return body(comm)

    return run_processes(size, connected, killed)


def as_test(body, run):
    """A test that passes its fixtures on to `body`, after the arguments that `run` gives."""

    @functools.wraps(body)
    def test(**fixtures):
        run(lambda first: body(first, **fixtures))

    signature = inspect.signature(body)
    test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return test


def on_ranks(size, **keywords):
    return lambda body: as_test(body, lambda call: run_ranks(size, call, **keywords))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def signal_once_waiting(number=signal.SIGINT, then=lambda: None):
    """Signals this process when its main thread has been found asleep ten times."""

    def watch():
        for _ in range(10):
            time.sleep(0.01)
            wait_until(lambda: Path("/proc/self/stat").read_text().rpartition(") ")[2][0] == "S")
        os.kill(os.getpid(), number)
        then()

    threading.Thread(target=watch).start()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def suspend(pid):
    """Returns once every thread has stopped, which on a busy machine is well after the signal."""

    def has_stopped(thread):
        try:
            return (thread / "stat").read_text().rpartition(") ")[2][0] in "TZX"
        except (FileNotFoundError, ProcessLookupError):
            return True

    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: all(map(has_stopped, Path(f"/proc/{pid}/task").iterdir())))
