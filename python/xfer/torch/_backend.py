"""Process groups: how torch creates them, and how users get their communicators.

The groups are implemented in Python, so that one build works with every PyTorch release.
"""

import functools
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed.constants import default_pg_timeout

from xfer._communicator import Communicator
from xfer._errors import ArgumentError, Error
from xfer._settings import Setting
from xfer._start import init_all_gather
from xfer.torch._collectives import seconds_of
from xfer.torch._frames import local_of_caller
from xfer.torch._group import Group, GroupIdentity
from xfer.torch._operations import ProcessGroupMethods
from xfer.torch._store import StoreExchange

_NAME = "xfer"
_CPU = torch.device("cpu")
_CUDA = torch.device("cuda")
# Do not check for a GPU here, because that would initialize CUDA before the user forks.
_DEVICES = [_CPU, _CUDA] if torch.backends.cuda.is_built() else [_CPU]
_HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14.1"


class Backend(ProcessGroupMethods, c10d.Backend):
    """The xfer backend of a group that also has other backends.

    Calls reach it through torch's dispatcher.
    """

    def __init__(self, group: Group) -> None:
        c10d.Backend.__init__(self, group.comm.rank, group.comm.size)
        self._adopt(group)

    def split(self, _: c10d.Store, ranks: Sequence[int], options: Any) -> "Backend | None":
        if self._comm.rank not in ranks:
            return None
        settings = _timeout_setting(options._timeout)
        return Backend(_split(self._group, ranks, options.group_name, options.group_desc, settings))


class ProcessGroup(ProcessGroupMethods, dist.ProcessGroup):  # type: ignore[misc]
    """A process group that uses only xfer. torch's functions call it directly.

    In PyTorch releases that do not support backends written in Python, it also acts as its own
    backend.
    """

    def __init__(self, group: Group, store: c10d.Store, *, shares_store: bool = True) -> None:
        dist.ProcessGroup.__init__(self, group.comm.rank, group.comm.size)
        self._adopt(group)
        self._shares_store = shares_store
        self._store = store
        if _HAS_PYTHON_BACKENDS:
            # Register a backend for code that calls the dispatcher's operators directly.
            self._backend = Backend(group)
            self._set_default_backend(self.BackendType.CUSTOM)
            for device in _DEVICES:
                self._register_backend(device, self.BackendType.CUSTOM, self._backend)

    def _get_backend(self, device: torch.device) -> Any:
        if device.type not in ("cpu", "cuda"):
            raise RuntimeError(
                f"the xfer backend takes CPU and CUDA tensors, and none on {device.type}"
            )
        return self._backend if _HAS_PYTHON_BACKENDS else self

    @property
    def _device_types(self) -> list[torch.device]:
        return _DEVICES

    def get_group_store(self) -> c10d.Store:
        return self._store

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    # torch stores a group's name and description in its backends, so they are overridden here.

    def _set_group_name(self, name: str) -> None:
        self._group.identity.name = name

    def _set_group_desc(self, desc: str) -> None:
        self._group.identity.description = desc

    def getGroupName(self) -> str:
        return self._group.identity.name

    def getGroupDesc(self) -> str:
        return self._group.identity.description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)

    def split_group(  # type: ignore[override]
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str = "",
        group_desc: str | None = None,
        **_: object,
    ) -> "ProcessGroup | None":
        if self._comm.rank not in ranks:
            return None
        description = group_desc or f"{self.group_desc}:split"
        settings = {**_timeout_setting(timeout), **_settings_in(opts)}
        group = _split(self._group, ranks, group_name, description, settings)
        return ProcessGroup(group, c10d.PrefixStore(f"{group_name}/", self._store))


def _timeout_setting(timeout: timedelta | None) -> dict[str, Setting]:
    # torch passes its default timeout as if the user had chosen it.
    if timeout is None or (timeout == default_pg_timeout and os.environ.get("XFER_TIMEOUT")):
        return {}
    return {"timeout": seconds_of(timeout)}


def _threads_setting() -> dict[str, Setting]:
    """Keeps the library's default of 8 threads within torch's number."""
    threads = torch.get_num_threads()
    return {"threads": threads} if threads < 8 and not os.environ.get("XFER_THREADS") else {}


