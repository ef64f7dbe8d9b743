"""Reads and writes that go on in the background."""

import warnings
from collections.abc import Sequence

from xfer import _cuda, _native
from xfer._errors import Error, Status, WaitTimeout, checked
from xfer._operands import Operand

Notification = bytes | str | None


def follow_streams(*operands: Operand | None) -> None:
    """Has the next call wait for torch's current stream on their cards."""
    for operand in operands:
        if operand is not None and operand.device is not None:
            _cuda.follow_current_stream(operand.device)


def options_for(notify: Notification, timeout: float | None) -> tuple[float, bytes | None]:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"the timeout is {timeout}; choose more than 0, or None")
    if notify is not None and not isinstance(notify, (bytes, str)):
        raise TypeError(f"notify is a {type(notify).__name__}; pass bytes or a string")
    return timeout or 0.0, notify.encode() if isinstance(notify, str) else notify


class Request:
    """A read or a write under way. It keeps its array, and dropping it waits for its end."""

    def __init__(self, native: _native.Request) -> None:
        self._native = native
        self._is_heeded = False

    def __del__(self) -> None:
        try:
            if not self._is_heeded:
                self._native.wait()
        except Error as error:
            text = f"a request that nobody waited for has failed: {error}"
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    @checked
    def wait(self, timeout: float | None = None) -> None:
        """Raises the request's failure, or WaitTimeout, after which the request goes on."""
        self._is_heeded = True
        if timeout is None:
            self._native.wait()
        elif not self._native.wait_for(timeout):
            self._is_heeded = False
            raise WaitTimeout(f"the request is not done after {timeout:g} s", Status.TIMED_OUT)

    def done(self) -> bool:
        """Whether it has completed or failed. Only `wait` raises its failure."""
        try:
            return self._native.wait_for(0)
        except Error:
            return True

    @checked
    def cancel(self, timeout: float = 10) -> None:
        """Returns once nothing is written any more. The local array is free even if it raises.

        With Status.IN_DOUBT, the owner has neither answered nor died, and may still write what it
        was sent. Call this again before the remote range is reused.
        """
        self._is_heeded = True
        self._native.cancel(timeout)


class Batch:
    """A read or a write that has been checked, to be posted any number of times."""

    def __init__(self, native: _native.Batch, kept: Sequence[Operand | None]) -> None:
        self._native = native
        self._kept = kept

    @checked
    def post(self, *, notify: Notification = None, timeout: float | None = None) -> Request:
        """Starts it once more, on the same arrays."""
        follow_streams(*self._kept)
        return Request(self._native.post(options_for(notify, timeout), self._kept))
