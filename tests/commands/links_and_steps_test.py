"""What xfer analyze learns from the calls themselves: links, bytes, loads and steps."""

import json
import re

from jobs import (
    JobCase,
    only,
    usual_work,
    xfer_call,
    xfer_group,
)
from traces import OTHER_STREAM, STREAM, span


class Calls(JobCase):
    def write_traced(self, calls_of, name="", **heading):
        for rank in range(4):
            content = {"xfer": {"version": 1, "host": f"node{rank}"}, **heading}
            content["distributedInfo"] = {"rank": rank, "world_size": 4}
            content["traceEvents"] = [xfer_group(rank), *calls_of(rank)]
            self.write(f"job/rank{rank}{name}.json", content)

    def write_links(self, stall_of, stall_bytes=lambda stall: 200):
        """Steps of 2 ms. Their call takes 100 us, and as much more as any link stalls."""
        links = [(a, b) for a in range(4) for b in range(4) if a != b]

        def calls_of(rank):
            for step in range(9):
                stall = max(stall_of(a, b, step) for a, b in links)
                end = 2000 * (step + 1)
                yield xfer_call(
                    "all_reduce",
                    step + 1,
                    end - 100 - stall,
                    end,
                    wait_us=stall,
                    sent=900,
                    sent_remote=600,
                )
                for peer in set(range(4)) - {rank}:
                    sample = {"group": "g", "peer": peer, "bytes": 200}
                    sample["stall_us"] = stall_of(peer, rank, step)
                    sample["stall_bytes"] = stall_bytes(sample["stall_us"])
                    yield {"ph": "i", "cat": "xfer_link", "ts": end, "args": sample}

        self.write_traced(calls_of)

    def test_a_slow_link_is_named_by_its_hosts(self):
        for is_slow, name, ranks in [
            (lambda a, b: a == 2, "from node2", "2"),
            (lambda a, b: b == 1, "to node1", "1"),
            (lambda a, b: 3 in (a, b), "to and from node3", "3"),
            (lambda a, b: (a, b) == (0, 3), "from node0 to node3", "0,3"),
            (lambda a, b: {a, b} == {1, 2}, "between node1 and node2", "1,2"),
            (lambda a, b: (a, b) in {(0, 1), (2, 3)}, "from each of node0, node2", "0,1,2,3"),
        ]:
            self.write_links(lambda a, b, _, is_slow=is_slow: 1020 if is_slow(a, b) else 20)
            self.assertEqual(self.causes(), [("link", ranks, name, 1000)])
            self.assertEqual((self.last["straggler"], self.last["waiting_share"]), (None, 0))

    def test_hosts_that_share_a_name_are_told_apart_by_their_ranks(self):
        self.write_links(lambda a, b, _: 1020 if a == 2 else 20)
        for path in (self.folder / "job").iterdir():
            path.write_text(re.sub(r"node\d", "localhost", path.read_text()))
        self.assertEqual(self.causes(), [("link", "2", "from rank 2", 1000)])

    def test_links_that_are_all_slow_or_stall_once_are_no_culprit(self):
        self.write_links(lambda a, b, _: 1000 + 100 * a)
        self.assertEqual(self.causes(), [])
        self.assertIn("on transfers", self.result.stdout)
        self.write_links(lambda a, b, step: 1500 * ((a, b, step) == (0, 1, 4)))
        self.assertEqual(self.causes(), [])

    def test_the_link_that_comes_last_among_saturated_ones_is_no_culprit(self):
        self.write_links(lambda a, b, _: 1000 if a == 0 else 250, lambda stall: stall // 5)
        self.assertEqual(self.causes(), [])
        self.write_links(lambda a, b, _: 80 * ((4 * a + 7 * b) % 13))
        self.assertEqual(self.causes(), [])

    def test_the_bytes_that_travelled_are_summed(self):
        self.write_links(lambda *_: 0)
        self.causes()
        for table, calls in ("steps", 4), ("breakdown", 1), ("bandwidth", 36):
            row = self.last[table][0]
            self.assertEqual((row["sent_bytes"], row["remote_bytes"]), (900 * calls, 600 * calls))
        self.assertEqual([row["bytes"] for row in self.last["links"]], [8 * 200] * 12)

    def test_a_slow_group_is_found_in_nccls_traces(self):
        for rank in range(6):
            facts = {"Process__Group__Name": str(rank // 2), "In__msg__nelems": 9, "dtype": "Float"}
            length = 700 if rank // 2 == 1 else 100
            events = [span("cpu_op", "aten::mm", 1000 * step, 300) for step in range(5)]
            for step in range(5):
                events.append(span("user_annotation", f"ProfilerStep#{step}", 1000 * step, 1000))
                events.append(span("kernel", "gemm", 1000 * step, 300, STREAM))
                call = ("kernel", "ncclKernel_AllReduce", 1000 * step + 300, length, OTHER_STREAM)
                events.append(span(*call, **facts))
            self.write_rank("job", rank, events, 6)
        self.assertEqual(self.causes(), [("link", "2,3", "among ranks 2 and 3", 600)])

    def test_a_group_that_lacks_a_ranks_trace_is_not_called_slow(self):
        for rank in range(5):
            facts = {"Process__Group__Name": str(rank // 3), "Group__size": 3}
            facts |= {"In__msg__nelems": 9, "dtype": "Float"}
            call = ("ncclKernel_AllReduce", 700 if rank > 2 else 100)
            events = [span("kernel", call[0], 1000 * n, call[1], STREAM, **facts) for n in range(5)]
            self.write_rank("job", rank, events, 6)
        self.assertEqual(self.causes(), [])

    def test_a_slow_rank_that_has_left_is_still_named(self):
        def calls_of(rank):
            for n in range(30):
                yield xfer_call(
                    "all_reduce", n + 1, 310 * n + (300 if rank == 3 else 100), 310 * (n + 1)
                )
            for n in range(70 * (rank != 3)):
                yield xfer_call("all_reduce", n + 1, 9400 + 110 * n, 9410 + 110 * n, group="h")

        self.write_traced(calls_of)
        self.assertEqual(self.causes(), [("outside_operators", "3", "", 30 * 200)])

    def test_an_uneven_load_of_experts_is_found_and_its_calls_share_rows(self):
        def calls_of(rank):
            rows = 300 if rank == 2 else 100
            for step in range(8):
                start, load = 1000 * step, {"tokens": 75, "rows": rows, "bytes": 9 * rows + step}
                yield xfer_call("dispatch", 2 * step + 1, start + 300, start + 350, **load)
                yield xfer_call(
                    "combine", 2 * step + 2, start + 350 + 2 * rows, start + 1000, **load
                )

        self.write_traced(calls_of)
        self.assertEqual(self.causes(), [("uneven_work", "2", "experts' rows", 400)])
        self.assertEqual([row["calls"] for row in self.last["bandwidth"]], [8, 8])
        self.assertEqual([row["rows"] for row in self.last["breakdown"]], [300, 100, 100, 100])

    def test_the_period_is_that_of_the_calls_that_matter(self):
        def calls_of(rank):
            sizes = [("broadcast", 10**6)] * 5
            for step in range(30):
                sizes += [("all_gather", 500)] * 3 + [("all_reduce", 4000)]
                sizes += [("all_reduce", 4)] * (step % 10 == 0)
            for n, (name, size) in enumerate(sizes, 1):
                yield xfer_call(name, n, 100 * n, 100 * n + 10, bytes=size)

        self.write_traced(calls_of)
        self.causes()
        self.assertEqual([row["step"] for row in self.last["steps"]], list(range(2, 31)))

    def test_the_period_is_that_of_the_whole_sequence(self):
        """As with FSDP, each kind of call occurs several times in a step."""
        names = ["all_gather"] * 3 + ["reduce_scatter", "all_gather", "reduce_scatter"]

        def calls_of(_):
            for n, name in enumerate(names * 10):
                start = 1000 * (n // 6) + 50 * (n % 6)
                yield xfer_call(name, n + 1, start, start + 10)

        self.write_traced(calls_of)
        self.causes()
        self.assertEqual([row["step_us"] for row in self.last["steps"]], [1000] * 9)

    def test_a_killed_jobs_steps_are_those_that_all_ranks_wrote(self):
        def calls_of(rank):
            for n in range(6 if rank % 2 else 14):
                yield xfer_call(
                    "all_reduce", n + 1, 1000 * n + (900 if rank == 1 else 300), 1000 * (n + 1)
                )

        self.write_traced(calls_of)
        self.assertEqual(self.causes(), [("outside_operators", "1", "", 600)])
        self.assertIn("only the first 6 of 14 steps", self.result.stderr)

    def test_a_link_is_found_though_its_host_only_waits(self):
        """Its sends end in a buffer, so it is early for each call, and the others are late."""

        def calls_of(rank):
            for n in range(9):
                start, end = (
                    (1000 * n - 790, 1000 * n + 110)
                    if rank == 1
                    else (1000 * n + 100, 1000 * (n + 1))
                )
                yield xfer_call("all_gather", n + 1, start, end, wait_us=890, sent=9, sent_remote=9)
                for peer in set(range(4)) - {rank}:
                    sample = {"group": "g", "peer": peer, "bytes": 9, "stall_bytes": 9}
                    sample["stall_us"] = 890 * (peer == 1)
                    yield {"ph": "i", "cat": "xfer_link", "ts": end, "args": sample}

        self.write_traced(calls_of)
        self.assertEqual(self.causes(), [("link", "1", "from node1", 890)])

    def test_a_profile_and_xfers_trace_are_read_as_one(self):
        """xfer's clock is ahead of each host's by its shift, and its trace has more steps."""
        self.write_job(only(1, usual_work(loader=1050)))
        for path in (self.folder / "job").iterdir():
            path.write_text(path.read_text().replace("gloo:", "xfer:"))

        def calls_of(rank):
            yield {"ph": "M", "name": "xfer_clock", "args": {"shift_ns": -7777_000 * rank}}
            for step in range(-5, 9):
                start = 2000 * step + (1900 if rank == 1 else 900)
                yield xfer_call("all_reduce", step + 6, start, 2000 * (step + 1), sent=7)

        self.write_traced(calls_of, ".1", baseTimeNanoseconds=10**18)
        self.assertEqual(self.causes(), [("data_loader", "1", "", 1000)])
        self.assertIn("Rank 1 (on node1) is late", self.result.stdout)
        self.assertNotIn("share no clock", self.result.stdout)
        (row,) = self.last["bandwidth"]
        self.assertEqual(
            (row["calls"], row["sent_bytes"], self.last["warnings"]), (6, 6 * 4 * 7, [])
        )

        (self.folder / "job/rank3.json").unlink()
        self.assertEqual(self.causes(), [("outside_operators", "1", "", 1000)])
        self.assertIn("left out 3 of 7 traces", self.result.stderr)

    def test_calls_in_the_background_make_costs_upper_bounds(self):
        self.write_links(lambda *_: 0)
        for path in (self.folder / "job").iterdir():
            trace = json.loads(path.read_text())
            trace["traceEvents"] = [each | {"tid": 1 << 22} for each in trace["traceEvents"]]
            path.write_text(json.dumps(trace))
        self.causes()
        self.assertIn("upper bounds", self.result.stdout)
