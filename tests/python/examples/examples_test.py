"""The examples and the benchmarks, as they are."""

import re
import sys
from pathlib import Path

from launching import python_path, torchrun
from running import SOURCE, output_of

EXAMPLES, BENCH = SOURCE / "examples/python", SOURCE / "bench/python"


def figures(text, pattern):
    return [float(figure) for figure in re.findall(pattern, text)]


def test_ddp_learns_the_text():
    losses = figures(torchrun(EXAMPLES / "train_ddp.py", "--steps=20"), r"loss (\S+)")
    assert losses[0] > 5
    assert losses[-1] < 3.5


def test_the_tensor_parallel_layer_is_close_to_the_whole_one():
    int8, mxfp8, mxfp4 = figures(torchrun(EXAMPLES / "tensor_parallel.py"), r"2 ranks.*error (\S+)")
    assert 0 < int8 < 0.01 < mxfp8 < 0.04 < mxfp4 < 0.15


def test_training_survives_a_killed_rank():
    lines = output_of(sys.executable, EXAMPLES / "survive.py", XFER_INTERFACE="lo").splitlines()
    assert "lost rank 0 after step 12" in lines
    assert lines[0].startswith("step 5 on 3 ranks")
    assert lines[-1].startswith("step 30 on 2 ranks")
    assert float(lines[-1].split()[-1]) < float(lines[0].split()[-1]) - 0.5


def test_the_kv_cache_reaches_the_decode_process():
    printed = output_of(sys.executable, EXAMPLES / "kv_handoff.py")
    assert printed == "decode has 640 tokens in 8 layers\n"


def test_fsdp_dtensor_and_checkpoints_run_under_torchrun(tmp_path):
    script = Path(__file__).parent / "sharded_job.py"
    models = SOURCE / "tests/python/training"
    assert torchrun(script, tmp_path, PYTHONPATH=python_path(models)) == "restored\n"


def test_the_benchmark_beside_gloo_prints_each_operation_and_size():
    operations = "quant_all_reduce all_reduce reduce reduce_scatter broadcast all_gather all_to_all"
    operations = [*operations.split(), "gather", "scatter", "sendrecv"]
    flags = ["--rounds=1", "--bytes", "8", "4096", "--operations", *operations]
    table = torchrun(BENCH / "collectives.py", *flags).splitlines()[2:]
    rows = [(row.split()[-1], row.split()[0]) for row in table]
    assert rows == [(operation, size) for operation in operations for size in ("8", "4096")]


def test_the_overhead_benchmark_times_both_backends():
    report = torchrun(BENCH / "call_overhead.py", "--rounds=1")
    assert "on the idle backend" in report
    assert "xfer's share" in report


def test_the_benchmark_of_groups_finds_them_small_and_without_threads():
    table = torchrun(BENCH / "groups.py", "--rounds=1", "--groups=10", "--receives=200")
    rows = {row.split()[0]: row.split()[1:] for row in table.splitlines()[2:]}
    _, mib, threads, _, _ = map(float, rows["xfer"])
    assert (mib < 1, threads, list(rows)) == (True, 0, ["xfer", "gloo"])


def test_the_step_benchmark_runs_across_hosts():
    cluster = [sys.executable, SOURCE / "scripts/cluster.py", SOURCE / "configs/one_link.yaml"]
    table = output_of(
        *cluster, "--run", sys.executable, BENCH / "ddp_step.py", "--width=64", "--rounds=1"
    )
    assert re.search(r"^gloo +[\d.]+ +1\.00 ", table, re.MULTILINE)
    assert "xfer int8" in table
