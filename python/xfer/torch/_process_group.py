"""The classes that torch knows as a process group and as its backend.

They are written in Python, so that one build works with every PyTorch release.
"""

import functools
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from xfer._errors import ArgumentError, Error, Status
from xfer._pending import Kinds
from xfer.torch._group import Group, options_in, timeout_option
from xfer.torch._hooks import HookedGroup
from xfer.torch._identity import GroupIdentity
from xfer.torch._membership import Handle, Members, in_rank_order
from xfer.torch._operations import ProcessGroupMethods
from xfer.torch._work import DONE

HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14.1"

_CPU = torch.device("cpu")
_CUDA = torch.device("cuda")
# Do not check for a GPU here, because that would initialize CUDA before the user forks.
_DEVICES = [_CPU, _CUDA] if torch.backends.cuda.is_built() else [_CPU]


class Backend(ProcessGroupMethods, c10d.Backend):
    """The backend of a group. Calls reach it through torch's dispatcher."""

    supports_shrinking = hasattr(dist.distributed_c10d, "_create_shrunk_process_group")

    def __init__(self, group: Group) -> None:
        c10d.Backend.__init__(self, group.comm.rank, group.comm.size)
        self._adopt(group)

    def _adopt(self, group: Group) -> None:
        super()._adopt(group)
        self._members = Members(group.comm)

    def split(self, _: c10d.Store, ranks: Sequence[int], options: Any) -> "Backend | None":
        if self._comm.rank not in ranks:
            return None
        settings = timeout_option(options._timeout)
        return Backend(self._group.split(ranks, options.group_name, options.group_desc, settings))

    def shrink(
        self, ranks_to_exclude: list[int], shrink_flags: int = 0, opts_override: Any = None
    ) -> "Backend":
        if isinstance(opts_override, Mapping):
            raise ArgumentError("shrink_group keeps the group's options; leave pg_options out")
        old = self._group
        kept = sorted(set(range(old.comm.size)) - set(ranks_to_exclude))
        aborts = bool(shrink_flags & dist.distributed_c10d.SHRINK_ABORT)
        if not aborts:
            old.comm._pending.drain(Kinds.COLLECTIVES)
        try:
            comm = self._members.keep(kept, None, aborts=aborts)
        except Error as error:
            raise old.identity.translate(error) from None
        # Shrinking the default group renumbers the job's ranks.
        is_default = find_group(dist.group.WORLD) is old
        ranks = range(comm.size) if is_default else [old.identity.job_ranks[each] for each in kept]
        shrunk = Backend(old.successor(comm, ranks))
        if opts_override is not None:
            shrunk.set_timeout(opts_override._timeout)
        _make_shrunk_groups_xfers()
        return shrunk


@functools.cache
def _make_shrunk_groups_xfers() -> None:
    """Wraps the function with which `shrink_group` makes a process group of a shrunk backend.

    That function labels every backend for CPUs as Gloo, and DDP then crashes in Gloo's code. It
    also connects to the store again, which may have died with one of the ranks. And its `ranks`,
    from which torch then fills its table of ranks, mix up the group's ranks and the job's.
    """
    names = vars(dist.distributed_c10d)
    create = names["_create_shrunk_process_group"]

    def create_shrunk(backend: Any, ranks: list[int], metadata: Any, is_default: bool) -> Any:
        if not isinstance(backend, Backend):
            return create(backend, ranks, metadata, is_default)
        group = backend._group
        ranks[:] = group.identity.job_ranks
        group.identity.name = metadata["new_group_name"]
        shrunk = ProcessGroup(group, metadata["store"], group.comm.rank, group.comm.size)
        shrunk.bound_device_id = metadata["bound_device_id"]
        return shrunk

    names["_create_shrunk_process_group"] = create_shrunk


