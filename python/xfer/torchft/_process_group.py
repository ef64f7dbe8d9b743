"""The process group that torchft's Manager configures anew for each quorum."""

import contextlib
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.futures import Future
from torchft import Manager
from torchft.process_group import ProcessGroupWrapper

from xfer._errors import Error
from xfer._settings import make_config
from xfer.torch import process_group
from xfer.torch._frames import local_of_caller
from xfer.torch._group import settings_in
from xfer.torch._work import Work


class _WorkOfDDP(dist.Work):
    """A Work that leaves its error to `errored`, from which the Manager learns to discard the step.

    The hook of torchft's DDP fails an assertion if a wait raises, which would end every survivor.
    """

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def wait(self, timeout: timedelta | None = None) -> bool:
        with contextlib.suppress(Error):
            self._work.wait()
        return True

    def get_future(self) -> Future[None]:
        return self._work.get_future().then(lambda _: None)


class ProcessGroupXfer(ProcessGroupWrapper):
    """Takes the place of torchft's ProcessGroupGloo.

    `options` are those of `pg_options`. For example, `compress="int8"` compresses the all-reduces
    of torchft's DDP and DiLoCo.
    """

    def __init__(self, timeout: timedelta = timedelta(seconds=60), **options: Any) -> None:
        super().__init__(timeout)
        # The Manager would log an error from `configure`, and try again for ever.
        make_config(None, settings_in(options))
        self._options = options
        self._latest: Work | None = None

    def _create_pg(self, store: Store, rank: int, world_size: int) -> dist.ProcessGroup:
        self._latest = None
        return process_group(store, rank, world_size, self._timeout, **self._options)

    def _wrap_work(self, work: Any, opts: object) -> Any:
        self._latest = work
        is_for_ddp = isinstance(local_of_caller("_comm_hook", "state"), Manager)
        return _WorkOfDDP(work) if is_for_ddp else work

    def errored(self) -> Exception | None:
        """Returns the error of the latest call, which also fails if an earlier one did.

        The death of a replica is no error once all calls have completed, so that step is kept.
        """
        return None if self._latest is None else self._latest.exception()

    def set_timeout(self, timeout: timedelta) -> None:
        """Sets the timeout of later calls, and of later configurations."""
        super().set_timeout(timeout)
        if self._pg is not None:
            self._pg.set_timeout(timeout)

    def shutdown(self) -> None:
        """Ends the group after this replica's pending calls."""
        if self._pg is not None:
            self._pg.shutdown()
        super().shutdown()

    def getBackendName(self) -> str:
        """Returns "torchft-xfer"."""
        return "torchft-xfer"
