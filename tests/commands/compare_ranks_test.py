"""xfer compare, on the folders of two runs."""

from jobs import JobCase, on_gpu, only, usual_work
from traces import named


class CompareRanks(JobCase):
    def setUp(self):
        super().setUp()
        self.write_job(lambda *_: None, "base")

    def first_finding(self, *folders):
        self.last = self.report("compare", *(folders or ("base", "job")))
        return self.result.stdout.split("\n\n")[1].splitlines()[0]

    def test_the_rank_and_its_cause_lead_and_waiting_is_not_transfer(self):
        self.write_job(only(2, usual_work(loader=1050)), steps=9)
        self.assertEqual(
            self.first_finding(), "Rank 2 changed most: 1.00 ms a step more on the data loader."
        )
        self.assertEqual((self.last["rank"], self.last["cause"]), (2, "data_loader"))
        self.assertEqual([row["difference_us"] for row in self.last["changes"]], [1000])
        self.assertEqual(
            [
                (row["rank"], row["comparison"]["waiting_us"], row["comparison"]["transfer_us"])
                for row in self.last["ranks"]
            ],
            [(2, 0, 100), (0, 1000, 100), (1, 1000, 100), (3, 1000, 100)],
        )
        self.assertEqual([each["path"][-10:] for each in self.last["inputs"]], ["rank2.json"] * 2)
        self.assertIn("DataLoader", self.last["operators"][0]["name"])
        self.assertIn("1.00 ms a step less on the data loader", self.first_finding("job", "base"))

    def test_slower_transfers_are_blamed_on_no_rank(self):
        self.write_job(lambda *_: None, transfer=700)
        self.assertEqual(
            self.first_finding(), "All ranks changed: 600.00 us a step more on transfers."
        )

    def test_an_operator_that_slows_on_every_rank(self):
        self.write_job(lambda *_: None, "base", style=on_gpu)
        self.write_job(lambda *_: [*usual_work(), ("cpu_op", "aten::cat", 300, 8)], style=on_gpu)
        self.assertRegex(self.first_finding(), "All ranks .* 300.00 us .* the operator aten::cat")

    def test_a_run_does_not_differ_from_itself(self):
        self.assertEqual(self.first_finding("base", "base"), "No rank has changed by much.")
        self.assertEqual(
            (self.last["rank"], self.last["cause"], self.last["changes"]), (0, None, [])
        )

    def test_steps_can_be_chosen(self):
        work = usual_work(outside=450)
        self.write_job(lambda rank, step: work if (rank, step) == (1, 2) else None)
        flags = ("--base_step", 4, "--comparison_step", 5)
        self.assertIn("Rank 1 changed most: 400.00 us", self.first_finding("job", "job", *flags))
        self.assertEqual(named(self.last["communication"])["all_reduce"]["base"]["calls"], 1)

    def test_ranks_without_a_counterpart_draw_a_warning(self):
        self.write_job(only(1, usual_work(outside=450)), ranks=6)
        self.assertIn("Rank 1 changed most", self.first_finding())
        self.assertEqual(self.last["warnings"], ["2 ranks of the comparison have no counterpart"])
        self.assert_refused("missing or not whole", "compare", "base", "job", "--fail_above", 900)

    def test_the_gate_compares_steps_however_many_were_profiled(self):
        self.write_job(lambda *_: None, steps=20)
        self.report("compare", "base", "job", "--fail_above", 1)
        self.write_job(only(3, usual_work(loader=650)), steps=2)
        gate = ("compare", "base", "job", "--fail_above", 50)
        self.assert_refused("mean step rose by 60.00%", *gate, status=3)

    def test_the_gate_needs_every_ranks_whole_trace(self):
        self.write_job(lambda *_: None)
        self.report("compare", "base", "job", "--fail_above", 0)
        self.write("job/rank2.json", (self.folder / "job/rank2.json").read_text()[:3000])
        self.assert_refused("not whole", "compare", "base", "job", "--fail_above", 900)

    def test_a_change_that_waiting_absorbs_does_not_lead(self):
        self.write_job(only(1, usual_work(loader=1050)), "base")
        slow = {1: usual_work(loader=1350), 2: usual_work(outside=950)}
        self.write_job(lambda rank, _: slow.get(rank))
        self.assertIn("Rank 1 changed most: 300.00 us", self.first_finding())
