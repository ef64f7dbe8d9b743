"""The platform plug-in and the KV connector for vLLM 0.32. docs/serving.md says how to use them.

vLLM imports this module whenever xfer is installed, so it imports nothing of vLLM's until asked.
"""

import os
from typing import Any


def platform_plugin() -> str | None:
    """vLLM's entry point. It selects xfer's platform for CPUs if XFER_VLLM is on."""
    is_off = os.environ.get("XFER_VLLM", "").strip().lower() in ("", "0", "false", "off", "no")
    return None if is_off else "xfer.vllm._platform.XferCpuPlatform"


def __getattr__(name: str) -> Any:
    if name != "XferConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from xfer.vllm._connector import XferConnector  # noqa: PLC0415

    return XferConnector
