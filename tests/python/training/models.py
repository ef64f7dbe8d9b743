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
