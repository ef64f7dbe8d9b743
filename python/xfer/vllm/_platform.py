"""vLLM's platform for CPUs, with xfer between the workers."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform

import xfer.torch  # noqa: F401 (It registers the backend.)
from xfer._errors import ArgumentError
from xfer._formats import Compression
from xfer.torch._compression import checked_compression


def compression_between_hosts() -> Compression | None:
    name = os.environ.get("XFER_VLLM_COMPRESS", "").strip()
    try:
        return checked_compression(name) if name else None
    except ValueError as error:
        raise ArgumentError(f"XFER_VLLM_COMPRESS: {error}") from None


class XferCpuPlatform(CpuPlatform):  # type: ignore[misc]
    dist_backend = "xfer"
    # Ray passes these on to its workers. Other settings may differ between hosts.
    additional_env_vars = ("XFER_VLLM", "XFER_VLLM_COMPRESS", "XFER_TOKEN")

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        compression_between_hosts()  # A wrong name is refused before any worker starts.
        super().check_and_update_config(vllm_config)

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "xfer.vllm._communicator.XferCommunicator"
