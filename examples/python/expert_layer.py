"""A mixture-of-experts layer that is spread over the ranks, and outlives one of them.

python examples/python/expert_layer.py

Each step compares the layer's output and gradients with those of one process that has all experts.
The script starts its own processes, because torchrun stops all workers when one dies.
"""

import copy
import multiprocessing
import os
import signal
import sys

import torch
from torch import Tensor, nn

import xfer
import xfer.torch

RANKS, EXPERTS, TOP_K, WIDTH, STEPS = 3, 8, 2, 32, 6
VICTIM, FATAL_STEP = 1, 3


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(EXPERTS)
        )

    def forward(
        self, x: Tensor, comm: xfer.Communicator, placement: list[int]
    ) -> tuple[Tensor, xfer.Routing]:
        """Runs only the experts that `placement` gives this rank."""
        weights, ids = self.gate(x).softmax(1).topk(TOP_K)
        routing = comm.route(ids, EXPERTS, placement=placement)
        parts = xfer.torch.dispatch(x, routing).split(routing.counts.tolist())
        outputs = [self.experts[e](part) for e, part in zip(routing.experts, parts, strict=True)]
        return xfer.torch.combine(torch.cat(outputs), routing, weights), routing

    def in_one_process(self, x: Tensor, placement: list[int]) -> Tensor:
        weights, ids = self.gate(x).softmax(1).topk(TOP_K)
        outputs = torch.stack([expert(x) for expert in self.experts], 1)
        chosen = outputs[torch.arange(len(x))[:, None], ids]
        return torch.sum(chosen * (weights * (torch.tensor(placement)[ids] >= 0))[..., None], 1)


def check_step(layer: Layer, comm: xfer.Communicator, placement: list[int], step: int) -> int:
    """Returns how many of all ranks' expert ids found no expert."""
    draws = torch.Generator().manual_seed(step)
    batches = [torch.randn(20 + 7 * rank, WIDTH, generator=draws) for rank in range(comm.size)]
    spread, whole = copy.deepcopy(layer), copy.deepcopy(layer)

    x = batches[comm.rank].clone().requires_grad_()
    y, routing = spread(x, comm, placement)
    y.square().sum().backward()
    assert spread.gate.weight.grad is not None
    comm.all_reduce(spread.gate.weight.grad)  # Every rank has the gate.

    expected = [whole.in_one_process(batch.requires_grad_(), placement) for batch in batches]
    torch.cat(expected).square().sum().backward()
    torch.testing.assert_close(y, expected[comm.rank])
    torch.testing.assert_close(x.grad, batches[comm.rank].grad)
    for name in ["gate", *(f"experts.{expert}" for expert in routing.experts)]:
        found, right = (each.get_submodule(name).parameters() for each in (spread, whole))
        torch.testing.assert_close([p.grad for p in found], [p.grad for p in right])
    return int(comm.all_reduce(torch.tensor(routing.missing)))


def work(first_rank: int, root_info: bytes) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layer, comm = Layer(), xfer.init_root_info(first_rank, RANKS, root_info)
    placement, step = [expert % RANKS for expert in range(EXPERTS)], 0
    while step < STEPS:
        if (first_rank, step) == (VICTIM, FATAL_STEP):
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            missing = check_step(layer, comm, placement, step)
        except xfer.Error as error:
            comm = comm.shrink()
            assert comm.origin is not None
            # The dead rank's experts are left out. A real job would next load them on other ranks.
            new_ranks = {former: rank for rank, former in enumerate(comm.origin.former_ranks)}
            placement = [new_ranks.get(rank, -1) for rank in placement]
            # Some ranks may have finished a step that others have not.
            step = int(comm.all_reduce(torch.tensor(step), "max"))
            if comm.rank == 0:
                print(f"lost rank {error.ranks[0]}; the placement is now {placement}", flush=True)
            continue
        if comm.rank == 0:
            print(f"step {step} on {comm.size} ranks equals one process; {missing} ids missed")
        step += 1
    comm.close()


def main() -> int:
    root_info = xfer.create_root_info()
    context = multiprocessing.get_context("spawn")
    workers = [context.Process(target=work, args=(rank, root_info)) for rank in range(RANKS)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return any(worker.exitcode for rank, worker in enumerate(workers) if rank != VICTIM)


if __name__ == "__main__":
    sys.exit(main())
