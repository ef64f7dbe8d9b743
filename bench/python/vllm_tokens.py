"""Times vLLM's tokens a second with xfer's plug-in and without, in interleaved rounds of one run.

    scripts/cluster.py configs/one_link.yaml --rate 1gbit --run python bench/python/vllm_tokens.py

Stock vLLM uses Gloo between hosts. Without cluster.py, both ranks are on this host, where it uses
its own shared memory. vLLM listens on all interfaces, so run that in a network namespace.
"""

import argparse
import contextlib
import os
import random
import statistics
import time
from datetime import timedelta

from torch._C._distributed_c10d import TCPStore
from vllm_server import HOST, HOSTS, MODEL, Server

SIDES = {
    "stock": {},
    "xfer": {"XFER_VLLM": "1"},
    "int8": {"XFER_VLLM": "1", "XFER_VLLM_COMPRESS": "int8"},
}
TEXTS = ["The capital of France is", "In a distant galaxy,", "def quicksort(items):"]
# The workers of a server spin for a second after their last step.
SETTLING = 1.5


def seconds_for(server: Server, requests: int, prompt: int, tokens: int, seed: int) -> float:
    dice = random.Random(seed)
    prompts = [dice.choices(range(1000, 20000), k=prompt) for _ in range(requests)]
    time.sleep(SETTLING)
    start = time.perf_counter()
    server.generate(prompts, tokens)
    return time.perf_counter() - start


def report(servers: dict[str, Server], loads: list[list[int]], rounds: int) -> None:
    greedy = {name: [each.generate([text], 24) for text in TEXTS] for name, each in servers.items()}
    for name in list(servers)[1:]:
        print(f"# {name} gives {'the same' if greedy[name] == greedy['stock'] else 'other'} tokens")
    print(f"{'requests':>9}{'prompt':>8}{'output':>8}  {'':6}{'tokens/s':>10}{'ratio':>8}")
    for number, (requests, prompt, tokens) in enumerate(loads):
        times = [
            {
                name: seconds_for(each, requests, prompt, tokens, 1000 * number + turn)
                for name, each in servers.items()
            }
            for turn in range(rounds)
        ]
        for name in servers:
            rate = requests * tokens / statistics.median(each[name] for each in times)
            ratio = statistics.median(each["stock"] / each[name] for each in times)
            print(f"{requests:9}{prompt:8}{tokens:8}  {name:6}{rate:10.1f}{ratio:8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sides", nargs="+", choices=["xfer", "int8"], default=["xfer"])
    parser.add_argument(
        "--load", type=int, nargs=3, action="append", metavar=("REQUESTS", "PROMPT", "OUTPUT")
    )
    arguments = parser.parse_args()

    flags = ["--tensor-parallel-size=2"]
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(Server(number, flags, SIDES[name], model=arguments.model))
            for number, name in enumerate(["stock", *arguments.sides])
        }
        if HOSTS > 1:
            place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = TCPStore(*place, HOSTS, HOST == 0, timeout=timedelta(hours=1))
        if HOST > 0:
            store.wait(["done"])
            return
        for server in servers.values():
            server.wait_until_ready()
        report(servers, arguments.load or [[1, 16, 64], [8, 16, 32]], arguments.rounds)
        if HOSTS > 1:
            store.set("done", "")


if __name__ == "__main__":
    main()
