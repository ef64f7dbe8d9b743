"""The flags by which nccl-tests and hccl_test change how xfer-bench makes and times its calls."""

import datetime
import json
import tempfile
import unittest
from pathlib import Path

from running import BUILD, mpirun, output_of, run

BENCH = BUILD / "bin/xfer-bench"
ONE_CALL = "--schema h2h -b 1K -e 1K -n 1 -w 0 --rounds 1"


def rows(report):
    return [line for line in report.splitlines() if not line.startswith("#")]


class NcclFlags(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.json = self.folder / "report.json"

    def bench(self, arguments, ranks=2, preload="watched_calls", **variables):
        operation, *flags = arguments.split()
        preloaded = ["-x", f"LD_PRELOAD={BUILD / f'lib/lib{preload}.so'}"]
        words = [operation, *ONE_CALL.split(), "-J", self.json, *flags]
        return run(*mpirun(ranks), *preloaded, BENCH, *words, **variables)

    def report(self, arguments, **keywords):
        result = self.bench(arguments, **keywords)
        self.assertEqual(result.returncode, 0, result.stderr)
        return json.loads(self.json.read_text())

    def milliseconds(self, flags, *delays):
        """The time of an all-reduce after which each rank sleeps for its delay."""
        variables = {f"WATCH_DELAY_{rank}": str(delay) for rank, delay in enumerate(delays)}
        report = self.report(f"all_reduce -c 0 {flags}", ranks=len(delays), **variables)
        return report["series"][0]["rows"][0]["out_of_place"]["time_us"] / 1000

    def calls(self, flags):
        self.report(f"all_reduce {flags}", WATCH_FILE=str(self.folder / "calls"))
        lines = (self.folder / "calls.0").read_text().splitlines()
        (self.folder / "calls.0").unlink()
        return lines

    def test_average_chooses_among_the_ranks_times(self):
        for flag, lowest, highest in [
            ("-a 2", 80, 480),
            ("-a 0", 480, 800),
            ("--average 1", 800, 1840),
            ("-a 3", 1840, 2400),
            ("", 1840, 2400),
        ]:
            time = self.milliseconds(flag, 480, 80, 1840)
            self.assertTrue(lowest <= time < highest, (flag, time))

    def test_blocking_adds_a_barrier_that_is_timed_or_not(self):
        # Rank 0 does not sleep, and so spends time only where it waits for rank 1.
        for flags, lowest, highest in [
            ("-z 0 -n 2", 396, 760),
            ("-z 2 -n 2", 396, 760),
            ("--blocking 1 -n 2", 760, 1200),
            ("-z 3 -n 2", 0, 360),
        ]:
            time = self.milliseconds(f"-a 0 {flags}", 0, 800)
            self.assertTrue(lowest <= time < highest, (flags, time))

    def test_aggregated_calls_are_posted_together_unless_they_must_block(self):
        def kinds(flags):
            return "".join(line[0] for line in self.calls(f"-c 0 -n 2 {flags}"))

        # Out of place and in place: one untimed step and two iterations. Then a call counts bytes.
        self.assertEqual(kinds(""), "c" * (2 * 3 + 1))
        self.assertEqual(kinds("-m 3"), "pppwww" * 2 * 3 + "c")
        self.assertEqual(kinds("-m 3 --vs user"), "pppwww" * 4 * 3 + "c")
        self.assertEqual(kinds("--agg_iters 3 -z 2"), "c" * (2 * 7 + 1))

    def test_the_time_of_aggregated_calls_is_that_of_one(self):
        for flags in ["-m 4", "-m 4 -z 2"]:
            time = self.milliseconds(flags, 50)
            self.assertTrue(50 <= time < 150, (flags, time))

    def test_other_operations_run_aggregated_and_unaligned_beside_mpi(self):
        for operation in [
            "sendrecv",
            "barrier",
            "all_to_allv -d half",
            "reduce_scatter --compress int8",
            "quant_all_reduce --format int4,mxfp8",
        ]:
            result = self.bench(f"{operation} -m 3 -u 3 --schema all -e 1M -f 1024 --vs mpi")
            self.assertIn(": 0 OK", result.stdout, result.stderr)

    def test_unalign_shifts_both_buffers_by_elements(self):
        self.assertEqual(set(self.calls("")), {"call 0 0"})
        self.assertEqual(set(self.calls("-u 3")), {"call 12 12"})
        self.assertEqual(set(self.calls("--unalign 1 -d half")), {"call 2 2"})

    def test_each_cycle_is_run_and_printed(self):
        for operation, each in [
            ("all_reduce", 1),
            ("put", 1),
            ("sendrecv --pairs", 1),
            ("store", 4),
        ]:
            report = self.bench(f"{operation} -N 3").stdout
            self.assertEqual((len(rows(report)), report.count(": 0 OK")), (3 * each, 3), report)
            self.assertEqual(json.loads(self.json.read_text())["cycle"], 3)

    def test_endless_cycles_stop_only_at_a_wrong_result(self):
        first = '"$0" barrier -n 1 --run_cycles 0 | grep -m 1 "^# cycle 50$"'
        self.assertEqual(output_of("bash", "-c", first, BENCH), "# cycle 50\n")
        result = self.bench("quant_all_reduce -N 0", preload="wrong_result")
        self.assertEqual((result.returncode, result.stdout.count("FAILED")), (1, 1))

    def test_timeout_ends_a_call_that_waits_too_long(self):
        result = self.bench("all_reduce -c 0 -w 2 -T 3", WATCH_DELAY_1="30000")
        self.assertEqual(result.returncode, 3)
        self.assertRegex(result.stderr, r"xfer-bench: rank 0: .* 3 s")
        alone = run(BENCH, "barrier", "--world_size", 2, "--rank", 0, "--timeout", 1, limit=30)
        self.assertEqual(alone.returncode, 2)
        self.assertRegex(alone.stderr, r" 1 s")

    def test_registered_buffers_are_xfers_own(self):
        for flags, buffers in [
            ("", "xfer"),
            ("-R 0", "user"),
            ("-R 1 --buffers user", "xfer"),
            ("--local_register 2", "xfer"),
            ("--zero_copy 0", "user"),
            ("--zero_copy 0 --symmetric_memory 1", "xfer"),
        ]:
            self.assertEqual(self.report(f"all_reduce {flags}", ranks=1)["buffers"], buffers)

    def test_timestamps_end_each_row(self):
        for operation in ["all_reduce", "get", "sendrecv --pairs"]:
            start = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
            (row,) = rows(self.bench(f"{operation} -S 1", TZ="UTC").stdout)
            stamp = datetime.datetime.fromisoformat(row[-19:] + "Z")
            self.assertTrue(start <= stamp <= datetime.datetime.now(datetime.UTC), row)

    def test_the_report_records_the_flags(self):
        keys = ["version", "average", "agg_iters", "blocking", "unalign", "cycle"]
        for flags, values in [
            ("", [1, "max", 1, 0, 0, 1]),
            ("-a 1 -m 2 -z 3 -u 5 -N 4", [1, "avg", 2, 3, 5, 4]),
        ]:
            report = self.report(f"all_reduce {flags}")
            self.assertEqual([report[key] for key in keys], values)

    def test_every_flag_is_accepted_at_its_default(self):
        for flags in [
            "-t 1 -g 1 -m 1 -N 1 -a 1 -I 0 -K 0 -p 0 -z 0 -y 0 -G 0 -C 0 -R 0 -D 0 -H 0 -V 16",
            "-S 0 -T 0 -M 0 -u 0 -U 0 -x 0 --parallel_init 1 --stream_null 1",
            "-z 0 -m 0 -s 0 -t 0 --onlydevicetime 0",
        ]:
            (row,) = rows(self.bench(f"all_reduce {flags}").stdout)
            self.assertEqual((len(row.split()), row.split()[8]), (13, "0"))

    def test_what_cannot_be_honoured_is_refused_with_the_reason(self):
        for arguments, reason in [
            ("all_reduce -G 10", "--cudagraph 10: .*captures no graph; leave it out, or give 0"),
            ("all_reduce -C 1", "--report_cputime 1: .*no launch time"),
            ("all_reduce -I 1", "--per_iter_timing 1: .*times rounds"),
            ("all_reduce -K 2", "--per_iter_skip 2: .*-I"),
            ("all_reduce -x 2", "--cta_policy 2: .*thread blocks"),
            ("all_reduce -D 1", "--device_implementation 1: .*from a kernel"),
            ("all_reduce -V 8", "--device_cta_count 8: .*give 16"),
            ("all_reduce -H 1", "--host_rma_implementation 1: .*put and get"),
            ("all_reduce -M 1", "--memory 1: .*device memory"),
            ("all_reduce -U 1", "--tuning 1: .*tuner"),
            ("all_reduce -s 1", "--nslb 1: .*load balancing"),
            ("all_reduce --onlydevicetime 1", "on the host"),
            ("all_reduce -a 4", "-a: .*0 to 3"),
            ("all_reduce -z 4", "-z: .*0 to 3"),
            ("all_reduce -R 3", "-R: .*0 to 2"),
            ("all_reduce -T soon", "-T: .*'soon'"),
            ("put -m 2", "-m is for .* not put"),
            ("dispatch -u 1", "-u is for .* not dispatch"),
            ("store -z 1", "-z 1: store times each batch"),
        ]:
            with self.subTest(arguments):
                result = run(BENCH, *arguments.split())
                self.assertEqual((result.returncode, result.stdout), (2, ""))
                self.assertRegex(result.stderr, reason)
