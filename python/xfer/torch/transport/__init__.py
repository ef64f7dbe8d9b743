"""The backend "xfer" of torch.distributed._transport, which PyTorch has from 2.16 on.

An installed xfer is found by `new_transport("xfer")`. Importing this module registers it too.
"""

from torch.distributed._transport import register_transport

from xfer.torch.transport._memory import XferRemoteBuffer
from xfer.torch.transport._transport import XferTransport

__all__ = ["XferRemoteBuffer", "XferTransport"]

XferRemoteBuffer.__module__ = XferTransport.__module__ = __name__

register_transport("xfer", XferTransport, replace=True)
