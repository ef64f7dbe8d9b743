"""Shows calls in torch's profiler, as "xfer:all_reduce" and the like."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _autograd
from torch.autograd import profiler
from torch.futures import Future

from xfer._queue import Handle

R = TypeVar("R")


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def _tensors_in(argument: Any) -> Iterator[Tensor]:
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, (list, tuple)):
        for each in argument:
            yield from _tensors_in(each)


def _begin(name: str, arguments: Any) -> Any:
    """The record has the shape of the largest tensor."""
    largest = sorted(_tensors_in(arguments), key=Tensor.numel)[-1:]
    return _autograd._record_function_with_args_enter(f"xfer:{name}", *largest)


def recorded(name: str, arguments: Any, call: Callable[[], R]) -> R:
    record = _begin(name, arguments)
    try:
        return call()
    finally:
        _autograd._record_function_with_args_exit(record)


def recorded_until_done(name: str, arguments: Any, submit: Callable[[], Handle[R]]) -> Handle[R]:
    if not is_profiling():
        return submit()
    # The profiler does not see the thread that runs the call, but it follows a future.
    done: Future[None] = Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut(_begin(f"{name}_async", arguments), done)
    try:
        handle = submit()
    except BaseException:
        done.set_result(None)
        raise
    handle.add_done_callback(lambda _: done.set_result(None))
    return handle
