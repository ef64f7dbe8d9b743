"""Runs a test's body in the ranks of a torch process group."""

import contextlib
import tempfile

import torch.distributed as dist
from ranks import FORK, as_test, run_processes

import xfer.torch  # noqa: F401


def run_group(size, body, backend="xfer", killed=(), **keywords):
    all_done = FORK.Barrier(size)
    with tempfile.TemporaryDirectory() as folder:

        def connected(rank):
            store = dist.FileStore(f"{folder}/store")
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, **keywords)
            result = body(rank)
            # See gloo_group. xfer's ranks do not wait: leaving early must be safe for them.
            if backend == "gloo":
                all_done.wait()
            if dist.is_initialized():
                dist.destroy_process_group()
            return result

        return run_processes(size, connected, killed)


def in_group(size, **keywords):
    return lambda body: as_test(body, lambda call: run_group(size, call, **keywords))


@contextlib.contextmanager
def gloo_group():
    """A group beside xfer's that no rank leaves before all are done with it.

    A rank that leaves Gloo resets its connections, which fails a peer that is still connecting or
    receiving.
    """
    yield dist.new_group(backend="gloo")
    dist.barrier()


# Newer releases of PyTorch have renamed these.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
