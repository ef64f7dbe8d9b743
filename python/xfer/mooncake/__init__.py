"""The interface of Mooncake's store, on xfer's. Import from here instead of mooncake.store."""

from xfer.mooncake._config import MooncakeConfig, ReplicateConfig
from xfer.mooncake._store import BufferHandle, MooncakeDistributedStore

__all__ = ["BufferHandle", "MooncakeConfig", "MooncakeDistributedStore", "ReplicateConfig"]

for _each in (BufferHandle, MooncakeConfig, MooncakeDistributedStore, ReplicateConfig):
    _each.__module__ = __name__
