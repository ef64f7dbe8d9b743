"""A model that is quick to train, and its loop."""

import torch
import torch.distributed as dist
from torch import nn

# Once, and not in each forked rank.
import torch._dynamo  # isort: skip


def make_model():
    torch.manual_seed(0)
    layers = [nn.Linear(15, 131), nn.Tanh(), nn.Linear(131, 63), nn.LayerNorm(63), nn.Linear(63, 3)]
    return nn.Sequential(*layers)


def loss_at(model, step):
    random = torch.Generator().manual_seed(1000 * step + dist.get_rank())
    x = torch.randn(32, 15, generator=random)
    return (model(x) - x[:, :3].sin()).square().mean()


def train(model, steps=range(50), optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.02)
    losses = []
    for step in steps:
        loss = loss_at(model, step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


class Given(nn.Module):
    """Its input is a list of the gradients that its parameters get. None gives one no gradient."""

    def __init__(self, *counts, dtypes=None):
        super().__init__()
        dtypes = dtypes or [torch.float32] * len(counts)
        for index, (count, dtype) in enumerate(zip(counts, dtypes, strict=True)):
            self.register_parameter(f"p{index}", nn.Parameter(torch.zeros(count, dtype=dtype)))

    def forward(self, gradients):
        pairs = zip(self.parameters(), gradients, strict=True)
        return sum((each * given).float().sum() for each, given in pairs if given is not None)


class Chain(nn.Module):
    """Modules of that kind, each with one parameter, for FSDP to shard one by one."""

    def __init__(self, *counts):
        super().__init__()
        self.links = nn.ModuleList(Given(count) for count in counts)

    def forward(self, gradients):
        return sum(link([given]) for link, given in zip(self.links, gradients, strict=True))


def whole(tensor):
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


def averages(model, gradients):
    """What a step makes of this rank's `gradients`."""
    model.zero_grad()
    model(gradients).backward()
    return [None if each.grad is None else whole(each.grad) for each in model.parameters()]


def normal(seed, *counts):
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(count, generator=random) for count in counts]


def relative_error(found, exact):
    return ((found.double() - exact.double()).norm() / exact.double().norm()).item()
