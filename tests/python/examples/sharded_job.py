"""Trains with FSDP2, saves a distributed checkpoint, and loads it into a whole model."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import make_model, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import xfer.torch  # noqa: F401

dist.init_process_group("xfer")
sharded, whole = fully_shard(make_model(), mesh=init_device_mesh("cpu", (2,))), make_model()
train(sharded, range(3))
assert not torch.equal(sharded[0].weight.full_tensor(), whole[0].weight)
dcp.save({"model": sharded}, checkpoint_id=sys.argv[1])
dcp.load({"model": whole}, checkpoint_id=sys.argv[1])
for shard, parameter in zip(sharded.parameters(), whole.parameters(), strict=True):
    assert torch.equal(shard.full_tensor(), parameter)
if dist.get_rank() == 0:
    print("restored")
dist.destroy_process_group()
