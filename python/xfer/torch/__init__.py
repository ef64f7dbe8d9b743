"""The torch.distributed backend "xfer", for CPU and CUDA tensors.

Importing this module registers the backend.
"""

from xfer.torch._backend import communicator, process_group, register, set_default_group
from xfer.torch._compression import uncompressed
from xfer.torch._ddp import compress_gradients
from xfer.torch._experts import combine, dispatch
from xfer.torch._fsdp import compress_fsdp
from xfer.torch._state import CompressionState

__all__ = [
    "CompressionState",
    "combine",
    "communicator",
    "compress_fsdp",
    "compress_gradients",
    "dispatch",
    "process_group",
    "register",
    "set_default_group",
    "uncompressed",
]

CompressionState.__module__ = __name__

register()
