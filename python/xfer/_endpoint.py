"""Exposing memory, and attaching that of other processes."""

import contextlib
import math
import time
from typing import Self

from xfer import _native
from xfer._errors import Error, checked
from xfer._operands import Array
from xfer._requests import follow_streams
from xfer._settings import Path, Setting, make_config
from xfer._tensor import Tensor

_TURN = 0.2


def _as_handle(handle: bytes) -> bytes:
    if not isinstance(handle, (bytes, bytearray, memoryview)):
        raise TypeError(f"the handle is a {type(handle).__name__}; pass the bytes that expose gave")
    return bytes(handle).rstrip(b"\0")


class Endpoint:
    """Exposes this process's arrays, and attaches those of others. It needs no communicator.

    With `listen`, as HOST or HOST:PORT, other hosts reach it too. Keywords are settings.
    """

    @checked
    def __init__(
        self, listen: str | None = None, *, config: Path | None = None, **settings: Setting
    ) -> None:
        self._exposed: dict[bytes, Tensor] = {}
        self._native = _native.create_endpoint(listen, make_config(config, settings), self._exposed)

    @checked
    def expose(
        self, array: Array | bytes | bytearray | memoryview, writable: bool = False
    ) -> bytes:
        """Returns a handle, which is a secret. The array is kept until that is revoked."""
        tensor = array if isinstance(array, Tensor) else Tensor(array)
        if writable and not tensor.writable:
            raise ValueError("the array is read-only")
        follow_streams(tensor._local)
        handle = self._native.expose(tensor._native, bool(writable))
        self._exposed[handle] = tensor
        return handle

    @checked
    def revoke(self, handle: bytes, timeout: float = 10) -> None:
        """Returns once nobody writes the array any more.

        With Status.IN_DOUBT, a process that was writing has neither gone on nor died. Call this
        again before the array is used.
        """
        self._native.revoke(_as_handle(handle), timeout)
        self._exposed.pop(_as_handle(handle), None)

    @checked
    def attach(self, handle: bytes) -> Tensor:
        """The owner's array as a Tensor. Attach again if the connection to the owner breaks."""
        return Tensor._of(self._native.attach(_as_handle(handle)))

    @checked
    def notification(self, timeout: float | None = None) -> bytes | None:
        """The oldest that a read or a write has brought, or None if none comes in time."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            # In turns, so that closing from another thread ends the wait.
            left = max(deadline - time.monotonic(), 0)
            text = self._native.notification(min(left, _TURN))
            if text is not None or left <= _TURN:
                return text

    def close(self) -> None:
        """Revokes all its handles, and raises if one is in doubt. What it has attached goes on."""
        try:
            for handle in list(self._exposed):
                with contextlib.suppress(Error):
                    self.revoke(handle, 0)
            for handle in list(self._exposed):
                self.revoke(handle, 1)
        finally:
            self._native.close()
            self._exposed = {}

    def __enter__(self) -> Self:
        """The `with` block closes it."""
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
