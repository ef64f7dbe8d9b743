"""The examples and the benchmarks, as they are."""

import re
import sys
from pathlib import Path

import pytest
from launching import ISOLATED, WITH_NINJA, python_path, torchrun
from running import SOURCE, output_of, run
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

EXAMPLES, BENCH = SOURCE / "examples/python", SOURCE / "bench/python"
CLUSTER = [sys.executable, SOURCE / "scripts/cluster.py", SOURCE / "configs/one_link.yaml"]
ON_TWO_HOSTS = [*CLUSTER, "--run", sys.executable]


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


def test_an_expert_layer_equals_one_process_before_and_after_a_killed_rank():
    lines = output_of(
        sys.executable, EXAMPLES / "expert_layer.py", XFER_INTERFACE="lo"
    ).splitlines()
    assert lines[0] == "step 0 on 3 ranks equals one process; 0 ids missed"
    assert "lost rank 1; the placement is now [0, -1, 1, 0, -1, 1, 0, -1]" in lines
    assert re.fullmatch(r"step 5 on 2 ranks equals one process; [1-9]\d* ids missed", lines[-1])


def test_the_benchmark_of_experts_checks_and_times_every_side():
    table = torchrun(BENCH / "experts.py", "--rounds=1", "--tokens=16", "--hidden=256")
    assert len(figures(table, r"(?m)^  .* (\S+)$")) == 6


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
    table = output_of(*ON_TWO_HOSTS, BENCH / "ddp_step.py", "--width=64", "--rounds=1")
    assert re.search(r"^gloo +[\d.]+ +1\.00 ", table, re.MULTILINE)
    assert "xfer int8" in table


def test_a_killed_replica_comes_back_and_all_end_with_the_same_weights():
    lines = output_of(*ISOLATED, sys.executable, EXAMPLES / "replicas.py").splitlines()
    after = lines[lines.index("replica 0 was killed, and starts again") + 1 :]
    assert figures("\n".join(after), r"on (\d) replicas")[-1] == 3
    assert after[-3].startswith("a replica ends at step")
    assert after[-3:] == after[-1:] * 3


@pytest.fixture
def small_model(tmp_path):
    """distilgpt2's tokenizer, with a model that takes no time."""
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path)
    GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2)).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("flags", [[], ["--zero"]])
def test_fine_tuning_runs_with_ddp_and_with_zero(flags, small_model):
    flags = [*flags, f"--model={small_model}", "--steps=3", "--held-out=2", "--tokens=16"]
    printed = torchrun(EXAMPLES / "fine_tune.py", *flags, PATH=WITH_NINJA)
    assert 10 < figures(printed, r"held-out loss after 3 steps: (\S+)")[0] < 11


@pytest.mark.parametrize("flags", [[], ["--zero"]])
def test_the_step_of_a_model_is_timed_across_hosts(flags, small_model):
    command = [*ON_TWO_HOSTS, BENCH / "model_step.py", *flags, f"--model={small_model}"]
    table = output_of(*command, "--rounds=1", "--tokens=4", PATH=WITH_NINJA)
    assert re.search(r"^gloo +\d+ +1\.00 ", table, re.MULTILINE)
    assert "xfer int8" in table


def test_healing_is_timed_for_both_transports():
    table = output_of(*ON_TWO_HOSTS, BENCH / "healing.py", "--width=64", "--layers=1", "--rounds=1")
    assert [row.split()[0] for row in table.splitlines()[-2:]] == ["http", "xfer"]


def test_recovery_is_timed_for_each_group():
    table = output_of(*ISOLATED, sys.executable, BENCH / "recovery.py", "--rounds=1")
    assert [row[:4] for row in table.splitlines()[1:]] == ["gloo", "xfer", "xfer", "xfer"]


def test_workers_that_come_and_go_get_the_trainers_weights():
    printed = output_of(*ISOLATED, sys.executable, EXAMPLES / "send_weights.py")
    offered = set(re.findall(r"trainer has version (.*)", printed))
    assert set(re.findall(r"worker . has version (.*)", printed)) <= offered
    assert re.findall(r"worker (.) has version 1:", printed) == ["0"]
    assert sorted(re.findall(r"worker (.) has version 12:", printed)) == ["1", "2"]


def test_the_store_keeps_its_pinned_objects_under_churn_and_kills():
    printed = output_of(sys.executable, BENCH / "store_churn.py", "--keys=50000", "--kills=4")
    assert "with 0 evictions" in printed
    assert " 0 pinned ones lost" in printed
    assert figures(printed, r"(\S+)% in use")[0] > 90


@pytest.mark.skipif(run("unshare", "--net", "true").returncode != 0, reason="it needs root")
def test_a_slow_link_between_emulated_hosts_is_named():
    script = SOURCE / "scripts/benchmarks/verdicts.py"
    flags = ["--rounds=1", "--causes=link", "--rate=100mbit", "--steps=6"]
    result = run(sys.executable, script, *flags)
    assert re.search(r"(?m)^link .* link +1 .*from host1", result.stdout), result.stderr
