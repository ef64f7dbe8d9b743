"""xfer analyze, on traces whose times are known."""

from traces import STREAM, TraceCase, span


def call(name, number, start, end, group="g", size=1000):
    facts = {"group": group, "seq": number, "bytes": size, "format": "fp32"}
    return span("xfer", name, start, end - start, algorithm="tree", transport="tcp", **facts)


class Analyze(TraceCase):
    def write_rank(self, rank, calls, name="", groups=(("g", 3),), base=0):
        events = [
            {"ph": "M", "name": "xfer_group", "args": {"group": group, "size": size}}
            for group, size in groups
        ]
        heading = {"xfer": {"version": 1}, "distributedInfo": {"rank": rank, "world_size": 3}}
        content = {**heading, "baseTimeNanoseconds": base, "traceEvents": events + calls}
        self.write(f"job/rank{rank}{name}.json", content)

    def write_job(self, skew=0):
        """Rank 1 is last in two calls of three."""
        for rank, starts in enumerate([(0, 1000, 2040), (100, 1300, 2000), (60, 1000, 2000)]):
            shift = skew if rank == 2 else 0
            times = zip(starts, (110, 1310, 2060), strict=True)
            calls = [
                call("all_reduce", n, a + shift, b + shift) for n, (a, b) in enumerate(times, 1)
            ]
            self.write_rank(rank, calls)

    def test_the_last_rank_is_named_with_its_cost(self):
        for skew in (0, 50_000):
            self.write_job(skew)
            report = self.report("analyze", "job")
            self.assertEqual(report["straggler"], 1)
            self.assertEqual(
                report["ranks"][0],
                {"rank": 1, "calls": 3, "times_last": 2, "share_last": 2 / 3}
                | {"cost_us": 100 + 40 + 300 + 300, "delay_us": 40 + 300, "waited_us": 40}
                | {"file": "rank1.json"},
            )
            self.assertRegex(self.result.stdout, "Rank 1 .* last in 2 of 3 calls")
            self.assertEqual("share no clock" in self.result.stdout, skew > 0)

    def test_bandwidth_counts_from_the_last_arrival(self):
        self.write_job()
        (row,) = self.report("analyze", "job")["bandwidth"]
        self.assertEqual((row["calls"], row["median_us"], row["algbw"]), (3, 10, 0.1))
        self.assertAlmostEqual(row["busbw"], 0.1 * 4 / 3)
        self.assertEqual((row["format"], row["algorithm"]), ("fp32", "tree on tcp"))

    def test_nobody_waits_for_a_late_receiver_of_a_broadcast(self):
        for rank, (start, end) in enumerate([(0, 5), (0, 6), (900, 901)]):
            self.write_rank(rank, [call("broadcast", 1, start, end)])
        self.assertEqual(self.report("analyze", "job")["ranks"][0]["cost_us"], 11)

    def test_only_the_latest_run_in_a_folder_counts(self):
        self.write_job()
        for rank in (0, 2):
            calls = [call("barrier", 1, 10 * rank, 30, group="h", size=0)]
            self.write_rank(rank, calls, ".1", groups=[("h", 3)], base=10**9)
        self.write("job/settings.json", {"chunk_size": 4})
        self.assertEqual(self.report("analyze", "job")["straggler"], 2)
        for warning in ("left out 3 of 5 traces", "no trace of rank 1", "settings.json: it is no"):
            self.assertIn(warning, self.result.stderr)

    def test_nccl_traces_are_aligned_on_their_ends(self):
        facts = {"Collective__name": "allreduce", "In__msg__nelems": 250, "dtype": "Float"}
        for rank, (start, length) in enumerate([(0, 500), (7000, 500), (-900, 20)]):
            kernel = span("kernel", "ncclDevKernel_Generic", start, length, STREAM, **facts)
            content = {"distributedInfo": {"rank": rank}, "traceEvents": [kernel]}
            self.write(f"job/host_{9 - rank}.pt.trace.json", content)
        report = self.report("analyze", "job")
        self.assertEqual((report["straggler"], report["ranks"][0]["cost_us"]), (2, 960))
        self.assertEqual(report["bandwidth"][0]["algbw"], 0.05)

    def test_what_cannot_be_told_is_said(self):
        for rank in range(2):
            heading = {"distributedInfo": {"rank": rank, "pg_count": 3}}
            events = [span("user_annotation", "gloo:all_reduce", 0, 5 + rank)]
            self.write(f"groups/rank{rank}.json", heading | {"traceEvents": events})
        self.assertIn("several groups", self.report("analyze", "groups")["warnings"][0])

        self.write_rank(0, [span("xfer", "recv", 0, 90, group="g", wait_us=80)])
        self.assertIsNone(self.report("analyze", "job")["straggler"])
        self.assertIn("nothing tells who is late", self.result.stdout)
        self.assertIn("Sends and receives waited 80.00 us", self.result.stdout)

    def test_traces_without_collectives_are_refused(self):
        self.write("job/rank0.json", [span("cpu_op", "aten::mm", 0, 1)])
        self.assert_refused("no collective", "analyze", "job")
        self.assert_refused("No such file", "analyze", "nowhere")

    def test_compare_takes_the_lowest_rank_of_a_folder(self):
        self.write_job()
        report = self.report("compare", "job", "job/rank1.json")
        self.assertEqual(report["overall"]["base"]["communication_us"], 110 + 310 + 20)
        self.assertEqual(report["communication"][0]["comparison"]["total_us"], 80)
