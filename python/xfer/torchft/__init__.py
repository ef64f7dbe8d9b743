"""xfer for torchft: a process group, and a checkpoint transport. It serves torchft 0.2."""

from xfer.torchft._process_group import ProcessGroupXfer
from xfer.torchft._transport import CheckpointTransportXfer

__all__ = ["CheckpointTransportXfer", "ProcessGroupXfer"]

CheckpointTransportXfer.__module__ = ProcessGroupXfer.__module__ = __name__
