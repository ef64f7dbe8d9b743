"""xfer merge."""

import gzip
import json

from jobs import JobCase, on_ascend, only, usual_work
from traces import STREAM, span


class Merge(JobCase):
    def merged(self, *flags, name="merged.json.gz"):
        self.result = self.xfer("merge", "job", *flags)
        self.assertEqual(self.result.returncode, 0, self.result.stderr)
        data = (self.folder / name).read_bytes()
        events = json.loads(gzip.decompress(data) if name.endswith(".gz") else data)["traceEvents"]
        names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        return [each | {"process": names[each["pid"]]} for each in events if each["ph"] != "M"]

    def test_every_event_is_kept_and_the_clocks_are_aligned(self):
        self.write_job(only(1, usual_work(loader=1050)))
        events = self.merged()
        self.assertEqual(len(events), 4 * 6 * 7)
        calls = [each for each in events if each["name"] == "gloo:all_reduce"]
        self.assertEqual(len({each["ts"] + each["dur"] for each in calls}), 6)
        self.assertEqual({each["process"] for each in calls}, {f"rank {r}: 1" for r in range(4)})
        self.assertEqual(len({each["tid"] for each in calls}), 4)
        self.assertEqual(events[1]["args"], {"Input Dims": [[8, 64]]})

    def test_no_two_ranks_share_a_flow(self):
        self.write_job(lambda *_: None, style=on_ascend)
        ends = {}
        for each in self.merged():
            if "id" in each:
                ends.setdefault(each["id"], []).append((each["ph"], each["process"][:6]))
        self.assertEqual(len(ends), 4 * 6 * 4)
        for (first, rank), (second, other) in ends.values():
            self.assertEqual((first, second, rank), ("s", "f", other))

    def test_steps_and_ranks_can_be_chosen(self):
        self.write_job(lambda *_: None)
        events = self.merged("--steps", "4-5", "--ranks", "0,2-3", "-o", "a.json", name="a.json")
        steps = [(e["process"][5], e["name"][-1]) for e in events if "Step" in e["name"]]
        self.assertEqual(steps, [(rank, step) for rank in "023" for step in "45"])
        self.assert_refused("no trace of rank 4", "merge", "job", "--ranks", "3-4")
        self.assert_refused("--ranks", "merge", "job", "--ranks", "a", status=2)

    def test_a_step_keeps_its_operators_though_the_host_ran_ahead(self):
        events = []
        for n in range(1, 4):
            events.append(span("user_annotation", f"ProfilerStep#{n}", 10 * n, 10))
            events.append(span("cpu_op", f"op{n}", 10 * n + 1, 5, External__id=n))
            events.append(span("kernel", f"k{n}", 1000 * n, 1000, STREAM, External__id=n))
        self.write_rank("job", 0, events, 1)
        names = {each["name"] for each in self.merged("--steps", 3)}
        self.assertLessEqual({"ProfilerStep#3", "op3", "k3"}, names)
        self.assertNotIn("op2", names)

    def test_background_calls_get_tracks_on_which_they_do_not_overlap(self):
        calls = [span("user_annotation", "xfer:all_reduce_async", t, 15) for t in (0, 10, 20)]
        self.write_rank("job", 0, [span("cpu_op", "aten::mm", 5, 20), *calls], 1)
        work, first, second, third = (each["tid"] for each in self.merged())
        self.assertEqual((len({work, first, second}), third), (3, first))

    def test_what_the_profiler_did_not_escape_comes_out_as_valid_json(self):
        text = json.dumps(
            [span("cpu_op", "NAME", "1736408883700000.001", 1, path="PATH", rate=1e999)], indent=1
        )
        self.write("job/rank0.json", text.replace("NAME", 'say "hi"').replace("PATH", r"C:\dir"))
        (event,) = self.merged()
        self.assertEqual(
            (event["name"], event["args"]), ('say "hi"', {"path": r"C:\dir", "rate": None})
        )

    def test_the_result_replaces_no_trace_and_is_taken_for_none(self):
        self.write_job(only(1, usual_work(loader=1050)))
        self.assert_refused("overwrite a trace", "merge", "job", "-o", "job/rank0.json")
        for name in ("job/merged.json.gz", "job/merged.json.gz", "job/all.json"):
            self.merged("-o", name, name=name)
        self.assertEqual(self.causes(), [("data_loader", "1", "", 1000)])
        self.assertRegex(self.result.stderr, r"^[^\n]*all.json: it is merged[^\n]*\n$")

    def test_a_failure_leaves_no_file(self):
        self.write_job(lambda *_: None)
        (self.folder / "taken").mkdir()
        self.assert_refused("cannot write taken", "merge", "job", "-o", "taken")
        self.assertEqual(sorted(path.name for path in self.folder.iterdir()), ["job", "taken"])
