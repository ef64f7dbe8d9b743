"""The suites in torchft's wheel that use Gloo's process group. suites_test.py runs them.

With SUITE_BACKEND=xfer, xfer's group and checkpoint transport take the places of the usual ones.
"""

import os
from datetime import timedelta
from unittest import TestCase

import torch
import torch.distributed as dist
import torchft.manager
import torchft.process_group
from torchft.checkpointing import HTTPTransport
from torchft.checkpointing.transport_test import run_multi_recovery_test

from xfer.torchft import CheckpointTransportXfer, ProcessGroupXfer

IS_XFER = os.environ["SUITE_BACKEND"] == "xfer"


class Transport(CheckpointTransportXfer):
    """Is constructed as the Manager constructs its default."""

    __class_getitem__ = classmethod(lambda cls, _: cls)

    def __init__(self, timeout, num_chunks):
        super().__init__()


if IS_XFER:
    torchft.process_group.ProcessGroupGloo = ProcessGroupXfer
    torchft.manager.HTTPTransport = Transport

from torchft import process_group_test  # noqa: E402
from torchft.local_sgd_integ_test import LocalSGDIntegTest  # noqa: E402, F401
from torchft.manager_integ_test import ManagerIntegTest  # noqa: E402, F401


class ProcessGroupTest(process_group_test.ProcessGroupTest):
    def setUp(self):
        if "baby" in self.id():
            self.skipTest("it runs Gloo in a subprocess, whatever the backend")


class MultiPgTest(process_group_test.NormalGlooMultiPgTest):
    def assertRaisesRegex(self, kind, pattern):
        """The suite lists each backend's words for a rank that has left. This adds xfer's."""
        return super().assertRaisesRegex(kind, pattern + "|rank 2 has destroyed" * IS_XFER)


class TransportTest(TestCase):
    def test_multi_recovery(self):
        if dist.is_initialized():  # Another test has left its group behind.
            dist.destroy_process_group()
        kind = Transport if IS_XFER else HTTPTransport
        run_multi_recovery_test(
            self, lambda *_: kind(timedelta(seconds=10), 0), torch.device("cpu")
        )
