"""Shows calls to torch's hooks: the flight recorder and the NaN check.

torch runs these in its dispatcher, which the methods of a process group written in Python bypass.
"""

import os
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from xfer.torch._collectives import is_lazy
from xfer.torch._identity import GroupIdentity
from xfer.torch._work import Work


class _Dispatch(threading.local):
    """What a caller and a backend tell each other across torch's C++ code."""

    substitute: Callable[[], Work] | None = None  # To run in place of the dispatched call.
    works: list[Work] | None = None  # If set, the backend adds the Work of each call.


DISPATCH = _Dispatch()


def work_of(method: Callable[..., object], *arguments: Any, **keywords: Any) -> Work | None:
    """Calls a method of torch's, and returns xfer's Work, or None if it has not called xfer.

    The method itself returns a wrapper of that Work, whose `exception` is always None.
    """
    works: list[Work] = []
    outer, DISPATCH.works = DISPATCH.works, works
    try:
        method(*arguments, **keywords)
    finally:
        DISPATCH.works = outer
    return works[-1] if works else None


def issue_as(apparent: Callable[[], object], actual: Callable[[], Work]) -> Work:
    """Runs `actual` in place of the group's call that `apparent` makes, and the hooks see."""

    def substitute() -> Work:
        DISPATCH.substitute = None
        return actual()

    DISPATCH.substitute = substitute
    try:
        return work_of(apparent) or substitute()
    finally:
        DISPATCH.substitute = None


def _records() -> bool:
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    return hasattr(c10d, "FlightRecorderHook") and (not size or int(size) > 0)


def _checks_nan() -> bool:
    return hasattr(c10d, "NanCheckHook") and os.environ.get("TORCH_DIST_NAN_CHECK") == "1"


def _has_lazy_view(argument: object) -> bool:
    if isinstance(argument, list):
        return any(map(_has_lazy_view, argument))
    return isinstance(argument, torch.Tensor) and is_lazy(argument)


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

    def call(self, method: str, *arguments: Any) -> Work | None:
        """Returns the backend's Work, or None if the call has not reached the backend.

        The dispatcher does nothing for meta tensors, and refuses some arguments that xfer either
        takes or must report to the other ranks.
        """
        # For a lazy view it would pass a copy, and copy that back before the call has written it.
        if any(map(_has_lazy_view, arguments)):
            return None
        try:
            return work_of(getattr(self._group, method), *arguments)
        except (TypeError, NotImplementedError) as error:
            if traceback.extract_tb(error.__traceback__)[-1].name != work_of.__name__:
                raise  # It comes from the backend.
            return None

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.remove()
