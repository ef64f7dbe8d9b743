"""A tiny language model and its data, and ranks that start as under torchrun."""

import os

import torch
import torch.distributed as dist
from ranks import free_port, run_processes
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

# Once, and not in each forked rank.
import torch._dynamo  # isort: skip


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes))


def tokens_of(seed, count=16):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed))


DATASET = [{"input_ids": tokens_of(seed), "labels": tokens_of(seed)} for seed in range(64)]


def loss_of(model, seed):
    tokens = tokens_of(seed)[None]
    return model(tokens, labels=tokens).loss


def weights_of(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def training_arguments(folder, **keywords):
    usual = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 1}
    usual.update(use_cpu=True, disable_tqdm=True, ddp_find_unused_parameters=False)
    return TrainingArguments(folder, learning_rate=1e-2, **{**usual, **keywords})


def launched(size, body, killed=()):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def rank_of_job(rank):
        os.environ.update(place, RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        result = body(rank)
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    return run_processes(size, rank_of_job, killed)
