"""Traces of real runs, by xfer and by torch's profiler."""

import itertools
import json
import sys
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from groups import run_group
from ranks import run_ranks, wait_until
from reporting import report_of
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile
from traces import named

import xfer.torch
from xfer.torch import compress_gradients


def test_a_delay_planted_on_one_rank_of_four_is_found(tmp_path):
    def body(comm):
        values = np.ones(16384, np.float32)
        for _ in range(20):
            if comm.rank == 2:
                time.sleep(0.05)
            comm.all_reduce(values)

    run_ranks(4, body, trace=str(tmp_path / "job"))
    report = report_of(tmp_path, "analyze", tmp_path / "job")
    assert report["straggler"] == 2
    assert report["ranks"][0]["times_last"] > 10
    assert report["ranks"][0]["cost_us"] > 20 * 3 * 25_000
    assert [(row["name"], row["bytes"], row["calls"]) for row in report["bandwidth"]] == [
        ("all_reduce", 65536, 20)
    ]


def train(path, layers):
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(layers)))
    plan = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1)
    with profile(
        schedule=plan, record_shapes=True, profile_memory=True, with_stack=True
    ) as recorder:
        for _ in range(3):
            model(torch.ones(32, 64)).sum().backward()
            recorder.step()
    recorder.export_chrome_trace(str(path))
    return {each.key: each for each in recorder.key_averages()}


def test_sums_agree_with_the_profilers_own(tmp_path):
    averages = train(tmp_path / "two.json", 2)
    train(tmp_path / "three.json.gz", 3)
    paths = [tmp_path / "two.json", tmp_path / "three.json.gz"]
    report = report_of(tmp_path, "compare", *paths)
    for name in ("aten::addmm", "aten::mm", "aten::linear"):
        row = named(report["api"])[name]["base"]
        assert row["calls"] == averages[name].count
        assert row["total_us"] == pytest.approx(averages[name].cpu_time_total, rel=1e-3)
        assert row["self_us"] == pytest.approx(averages[name].self_cpu_time_total, rel=1e-3)
    assert named(report["memory"])["aten::addmm"]["base"]["bytes"] == 2 * 2 * 32 * 64 * 4
    modules = named(report["modules"])
    assert modules["Linear_0"]["base"]["backward_us"] > 0
    assert (modules["Linear_2"]["base"]["calls"], modules["Linear_2"]["comparison"]["calls"]) == (
        0,
        2,
    )

    step = report_of(tmp_path, "compare", *paths, "--base_step", 1, "--comparison_step", 2)
    row = named(step["operators"])["aten::addmm"]
    assert (row["base"]["calls"], row["comparison"]["calls"]) == (2, 3)


@pytest.mark.parametrize("backend", ["xfer", "gloo"])
def test_collectives_show_in_torchs_profiler(tmp_path, backend):
    def body(rank):
        values = torch.ones(1000)
        with profile(record_shapes=True) as recorder:
            dist.barrier()
            for async_op in (False, True):
                time.sleep(0.3 * rank)
                if work := dist.all_reduce(values, async_op=async_op):
                    work.wait()
            (dist.recv if rank else dist.send)(values, 1 - rank)
            dist.barrier()
        recorder.export_chrome_trace(str(tmp_path / f"rank{rank}.json"))
        return {each.key for each in recorder.key_averages()}

    assert {f"{backend}:all_reduce"} < run_group(2, body, backend)[0]
    report = report_of(
        tmp_path / "out", "compare", tmp_path / "rank0.json", tmp_path / "rank1.json"
    )
    rows = named(report["communication"])
    assert (rows["all_reduce"]["base"]["calls"], rows["all_reduce"]["base"]["bytes"]) == (2, 8000)
    assert rows["all_reduce"]["base"]["min_us"] > 100_000
    assert rows["send"]["base"]["calls"] == rows["recv"]["comparison"]["calls"] == 1
    assert report_of(tmp_path / "out", "analyze", tmp_path)["straggler"] == 1


def test_a_call_that_outlives_the_profiler_ends_its_record_with_it(tmp_path):
    def body(rank):
        tensors = [torch.ones(100) for _ in range(50)]
        if rank == 1:
            wait_until((tmp_path / "rank0.json").exists)
            for each in tensors:
                dist.all_reduce(each)
            return
        with profile() as recorder:
            works = [dist.all_reduce(each, async_op=True) for each in tensors]
        canaries = [torch.zeros(size, dtype=torch.uint8) for size in [1000, 16000, 60000] * 60]
        recorder.export_chrome_trace(str(tmp_path / "rank0.json"))
        for work in works:
            work.wait()
        assert not any(each.any() for each in canaries)

    run_group(2, body)
    events = json.loads((tmp_path / "rank0.json").read_text())["traceEvents"]
    calls = [each for each in events if each["name"] == "xfer:all_reduce_async"]
    assert [each["args"].get("finished", True) for each in calls] == [True] * 50


