"""The ways to make a communicator. Keywords are settings, and beat the environment."""

from collections.abc import Callable, Iterable

from xfer import _native
from xfer._communicator import Communicator
from xfer._errors import checked
from xfer._settings import Path, Setting, make_config


@checked
def init(
    device_id: int | None = None, *, config: Path | None = None, **settings: Setting
) -> Communicator:
    """Starts from the environment of torchrun, mpirun or Slurm, from a file, or from keywords.

    With none of them it makes a communicator of one. `config` is a config file or a rank table.
    Several ranks with neither a launcher nor a file need a `rendezvous` or a `token` of their own.
    """
    return Communicator(_native.init(make_config(config, {"device_id": device_id, **settings})))


@checked
def join(*, config: Path | None = None, **settings: Setting) -> Communicator:
    """Finds a running job as `init` would find its rank 0, and waits for its `grow`.

    A launcher's environment, a file, a `rendezvous` or a `token` must name the job.
    """
    return Communicator(_native.join(make_config(config, settings)))


@checked
def create_root_info(*, config: Path | None = None, **settings: Setting) -> bytes:
    """A place to meet, and its secret. This process must live until the ranks have started."""
    return _native.create_root_info(make_config(config, settings))


@checked
def init_root_info(
    rank: int, size: int, info: bytes, *, config: Path | None = None, **settings: Setting
) -> Communicator:
    """Starts with what one process has got from `create_root_info`."""
    return Communicator(_native.init_root_info(rank, size, info, make_config(config, settings)))


@checked
def init_all_gather(
    rank: int,
    size: int,
    all_gather: Callable[[bytes, float], Iterable[bytes]],
    *,
    config: Path | None = None,
    **settings: Setting,
) -> Communicator:
    """Starts through `all_gather(item, timeout)`, which returns every rank's item in rank order.

    The items do not give away the job's secret. With mpi4py:
    `lambda item, _: world.allgather(item)`.
    """

    def joined(item: bytes, timeout: float) -> bytes:
        return b"".join(all_gather(item, timeout))

    return Communicator(_native.init_all_gather(rank, size, joined, make_config(config, settings)))
