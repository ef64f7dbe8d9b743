"""Times a training step of a Hugging Face model with DDP or ZeRO-2, in interleaved rounds.

scripts/cluster.py configs/one_link.yaml --rate 1gbit --run python bench/python/model_step.py
"""

import argparse
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

import xfer.torch

Step = Callable[[Tensor], None]


def new_group(backend: str, **options: Any) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend=backend, pg_options=options or None))


def load(name: str) -> nn.Module:
    model: nn.Module = AutoModelForCausalLM.from_pretrained(name)
    return model.train()


def adam_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def plain_step(model: nn.Module) -> Step:
    optimizer = adam_for(model)

    def step(tokens: Tensor) -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return step


def ddp_steps(name: str) -> dict[str, Step]:
    gloo = new_group("gloo")

    def ddp(group: dist.ProcessGroup | None) -> DistributedDataParallel:
        return DistributedDataParallel(
            load(name), process_group=group, gradient_as_bucket_view=True
        )

    models = {"gloo": ddp(gloo), "gloo fp16": ddp(gloo), "xfer": ddp(None), "xfer int8": ddp(None)}
    models["gloo fp16"].register_comm_hook(gloo, fp16_compress_hook)
    xfer.torch.compress_gradients(models["xfer int8"])
    return {label: plain_step(model) for label, model in models.items()}


def zero_step(name: str, group: dist.ProcessGroup, **config: Any) -> Step:
    import deepspeed  # noqa: PLC0415 (It compiles an extension, which DDP does not need.)

    # DeepSpeed takes its groups from an object like Megatron's, which it keeps in a global.
    groups = SimpleNamespace(
        get_data_parallel_group=lambda: group,
        get_data_parallel_rank=group.rank,
        get_data_parallel_world_size=group.size,
        get_model_parallel_group=lambda: None,
        get_model_parallel_rank=lambda: 0,
        get_model_parallel_world_size=lambda: 1,
    )
    model = load(name)
    config.update(train_micro_batch_size_per_gpu=1, zero_optimization={"stage": 2})
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=adam_for(model), config=config, mpu=groups
    )

    def step(tokens: Tensor) -> None:
        deepspeed.utils.groups.mpu = groups
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()

    return step


def zero_steps(name: str) -> dict[str, Step]:
    return {
        "gloo": zero_step(name, new_group("gloo")),
        "gloo fp16": zero_step(name, new_group("gloo"), communication_data_type="fp16"),
        "xfer": zero_step(name, new_group("xfer")),
        "xfer int8": zero_step(name, new_group("xfer", compress="int8")),
        "exact gathers": zero_step(name, new_group("xfer", compress="int8", compress_gathers=None)),
    }


def seconds_of(step: Step, tokens: int) -> float:
    """Of the slowest rank."""
    batch = torch.randint(256, (1, tokens))
    dist.barrier()
    start = time.perf_counter()
    step(batch)
    elapsed = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--zero", action="store_true", help="DeepSpeed's ZeRO-2 in place of DDP")
    parser.add_argument("--tokens", type=int, nargs="+", default=[64], help="of each rank")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("xfer")
    torch.manual_seed(dist.get_rank())
    steps = (zero_steps if arguments.zero else ddp_steps)(arguments.model)
    steps["one rank alone"] = plain_step(load(arguments.model))
    for step in [*steps.values()] * 2:  # In the second step DDP regroups its buckets.
        seconds_of(step, arguments.tokens[0])
    for tokens in arguments.tokens:
        rounds = [
            {name: seconds_of(step, tokens) for name, step in steps.items()}
            for _ in range(arguments.rounds)
        ]
        if dist.get_rank() == 0:
            print(f"{f'# {tokens} tokens':18}{'step ms':>10}{'gloo/this':>12}{'fp16/this':>12}")
            for name in steps:
                ms = 1e3 * statistics.median(each[name] for each in rounds)
                plain, half = (
                    statistics.median(each[peer] / each[name] for each in rounds)
                    for peer in ("gloo", "gloo fp16")
                )
                print(f"{name:18}{ms:10.0f}{plain:12.2f}{half:12.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
