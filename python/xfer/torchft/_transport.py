"""Heals a replica by one-sided reads of another replica's state."""

import contextlib
import pickle
import re
import threading
import time
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torchft.checkpointing import CheckpointTransport

from xfer._endpoint import Endpoint
from xfer._errors import ArgumentError, Error, Status
from xfer._requests import Request
from xfer._settings import Setting
from xfer._tensor import Tensor
from xfer.torch._collectives import seconds_of
from xfer.torch._store import polls
from xfer.torchft._packing import pack, unpack

# What a replica offers: the step, and the handle of the manifest, which lists all other handles.
_OFFER = np.dtype([("step", "<i8"), ("manifest", "V1024")])
_NO_STEP = -1


class CheckpointTransportXfer(CheckpointTransport[Any]):
    """A `checkpoint_transport` for torchft's Manager.

    The healing replica reads the other's tensors in place, and gets them in host memory. `listen`
    and the settings are those of an `xfer.Endpoint`.
    """

    def __init__(self, listen: str | None = "0.0.0.0", **settings: Setting) -> None:
        self._endpoint = Endpoint(listen, **settings)  # type: ignore[arg-type]
        self._offer = np.zeros(1, _OFFER)
        self._offer["step"] = _NO_STEP
        self._metadata = self._endpoint.expose(self._offer.view(np.uint8)).hex()
        self._exposed: list[bytes] = []
        self._lock = threading.RLock()

    def metadata(self) -> str:
        """Returns the text with which another replica reads this one's checkpoints."""
        return self._metadata

    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: Any, timeout: timedelta
    ) -> None:
        """Offers `state_dict` until `disallow_checkpoint`, and returns at once."""
        outline, buffers = pack(state_dict)
        with self._lock:
            self.disallow_checkpoint()
            manifest = pickle.dumps((outline, [self._expose(each) for each in buffers]))
            self._offer["manifest"] = self._expose(manifest).ljust(
                _OFFER["manifest"].itemsize, b"\0"
            )
            self._offer["step"] = step

    def _expose(self, data: torch.Tensor | bytes) -> bytes:
        self._exposed.append(self._endpoint.expose(data))
        return self._exposed[-1]

    def disallow_checkpoint(self) -> None:
        """Withdraws the offer. A replica that has not read all of it gets an error."""
        with self._lock:
            self._offer["step"] = _NO_STEP
            while self._exposed:
                self._endpoint.revoke(self._exposed.pop())

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        """Waits until the other replica offers `step`, and returns its state dict."""
        deadline = time.monotonic() + seconds_of(timeout)
        too_late = f"timed out after {seconds_of(timeout):g} s"

        def left() -> float:
            return max(deadline - time.monotonic(), 1e-3)

        def read(remote: Tensor) -> Any:
            return remote.clone(timeout=left())

        try:
            if not re.fullmatch(r"([0-9a-f]{2})+", metadata):
                raise ArgumentError("that replica does not use CheckpointTransportXfer")
            offers = self._endpoint.attach(bytes.fromhex(metadata))
            if not any(read(offers).view(_OFFER)["step"] == step for _ in polls(left())):
                raise Error(too_late, Status.TIMED_OUT)
            # The handle was written before the step, so only this second read is sure to have it.
            offer = read(offers).view(_OFFER)
            manifest = self._endpoint.attach(offer["manifest"].tobytes())
            outline, handles = pickle.loads(read(manifest))
            buffers = self._read_all([self._endpoint.attach(each) for each in handles], left())
            # The other replica changes its tensors only after it has withdrawn them.
            if offer["step"] != step or read(offers).tobytes() != offer.tobytes():
                raise Error("it was withdrawn before it had been read", Status.REVOKED)
        except Error as error:
            # The time may end within any read, whose own error gives only what was left of it.
            is_late = error.status == Status.TIMED_OUT and time.monotonic() >= deadline
            cause = too_late if is_late else error
            text = f"reading the checkpoint of step {step} from replica {src_rank}: {cause}"
            raise type(error)(text, error.status) from None
        return unpack(outline, buffers)

    @staticmethod
    def _read_all(remotes: list[Tensor], timeout: float) -> list[torch.Tensor]:
        buffers = [torch.empty(each.shape, dtype=torch.uint8, device="cpu") for each in remotes]
        requests: list[Request] = []
        try:
            for remote, buffer in zip(remotes, buffers, strict=True):
                requests.append(remote.read(buffer, 0, 0, len(buffer), timeout=timeout))
            for request in requests:
                request.wait()
        except BaseException:
            for request in requests:
                with contextlib.suppress(Error):
                    request.cancel(0)
            raise
        return buffers

    def shutdown(self, wait: bool = True) -> None:
        """Withdraws any offer, and stops listening."""
        with self._lock:
            self.disallow_checkpoint()
            self._endpoint.close()