def test_a_blocking_calls_record_ends_with_it():
    def body(rank):
        values = torch.ones(10)
        # The threads that run callbacks get their turn late, as on a busy machine.
        sys.setswitchinterval(0.05)
        with profile() as recorder:
            for _ in range(300):
                (dist.recv if rank else dist.send)(values, 1 - rank)
                dist.all_reduce(values, async_op=True).wait()
        spans = [each.time_range for each in recorder.events() if each.name.startswith("xfer:")]
        spans.sort(key=lambda span: span.start)
        return len(spans), sum(a.end > b.start for a, b in itertools.pairwise(spans))

    assert run_group(2, body) == [(600, 0)] * 2


def test_compressed_gradients_show_in_torchs_profiler():
    def body(_):
        model = DistributedDataParallel(torch.nn.Linear(8, 8))
        compress_gradients(model)
        with profile() as recorder:
            model(torch.ones(8)).sum().backward()
        return [each.name for each in recorder.events()].count("xfer:all_reduce_async")

    assert run_group(2, body) == [1, 1]


def test_a_rank_that_is_late_in_its_pair_is_not_mistaken_for_its_partner(tmp_path):
    def body(comm):
        values = np.ones(16384, np.float32)
        with comm.split(comm.rank // 2) as pair:
            for _ in range(20):
                if comm.rank == 3:
                    time.sleep(0.05)
                pair.all_reduce(values)
                comm.all_reduce(values)

    run_ranks(4, body, trace=str(tmp_path / "job"))
    report = report_of(tmp_path, "analyze", tmp_path / "job")
    assert report["straggler"] == 3
    assert {row["name"] for row in report["bandwidth"]} == {"all_reduce"}


def profile_ddp(folder, rank, planted):
    """Ten steps, with XFER_TRACE in the same folder. `planted(place)` runs on rank 1."""

    class Samples(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                scale = (rank == 1 and planted("loader")) or 1
                yield torch.ones(16 * scale, 256)

    layers = [each for _ in range(3) for each in (torch.nn.Linear(256, 256), torch.nn.GELU())]
    model = DistributedDataParallel(torch.nn.Sequential(*layers))
    batches = iter(torch.utils.data.DataLoader(Samples(), batch_size=None))
    plan = torch.profiler.schedule(wait=2, warmup=1, active=10, repeat=1)
    with profile(schedule=plan, record_shapes=True) as recorder:
        for _ in range(13):
            model(next(batches)).sum().backward()
            if rank == 1:
                planted("end")
            recorder.step()
    recorder.export_chrome_trace(str(folder / f"torch{rank}.json"))


@torch.library.custom_op("planted::pause", mutates_args=())
def pause(values: torch.Tensor) -> torch.Tensor:
    time.sleep(0.2)
    return values.clone()


@pytest.mark.parametrize(
    ("backend", "place", "action", "cause", "name"),
    [
        ("xfer", "loader", lambda: time.sleep(0.2), "data_loader", ""),
        ("gloo", "loader", lambda: time.sleep(0.2), "data_loader", ""),
        ("xfer", "loader", lambda: 1000, "uneven_work", ""),
        (
            "xfer",
            "end",
            lambda: torch.ops.planted.pause(torch.ones(1)),
            "operator",
            "planted::pause",
        ),
        ("xfer", "end", lambda: time.sleep(0.2), "outside_operators", ""),
    ],
    ids=["loader", "loader on Gloo", "batch", "operator", "outside"],
)
def test_a_cause_planted_in_a_real_job_is_named_first(
    tmp_path, monkeypatch, backend, place, action, cause, name
):
    monkeypatch.setenv("XFER_TRACE", str(tmp_path))
    run_group(4, lambda r: profile_ddp(tmp_path, r, lambda at: at == place and action()), backend)
    report = report_of(tmp_path / "out", "analyze", tmp_path)
    first = report["causes"][0]
    assert (first["cause"], first["ranks"], first["name"]) == (cause, "1", name)
    assert [row["step"] for row in report["steps"]] == list(range(3, 13))
    assert report["warnings"] == []
    if backend == "xfer":
        gradients = 3 * 4 * (256 * 256 + 256)
        assert {row["sent_bytes"] for row in report["steps"]} == {2 * 3 * gradients}


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_rank_that_waits_in_combine_is_not_taken_to_compute(tmp_path, monkeypatch, is_traced):
    if is_traced:
        monkeypatch.setenv("XFER_TRACE", str(tmp_path))

    def body(rank):
        comm = xfer.torch.communicator()
        ids = torch.arange(8, dtype=torch.int32).reshape(8, 1) % 2
        plan = torch.profiler.schedule(wait=0, warmup=1, active=5, repeat=1)
        with profile(schedule=plan) as recorder:
            for _ in range(6):
                routing = comm.route(ids, 2)
                rows = xfer.torch.dispatch(torch.ones(8, 16), routing)
                xfer.torch.combine(torch.ops.planted.pause(rows) if rank else rows, routing)
                recorder.step()
        recorder.export_chrome_trace(str(tmp_path / f"torch{rank}.json"))

    run_group(2, body)
    first = report_of(tmp_path / "out", "analyze", tmp_path)["causes"][0]
    assert (first["ranks"], first["name"]) == ("1", "planted::pause")