def _settings_in(options: object) -> Mapping[str, Any]:
    """Returns `options` if it is a mapping. Other options are for the group's other backends."""
    return options if isinstance(options, Mapping) else {}


def _split(
    parent: Group, ranks: Sequence[int], name: str, description: str, settings: Mapping[str, Any]
) -> Group:
    """Creates a subgroup of `parent`. `ranks` are ranks within the parent."""
    known = parent.identity.job_ranks
    identity = GroupIdentity(name, description, [known[rank] for rank in ranks])
    try:
        return Group(parent.comm.create_group(ranks, **settings), identity)
    except Error as error:
        # The members rendezvous through the parent. If the parent failed, the error's ranks are
        # ranks within the parent.
        failure = parent.comm.error
        if failure is not None and failure.ranks == error.ranks:
            identity = GroupIdentity(name, description, known)
        raise identity.translate(error) from None


def _connect(
    request: Any, identity: GroupIdentity, device: torch.device | None, options: object
) -> Group:
    settings = {**_timeout_setting(request.timeout), **_threads_setting(), **_settings_in(options)}
    world = dist.group.WORLD
    if device is not None and device.type == "cuda":
        settings = {"device_id": device.index, **settings}
    if isinstance(world, ProcessGroup) and not world._shares_store:
        return _split(
            world._group, identity.job_ranks, identity.name, identity.description, settings
        )
    if isinstance(world, ProcessGroup):
        # Use the default group's device: the rank within a subgroup does not identify a GPU.
        settings = {"device_id": world._comm.device, **settings}
    rank, size = request.group_rank, request.group_size
    try:
        comm = init_all_gather(rank, size, StoreExchange(request.store, rank, size), **settings)
    except Error as error:
        raise identity.translate(error) from None
    return Group(comm, identity)


def _create(request: Any, options: object) -> ProcessGroup | Backend:
    begun = getattr(request, "process_group", None)
    # Older PyTorch releases leave the device and the description out of the request.
    asked = functools.partial(local_of_caller, "_new_process_group_helper")
    device = asked("device_id") if begun is None else begun.bound_device_id
    description = getattr(request, "group_desc", None) or asked("group_desc") or ""
    job_ranks = request.global_ranks_in_group or range(request.group_size)
    identity = GroupIdentity(request.group_id, description, job_ranks)

    if isinstance(options, Communicator):
        return ProcessGroup(Group(options, identity), request.store, shares_store=False)
    group = _connect(request, identity, device, options)
    if _HAS_PYTHON_BACKENDS and begun is not None and begun._get_backend_name() != "custom":
        return Backend(group)
    whole = ProcessGroup(group, request.store)
    whole.bound_device_id = device
    return whole


def register() -> None:
    """Registers the backend "xfer" with torch.distributed. Calling this again is harmless."""
    defaults = dict(dist.Backend.default_device_backend_map)
    dist.Backend.register_backend(_NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    # Some PyTorch releases also make the new backend the default for these devices. Undo that,
    # because an import should not change the default.
    dist.Backend.default_device_backend_map.update(defaults)


def set_default_group(comm: Communicator) -> None:
    """Makes `comm` torch's default process group. The group then owns `comm`.

    This does not use a shared store, so it works after a shrink, a grow or a join. Later groups of
    the xfer backend are created through `comm`.
    """
    store = c10d.HashStore()
    dist.init_process_group(
        _NAME, store=store, rank=comm.rank, world_size=comm.size, pg_options=comm
    )


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """Returns the communicator of an xfer process group, by default of torch's default group.

    The communicator's calls and errors use ranks within the group, not global ranks.
    """
    return group_of(group).comm


def group_of(group: dist.ProcessGroup | None) -> Group:
    if group is None:
        group = dist.distributed_c10d._get_default_group()
    if not isinstance(group, dist.ProcessGroup):
        raise ArgumentError("this rank is not in the process group")
    for device in group._device_types:
        if isinstance(backend := group._get_backend(device), ProcessGroupMethods):
            return backend._group
    raise ArgumentError(
        f'the process group\'s backend is {dist.get_backend(group)}; make it with "xfer"'
    )
