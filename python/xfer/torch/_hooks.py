"""Shows calls to torch's hooks: the flight recorder and the NaN check.

torch runs these in its dispatcher, which the methods of a process group written in Python bypass.
"""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from xfer.torch._identity import GroupIdentity
from xfer.torch._work import Work


class _Dispatch(threading.local):
    """What a caller and a backend tell each other across the dispatcher."""

    substitute: Callable[[], Work] | None = None  # To run in place of the dispatched call.
    work: Work | None = None  # The backend's own. torch's wrapper would hide its `exception`.


DISPATCH = _Dispatch()


def issue_as(apparent: Callable[[], object], actual: Callable[[], Work]) -> Work:
    """Runs `actual` in place of the group's call that `apparent` makes, and the hooks see."""
    works: list[Work] = []

    def substitute() -> Work:
        DISPATCH.substitute = None
        works.append(actual())
        return works[0]

    DISPATCH.substitute = substitute
    try:
        apparent()
    finally:
        DISPATCH.substitute = None
    return works[0]


def _records() -> bool:
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    return hasattr(c10d, "FlightRecorderHook") and (not size or int(size) > 0)


def _checks_nan() -> bool:
    return hasattr(c10d, "NanCheckHook") and os.environ.get("TORCH_DIST_NAN_CHECK") == "1"


class HookedGroup:
    """A group of torch's own class around xfer's backend, with the usual hooks attached."""

    def __init__(
        self, backend: c10d.Backend, devices: Sequence[torch.device], identity: GroupIdentity
    ) -> None:
        self._group = dist.ProcessGroup(c10d.HashStore(), backend.rank(), backend.size())
        self._group._set_default_backend(self._group.BackendType.CUSTOM)
        for device in devices:
            self._group._register_backend(device, self._group.BackendType.CUSTOM, backend)
        self._group._set_group_name(identity.name)  # type: ignore[arg-type]
        self._group._set_group_desc(identity.description)
        if _checks_nan():
            c10d.NanCheckHook.attach(self._group)
        self._recorder = None
        if _records():
            self._recorder = c10d.FlightRecorderHook.attach(self._group, list(identity.job_ranks))

    @staticmethod
    def is_needed() -> bool:
        return _records() or _checks_nan()

    def call(self, method: str, *arguments: Any, **keywords: Any) -> Work | None:
        """Returns the backend's Work, or None if the dispatcher has not reached the backend.

        That happens with meta tensors, for which it does nothing.
        """
        try:
            getattr(self._group, method)(*arguments, **keywords)
            return DISPATCH.work
        finally:
            DISPATCH.work = None

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.remove()
