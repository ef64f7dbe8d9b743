"""Joins xfer's store with the arguments of Mooncake's `setup`."""

import contextlib
import inspect
import ipaddress
from collections.abc import Mapping
from typing import Any

from xfer._store import Size, Store, size_of
from xfer.mooncake._config import is_on, refuse

# The names that the arguments have in Mooncake's JSON config.
_ALIASES = {"master_server_address": "master_server_addr", "device_name": "rdma_devices"}


def _reachable_at(local_hostname: str) -> str | None:
    """Returns the host without its port, or None for loopback, which is Mooncake's default."""
    host = local_hostname.strip()
    if host.startswith("[") or host.count(":") == 1:
        host = host.rpartition("]")[0][1:] or host.rpartition(":")[0]
    with contextlib.suppress(ValueError):  # It is a name.
        return None if ipaddress.ip_address(host).is_loopback else host
    return None if host == "localhost" else host


class Member:
    """A member of the store, and what Mooncake's calls need to know of its set-up."""

    def __init__(  # noqa: PLR0913, PLR0917 (They are Mooncake's.)
        self,
        local_hostname: str,
        metadata_server: str,
        global_segment_size: Size = "16M",
        local_buffer_size: Size = "16M",
        protocol: str = "tcp",
        rdma_devices: str | None = "",
        master_server_addr: str = "127.0.0.1:50051",
        engine: object = None,
        enable_ssd_offload: object = False,
        ssd_offload_path: str = "",
        tenant_id: str = "default",
        enable_client_http_server: object = False,
        client_http_port: int = 9300,
    ) -> None:
        if engine is not None:
            refuse("a shared transfer engine", "leave `engine` out")
        if is_on("enable_ssd_offload", enable_ssd_offload):
            refuse("enable_ssd_offload", "objects are kept in memory only")
        if is_on("enable_client_http_server", enable_client_http_server):
            refuse("enable_client_http_server", "use `xfer store serve --metrics`")
        if tenant_id not in ("", "default"):
            refuse("tenant_id", "run a store for each tenant")
        if protocol.lower() not in ("tcp", "rdma", "efa"):
            refuse(f"the protocol {protocol!r}", "choose tcp, rdma or efa")
        names_nics = protocol.lower() == "rdma" and rdma_devices not in ("", "auto-discovery")

        self.name = local_hostname
        self.local_buffer = size_of("local_buffer_size", local_buffer_size)
        self.store = Store(
            master_server_addr,
            global_segment_size,
            self.local_buffer,
            listen=_reachable_at(local_hostname),
            fabric_domain=rdma_devices if names_nics else None,
        )


def arguments_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns Member's arguments for the form of `setup` that takes a dict."""
    given = {_ALIASES.get(key, key): value for key, value in config.items()}
    for key in given.keys() - inspect.signature(Member).parameters.keys():
        if given.pop(key):
            refuse(f"the key {key!r} of setup")
    for key in ("local_hostname", "metadata_server"):
        if key not in given:
            raise ValueError(f"{key} is missing")
    return given
