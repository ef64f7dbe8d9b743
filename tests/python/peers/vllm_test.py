"""Unmodified vLLM with the plug-in and the KV connector, on gpt2. The jobs are in vllm_jobs.py."""

import sys
from pathlib import Path

import pytest
from launching import ISOLATED, python_path
from running import SOURCE, output_of

JOBS, BENCH = Path(__file__).parent / "vllm_jobs.py", SOURCE / "bench/python"
pytestmark = pytest.mark.timeout(2400)


@pytest.mark.parametrize(
    "job", ["tensor_parallel", "pipeline_parallel", "compiled", "connector", "preemption"]
)
def test_on_one_host(vllm_python, job):
    command = [*ISOLATED, vllm_python, JOBS, job]
    assert output_of(*command, PYTHONPATH=python_path(BENCH), limit=1500).endswith("passed\n")


def test_on_two_hosts(vllm_python):
    cluster = [sys.executable, SOURCE / "scripts/cluster.py", SOURCE / "configs/one_link.yaml"]
    command = [*cluster, "--run", vllm_python, JOBS, "two_hosts"]
    printed = output_of(*command, PYTHONPATH=python_path(BENCH), limit=1500)
    assert printed.count("passed\n") == 2
