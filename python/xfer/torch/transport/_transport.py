"""torch's Transport, on an Endpoint."""

import asyncio
import contextlib
import functools
import math
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed._transport import Notification, Transport

from xfer._endpoint import Endpoint
from xfer._errors import Error, WaitTimeout
from xfer._requests import Request
from xfer._settings import Setting
from xfer._tensor import Tensor
from xfer.torch.transport._memory import Memory, MutableView, View, XferRemoteBuffer
from xfer.torch.transport._peer import Peer
from xfer.torch.transport._work import TransferWork

_ID_LENGTH = 32
_MAX_NOTIFICATION = 4096 - _ID_LENGTH  # Each starts with the id of its sender.
_FIRST_PRUNING = 64


@functools.cache
def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _apart_from_streams(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """A transfer follows the current stream, which torch may hold until that transfer ends."""
    if not tensor.is_cuda:
        return contextlib.nullcontext()
    return torch.cuda.stream(_idle_stream(tensor.device))


class XferTransport(Transport):
    """One-sided reads and writes of CPU and CUDA tensors, over shared memory, TCP or RDMA.

    `listen` is as for an `xfer.Endpoint`; with None, only this host can connect. `timeout` is the
    default for waits, in seconds. Other keywords are settings. A peer that dies fails only the
    transfers with it, and a transfer to a silent one fails after XFER_HEARTBEAT_TIMEOUT.
    """

    def __init__(
        self,
        device: torch.device | str | None = None,
        *,
        listen: str | None = "0.0.0.0",
        timeout: float = 30.0,
        **settings: Setting,
    ) -> None:
        super().__init__(device)
        self._timeout = self._default_timeout = self._seconds(timeout)
        self._endpoint = Endpoint(listen, **settings)  # type: ignore[arg-type]
        self._id = secrets.token_hex(_ID_LENGTH // 2)
        # Peers attach it to connect, and send notifications as empty reads of it.
        self._mailbox = np.zeros(1, np.uint8)
        self._url = XferRemoteBuffer(self._id, 0, 0, self._endpoint.expose(self._mailbox))

        self._lock = threading.RLock()
        self._is_closed = False
        self._peers: dict[str, Peer] = {}
        self._registered: dict[tuple[int, int], Memory] = {}
        self._pending: list[tuple[TransferWork, Memory | None]] = []
        self._prune_at = _FIRST_PRUNING

    @staticmethod
    def supported() -> bool:
        """Always true, because xfer needs no special hardware."""
        return True

    @property
    def peer_id(self) -> str:
        """This transport's id in its descriptors and notifications."""
        return self._id

    def bind(self, *, timeout: float | None = None) -> bytes:
        """Returns the bytes for a peer's `connect`. Keep them secret."""
        self._require_open()
        return self._url.serialize()

    def connect(self, peer_url: bytes, *, timeout: float | None = None) -> int:
        """Connects to a peer, and checks that it answers."""
        seconds = self._seconds(timeout)
        self._require_open()
        url = XferRemoteBuffer.deserialize(peer_url)
        peer = self._peers.get(url.peer_id) or Peer(self._endpoint, url.handle)
        attached = peer.use(peer.mailbox, lambda _: None)
        if isinstance(attached, Future):
            attached.result(seconds)
        self._peers[url.peer_id] = peer
        return 0

    def connected(self) -> bool:
        """Whether `connect` has succeeded for any peer."""
        return bool(self._peers) and not self._is_closed

    def register_memory(self, tensor: torch.Tensor, *, timeout: float | None = None) -> Any:
        """Lets peers that get its descriptor read and write a contiguous tensor."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"the tensor is a {type(tensor).__name__}")
        if tensor.numel() == 0 or not tensor.is_contiguous():
            raise ValueError("only a contiguous tensor that is not empty can be registered")
        self._check_device(tensor.device)
        key = tensor.data_ptr(), tensor.nbytes
        with self._lock:
            self._require_open()
            if key not in self._registered:
                raw = tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
                handle = self._endpoint.expose(raw, writable=True)
                whole = XferRemoteBuffer(self._id, 0, tensor.nbytes, handle)
                self._registered[key] = Memory(tensor, raw, whole)
            return self._registered[key]

    def unregister_memory(self, memory: Any, *, timeout: float | None = None) -> None:
        """Returns once no peer can write the memory. Peers' later transfers with it fail."""
        with self._lock:
            self._require_open()
            self._require_own(memory)
            if not memory.is_registered:
                return
            self._prune()
            views: list[Any] = self._cuda_stream_views()
            if memory in [*(view.memory for view in views), *(used for _, used in self._pending)]:
                raise RuntimeError("the memory has pending transfers; wait for them first")
            self._endpoint.revoke(memory.whole.handle, self._seconds(timeout))
            del self._registered[memory.address, memory.whole.length]
            memory.release()

    def write(
        self,
        local_buffer: Any,
        remote_buffer: Any,
        *,
        async_op: bool = False,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> int | dist.Work:
        """Copies a local view to the start of a remote buffer."""
        return self._transfer(False, local_buffer, remote_buffer, async_op, timeout, notification)

    def read(
        self,
        local_buffer: Any,
        remote_buffer: Any,
        *,
        async_op: bool = False,
        timeout: float | None = None,
        notification: bytes | None = None,
    ) -> int | dist.Work:
        """Fills a local view from the start of a remote buffer."""
        return self._transfer(True, local_buffer, remote_buffer, async_op, timeout, notification)

    def max_notification_size(self) -> int:
        """The largest payload of a notification, in bytes."""
        return _MAX_NOTIFICATION

    def send_notification(
        self, peer: str, payload: bytes, *, timeout: float | None = None
    ) -> dist.Work:
        """Sends `payload` to a connected peer. The Work completes once the peer has queued it."""
        seconds, text = self._seconds(timeout), self._signed(payload)
        found = self._connected(peer)
        return self._start(
            found,
            found.mailbox,
            lambda box: box.read(self._mailbox, 0, 0, 0, notify=text),
            None,
            seconds,
        )

    def wait_notifications(self, *, timeout: float | None = None) -> list[Notification]:
        """Returns the notifications that have arrived, and waits up to `timeout` for the first."""
        seconds = self._seconds(timeout)
        self._require_open()
        received: list[Notification] = []
        while (text := self._endpoint.notification(0 if received else seconds)) is not None:
            sender = text[:_ID_LENGTH].decode(errors="replace")
            received.append(Notification(sender, text[_ID_LENGTH:]))
        return received

    def close(self, *, timeout: float | None = None) -> None:
        """Waits for this transport's transfers, and then revokes all its memory."""
        deadline = time.monotonic() + self._seconds(timeout)
        self._close_cuda_streams()
        with self._lock:
            self._is_closed = True
            for work, _ in self._pending:
                try:
                    work.wait_seconds(max(deadline - time.monotonic(), 0))
                except WaitTimeout:
                    raise
                except Error:
                    continue  # Its Work reports this.
            self._pending.clear()
            while self._peers:
                self._peers.popitem()[1].detach_all()
            self._endpoint.close()
            while self._registered:
                self._registered.popitem()[1].release()

    async def close_async(self, *, timeout: float | None = None) -> None:
        """Like `close`, but does not block the event loop."""
        await asyncio.to_thread(self.close, timeout=timeout)

    def _seconds(self, timeout: float | None) -> float:
        if timeout is not None and not 0 <= timeout < math.inf:
            raise ValueError(f"the timeout is {timeout}; choose a finite time of 0 or more")
        return self._timeout if timeout is None else min(timeout, 1e9)

    def _require_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("the transport is closed")

    def _require_own(self, memory: object) -> None:
        if not isinstance(memory, Memory) or memory.whole.peer_id != self._id:
            raise TypeError("the memory was not registered with this transport")

    def _connected(self, peer: str) -> Peer:
        self._require_open()
        if peer not in self._peers:
            raise ValueError(f"the peer {peer} is not connected")
        return self._peers[peer]

    def _signed(self, payload: bytes) -> bytes:
        self._check_notification(payload)
        return self._id.encode() + payload

    def _check_transfer(self, local_buffer: Any, remote_buffer: Any, *, mutable: bool) -> None:
        if not isinstance(local_buffer, MutableView if mutable else View):
            raise TypeError(f"pass a {'mutable ' if mutable else ''}view of registered memory")
        self._require_own(local_buffer.memory)
        if not isinstance(remote_buffer, XferRemoteBuffer):
            raise TypeError("the remote buffer does not come from the xfer transport")
        self._connected(remote_buffer.peer_id)
        if local_buffer.length > remote_buffer.length:
            raise ValueError(
                f"the local view has {local_buffer.length} bytes, "
                f"and the remote buffer only {remote_buffer.length}"
            )

    def _transfer(
        self,
        reads: bool,
        local: View,
        remote: XferRemoteBuffer,
        async_op: bool,
        timeout: float | None,
        notification: bytes | None,
    ) -> int | dist.Work:
        seconds = self._seconds(timeout)
        self._check_transfer(local, remote, mutable=reads)
        text = None if notification is None else self._signed(notification)
        raw = local.memory.raw()

        def post(tensor: Tensor) -> Request:
            move = tensor.read if reads else tensor.write
            with _apart_from_streams(raw):
                return move(raw, local.offset, remote.offset, local.length, notify=text)

        peer = self._connected(remote.peer_id)
        work = self._start(peer, remote.handle, post, local.memory, seconds)
        if async_op:
            return work
        work.wait_seconds(seconds)
        return 0

    def _start(
        self,
        peer: Peer,
        handle: bytes,
        post: Callable[[Tensor], Request],
        memory: Memory | None,
        seconds: float,
    ) -> TransferWork:
        with self._lock:
            self._require_open()
            if len(self._pending) >= self._prune_at:
                self._prune()
            work = TransferWork(peer.use(handle, post), seconds, peer.detach_all)
            # It is kept, because dropping a request waits for it.
            self._pending.append((work, memory))
        return work

    def _prune(self) -> None:
        self._pending = [each for each in self._pending if not each[0].is_completed()]
        self._prune_at = _FIRST_PRUNING + 2 * len(self._pending)
