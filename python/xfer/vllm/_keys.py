"""The names of KV blocks in the store."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import vllm
from huggingface_hub import snapshot_download

Worker = tuple[int, int]  # Its rank in the pipeline, and among the tensor-parallel ranks.

_WEIGHTS = (".bin", ".gguf", ".pt", ".pth", ".safetensors")
# These say where a model came from and who saved it, not what it computes.
_INCIDENTAL = ("_name_or_path", "transformers_version")


def key_of(block: str, worker: Worker) -> str:
    return f"{block}/{worker[0]}.{worker[1]}"


def _identify(model: str, revision: str | None) -> tuple[str, str | None]:
    """Returns the name of a model, and its commit if it comes from the Hugging Face Hub."""
    if not os.path.exists(model):
        model = snapshot_download(model, revision=revision, allow_patterns="config.json")
    folder = Path(model).absolute()
    if cached := re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$", str(folder)):
        return cached[1].replace("--", "/"), cached[2]
    return "local", None


def _hash_weights(path: Path) -> str:
    files = (
        [path]
        if path.is_file()
        else sorted(each for each in path.iterdir() if each.suffix in _WEIGHTS)
    )
    if not files:
        raise ValueError(f"{path} has no weights to identify it by; set the connector's revision")
    whole = hashlib.sha256()
    for each in files:
        with each.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()


def prefix_of(vllm_config: Any, revision: str | None, layouts: Mapping[Worker, str]) -> str:
    """Returns the start of the keys. Servers share it only if their blocks mean the same."""
    model, cache = vllm_config.model_config, vllm_config.cache_config
    weights = model.model_weights or model.model
    if revision is None:
        name, commit = _identify(weights, model.revision)
        revision = commit or _hash_weights(Path(weights))
    else:
        name = "named"
    config = {
        key: each for key, each in model.hf_config.to_dict().items() if key not in _INCIDENTAL
    }
    facts = [
        vllm.__version__,
        revision,
        config,
        [model.dtype, model.quantization, model.disable_sliding_window, cache.cache_dtype],
        model.max_model_len,  # Some models choose their position embedding by it.
        [vllm_config.load_config.load_format == "dummy", cache.block_size],
        sorted(layouts.items()),
    ]
    digest = hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()
    return f"vllm/{name}/{digest[:32]}/"
