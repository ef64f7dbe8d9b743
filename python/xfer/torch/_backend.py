"""Process groups: how torch makes them, and how users find their communicators.

They are written in Python, so one build serves every PyTorch.
"""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed.constants import default_pg_timeout

from xfer._communicator import Communicator
from xfer._errors import ArgumentError
from xfer._settings import Setting
from xfer._start import init_all_gather
from xfer.torch._collectives import seconds_of
from xfer.torch._operations import Operations
from xfer.torch._store import StoreExchange

_NAME = "xfer"
_CPU = torch.device("cpu")
_CUDA = torch.device("cuda")
# Whether a card is there is not asked, since that would start CUDA before the user forks.
_DEVICES = [_CPU, _CUDA] if torch.backends.cuda.is_built() else [_CPU]
_HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14.1"


class Backend(Operations, c10d.Backend):
    """xfer's part of a group that has other backends too. Its calls pass torch's dispatcher."""

    def __init__(self, comm: Communicator) -> None:
        c10d.Backend.__init__(self, comm.rank, comm.size)
        self._adopt(comm)


class ProcessGroup(Operations, dist.ProcessGroup):  # type: ignore[misc]
    """A whole group, which torch's functions call directly. It stands in for its own backend."""

    supports_coalescing = False
    supports_splitting = True

    def __init__(self, comm: Communicator, store: c10d.Store, *, shares_store: bool = True) -> None:
        dist.ProcessGroup.__init__(self, comm.rank, comm.size)
        self._adopt(comm)
        self._shares_store = shares_store
        self._store = store
        self._name = self._description = ""
        if _HAS_PYTHON_BACKENDS:
            # For those who call the dispatcher's operators themselves.
            self._backend = Backend(comm)
            self._set_default_backend(self.BackendType.CUSTOM)
            for device in _DEVICES:
                self._register_backend(device, self.BackendType.CUSTOM, self._backend)

    def _get_backend(self, device: torch.device) -> Any:
        if device.type not in ("cpu", "cuda"):
            raise RuntimeError(
                f"the xfer backend takes CPU and CUDA tensors, and none on {device.type}"
            )
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return _DEVICES

    def get_group_store(self) -> c10d.Store:
        return self._store

    # torch keeps these two in its backends.

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, desc: str) -> None:
        self._description = desc

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    def split_group(  # type: ignore[override]
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        *,
        group_name: str = "",
        group_desc: str | None = None,
        **_: object,
    ) -> "ProcessGroup | None":
        if self._comm.rank not in ranks:
            return None
        comm = self._comm.create_group(ranks, **_timeout_setting(timeout))
        group = ProcessGroup(comm, c10d.PrefixStore(f"{group_name}/", self._store))
        group._name, group._description = group_name, group_desc or f"{self._description}:split"
        return group


def _timeout_setting(timeout: timedelta | None) -> dict[str, Setting]:
    # torch passes its default as if the user had.
    if timeout is None or (timeout == default_pg_timeout and os.environ.get("XFER_TIMEOUT")):
        return {}
    return {"timeout": seconds_of(timeout)}


def _connect(request: Any, settings: Mapping[str, Any]) -> Communicator:
    settings = {**_timeout_setting(request.timeout), **settings}
    world = dist.group.WORLD
    if isinstance(world, ProcessGroup) and not world._shares_store:
        return world._comm.create_group(request.global_ranks_in_group, **settings)
    if isinstance(world, ProcessGroup):
        # Its place in this group says nothing of its card.
        settings = {"device_id": world._comm.device, **settings}
    rank, size = request.group_rank, request.group_size
    return init_all_gather(rank, size, StoreExchange(request.store, rank, size), **settings)


def _create(request: Any, options: object) -> ProcessGroup | Backend:
    if isinstance(options, Communicator):
        return ProcessGroup(options, request.store, shares_store=False)
    # Options of another kind are for the group's other backends.
    comm = _connect(request, options if isinstance(options, Mapping) else {})
    begun = getattr(request, "process_group", None)
    if _HAS_PYTHON_BACKENDS and begun is not None and begun._get_backend_name() != "custom":
        return Backend(comm)
    return ProcessGroup(comm, request.store)


def register() -> None:
    """Makes "xfer" known to torch.distributed. It may be called again."""
    defaults = dict(dist.Backend.default_device_backend_map)
    dist.Backend.register_backend(_NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    # Some releases would make it those devices' default, which an import should not decide.
    dist.Backend.default_device_backend_map.update(defaults)


def set_default_group(comm: Communicator) -> None:
    """Makes `comm` torch's default group, which then owns it. It needs no store, so it serves after
    a shrink, a grow or a join. Further groups of the xfer backend are made through `comm`.
    """
    store = c10d.HashStore()
    dist.init_process_group(
        _NAME, store=store, rank=comm.rank, world_size=comm.size, pg_options=comm
    )


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """That of a group of the xfer backend, by default of torch's default group."""
    if group is None:
        group = dist.distributed_c10d._get_default_group()
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError("this rank is not in the process group")
    for device in group._device_types:
        if isinstance(backend := group._get_backend(device), Operations):
            return backend._comm
    raise ArgumentError(
        f'the process group\'s backend is {dist.get_backend(group)}; make it with "xfer"'
    )
