"""The docs' code, config files and sample output.

shell_test.py has their commands, and ../frameworks/recipes_test.py has frameworks.md.
A test claims a block, and is given its text. A block that none claims is a failure.
"""

import importlib
import json
import os
import pickle
import re
import sys
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from blocks import claim, covers, execute, unclaimed
from directories import serving
from groups import run_group
from ranks import die, free_port, place_to_meet, run_processes, run_ranks, wait_until
from running import BUILD, SOURCE, output_of, run
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import xfer.torch

# Once, and not in each forked rank.
import torch._dynamo  # isort: skip

XFER = BUILD / "bin/xfer"


# It defines the arithmetic, and is no code. tests/quant/reference_test.cc holds its rules.
claim("formats.md", "term_r[i] =")


@covers("architecture.md", "transport")
def test_the_diagram_has_every_layer(text):
    assert {path.name for path in (SOURCE / "src").iterdir() if path.is_dir()} <= set(text.split())


@covers("architecture.md", "ResumableConnection")
def test_the_diagram_of_connections_names_real_classes(text):
    headers = "".join(path.read_text() for path in (SOURCE / "src").rglob("*.h"))
    names = re.findall(r"[A-Z]\w+", text)
    assert names
    assert [name for name in names if not re.search(rf"class {name}\b[^;]", headers)] == []


def test_every_block_is_covered():
    assert [str(each) for each in unclaimed() if each.page != "frameworks.md"] == []


@pytest.mark.parametrize(
    ("text", "example"),
    [
        (
            claim("README.md", "import xfer.torch"),
            "python/train_ddp.py",
        ),  # examples_test.py runs it,
        (claim("README.md", "#include"), "quant_all_reduce.c"),  # and package_test.py this.
    ],
    ids=["python", "c"],
)
def test_the_readmes_code_is_an_excerpt_of_an_example(text, example):
    rest = (line.strip() for line in (SOURCE / "examples" / example).read_text().splitlines())
    for line in filter(None, text.splitlines()):
        assert line.split("  # ")[0] in rest


@pytest.mark.parametrize(
    "text",
    [
        claim("one_sided.md", "import xfer"),
        claim("store.md", "import xfer"),
        claim("serving.md", "new_transport"),
    ],
    ids=["one_sided.md", "store.md", "serving.md"],
)
def test_the_whole_programs_run(text):
    assert output_of(sys.executable, "-c", text + "print('done')") == "done\n"


@covers("migrating.md", "xfer.mooncake")
def test_the_program_for_mooncake_runs(text):
    with serving() as (_, address):
        output_of(sys.executable, "-c", text.replace("127.0.0.1:50051", address))


@covers("serving.md", "kv_connector")
def test_the_connectors_config_is_the_one_that_vllm_is_tested_with(text, monkeypatch):
    monkeypatch.syspath_prepend(SOURCE / "bench/python")
    config = json.loads(text)
    flag = importlib.import_module("vllm_server").connector_flag(
        **config["kv_connector_extra_config"]
    )
    assert json.loads(flag.partition("=")[2]) == config


