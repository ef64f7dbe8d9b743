"""Mooncake's options for a member and for a put."""

import dataclasses
import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any, NoReturn, Self

from xfer._errors import ArgumentError, Error, Status, checked
from xfer._settings import Path
from xfer._store import size_of

_MAX_FILE = 4 << 20
_REQUIRED = ("local_hostname", "metadata_server", "master_server_address")
_VARIABLES = {
    "local_hostname": "MOONCAKE_LOCAL_HOSTNAME",
    "metadata_server": "MOONCAKE_TE_META_DATA_SERVER",
    "global_segment_size": "MOONCAKE_GLOBAL_SEGMENT_SIZE",
    "local_buffer_size": "MOONCAKE_LOCAL_BUFFER_SIZE",
    "protocol": "MOONCAKE_PROTOCOL",
    "device_name": "MOONCAKE_DEVICE",
    "master_server_address": "MOONCAKE_MASTER",
    "enable_ssd_offload": "MOONCAKE_OFFLOAD_ENABLED",
    "ssd_offload_path": "MOONCAKE_OFFLOAD_FILE_STORAGE_PATH",
    "tenant_id": "MOONCAKE_TENANT_ID",
    "enable_client_http_server": "MOONCAKE_ENABLE_CLIENT_HTTP_SERVER",
    "client_http_port": "MOONCAKE_CLIENT_HTTP_PORT",
}

# The fields of Mooncake's ReplicateConfig that xfer accepts only while they ask for nothing.
_UNSUPPORTED_FIELDS: dict[str, Any] = {
    "dfs_replica_num": 0,
    "group_ids": None,
    "nof_replica_num": 0,
    "preferred_nof_segments": (),
    "soft_pin_action": 0,
    "soft_pin_ttl_ms": None,
    "with_soft_pin": False,
}


def refuse(what: str, advice: str = "") -> NoReturn:
    raise Error(
        f"xfer.mooncake does not support {what}{advice and '; '}{advice}", Status.UNSUPPORTED
    )


def is_on(name: str, value: object) -> bool:
    word = str(value or "").strip().lower()
    if word not in ("", "0", "false", "no", "off", "disable", "1", "true", "yes", "on", "enable"):
        raise ValueError(f"{name} is {value!r}; choose true or false")
    return word in ("1", "true", "yes", "on", "enable")


@dataclasses.dataclass(slots=True)
class ReplicateConfig:
    """The options of a put. Setting one that xfer cannot honour raises an error that names it."""

    replica_num: int = 1  # As in Mooncake, there are fewer if too few members have room.
    with_hard_pin: bool = False  # Whether the object is protected from eviction.
    preferred_segment: str = ""  # It may only be the caller's `get_hostname()`.
    preferred_segments: list[str] = dataclasses.field(default_factory=list)  # Likewise.
    prefer_alloc_in_same_node: bool = False  # xfer always prefers the caller's segment.
    data_type: Any = 0  # A label, which has no effect.

    def __getattr__(self, name: str) -> Any:
        """Gives the defaults of Mooncake's other fields."""
        if name not in _UNSUPPORTED_FIELDS:
            raise AttributeError(f"ReplicateConfig has no field {name!r}")
        return _UNSUPPORTED_FIELDS[name]

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses Mooncake's other fields, unless they keep their defaults."""
        if name not in _UNSUPPORTED_FIELDS:
            object.__setattr__(self, name, value)
        elif value:
            refuse(f"ReplicateConfig.{name}", "with_hard_pin pins" if "soft_pin" in name else "")


@dataclasses.dataclass
class MooncakeConfig:
    """Mooncake's JSON config, from which a program takes the arguments of `setup`."""

    local_hostname: str  # The address at which other members reach this one.
    metadata_server: str  # Not used, because the directory serves the metadata too.
    global_segment_size: int  # The bytes that this member contributes.
    local_buffer_size: int  # The bytes of its staging buffer.
    protocol: str  # tcp, rdma or efa.
    device_name: str | None  # For rdma, the NICs to choose from.
    master_server_address: str  # The address of `xfer store serve`.
    enable_ssd_offload: bool = False  # `setup` refuses True.
    ssd_offload_path: str = ""  # Not used.
    tenant_id: str = "default"  # `setup` refuses any other.
    enable_client_http_server: bool = False  # `setup` refuses True.
    client_http_port: int = 9300  # Not used.

    @classmethod
    @checked
    def from_file(cls, file_path: Path) -> Self:
        """Reads a JSON file. As in Mooncake, keys that are meant for other programs are ignored."""
        with pathlib.Path(file_path).open("rb") as file:
            text = file.read(_MAX_FILE + 1)
        try:
            if len(text) > _MAX_FILE:
                raise ValueError("it is larger than the limit of 4 MiB")
            return cls._of(json.loads(text))
        except (ValueError, TypeError, RecursionError) as error:
            raise ArgumentError(f"{os.fspath(file_path)}: {error}") from None

    @classmethod
    @checked
    def load_from_env(cls) -> Self:
        """Reads the file that MOONCAKE_CONFIG_PATH names, or else the MOONCAKE_* variables."""
        if (path := os.environ.get("MOONCAKE_CONFIG_PATH")) is not None:
            return cls.from_file(path)
        if not os.environ.get("MOONCAKE_MASTER"):
            raise ValueError("set MOONCAKE_CONFIG_PATH or MOONCAKE_MASTER")
        given = {key: os.environ[name] for key, name in _VARIABLES.items() if name in os.environ}
        return cls._of({"local_hostname": "localhost", "metadata_server": "P2PHANDSHAKE", **given})

    @classmethod
    def _of(cls, fields: Any) -> Self:
        if not isinstance(fields, Mapping):
            raise ValueError("it is not a JSON object")
        given = {key: value for key, value in fields.items() if value is not None}
        for key in _REQUIRED:
            if not isinstance(given.get(key), str) or not given[key].strip():
                raise ValueError(f"{key} is missing, or is not a text")
        return cls(
            given["local_hostname"],
            given["metadata_server"],
            size_of("global_segment_size", str(given.get("global_segment_size", "3200M"))),
            size_of("local_buffer_size", str(given.get("local_buffer_size", "1G"))),
            str(given.get("protocol") or "tcp").strip().lower(),
            given.get("device_name", ""),
            given["master_server_address"],
            is_on("enable_ssd_offload", given.get("enable_ssd_offload")),
            str(given.get("ssd_offload_path", "")),
            str(given.get("tenant_id", "default")),
            is_on("enable_client_http_server", given.get("enable_client_http_server")),
            int(given.get("client_http_port", 9300)),
        )
