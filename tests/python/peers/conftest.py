"""Installs the other projects' builds and the models, which takes some minutes the first time."""

import pytest
from huggingface_hub import snapshot_download
from running import SOURCE, output_of


def _prepared(function):
    script = f'source "$0/scripts/setup/prepare.sh" && {function}'
    return output_of("bash", "-ec", script, SOURCE, limit=1800).strip()


@pytest.fixture(scope="session")
def peers():
    """A folder for PYTHONPATH."""
    return _prepared("serving_peers")


@pytest.fixture(scope="session")
def vllm_python():
    snapshot_download(
        "openai-community/gpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"]
    )
    return _prepared("python_with_vllm")
