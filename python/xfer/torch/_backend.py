"""How torch and users create process groups, and how users get their communicators."""

import functools
import os
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from xfer._calls import untraced
from xfer._communicator import Communicator
from xfer._errors import ArgumentError, checked
from xfer._memory import device_count
from xfer.torch._collectives import seconds_of
from xfer.torch._frames import local_of_caller
from xfer.torch._group import Group, Options, device_option, options_in, settings_in, timeout_option
from xfer.torch._identity import GroupIdentity
from xfer.torch._process_group import HAS_PYTHON_BACKENDS, Backend, ProcessGroup, find_group

_NAME = "xfer"


class _Adopted(NamedTuple):
    """The `pg_options` of a group whose communicator exists already."""

    comm: Communicator
    options: Options


def _local_rank() -> int:
    """Without a launcher's number, assumes that each host has a run of ranks, one for each GPU."""
    given = os.environ.get("LOCAL_RANK", "")
    return int(given) if given.isdecimal() else dist.get_rank()


def _connect(request: Any, identity: GroupIdentity, options: Options) -> Group:
    if (world := find_group(dist.group.WORLD)) is not None:
        if not world.shares_store:
            return world.split(identity.job_ranks, identity.name, identity.description, options)
        device = {"device_id": world.comm.device, **device_option()}
        options = {**device, **world.with_compression(options)}
    elif dist.is_initialized():
        options = {**device_option(_local_rank() % device_count()), **options}
    return Group.connect(request.store, request.group_rank, identity, options)


def _create(request: Any, given: object) -> ProcessGroup | Backend:
    begun = getattr(request, "process_group", None)
    # Older PyTorch releases leave the device and the description out of the request.
    asked = functools.partial(local_of_caller, "_new_process_group_helper")
    device = asked("device_id") if begun is None else begun.bound_device_id
    description = getattr(request, "group_desc", None) or asked("group_desc") or ""
    rank, size = request.group_rank, request.group_size
    identity = GroupIdentity(
        request.group_id, description, request.global_ranks_in_group or range(size)
    )
    has_others = HAS_PYTHON_BACKENDS and begun is not None and begun._get_backend_name() != "custom"
    bound = {"device_id": device.index} if device is not None and device.type == "cuda" else {}
    options = {**timeout_option(request.timeout), **bound, **options_in(given)}

    if isinstance(given, _Adopted):
        group = Group(given.comm, identity, given.options, shares_store=False)
    elif getattr(request, "enable_reconfigure", False) and not has_others:
        group = Group.unconfigured(identity, options)
    else:
        group = _connect(request, identity, options)
    if has_others:
        return Backend(group)
    whole = ProcessGroup(group, request.store, rank, size)
    whole.bound_device_id = device
    return whole


def register() -> None:
    """Registers the backend "xfer" with torch.distributed. Calling this again is harmless."""
    defaults = dict(dist.Backend.default_device_backend_map)
    dist.Backend.register_backend(_NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    # Some PyTorch releases also make the new backend the default for these devices. Undo that,
    # because an import should not change the default.
    dist.Backend.default_device_backend_map.update(defaults)


@checked
def process_group(
    store: c10d.Store, rank: int, size: int, timeout: timedelta | None = None, **options: Any
) -> dist.ProcessGroup:
    """Returns a process group of the `size` processes that pass the same `store`.

    The group is not in torch's registry, so it needs no `init_process_group`. Call its methods, or
    pass it to DistributedDataParallel, and end it with `shutdown()`. `options` are those of
    `pg_options`.
    """
    if not 0 <= rank < size:
        raise ValueError(f"the rank is {rank}, and the size {size}")
    if timeout is not None:
        options = {"timeout": seconds_of(timeout), **options}
    options = {**device_option(), **options}
    group = Group.connect(store, rank, GroupIdentity(_NAME, "", range(size)), options)
    return ProcessGroup(group, store, rank, size)


def set_default_group(comm: Communicator, **options: Any) -> None:
    """Makes `comm` torch's default process group. The group then owns `comm`.

    This does not use a shared store, so it works after a shrink, a grow or a join. Later groups of
    the xfer backend are created through `comm`. `options` are the group's compression options.
    """
    if settings := settings_in(options):
        raise ArgumentError(f"set_default_group: {min(settings)} is not a compression option")
    store = c10d.HashStore()
    given = _Adopted(comm, options)
    dist.init_process_group(
        _NAME, store=store, rank=comm.rank, world_size=comm.size, pg_options=given
    )


@untraced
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
    if (found := find_group(group)) is None:
        raise ArgumentError(
            f'the process group\'s backend is {dist.get_backend(group)}; make it with "xfer"'
        )
    return found
