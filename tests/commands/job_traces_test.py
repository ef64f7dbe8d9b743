"""Which of a folder's traces xfer analyze uses, and what it makes of incomplete ones."""

import json

from jobs import (
    JobCase,
    on_gpu,
    only,
    usual_work,
)
from traces import OTHER_STREAM, STREAM, span


class WhichTraces(JobCase):
    def edit(self, rank, change):
        path = self.folder / f"job/rank{rank}.json"
        trace = json.loads(path.read_text())
        change(trace)
        path.write_text(json.dumps(trace))

    def test_a_rank_of_an_earlier_run_is_not_blamed(self):
        for ranks, later_ranks in (8, 4), (4, 4):
            self.write_job(only(3, usual_work(loader=1050)), "old", ranks=ranks)
            self.write_job(lambda *_: None, ranks=later_ranks)
            for rank in range(later_ranks):
                self.edit(rank, lambda trace: trace.update(baseTimeNanoseconds=10**18 + 10**12))
            (self.folder / "job/rank3.json").unlink()
            for rank in range(ranks):
                trace = json.loads((self.folder / f"old/rank{rank}.json").read_text())
                self.write(f"job/old{rank}.json", trace | {"baseTimeNanoseconds": 10**18})
            self.assertEqual(self.causes(), [])
            self.assertEqual(len(self.last["inputs"]), 3)
            self.assertIn("no trace of rank 3", self.result.stderr)
            self.assertRegex(self.result.stdout, "^At least 0% .*\nNo rank that has a trace")

    def test_an_earlier_cycle_can_be_chosen(self):
        self.write_job(only(1, usual_work(loader=1050)))
        self.write_job(lambda *_: None, "later")
        for path in (self.folder / "later").iterdir():
            trace = json.loads(path.read_text().replace("ProfilerStep#", "ProfilerStep#2"))
            self.write(f"job/later_{path.name}", trace | {"baseTimeNanoseconds": 2 * 10**18})
        self.assertEqual(self.causes(), [])
        self.assertIn("cycles have the steps 3-8, 23-28", self.result.stderr)
        self.assertEqual(self.causes("--steps", "3-8"), [("data_loader", "1", "", 1000)])

    def test_ranks_that_name_one_host_share_its_clock(self):
        """Rank 1 leaves each call early, which is not the same as coming late."""
        for rank, host in enumerate([r"n\u00e9", "né"]):
            calls = [
                span("user_annotation", "gloo:all_reduce", 100 * n, 50 - 40 * rank)
                for n in range(4)
            ]
            self.write_rank("job", rank, calls, 2, host_name="HOST")
            path = self.folder / f"job/rank{rank}.json"
            path.write_text(path.read_text().replace("HOST", host), "utf-8")
        self.assertEqual((self.causes(), self.last["waiting_share"]), ([], 0))
        self.assertEqual([row["host"] for row in self.last["breakdown"]], ["né", "né"])

    def test_a_stray_profile_renumbers_no_rank(self):
        self.write_job(only(10, usual_work(loader=1050)), ranks=12)
        self.write("job/alone.json", [span("cpu_op", "aten::mm", 0, 5)])
        self.assertEqual(self.causes(), [("data_loader", "10", "", 1000)])

    def test_a_kernel_left_from_before_the_profile_shifts_no_match(self):
        self.write_job(lambda *_: None, style=on_gpu)

        def with_launches(trace, extra):
            events = trace["traceEvents"]
            for n, call in enumerate([e for e in events if "nccl" in e["name"]], 10**7):
                call["args"]["correlation"] = n
                events.append(span("cuda_runtime", "launch", call["ts"] - 9, 1, correlation=n))
            events += extra

        leftover = span("kernel", "ncclDevKernel_AllReduce", 0, 40, OTHER_STREAM)
        for rank in range(4):
            self.edit(rank, lambda trace, rank=rank: with_launches(trace, [leftover] * (rank == 2)))
        self.causes()
        self.assertEqual((self.last["waiting_share"], self.last["warnings"]), (0, []))
        self.edit(2, lambda trace: trace["traceEvents"].append(leftover | {"ts": 2500}))
        self.causes()
        self.assertIn("6 calls of all_reduce and another 7", self.result.stderr)

    def test_only_the_steps_that_all_ranks_have_count(self):
        self.write_job(lambda rank, step: usual_work(loader=50 + 500 * step * (rank == 1)), steps=3)
        self.edit(
            0, lambda t: t.update(traceEvents=[e for e in t["traceEvents"] if e["ts"] >= 1000])
        )
        self.assertEqual(self.causes(), [("data_loader", "1", "", 750)])
        self.assertEqual([row["waiting_us"] for row in self.last["steps"]], [375, 750])

    def test_of_several_cycles_in_a_file_the_last_counts(self):
        self.write_job(lambda *_: None)
        for rank in range(4):
            self.edit(
                rank, lambda t: [e.update(name="x") for e in t["traceEvents"] if "#5" in e["name"]]
            )
        self.causes()
        self.assertEqual(
            [(r["step"], r["step_us"]) for r in self.last["steps"]], [(n, 1000) for n in (6, 7, 8)]
        )

    def test_calls_that_were_only_queued_on_a_device_claim_nothing(self):
        for rank in range(2):
            calls = [span("user_annotation", "xfer:all_reduce", 100 * n, 5) for n in range(4)]
            self.write_rank("job", rank, [span("kernel", "gemm", 9, 50, STREAM), *calls], 2)
        self.causes()
        self.assertIsNone(self.last["waiting_share"])
        self.assertIn("Run with XFER_TRACE", self.result.stdout)

    def test_a_pipelines_slow_stage_is_found(self):
        """Every receive waits, and only the send shows what the transfer takes."""
        for rank, (work, name) in enumerate([(980, "gloo:send"), (380, "gloo:recv")]):
            events = []
            for start in range(0, 5000, 1000):
                events.append(span("user_annotation", f"ProfilerStep#{start // 1000}", start, 1000))
                events.append(span("cpu_op", "aten::mm", start, work))
                events.append(span("user_annotation", name, start + work, 1000 - work))
            self.write_rank("job", rank, events, 2)
        self.assertEqual(self.causes(), [("operator", "0", "aten::mm", 600)])
        self.assertEqual([row["transfer_us"] for row in self.last["breakdown"]], [20, 20])
