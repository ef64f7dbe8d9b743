"""The verdict of xfer analyze, on jobs whose causes and costs are known."""

import random

from jobs import (
    JobCase,
    on_ascend,
    on_cpu,
    on_gpu,
    only,
    usual_work,
)
from traces import OTHER_STREAM, STREAM, span

STYLES = (on_cpu, on_gpu, on_ascend)


class LateRanks(JobCase):
    def assert_found(self, work, cause, name, cost):
        for style in STYLES:
            with self.subTest(style.__name__):
                self.write_job(only(1, work), style=style)
                self.assertEqual(self.causes(), [(cause, "1", name, cost)])
                self.assertEqual(self.last["straggler"], 1)

    def test_a_slow_loader_is_named_after_the_share_that_was_lost(self):
        self.assert_found(usual_work(loader=1050), "data_loader", "", 1000)
        self.assertEqual(
            self.result.stdout.splitlines()[:2],
            [
                "38% of the run was lost to waiting: 750.00 us a step, in 6 steps of 2.00 ms.",
                "Rank 1 is late because of the data loader. That costs 1.00 ms a step, 50% of the"
                " run. It came last in 6 of 6 calls.",
            ],
        )
        self.assertEqual(self.last["waiting_share"], 0.375)

    def test_a_slow_operator(self):
        work = usual_work()
        work[2] = ("cpu_op", "aten::gelu", 900, 8)
        self.assert_found(work, "operator", "aten::gelu", 700)

    def test_an_operator_with_a_larger_input_is_no_uneven_batch(self):
        work = [*usual_work(), ("cpu_op", "aten::linear", 700, 4096)]
        self.assert_found(work, "operator", "aten::linear", 700)

    def test_time_outside_operators(self):
        self.assert_found(usual_work(outside=550), "outside_operators", "", 500)

    def test_time_outside_operators_is_named_by_its_function(self):
        for category in ("python_function", "user_annotation"):
            self.write_job(only(1, [*usual_work(), (category, "log", 500, None)]))
            self.assertEqual(self.causes(), [("outside_operators", "1", "log", 500)])

    def test_garbage_collection(self):
        for category, name in ("python_function", "Python GC"), ("GC", "GC"):
            self.write_job(only(1, [*usual_work(), (category, name, 500, None)]))
            self.assertEqual(self.causes(), [("garbage_collection", "1", "", 500)])

    def test_a_larger_batch_is_told_from_a_slower_device(self):
        self.assert_found(usual_work(loader=100, operator=400, batch=16), "uneven_work", "", 850)
        self.assertIn("uneven work, with 2.0 times the input", self.result.stdout)
        self.assert_found(usual_work(operator=400), "all_operators", "", 800)
        self.assertNotIn("record_shapes", self.result.stdout)

        self.write_job(lambda rank, _: usual_work(operator=400 if rank == 1 else 200, batch=None))
        self.assertEqual(self.causes(), [("all_operators", "1", "", 800)])
        self.assertIn("record_shapes=True", self.result.stdout)

    def test_a_slightly_larger_batch_does_not_hide_a_slow_operator(self):
        work = usual_work(operator=225, batch=9)
        work[2] = ("cpu_op", "aten::gelu", 2225, 9)
        self.write_job(only(1, work))
        ((cause, _, name, cost),) = self.causes()
        self.assertEqual((cause, name), ("operator", "aten::gelu"))
        self.assertAlmostEqual(cost, 2000, delta=30)

    def test_ranks_with_one_cause_are_named_together_and_other_causes_follow(self):
        slow = {2: usual_work(loader=800), 3: usual_work(loader=850), 5: usual_work(outside=450)}
        self.write_job(lambda rank, _: slow.get(rank), ranks=8)
        self.assertEqual(
            self.causes(), [("data_loader", "2,3", "", 800), ("outside_operators", "5", "", 400)]
        )
        self.assertEqual(self.last["straggler"], 3)

    def test_most_ranks_may_be_slow(self):
        self.write_job(lambda rank, _: usual_work(loader=550) if rank < 5 else None, ranks=8)
        self.assertEqual(self.causes(), [("data_loader", "0,1,2,3,4", "", 500)])

    def test_the_slower_of_two_ranks(self):
        self.write_job(only(0, usual_work(loader=550)), ranks=2)
        self.assertEqual(self.causes(), [("data_loader", "0", "", 500)])

    def test_a_pause_at_the_end_of_a_step_is_found(self):
        """The late rank's steps begin after those of the others, which wait in the next."""
        for rank in range(4):
            pause, events = 3000 * (rank == 2), []
            for step in range(6):
                start = 4000 * step
                events += on_cpu(usual_work(), start + pause, start + 4000)
                events.append(span("user_annotation", f"ProfilerStep#{step}", start + pause, 4000))
            self.write_rank("job", rank, events)
        self.assertEqual(self.causes(), [("outside_operators", "2", "", 3000)])

    def test_a_cause_that_moves_between_ranks_blames_none(self):
        for work, cause, cost in [
            (usual_work(outside=2050), "outside_operators", 2000),
            (usual_work(operator=400, batch=16), "uneven_work", 800),
        ]:
            self.write_job(
                lambda rank, step, work=work: work if rank == step % 4 else None, steps=8
            )
            self.assertEqual(self.causes(), [(cause, "", "", cost)])
            self.assertIsNone(self.last["straggler"])

    def test_a_single_stall_counts_only_if_it_is_long(self):
        for stall, causes in (600, []), (6000, [("outside_operators", "3", "", 1000)]):
            work = usual_work(outside=50 + stall)
            self.write_job(lambda rank, step, work=work: work if (rank, step) == (3, 2) else None)
            self.assertEqual(self.causes(), causes)
            row = self.last["steps"][2]
            self.assertEqual(
                [row[key] for key in ("step", "step_us", "busiest", "excess_us", "cause")],
                [5, 1000 + stall, 3, stall, "time outside operators"],
            )
        self.assertIn("It happens once, in step 5.", self.result.stdout)
        self.assertEqual(self.causes("--steps", "6-99"), [])
        self.assertEqual([row["step"] for row in self.last["steps"]], [6, 7, 8])
        self.assertEqual(self.last["bandwidth"][0]["calls"], 3)
        self.assert_refused("only the steps from 3 to 8", "analyze", "job", "--steps", 9)
        self.assert_refused("--steps", "analyze", "job", "--steps", "5-4", status=2)

    def test_noise_has_no_culprit(self):
        for seed in range(20):
            chance = random.Random(seed)
            noisy = lambda *_, c=chance: usual_work(c.randint(20, 200), c.randint(150, 300))  # noqa: E731
            self.write_job(noisy, steps=10, style=STYLES[seed % 3])
            self.assertEqual(self.causes(), [], seed)
            self.assertGreater(self.last["waiting_share"], 0.05)
            self.assertIsNone(self.last["straggler"])
            self.assertIn("No rank stands out.", self.result.stdout)

    def test_what_slows_every_rank_is_said(self):
        self.write_job(lambda *_: usual_work(loader=1050))
        self.assertEqual(self.causes(), [])
        self.assertIn(
            "at least 1.05 ms a step, 52% of the run, on the data loader", self.result.stdout
        )

    def test_waiting_behind_the_backward_pass_is_not_lost(self):
        """Rank 1 is 300 us late for each of four buckets, and the others lose that once."""
        for rank in range(4):
            late, events = 300 * (rank == 1), []
            for start in range(0, 4 * 2350, 2350):
                events.append(span("user_annotation", f"ProfilerStep#{start // 2350}", start, 2350))
                events.append(span("user_annotation", "## data_load ##", start, late))
                for ready in range(start + 500, start + 2500, 500):
                    events.append(span("kernel", "gemm", ready - 500 + late, 500, STREAM))
                    events.append(span("cpu_op", "aten::mm", ready - 500 + late, 1))
                    call = (
                        "kernel",
                        "ncclKernel_AllReduce",
                        ready + late,
                        350 - late,
                        OTHER_STREAM,
                    )
                    events.append(span(*call))
            self.write_rank("job", rank, events)
        self.assertEqual(self.causes(), [("data_loader", "1", "", 300)])
        times = {row["rank"]: row for row in self.last["breakdown"]}
        self.assertEqual((times[0]["waiting_us"], times[0]["transfer_us"]), (300, 50))
        self.assertEqual(self.last["ranks"][0]["delay_us"], 4 * 4 * 300)

    def test_steps_are_found_without_the_profilers_marks(self):
        def with_optimizer(work, start, end):
            last = span("user_annotation", "Optimizer.step#SGD.step", end - 10, 10)
            return [*on_cpu(work, start, end - 10), last]

        for style, steps in (with_optimizer, 6), (on_cpu, 5):
            self.write_job(only(1, usual_work(loader=550)), style=style, marks_steps=False)
            self.assertEqual(self.causes(), [("data_loader", "1", "", 500)])
            self.assertEqual(len(self.last["steps"]), steps)

    def test_one_trace_does_not_claim_that_nothing_was_lost(self):
        self.write_job(only(1, usual_work(loader=1050)))
        self.assertEqual(self.causes(folder="job/rank0.json"), [])
        self.assertIsNone(self.last["waiting_share"])
        self.assertIn("It is not known how much was lost", self.result.stdout)
