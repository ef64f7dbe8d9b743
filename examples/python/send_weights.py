"""A trainer offers each version of its weights, and inference workers come, read them, and go.

    python examples/python/send_weights.py

It uses torch.distributed._transport (PyTorch 2.16), so there is no group for a worker to join or to
break. The trainer keeps nothing for a worker and never waits for one. This program starts three
workers at different times, and kills one of them.
"""

import argparse
import hashlib
import multiprocessing
import os
import pickle
import signal
import time

import torch
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.distributed._transport import Memory, Transport, new_transport

import xfer
from xfer.torch.transport import XferRemoteBuffer


def make_model() -> torch.nn.Module:
    layers = [torch.nn.Linear(64, 512), torch.nn.GELU(), torch.nn.Linear(512, 64)]
    return torch.nn.Sequential(*layers)


def digest_of(model: torch.nn.Module) -> str:
    data = b"".join(each.numpy().tobytes() for each in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:12]


class Publisher:
    """Offers a snapshot of the weights, so that training goes on while workers read."""

    def __init__(self, transport: Transport, board: TCPStore) -> None:
        self.transport, self.board = transport, board
        self.offered: list[dict[str, Memory]] = []

    def publish(self, version: int, model: torch.nn.Module) -> None:
        state = model.state_dict()
        snapshot = {name: self.transport.register_memory(state[name].clone()) for name in state}
        buffers = {name: each.to_remote_buffer().serialize() for name, each in snapshot.items()}
        self.board.set("weights", pickle.dumps((version, self.transport.bind(), buffers)).hex())
        self.offered.append(snapshot)
        # A worker that still reads an older snapshot gets an error, and never a mix of versions.
        if len(self.offered) > 2:
            for memory in self.offered.pop(0).values():
                self.transport.unregister_memory(memory)


def work(number: int, port: int, last_version: int) -> None:
    board, model, held = TCPStore("127.0.0.1", port), make_model(), -1
    # Between hosts, leave `listen` out.
    with new_transport("xfer", "cpu", listen=None) as transport:
        memory = {
            name: transport.register_memory(each) for name, each in model.state_dict().items()
        }
        while held < last_version:
            version, trainer, buffers = pickle.loads(bytes.fromhex(board.get("weights").decode()))
            if version == held:
                time.sleep(0.01)  # A real worker generates here.
                continue
            try:
                transport.connect(trainer)
                for name, descriptor in buffers.items():
                    remote = XferRemoteBuffer.deserialize(descriptor)
                    transport.read(memory[name].to_mutable_view(), remote)
            except xfer.Error as error:
                if error.status != xfer.Status.REVOKED:
                    raise
                continue
            held = version
            print(f"worker {number} has version {version}: {digest_of(model)}", flush=True)
            board.set(f"started/{number}", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--versions", type=int, default=12)
    versions = parser.parse_args().versions

    board = TCPStore("127.0.0.1", 0, is_master=True)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters())
    spawn = multiprocessing.get_context("spawn")
    workers = [spawn.Process(target=work, args=(n, board.port, versions)) for n in range(3)]
    with new_transport("xfer", "cpu", listen=None) as transport:
        publisher = Publisher(transport, board)
        for version in range(1, versions + 1):
            for batch in torch.randn(20, 32, 64):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(batch), batch).backward()
                optimizer.step()
            publisher.publish(version, model)
            print(f"trainer has version {version}: {digest_of(model)}", flush=True)

            # Only this demonstration waits, so that each worker is there in time.
            if version in (arrivals := (1, 2, versions - 2)):
                workers[arrivals.index(version)].start()
                board.wait([f"started/{arrivals.index(version)}"])
            if version == versions // 2 and workers[0].pid is not None:
                os.kill(workers[0].pid, signal.SIGKILL)
                print("worker 0 is killed", flush=True)
        for worker in workers:
            worker.join()
    raise SystemExit(any(worker.exitcode for worker in workers[1:]))


if __name__ == "__main__":
    main()
