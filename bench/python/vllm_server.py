"""Runs `vllm serve` on CPUs for the benchmarks and the tests, on one host or under cluster.py."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

MODEL = "openai-community/gpt2"
# For a small machine: no compilation, no cores set aside for a worker, and a small cache.
FLAGS = [
    *("--dtype=bfloat16", "--enforce-eager", "--max-model-len=1024"),
    *("--kv-cache-memory-bytes=536870912", "--gpu-memory-utilization=0.1"),
]
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
}
HOST, HOSTS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
_LAUNCHERS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_LONGEST_START = 900
_DIRECTLY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def connector_flag(**options: Any) -> str:
    config = {
        "kv_connector": "XferConnector",
        "kv_connector_module_path": "xfer.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": options,
    }
    return f"--kv-transfer-config={json.dumps(config)}"


def _own_address() -> str:
    if HOSTS == 1:
        return "127.0.0.1"
    route = ["ip", "-json", "-4", "address", "show", os.environ["XFER_INTERFACE"]]
    return str(json.loads(subprocess.check_output(route))[0]["addr_info"][0]["local"])


class Server:
    """One server, or its part on this host. `number` keeps the ports of several servers apart."""

    def __init__(
        self,
        number: int,
        flags: Sequence[str],
        variables: Mapping[str, str] | None = None,
        *,
        python: str = sys.executable,
        model: str = MODEL,
    ) -> None:
        self.url = f"http://127.0.0.1:{8100 + number}"
        command = [python, "-m", "vllm.entrypoints.cli.main", "serve", model, *FLAGS, *flags]
        if HOSTS > 1:
            command += [f"--nnodes={HOSTS}", f"--node-rank={HOST}"]
            command += [
                f"--master-addr={os.environ['MASTER_ADDR']}",
                f"--master-port={8200 + number}",
            ]
        command += ["--headless"] if HOST > 0 else ["--host=127.0.0.1", f"--port={8100 + number}"]
        environment = {key: value for key, value in os.environ.items() if key not in _LAUNCHERS}
        environment |= {**VARIABLES, "VLLM_HOST_IP": _own_address(), **(variables or {})}
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            print(self.log(), file=sys.stderr)
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(15)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._folder.cleanup()

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _LONGEST_START
        while HOST == 0:
            with contextlib.suppress(OSError):
                self.request("/health").close()
                return
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("vLLM has not started")
            time.sleep(0.5)

    def request(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        asked = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        return _DIRECTLY.open(asked, timeout=300)

    def generate(self, prompts: Sequence[Any], tokens: int, **more: Any) -> list[list[int]]:
        """Returns the greedy tokens for each prompt, which is a text or a list of tokens."""
        body = {"prompt": prompts, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        with self.request("/v1/completions", {**body, "return_token_ids": True, **more}) as answer:
            return [choice["token_ids"] for choice in json.load(answer)["choices"]]

    def metric(self, name: str) -> float:
        with self.request("/metrics") as answer:
            lines = answer.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))
