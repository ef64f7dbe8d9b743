"""Trains three replicas with torchft, kills one, and starts it again. It heals from the others.

python examples/python/replicas.py 2>torchft.log
"""

import hashlib
import itertools
import multiprocessing
import os
import signal
import sys
from datetime import timedelta
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Event

import torch
import torch.distributed as dist
import torchft
from torchft.coordination import LighthouseServer
from transformer import Transformer, load_text

from xfer.torchft import CheckpointTransportXfer, ProcessGroupXfer

REPLICAS, STEPS = 3, 40
VICTIM, FATAL_STEP = 0, 10
TIMEOUT = timedelta(seconds=30)


def work(replica: int, lighthouse: str, has_lost_one: Event, results: "SimpleQueue[str]") -> None:
    dies = replica == VICTIM and not has_lost_one.is_set()
    torch.set_num_threads(1)
    text, transformer = load_text(), Transformer(width=64)
    adam = torch.optim.AdamW(transformer.parameters(), 2e-3)
    # Under torchrun, which starts the ranks of one replica, the Manager finds its store by itself.
    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)  # type: ignore[attr-defined]
    manager = torchft.Manager(
        pg=ProcessGroupXfer(TIMEOUT, compress="int8"),
        checkpoint_transport=CheckpointTransportXfer(listen=None),  # On this host alone.
        load_state_dict=None,
        state_dict=None,
        min_replica_size=2,
        timeout=TIMEOUT,
        replica_id=str(replica),
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        hostname="localhost",
        lighthouse_addr=lighthouse,
    )
    manager.register_state_dict_fn("model", transformer.load_state_dict, transformer.state_dict)
    manager.register_state_dict_fn("optimizer", adam.load_state_dict, adam.state_dict)
    model = torchft.DistributedDataParallel(manager, transformer)
    optimizer = torchft.Optimizer(manager, adam)

    taking_part = 0
    for attempt in itertools.count():
        optimizer.zero_grad()  # Asks for a quorum, and heals this replica if it is behind.
        loss = model(transformer.draw_batch(text, 8, attempt * REPLICAS + replica))
        if dies and manager.current_step() >= FATAL_STEP and taking_part == REPLICAS:
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimizer.step()  # Does nothing if the step has failed.
        before, taking_part = taking_part, manager.num_participants()
        step = manager.current_step()
        if replica == REPLICAS - 1 and taking_part != before:
            print(f"step {step} on {taking_part} replicas: loss {loss:.3f}", flush=True)
        is_whole = taking_part == REPLICAS and not manager.errored()
        if step >= STEPS and is_whole and has_lost_one.is_set():
            break

    weights = torch.nn.utils.parameters_to_vector(transformer.parameters()).detach()
    digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]
    results.put(f"step {step} with the weights {digest}")
    manager.shutdown()


def main() -> int:
    os.environ.setdefault("XFER_INTERFACE", "lo")
    lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=2)
    address = f"http://localhost:{lighthouse.address().rpartition(':')[2]}"
    context = multiprocessing.get_context("spawn")
    results: SimpleQueue[str] = context.SimpleQueue()
    has_lost_one = context.Event()

    def start(replica: int) -> multiprocessing.context.SpawnProcess:
        arguments = (replica, address, has_lost_one, results)
        process = context.Process(target=work, args=arguments, daemon=True)
        process.start()
        return process

    processes = [start(replica) for replica in range(REPLICAS)]
    processes[VICTIM].join()
    if processes[VICTIM].exitcode != -signal.SIGKILL:
        return 1
    print(f"replica {VICTIM} was killed, and starts again", flush=True)
    has_lost_one.set()
    processes[VICTIM] = start(VICTIM)
    for process in processes:
        process.join()
        if process.exitcode != 0:
            return 1
    ends = [results.get() for _ in processes]
    for end in ends:
        print(f"a replica ends at {end}")
    return len(set(ends)) != 1


if __name__ == "__main__":
    sys.exit(main())
