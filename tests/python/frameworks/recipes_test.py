"""Runs each recipe of docs/frameworks.md, as it stands there."""

import re
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from blocks import claim, covers, execute, unclaimed
from launching import WITH_NINJA
from ranks import FORK, die
from running import SOURCE, mpirun, run
from tiny import DATASET, launched, loss_of, make_model, tokens_of, training_arguments, weights_of
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, Trainer

import xfer.accelerate
import xfer.torch

PAGE = "frameworks.md"
SELECT = claim(PAGE, 'init_process_group("xfer")')
claim(PAGE, "ProcessGroupXfer")  # torchft_test.py runs it.


def test_every_block_is_covered():
    assert [str(each) for each in unclaimed() if each.page == PAGE] == []


def select():
    execute(SELECT, torch=torch)


def change_of(model):
    return (weights_of(model) - weights_of(make_model())).numpy()


def assert_close_but_compressed(found, exact, tolerance):
    assert 0 < np.linalg.norm(found - exact) < tolerance * np.linalg.norm(exact)


def residuals_in(folder):
    """Of each rank, as one tensor."""
    states = [torch.load(path) for path in sorted(folder.glob("xfer_compression_*.pt"))]
    entries = [entry for state in states for key, entry in state.items() if key != "version"]
    return [torch.cat([*entry["residuals"].values()]) for entry in entries]


def train_by_trainer(text, size, folder, checkpoint=None, **keywords):
    def body(_):
        select()
        names = {"model": make_model(), "dataset": DATASET, "checkpoint": checkpoint}
        execute(text, training_arguments=training_arguments(folder, **keywords), **names)
        return change_of(names["model"])

    first, *others = launched(size, body)
    assert all((each == first).all() for each in others)
    return first


@covers(PAGE, "CompressionCallback")
def test_trainer_compresses_and_resumes_to_the_same_bits(text, tmp_path):
    def on_gloo(_):
        dist.init_process_group("gloo")
        Trainer(model := make_model(), training_arguments(tmp_path), train_dataset=DATASET).train()
        dist.barrier()
        return change_of(model)

    plain = "\n".join(line for line in text.splitlines() if "add_callback" not in line)
    exact = launched(2, on_gloo)[0]
    assert (train_by_trainer(plain, 2, tmp_path / "plain") == exact).all()
    whole = train_by_trainer(text, 2, tmp_path / "whole")
    assert_close_but_compressed(whole, exact, 0.2)
    halfway = str(tmp_path / "whole/checkpoint-2")
    assert (train_by_trainer(text, 2, tmp_path / "resumed", halfway) == whole).all()


@covers(PAGE, "CompressionCallback")
def test_trainer_resumes_on_another_number_of_ranks(text, tmp_path):
    train_by_trainer(text, 2, tmp_path, max_steps=2)
    saved = residuals_in(tmp_path / "checkpoint-2")
    assert not torch.equal(*saved)

    def body(_):
        select()
        load, loaded = xfer.torch.CompressionState.load, []

        def load_and_note(state, folder):
            load(state, folder)
            loaded.append(torch.cat([*state.residuals.values()]).numpy())

        xfer.torch.CompressionState.load = load_and_note
        names = {"model": make_model(), "dataset": DATASET}
        names.update(training_arguments=training_arguments(tmp_path / "again"))
        trainer = execute(text, checkpoint=str(tmp_path / "checkpoint-2"), **names)["trainer"]
        assert trainer.state.global_step == 4
        return loaded[0]

    for loaded in launched(3, body):
        assert (loaded == ((saved[0] + saved[1]) / 2).numpy()).all()
    assert train_by_trainer(text, 1, tmp_path / "alone", str(tmp_path / "checkpoint-2")).any()


@covers(PAGE, "accelerator.prepare")
def test_accelerate_saves_and_loads_each_ranks_residuals(text, tmp_path):
    def train(steps, loads=None, saves=None, is_exact=False):
        def body(rank):
            select()
            model = make_model()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            recipe = text.rpartition("xfer.accelerate.compress")[0] if is_exact else text
            names = execute(recipe, model=model, optimizer=optimizer)
            if loads:
                names["accelerator"].load_state(loads)
            for step in steps:
                names["accelerator"].backward(loss_of(names["model"], 2 * step + rank))
                names["optimizer"].step()
                names["optimizer"].zero_grad()
            if saves:
                names["accelerator"].save_state(saves)
            return change_of(model)

        return launched(2, body)[0]

    whole = train(range(4))
    assert_close_but_compressed(whole, train(range(4), is_exact=True), 0.02)
    train(range(2), saves=tmp_path)
    assert len(residuals_in(tmp_path)) == 2
    assert (train(range(2, 4), loads=tmp_path) == whole).all()


@covers(PAGE, "accelerator.prepare")
def test_accelerate_forgets_the_residuals_of_a_model_that_it_has_freed(text, tmp_path):
    def body(_):
        select()
        model = make_model()
        names = execute(text, model=model, optimizer=torch.optim.SGD(model.parameters()))
        accelerator = names["accelerator"]
        accelerator.free_memory()
        other = accelerator.prepare(torch.nn.Linear(5, 1))
        state = xfer.accelerate.compress_gradients(accelerator, other)
        state.residuals["bias"].fill_(3)
        accelerator.save_state(tmp_path)
        dist.barrier()
        state.residuals["bias"].zero_()
        accelerator.load_state(tmp_path)
        assert state.residuals["bias"].item() == 3

    launched(2, body)


