"""xfer beside the builds of Mooncake and NIXL."""

import sys
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from launching import ISOLATED, python_path
from running import SOURCE, output_of

HERE, BENCH = Path(__file__).parent, SOURCE / "bench/python"
pytestmark = pytest.mark.timeout(1800)


def test_mooncake_prints_what_xfer_is_held_to(peers):
    script = """
        "$0/mooncake/mooncake_master" --rpc_address=127.0.0.1 >/dev/null 2>&1 &
        trap "kill $!" EXIT
        until (: </dev/tcp/127.0.0.1/50051) 2>/dev/null; do sleep 0.1; done
        "$@" 127.0.0.1:50051
    """
    program = [sys.executable, HERE / "mooncake_program.py"]
    printed = output_of(*ISOLATED, "bash", "-ec", script, peers, *program, PYTHONPATH=peers)
    assert printed == (HERE / "mooncake_program.txt").read_text()


def test_the_benchmark_beside_mooncake_runs_every_load(peers):
    command = [*ISOLATED, sys.executable, BENCH / "mooncake_peer.py", "--rounds=1"]
    printed = output_of(*command, PYTHONPATH=python_path(peers), limit=900)
    for load in (
        "write",
        "read",
        "layers put",
        "layers get",
        "blocks put",
        "blocks get",
        "bytes get",
    ):
        assert f"\n{load} " in printed


def test_a_models_weights_arrive_equal_through_every_backend(peers):
    hf_hub_download("HuggingFaceTB/SmolLM2-135M", "model.safetensors")
    cluster = [sys.executable, SOURCE / "scripts/cluster.py", SOURCE / "configs/one_link.yaml"]
    command = [*cluster, "--run", sys.executable, BENCH / "weights.py", "--rounds=1"]
    printed = output_of(*command, PYTHONPATH=python_path(peers), HF_HUB_OFFLINE="1", limit=900)
    assert "272 tensors, 269 MB, equal to the bit" in printed
    for backend in ("xfer", "nixl", "mooncake"):
        assert f"\n{backend} " in printed
