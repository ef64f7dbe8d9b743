"""What all calls on a communicator share: their order, and the rejection of bad arguments."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from xfer import _cuda, _native
from xfer._errors import ArgumentError, Error, is_wrong_argument
from xfer._future import Future
from xfer._pending import TIME_TO_LET_GO, Kinds, PendingCalls
from xfer._posting import POSTING
from xfer._streams import QUEUEING, AnyThread, gpu_to_queue_on, outside_block

P = ParamSpec("P")
R = TypeVar("R")

_COLLECTIVES = int(Kinds.COLLECTIVES)


class CommunicatorBase:
    """The state on which a Communicator's methods are built."""

    _poster_for: "CommunicatorBase | None" = None  # Set in a stand-in that posts one call.

    def __init__(self, native: _native.Communicator) -> None:
        self._native = native
        self._pending = PendingCalls(native)
        self._abort_pending = self._pending.abort  # One object for all futures.
        self._rank = native.rank()
        self._size = native.size()

    @property
    def rank(self) -> int:
        """This process's rank, counted from 0."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    def submit(
        self, call: Callable[P, R], /, *arguments: P.args, **keywords: P.kwargs
    ) -> Future[R]:
        """Runs a function in the background, in order with this communicator's collectives.

        Collectives that the function calls run immediately, ahead of those queued after it. With
        CUDA, the function runs on a stream that first waits for the work already on torch's current
        stream.
        """
        bound = functools.partial(call, *arguments, **keywords)
        gpus = _cuda.devices_of(bound, may_use_any=True)
        if not gpus:
            return self._submit(bound)
        return self._submit(self._attempt("submit", _cuda.after_current_streams, bound, gpus), gpus)

    def _submit(self, call: Callable[[], R], gpus: Sequence[int] = ()) -> Future[R]:
        future: Future[R] = Future(self._abort_pending)
        future._gpus = gpus

        def run() -> None:
            try:
                # A thread that waits for the future may run the function itself.
                future._value = outside_block(call) if QUEUEING.is_on else call()
            except BaseException as error:
                future._error = error
                if not isinstance(error, Exception):
                    future._abort()

        try:
            future._call = self._native.submit(run)
        except ArgumentError:  # On a closed communicator, the function has nothing to wait for.
            run()
        return future

    def _try_to_post(
        self, call: Callable[..., R], /, *arguments: Any, **keywords: Any
    ) -> Future[R] | None:
        """Has `call` post its one collective, by passing it a stand-in for this communicator.

        Returns None, with nothing posted, if `call` must touch its arrays itself, or finds its
        arguments wrong. Either has to happen in its turn, so the caller then submits it.
        """
        poster = object.__new__(type(self))
        poster._poster_for, poster._rank, poster._size = self, self._rank, self._size
        poster._native = self._native.poster()
        future: Future[R] = Future(self._abort_pending)
        try:
            POSTING.is_on = True
            future._value = call(poster, *arguments, **keywords)
            future._gpus = _cuda.devices_of((arguments, list(keywords.values())))
            future._call = poster._native.posted_call((self, arguments, keywords, future._value))
        except Error as error:
            future._error = error
        except BaseException as error:
            if isinstance(error, Exception) and not poster._native.has_posted():
                return None
            self._pending.abort()
            self._pending.drain(Kinds.COLLECTIVES, TIME_TO_LET_GO)
            raise
        finally:
            POSTING.is_on = False
        return future

    def _collective(
        self, name: str, call: Callable[..., R], /, *arguments: Any, **keywords: Any
    ) -> R:
        if self._poster_for is not None:
            return call(*arguments, **keywords)
        if AnyThread.has_queued and QUEUEING.is_on:
            if QUEUEING.device is not None:
                return self._attempt(name, call, *arguments, **keywords)
            if (gpu := gpu_to_queue_on(*arguments, *keywords.values())) is not None:
                bound = functools.partial(call, *arguments, **keywords)
                return self._attempt(name, lambda: self._pending.queued.run(gpu, bound))
        try:
            # The call may copy arrays that the calls before it are still writing.
            self._native.drain(_COLLECTIVES, None)
        except Error:
            raise
        except BaseException:
            self._pending.abort()
            self._pending.drain(Kinds.COLLECTIVES, TIME_TO_LET_GO)
            raise
        return self._attempt(name, call, *arguments, **keywords)

    def _attempt(self, name: str, call: Callable[..., R], /, *arguments: Any, **keywords: Any) -> R:
        """Runs `call`. If it fails before reaching the library, tells the waiting ranks why."""
        try:
            return call(*arguments, **keywords)
        except Error:
            raise
        except Exception as error:
            reason = f"{name}: {str(error) or type(error).__name__}"
            self._native.refuse(reason.encode(errors="replace"))
            if is_wrong_argument(error):
                raise ArgumentError(reason) from None
            raise
        except BaseException:
            self._pending.abort()  # The caller will not know whether the call was made.
            raise


M = TypeVar("M", bound=CommunicatorBase)


def collective(method: Callable[Concatenate[M, P], R]) -> Callable[Concatenate[M, P], R]:
    @functools.wraps(method)
    def call(self: M, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        return self._collective(method.__name__, method, self, *arguments, **keywords)

    return call


def untraced(call: Callable[P, R]) -> Callable[P, R]:
    """Makes torch.compile break its graph at `call`, without importing the compiler."""
    disabled: list[Callable[P, R]] = []

    # The compiler may skip this frame and yet trace those under it, so is_compiling() will not do.
    def outside_graph(*arguments: P.args, **keywords: P.kwargs) -> R:
        if "torch._dynamo" not in sys.modules:
            return call(*arguments, **keywords)
        if not disabled:
            disabled.append(sys.modules["torch"].compiler.disable(call))
        return disabled[0](*arguments, **keywords)

    # It limits the compilations of each code object, so the wrappers must not share one.
    outside_graph.__code__ = outside_graph.__code__.replace(co_name=call.__name__)
    return functools.wraps(call)(outside_graph)


def in_background(method: Callable[Concatenate[M, P], R]) -> Callable[Concatenate[M, P], Future[R]]:
    @functools.wraps(method, assigned=["__module__"])
    def call(self: M, /, *arguments: P.args, **keywords: P.kwargs) -> Future[R]:
        posted = self._try_to_post(method, *arguments, **keywords)
        return posted or self.submit(method, self, *arguments, **keywords)

    call.__name__ = f"{method.__name__}_async"
    call.__qualname__ = f"{method.__qualname__}_async"
    call.__doc__ = f"Starts `{method.__name__}`, and returns a Future for its result."
    return call
