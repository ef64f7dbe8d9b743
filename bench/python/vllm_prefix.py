"""Times a second vLLM server's first token, for a prompt that the first has seen and for a new one.

    unshare --net --map-root-user sh -c 'ip link set lo up && python bench/python/vllm_prefix.py'

XFER_TRANSPORT=tcp sends the blocks as between hosts.
"""

import argparse
import random
import statistics
import time

from vllm_server import MODEL, Server, connector_flag

import xfer

SETTLING = 1.5  # The workers of a server spin for a second after their last step.


def seconds_to_first_token(server: Server, prompt: list[int]) -> float:
    time.sleep(SETTLING)
    start = time.perf_counter()
    server.generate([prompt], 1)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompt", type=int, default=900, help="its length in tokens")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    dice = random.Random(0)
    with xfer.Store("127.0.0.1:0", 0, serve=True) as store:
        flags = [connector_flag(address=store.address, segment_size="512MB")]
        with (
            Server(0, flags, model=arguments.model) as first,
            Server(1, flags, model=arguments.model) as second,
        ):
            first.wait_until_ready()
            second.wait_until_ready()
            times = []
            for _ in range(arguments.rounds + 1):
                seen, new = (dice.choices(range(1000, 20000), k=arguments.prompt) for _ in "ab")
                first.generate([seen], 1)
                times.append([seconds_to_first_token(second, each) for each in (seen, new)])
                if first.generate([seen], 8) != second.generate([seen], 8):
                    raise SystemExit("the two servers give different tokens")
    loaded, computed = (1e3 * statistics.median(each) for each in zip(*times[1:], strict=True))
    ratio = statistics.median(new / seen for seen, new in times[1:])
    print(f"from the store {loaded:.0f} ms, computed {computed:.0f} ms, ratio {ratio:.1f}")


if __name__ == "__main__":
    main()
