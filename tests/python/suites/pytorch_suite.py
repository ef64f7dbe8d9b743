"""The distributed suite in PyTorch's wheel. suites_test.py runs it.

Many of its tests run only if the backend is named "gloo". With SUITE_BACKEND=xfer, that name makes
xfer's groups.
"""

import os

os.environ["BACKEND"] = "gloo"

import torch._dynamo  # noqa: F401 (Once, and not in each forked rank.)
import torch.distributed as dist
from ranks import FORK
from torch.testing._internal.distributed import distributed_test as shipped

import xfer.torch

if os.environ["SUITE_BACKEND"] == "xfer":
    dist.Backend._ensure_backend_registered("gloo")
    dist.Backend._plugins["GLOO"] = dist.Backend._plugins["XFER"]
    dist.Backend.backend_type_map["gloo"] = dist.ProcessGroup.BackendType.CUSTOM
    # For the backends on these lists, the suite also looks for that backend's events in a profile.
    shipped.PROFILING_SUPPORTED_BACKENDS.remove("gloo")
    shipped.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.remove("gloo")


class TestDistributed(shipped.TestDistBackend, shipped.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(FORK.Process)

    def run_test(self, *arguments):
        is_xfer = isinstance(dist.group.WORLD, xfer.torch._backend.ProcessGroup)
        assert is_xfer == (os.environ["SUITE_BACKEND"] == "xfer")
        super().run_test(*arguments)
