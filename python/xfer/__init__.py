"""Collectives, one-sided access and an object store, for NumPy arrays and torch tensors.

The torch.distributed backend is in `xfer.torch`.
"""

from xfer import _native, ascend
from xfer._collectives import Op, QuantOp
from xfer._communicator import Communicator, Origin, Peer, find_communicator
from xfer._device_array import DeviceArray
from xfer._endpoint import Endpoint
from xfer._errors import ArgumentError, Error, Status, WaitTimeout
from xfer._experts import Routing
from xfer._formats import Compression, CompressionLike, Format
from xfer._future import Future
from xfer._memory import copy, device_count, device_name, empty
from xfer._nvfp4 import NVFP4Scales
from xfer._operands import Array
from xfer._quantized import dequantize, quantize
from xfer._requests import Batch, Request
from xfer._settings import Setting
from xfer._start import create_root_info, init, init_all_gather, init_root_info, join
from xfer._store import Store, StoreResult, StoreStats
from xfer._streams import on_stream
from xfer._tensor import Tensor

__version__ = _native.version()

__all__ = [
    "ArgumentError",
    "Array",
    "Batch",
    "Communicator",
    "Compression",
    "CompressionLike",
    "DeviceArray",
    "Endpoint",
    "Error",
    "Format",
    "Future",
    "NVFP4Scales",
    "Op",
    "Origin",
    "Peer",
    "QuantOp",
    "Request",
    "Routing",
    "Setting",
    "Status",
    "Store",
    "StoreResult",
    "StoreStats",
    "Tensor",
    "WaitTimeout",
    "ascend",
    "copy",
    "create_root_info",
    "dequantize",
    "device_count",
    "device_name",
    "empty",
    "find_communicator",
    "init",
    "init_all_gather",
    "init_root_info",
    "join",
    "on_stream",
    "quantize",
]

# Make tracebacks and pickles use the public names instead of the private modules' names.
for _public in map(globals().get, __all__):
    if isinstance(_public, type):
        _public.__module__ = __name__