class ProcessGroup(ProcessGroupMethods, dist.ProcessGroup):  # type: ignore[misc]
    """A process group that uses only xfer. torch's functions call it directly.

    In PyTorch releases that do not support backends written in Python, it also acts as its own
    backend.
    """

    supports_reconfigure = True

    def __init__(self, group: Group, store: c10d.Store, rank: int, size: int) -> None:
        dist.ProcessGroup.__init__(self, rank, size)
        self._store = store
        self._rank, self._size = rank, size
        self._handle = Handle.new(rank)
        self._uuids: set[int] = set()
        self._backend = Backend(group) if HAS_PYTHON_BACKENDS else None
        if self._backend is not None:
            # Register a backend for code that calls the dispatcher's operators directly.
            self._set_default_backend(self.BackendType.CUSTOM)
            for device in _DEVICES:
                self._register_backend(device, self.BackendType.CUSTOM, self._backend)
        self._adopt(group)

    def _adopt(self, group: Group) -> None:
        super()._adopt(group)
        self._members = Members(group.comm)
        if self._backend is not None:
            self._backend._adopt(group)
            if HookedGroup.is_needed() and group.identity.is_configured:
                self._hooked = HookedGroup(Backend(group), _DEVICES, group.identity)

    def _get_backend(self, device: torch.device) -> Any:
        if device.type not in ("cpu", "cuda"):
            raise RuntimeError(
                f"the xfer backend takes CPU and CUDA tensors, and none on {device.type}"
            )
        return self._backend or self

    @property
    def _device_types(self) -> list[torch.device]:
        return _DEVICES

    def get_group_store(self) -> c10d.Store:
        return self._store

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    # torch keeps these in a group's backends, where they cannot change or are not there at all.

    def getRank(self) -> int:
        return self._rank

    def getSize(self) -> int:
        return self._size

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
        if self._rank not in ranks:
            return None
        description = group_desc or f"{self.group_desc}:split"
        options = {**timeout_option(timeout), **options_in(opts)}
        group = self._group.split(ranks, group_name, description, options)
        store = c10d.PrefixStore(f"{group_name}/", self._store)
        return ProcessGroup(group, store, group.comm.rank, group.comm.size)

    def get_reconfigure_handle(self) -> str:
        return str(self._handle)

    def reconfigure(self, opts: Any) -> dist.Work:
        handles, rank = in_rank_order(opts.handles, self._handle)
        if opts.uuid in self._uuids:
            raise ArgumentError(f"the uuid {opts.uuid} has already configured this process group")
        self._uuids.add(opts.uuid)
        self._comm._pending.end_all()
        options = timeout_option(opts.timeout)
        group = self._keep(handles, options) or self._restart(opts.uuid, rank, handles, options)
        self.shutdown()
        self._adopt(group)
        self._rank, self._size = rank, len(handles)
        self._handle = self._handle.after((opts.uuid, handles), rank)
        if self is dist.group.WORLD:
            ranks = {each: each for each in range(self._size)}
            dist.distributed_c10d._world.pg_group_ranks[self] = ranks
        return DONE

    def _keep(self, handles: list[Handle], options: dict[str, Any]) -> Group | None:
        """Shrinks the group if all of `handles` are its members, which needs no store."""
        own, old = self._handle, self._group
        if len(handles) == 1 or any(handle.epoch != own.epoch for handle in handles):
            return None
        try:
            comm = self._members.keep([each.rank for each in handles], options.get("timeout"))
        except Error as error:
            self._handle = own.after((own.epoch, self._members.known_as), own.rank)
            if error.status == Status.EXCLUDED:  # An earlier configuration left these ranks out.
                return None
            raise old.identity.translate(error) from None
        return old.successor(comm, range(comm.size))

    def _restart(
        self, uuid: int, rank: int, handles: list[Handle], options: dict[str, Any]
    ) -> Group:
        """Starts a new communicator. A grow would need the job's secret, which newcomers lack."""
        old, ranks = self._group, range(len(handles))
        shared = self._store if len(handles) > 1 else c10d.HashStore()
        store = c10d.PrefixStore(f"reconfigure/{uuid}/", shared)
        identity = GroupIdentity(old.identity.name, old.identity.description, ranks)
        comm = Group.connect(store, rank, identity, {**old.options, **options}).comm
        return old.successor(comm, ranks)


def find_group(process_group: dist.ProcessGroup | None) -> Group | None:
    """Returns the state behind a process group, or None if none of its backends is xfer."""
    if isinstance(process_group, ProcessGroup):
        return process_group._group
    if process_group is None:
        return None
    for device in process_group._device_types:
        if isinstance(backend := process_group._get_backend(device), Backend):
            return backend._group
    return None