@covers("python.md", "xfer.init()")
def test_the_first_python_program_sums_twice_and_gathers(text):
    def body(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        rows = execute(text)["rows"]
        assert rows.shape == (8, 1024)
        assert (rows == 4).all()

    place_to_meet()
    run_processes(2, body)


@covers("python.md", "comm.shrink()")
def test_python_goes_on_without_a_rank(text):
    def body(comm):
        if comm.rank == 1:
            die()
        printed = []
        names = {"xfer": xfer, "gradients": np.ones(8), "print": lambda *said: printed.append(said)}
        with execute(text, comm=comm, **names)["comm"] as survivors:
            assert printed == [("lost", [1])]
            assert survivors.all_reduce(np.ones(1)) == 2

    run_ranks(3, body, killed=[1])


def gradient_of(model):
    """Each rank's own is its number."""
    model.zero_grad()
    model(torch.full((1, 128), float(dist.get_rank()))).sum().backward()
    return next(model.parameters()).grad


@covers("experts.md", "comm.dispatch(x, routing)")
def test_each_token_gets_its_experts_weighted_sum(text):
    def body(comm):
        ids, x = np.array([[0, 3], [2, -1]]), np.full((2, 8), comm.rank + 1, "f")
        experts = [lambda rows, e=e: rows * 10**e for e in range(4)]
        names = {"expert_ids": ids, "num_experts": 4, "experts": experts, "weights": x[:, :2]}
        y = execute(text, np=np, comm=comm, x=x, **names)["y"]
        assert (y == x * x * [[1001], [100]]).all()

    run_ranks(2, body)


@covers("experts.md", "comm.shrink()")
def test_a_dead_ranks_experts_are_left_out(text):
    def body(comm):
        names = {"expert_ids": np.array([[0, 1, 2]]), "num_experts": 3}
        routing = comm.route(*names.values())
        if comm.rank == 1:
            die()
        after = execute(text, comm=comm, routing=routing, **names)
        with after["comm"]:
            assert (after["routing"].placement, after["routing"].missing) == ((0, -1, 1), 1)

    run_ranks(3, body, killed=[1])


@covers("experts.md", "xfer.torch.dispatch")
def test_the_differentiable_calls_give_gradients(text):
    def body(_):
        x, weights = torch.ones(1, 128, requires_grad=True), torch.ones(1, 2, requires_grad=True)
        names = {"expert_ids": torch.tensor([[0, 1]]), "num_experts": 2, "group": None}
        names |= {"run_experts": lambda rows, _: rows * 3, "x": x, "weights": weights}
        execute(text, xfer=xfer, **names)["y"].sum().backward()
        assert (x.grad == 6).all()
        assert torch.allclose(weights.grad, torch.tensor(3.0 * 128))

    run_group(2, body)


@covers("pytorch.md", "init_process_group")
def test_the_backend_starts_from_the_environment(text):
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def body(rank):
        os.environ.update(place, RANK=str(rank))
        execute(text, dist=dist)
        assert xfer.torch.communicator().size == 2
        dist.destroy_process_group()

    run_processes(2, body)


def without_figures(text):
    return re.sub(r"[\d.]+( [mu]?s\b)?", "N", text)


@covers("profiling.md", "tensorboard_trace_handler")
@pytest.mark.parametrize(
    ("verdict", "comparison"),
    [(claim("profiling.md", "lost to waiting"), claim("profiling.md", "changed most"))],
    ids=[""],
)
def test_the_recipe_finds_a_slow_loader(text, verdict, comparison, tmp_path, monkeypatch):
    def train(rank, delay):
        class Samples(torch.utils.data.Dataset):
            def __len__(self):
                return 26

            def __getitem__(self, _):
                time.sleep(delay * (rank == 1))
                return torch.ones(128)

        model = DistributedDataParallel(torch.nn.Linear(128, 2))
        loader = torch.utils.data.DataLoader(Samples())
        execute(text, loader=loader, train_step=lambda batch: model(batch).sum().backward())

    monkeypatch.setenv("XFER_TRACE", "traces")
    for name, delay in ("fast", 0), ("slow", 0.1):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        run_group(2, lambda rank, delay=delay: train(rank, delay))
    fast, slow = tmp_path / "fast/traces", tmp_path / "slow/traces"
    assert without_figures(output_of(XFER, "analyze", slow)).startswith(without_figures(verdict))
    compared = output_of(XFER, "compare", fast, slow, "-o", tmp_path)
    assert without_figures(comparison) in without_figures(compared)


@covers("pytorch.md", "_dump_fr_trace")
def test_the_flight_recorder_shows_the_call_that_failed(text):
    def body(rank):
        dist.barrier()
        with pytest.raises(xfer.Error):
            dist.broadcast(torch.ones(1 + rank), 1 - rank)
        (entry,) = execute(text, pickle=pickle, torch=torch)["pending"]
        assert entry["profiling_name"] == "xfer:broadcast"

    run_group(2, body)


@covers("pytorch.md", "compress_fsdp")
def test_both_kinds_of_model_are_compressed(text):
    def body(_):
        ddp_model = DistributedDataParallel(torch.nn.Linear(128, 2))
        model = fully_shard(torch.nn.Linear(128, 2))
        execute(text, xfer=xfer, ddp_model=ddp_model, model=model)
        assert torch.allclose(gradient_of(ddp_model), torch.tensor(0.5))
        assert torch.allclose(gradient_of(model).full_tensor(), torch.tensor(0.5), atol=0.01)

    run_group(2, body)


@covers("pytorch.md", "state_dict()")
def test_each_rank_saves_its_residuals(text, tmp_path):
    def body(_):
        model = DistributedDataParallel(torch.nn.ModuleDict({"head": torch.nn.Linear(128, 2)}))
        model.module.forward = model.module.head.forward
        state = xfer.torch.compress_gradients(model)
        gradient_of(model)
        os.chdir(tmp_path)
        execute(text, torch=torch, dist=dist, state=state)

    run_group(2, body)
    saved = torch.load(tmp_path / "state0.pt")
    assert re.findall(r'"([\w.]+)":', text) == [
        *saved,
        *saved["rank_0_of_2"],
        min(saved["rank_0_of_2"]["residuals"], key=lambda name: "weight" not in name),
    ]
    assert (tmp_path / "state1.pt").exists()


@covers("pytorch.md", "set_default_group")
def test_ddp_goes_on_without_a_rank(text):
    def body(rank):
        model = DistributedDataParallel(torch.nn.Linear(128, 2))
        dist.barrier()
        if rank == 2:
            die()
        with pytest.raises(RuntimeError, match="rank 2"):
            gradient_of(model)
        names = {"xfer": xfer, "dist": dist, "DistributedDataParallel": DistributedDataParallel}
        assert (gradient_of(execute(text, model=model, **names)["model"]) == 0.5).all()

    run_group(3, body, killed=[2])


# The blocks take the places of the four names in capitals. They share a program, to compile once.
CPP_PROGRAM = r"""
#include <unistd.h>
#include <cstdio>
#include <xfer/xfer.hpp>

void launch_more_work(void*) {}

int main() {
  xfer::Communicator comm = xfer::init();
  std::vector<float> gradients(128, 1.0F + comm.rank()), sum(128);
  {
    const int device = comm.device();
    void* const cuda_stream = nullptr;  // The default stream, here of an emulated device.
    FORK_AND_JOIN
    std::printf("%g ", gradients[0]);
    xfer::Buffer<float> on_gpu(gradients.size(), device);
    xfer::copy(on_gpu, gradients);
    QUEUE
    xfer::copy(sum, on_gpu);
    std::printf("%g ", sum[0]);
  }
  gradients[0] = comm.rank();
  { COMPRESS }
  std::printf("%.1f ", gradients[0]);
  comm.barrier();
  if (comm.rank() == 2) _exit(0);
  { SHRINK }
  std::printf("%d", comm.size());
}
"""
CPP_BLOCKS = {
    "FORK_AND_JOIN": claim("devices.md", "cuda_stream"),
    "QUEUE": claim("async_streams.md", "wrap_async"),
    "COMPRESS": claim("quantization.md", "with_residual"),
    "SHRINK": claim("failures.md", "comm.shrink()"),
}


def test_the_cpp_blocks_sum_average_and_shrink(tmp_path):
    source, program, library = tmp_path / "blocks.cc", tmp_path / "blocks", BUILD / "lib"
    source.write_text(re.sub("|".join(CPP_BLOCKS), lambda name: CPP_BLOCKS[name[0]], CPP_PROGRAM))
    flags = ["-std=c++20", "-Wall", "-Werror", f"-I{SOURCE}/include", f"-Wl,-rpath,{library}"]
    output_of("c++", *flags, source, library / "libxfer.so", "-o", program)
    job = {"WORLD_SIZE": "3", "TORCHELASTIC_RUN_ID": str(tmp_path)}
    printed = run_processes(3, lambda rank: output_of(program, RANK=str(rank), **job))
    assert printed[:2] == ["6 18 1.0 2"] * 2


@covers("config_files.md", "version: 1")
def test_the_config_file_is_valid(text, tmp_path):
    (path := tmp_path / "job.yaml").write_text(text)
    assert len(re.findall(r"(?m)^  rank \d", output_of(XFER, "check", path))) == 6


@covers("config_files.md", "unknown key")
def test_the_errors_of_config_files_read_as_shown(text, tmp_path):
    start = "\n" * 5 + "hosts:\n- name: left\n  ranks: 0-2\n"
    files = [start + "  devcies: [0]\n", start + "\n\n- name: right\n  ranks: 2\n"]
    for line, content in zip(text.splitlines(), files, strict=True):
        (tmp_path / "job.yaml").write_text(content)
        assert line in run(XFER, "check", "job.yaml", cwd=tmp_path).stderr


@covers("failures.md", "$ xfer status")
def test_the_status_of_a_stuck_job_reads_as_shown(text):
    def without_ids(report):
        return re.sub(r"(?<=communicator )\w+|(?<=node\d) +\d+| +(?=pid)", "", report)

    def body(rank):
        host = f"node{rank // 2}"
        with xfer.init(rank=rank, world_size=3, host_id=host) as comm:
            pids = comm.all_reduce(np.array([os.getpid() * (rank == 0)]))
            if rank == 1:
                comm.recv(pids, 2, tag=4)
            if rank == 2:
                shown = without_ids(text.partition("\n")[2])
                wait_until(lambda: without_ids(output_of(XFER, "status", pids[0])) == shown)
                comm.send(pids, 1, tag=4)
            comm.barrier()

    place_to_meet()
    run_processes(3, body)
