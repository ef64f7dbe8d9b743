"""Fine-tunes a language model through Hugging Face's Trainer, and prints its held-out loss.

torchrun --nproc-per-node 2 examples/python/fine_tune.py [--zero]
"""

import argparse
import ast
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import xfer.torch
from xfer.transformers import CompressionCallback

ZERO_2 = {
    "zero_optimization": {"stage": 2},
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
}


def docstrings() -> str:
    """Returns those of Python's standard library: a megabyte of English that every machine has."""
    library = Path(sysconfig.get_path("stdlib"))
    files = [*library.glob("*.py"), *library.glob("[!t]*/*.py")]
    kinds = (ast.Module, ast.ClassDef, ast.FunctionDef)
    nodes = (node for file in sorted(files) for node in ast.walk(ast.parse(file.read_bytes())))
    texts = (ast.get_docstring(node) for node in nodes if isinstance(node, kinds))
    return "\n\n".join(dict.fromkeys(text for text in texts if text))


def examples_in(text: str, model: str, length: int) -> list[dict[str, torch.Tensor]]:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False).input_ids)
    return [{"input_ids": each, "labels": each} for each in tokens.unfold(0, length, length)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="by default, the docstrings of Python's library")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=128, help="of each rank in a step")
    parser.add_argument("--held-out", type=int, default=128, help="examples, spread over the text")
    parser.add_argument("--compress", default="int8", help="a format, or none")
    parser.add_argument("--zero", action="store_true", help="DeepSpeed's ZeRO-2 in place of DDP")
    parser.add_argument("--exact-gathers", action="store_true", help="with --zero")
    arguments = parser.parse_args()
    format = None if arguments.compress == "none" else arguments.compress

    options: dict[str, Any] = {}
    if arguments.zero:
        options = {
            "compress": format,
            "compress_gathers": None if arguments.exact_gathers else format,
        }
    dist.init_process_group("xfer", pg_options=options)

    text = arguments.text.read_text(encoding="utf-8-sig") if arguments.text else docstrings()
    examples = examples_in(text, arguments.model, arguments.tokens)
    stride = max(len(examples) // arguments.held_out, 2)
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=arguments.steps,
            per_device_train_batch_size=1,
            learning_rate=1e-4,
            warmup_steps=arguments.steps // 20,
            use_cpu=not torch.cuda.is_available(),
            deepspeed=ZERO_2 if arguments.zero else None,
            ddp_find_unused_parameters=False,
            save_strategy="no",
            logging_steps=50,
            disable_tqdm=True,
        )
        trainer = Trainer(
            AutoModelForCausalLM.from_pretrained(arguments.model),
            settings,
            train_dataset=[each for index, each in enumerate(examples) if index % stride],
            eval_dataset=examples[::stride][: arguments.held_out],
        )
        if format and not arguments.zero:
            trainer.add_callback(CompressionCallback(trainer, format))
        trainer.train()
        with xfer.torch.uncompressed():
            loss = trainer.evaluate()["eval_loss"]
    if dist.get_rank() == 0:
        print(f"held-out loss after {arguments.steps} steps: {loss:.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