@covers(PAGE, "CompressionCallback")
def test_the_callback_says_why_trainer_has_left_ddp_out(text, tmp_path):
    def body(_):
        select()
        recipe = text.replace("trainer.train(", "trainer.evaluate(dataset[:2])\ntrainer.train(")
        names = {"model": make_model(), "dataset": DATASET, "checkpoint": None}
        with pytest.raises(xfer.ArgumentError, match="if `evaluate` is called before `train`"):
            execute(recipe, training_arguments=training_arguments(tmp_path), **names)

    launched(2, body)


@covers(PAGE, "deepspeed.initialize")
@pytest.mark.parametrize("stage", [2, 3])
def test_zero_gives_gloos_weights_and_is_compressed_by_the_option(text, stage, monkeypatch):
    monkeypatch.setenv("PATH", WITH_NINJA)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    import deepspeed  # noqa: PLC0415

    def train(recipe):
        def body(rank):
            model = make_model()
            optimizer = torch.optim.Adam(model.parameters(), 1e-2)
            recipe_ = recipe.replace('"stage": stage', f'"stage": {stage}, **more')
            # Gather the small model's parameters as those of a large one are.
            more = {"stage3_param_persistence_threshold": 0} if stage == 3 else {}
            engine = execute(recipe_, torch=torch, model=model, optimizer=optimizer, more=more)[
                "engine"
            ]
            for step in range(3):
                engine.backward(loss_of(engine, 2 * step + rank))
                engine.step()
            masters = map(deepspeed.utils.safe_get_full_fp32_param, model.parameters())
            with xfer.torch.uncompressed():
                weights = torch.cat([each.flatten() for each in masters])
            dist.barrier()
            return (weights - weights_of(make_model())).numpy()

        return launched(2, body)[0]

    plain = text.replace(', pg_options={"compress": "int8"}', "")
    exact = train(plain.replace('"xfer"', '"gloo"'))
    assert (train(plain) == exact).all()
    assert_close_but_compressed(train(text), exact, 0.4)


@covers(PAGE, "tp_plan")
def test_tensor_parallelism_is_compressed_and_saves_exact_weights(text, tmp_path):
    whole, tokens = make_model(), tokens_of(0, 512)[None]
    whole.save_pretrained(tmp_path / "whole")

    def body(_):
        names = {"name": tmp_path / "whole", "folder": tmp_path / "saved", "tokens": tokens}
        return execute(text, torch=torch, **names)["logits"].detach().numpy()

    logits, exact = launched(2, body)[0], whole(tokens).logits.detach().numpy()
    assert 1e-4 < np.linalg.norm(logits - exact) / np.linalg.norm(exact) < 0.02
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert torch.equal(weights_of(saved), weights_of(whole))


def mean_of_ranks(model):
    model.zero_grad()
    model(torch.full([1], float(dist.get_rank()))).sum().backward()
    return model.module.weight.grad.item()


SHRINK = claim(PAGE, "shrink_group")


def test_ddp_goes_on_after_a_shrink():
    def body(rank):
        select()
        model = DistributedDataParallel(torch.nn.Linear(1, 1))
        assert mean_of_ranks(model) == 1
        if rank == 0:
            die()
        names = {"xfer": xfer, "dist": dist, "DistributedDataParallel": DistributedDataParallel}
        assert (
            mean_of_ranks(execute(SHRINK, model=model, batch=torch.ones(1), **names)["model"])
            == 0.5
        )

    launched(3, body, killed=[0])


@covers(PAGE, "_reconfigure")
def test_the_handles_give_the_ranks(text):
    handles, met = FORK.Array("c", 2 * 64), FORK.Barrier(2)

    def body(rank):
        def meet_the_others(own):
            handles[64 * (1 - rank) : 64 * (2 - rank)] = own.encode().ljust(64)
            met.wait()
            return 7, handles[:].decode().split()

        execute(text, dist=dist, meet_the_others=meet_the_others)
        assert dist.get_rank() == 1 - rank
        assert mean_of_ranks(DistributedDataParallel(torch.nn.Linear(1, 1))) == 0.5

    launched(2, body)


UNDER_MPIRUN = """
import os, signal, torch, torch.distributed as dist, xfer.torch
from torch.nn.parallel import DistributedDataParallel
{start}
model, batch = DistributedDataParallel(torch.nn.Linear(1, 1)), torch.ones(1)
if dist.get_rank() == 1:
    os.kill(os.getpid(), signal.SIGKILL)
{shrink}
model(batch).sum().backward()
print(f"<{{dist.get_world_size()}} go on>")
"""


@covers(PAGE, "set_default_group")
def test_open_mpi_keeps_the_survivors_alive(text):
    flag = re.search(r"Open MPI 4 \| `mpirun (\S+)`", (SOURCE / "docs" / PAGE).read_text())[1]
    program = UNDER_MPIRUN.format(start=text, shrink=SHRINK)
    result = run(*mpirun(3), flag, sys.executable, "-c", program, XFER_INTERFACE="lo")
    assert result.stdout.count("<2 go on>") == 2, result.stdout + result.stderr
