"""Jobs for vllm_test.py, which run in a network namespace, in the Python that has vLLM."""

import concurrent.futures
import json
import os
import random
import re
import signal
import sys
import time
import urllib.error
from datetime import timedelta

import psutil
import torch.distributed as dist
from vllm_server import HOST, Server, connector_flag

import xfer

ON = {"XFER_VLLM": "1"}
TEXTS = ["The capital of France is", "In a distant galaxy,", "def quicksort(items):"]
LOADED = "vllm:external_prefix_cache_hits_total"
BLOCK = 128
# On CPUs, vLLM's pipelines fail with --enforce-eager. This traces the model and compiles nothing.
PIPELINE = ["--pipeline-parallel-size=2", "--no-enforce-eager", '-cc={"mode":2,"backend":"eager"}']


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def ready(server):
    server.wait_until_ready()
    return server


def greedy(server):
    return [server.generate([text], 24) for text in TEXTS] + server.generate(TEXTS, 8)


def kill_worker(server, name):
    children = psutil.Process(server.process.pid).children(recursive=True)
    (worker,) = [each for each in children if name in " ".join(each.cmdline())]
    worker.kill()


def expect_failure(server, strike):
    """`strike` kills rank 1 during a long request. vLLM tells only its log why that fails."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        request = pool.submit(server.generate, [TEXTS[0]], 1000)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1)
        strike()
        failure = request.exception(60)
    assert isinstance(failure, urllib.error.HTTPError), failure
    assert failure.code == 500
    wait_until(lambda: re.search(r"ERROR .*(rank 1\b|VllmWorker-1 died)", server.log()))


def beside_stock(flags):
    with Server(0, flags) as stock:
        expected = greedy(ready(stock))
        assert "uses xfer" not in stock.log()
    with Server(1, flags, ON) as server:
        assert greedy(ready(server)) == expected
        assert "uses xfer on one host" in server.log()
        expect_failure(server, lambda: kill_worker(server, "P1"))


def tensor_parallel():
    beside_stock(["--tensor-parallel-size=2"])


def pipeline_parallel():
    beside_stock(PIPELINE)


def compiled():
    """As vLLM runs by default."""
    flags = ["--tensor-parallel-size=2", "--no-enforce-eager"]
    with Server(0, flags, ON) as server:
        with ready(server).request(
            "/detokenize", {"tokens": server.generate(["1, 2, 3, 4,"], 4)[0]}
        ) as text:
            assert json.load(text)["prompt"] == " 5, 6,"
        assert "DYNAMO_TRACE_ONCE" in server.log()


def two_hosts():
    flags = ["--tensor-parallel-size=2"]
    place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    with (
        Server(0, flags) as stock,
        Server(1, flags, {**ON, "XFER_VLLM_COMPRESS": "int8"}) as server,
    ):
        board = dist.TCPStore(*place, 2, HOST == 0, timeout=timedelta(minutes=20))
        if HOST == 1:
            board.wait(["kill"])
            kill_worker(server, "TP1")
            board.wait(["done"])
            return
        # These are too short to be compressed.
        for text in TEXTS:
            assert ready(server).generate([text], 24) == ready(stock).generate([text], 24)
        assert "uses xfer on 2 hosts, and compresses with int8" in server.log()
        counting = " ".join(f"{number}," for number in range(1, 60))
        assert server.generate([counting], 6) == stock.generate([counting], 6)
        expect_failure(server, lambda: board.set("kill", ""))
        board.set("done", "")


def connector():
    dice = random.Random(0)
    prompts = [dice.choices(range(1000, 20000), k=3 * BLOCK + 9) for _ in range(5)]
    command = [sys.executable, "-m", "xfer", "store", "serve", "--listen", "127.0.0.1:50051"]
    directory = psutil.Popen(command)
    try:
        store = xfer.Store("127.0.0.1:50051", 0)
        flag = connector_flag(address=store.address, segment_size="256MB", timeout=2)
        split = [flag, "--tensor-parallel-size=2"]
        with (
            Server(0, split, {**ON, "VLLM_SERVER_DEV_MODE": "1"}) as first,
            Server(1, split, ON) as second,
            Server(2, [flag]) as whole,
        ):
            for each in (first, second, whole):
                ready(each)
            expected = [first.generate([each], 12) for each in prompts]
            wait_until(lambda: len(store.keys("vllm/openai-community/gpt2/")) == 5 * 3 * 2)
            assert first.metric(LOADED) == 0

            assert second.generate([prompts[0]], 12) == expected[0]
            wait_until(lambda: second.metric(LOADED) == 3 * BLOCK)

            # Nothing is shared with another parallel layout, or with a request that has a salt.
            misses = store.stats().misses
            whole.generate([prompts[1]], 1)
            second.generate([prompts[1]], 1, cache_salt="a" * 43)
            wait_until(lambda: len(store.keys()) == 30 + 3 + 6)
            assert (whole.metric(LOADED), second.metric(LOADED)) == (0, 3 * BLOCK)
            assert store.stats().misses == misses

            # One worker's blocks are listed, and cannot be loaded.
            for key in store.keys("vllm/"):
                if key.endswith("/0.1"):
                    store.upsert(key, b"too short")
            assert second.generate([prompts[2]], 12) == expected[2]
            assert "Recovered from KV load failure" in second.log()

            # After a reset, the weights may be others.
            loaded = first.metric(LOADED)
            first.request("/reset_prefix_cache?reset_external=true", {}).close()
            assert first.generate([prompts[4]], 12) == expected[4]
            wait_until(lambda: len(store.keys("vllm/private/")) == 3 * 2)
            assert first.metric(LOADED) == loaded

            directory.send_signal(signal.SIGSTOP)
            assert second.generate([prompts[3]], 12) == expected[3]
            assert "Serving without the store" in second.log()
            directory.send_signal(signal.SIGCONT)
    finally:
        directory.kill()


def preemption():
    """A pipeline whose cache is too small for all its requests at once."""
    dice = random.Random(1)
    prompts = [dice.choices(range(1000, 20000), k=2 * BLOCK - 4) for _ in range(4)]
    with xfer.Store("127.0.0.1:0", 0, serve=True) as store:
        flags = [connector_flag(address=store.address, segment_size="256MB")]
        flags += [*PIPELINE, "--num-gpu-blocks-override=9", "--no-enable-prefix-caching"]
        with Server(0, flags, ON) as server:
            expected = [ready(server).generate([each], 12)[0] for each in prompts]
            store.clear()
            assert server.generate(prompts, 12) == expected
            assert server.metric("vllm:num_preemptions_total") > 0
            assert server.generate(prompts, 12) == expected
            wait_until(lambda: server.metric(LOADED) >= 4 * BLOCK)
            wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)


globals()[sys.argv[1]]()
print("passed")
