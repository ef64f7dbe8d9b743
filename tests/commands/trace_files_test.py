"""Traces and tables as people really save them, and files that must be refused."""

import gzip
import json
import os
import re
import unittest

from running import run
from traces import XFER, TraceCase, ascend_events, csv_text, gpu_step, named, span

CLEAN = json.dumps({"schemaVersion": 1, "traceEvents": gpu_step()}, indent=1)
BARE = json.dumps(gpu_step())


def resaved(rows, point="."):
    """A spreadsheet drops the tabs, and with them the digits of a time of day."""

    def cell(text):
        text = f"{float(text):.5E}" if text.endswith("\t") else text
        return text.replace(".", point) if re.fullmatch(r"[-+\d.E]+", text) else text

    return [[cell(text) for text in row] for row in rows]


class TraceFiles(TraceCase):
    def figures(self, path, *flags):
        report = self.report("compare", path, path, *flags)
        del report["inputs"]
        return report

    def test_a_saved_trace_reads_as_the_clean_one(self):
        clean = self.figures(self.write("clean.json", CLEAN))
        data = CLEAN.encode()
        for name, content in {
            "gzip": gzip.compress(data),
            "gzip in two members": gzip.compress(data[:99]) + gzip.compress(data[99:]),
            "byte order mark": "\ufeff" + CLEAN,
            "CRLF": CLEAN.replace("\n", "\r\n"),
            "UTF-16": CLEAN.encode("utf-16"),
            "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
            "no closing brace": CLEAN[:-1],
            "bare": BARE,
            "no closing bracket": BARE[:-1],
            "zeros at the end": BARE + "\0" * 999,
            "infinity": CLEAN.replace('"args": {}', '"args": {"rate": inf}'),
        }.items():
            with self.subTest(name):
                self.assertEqual(self.figures(self.write("saved é.json", content)), clean)

    def test_a_name_with_unescaped_quotes_loses_no_event(self):
        events = [span("cpu_op", "aten::mm", 10, 5), span("user_annotation", "NAME", 20, 5)]
        for name in ('load "x"', 'd["a"]', 'cfg {"a": 1}', '<lambda> "k": v'):
            for indent in (None, 2):
                text = json.dumps({"traceEvents": events}, indent=indent).replace("NAME", name)
                if indent is None:  # As Kineto orders them.
                    text = text.replace('", "ts": 20', '", "pid": 1, "ts": 20')
                rows = self.figures(self.write("quoted.json", text))["operators"]
                self.assertEqual(set(named(rows)), {"aten::mm", name})

    def test_begin_and_end_events_count_as_whole_ones(self):
        events = []
        for event in gpu_step():
            if event.get("cat") == "kernel":
                end = {key: event[key] for key in ("pid", "tid")} | {
                    "ts": event["ts"] + event["dur"]
                }
                events += [event | {"ph": "B", "dur": None}, end | {"ph": "E"}]
            else:
                events.append(event)
        clean = self.figures(self.write("clean.json", CLEAN))
        self.assertEqual(self.figures(self.write("pairs.json", events)), clean)

    def test_a_saved_table_reads_as_the_clean_one(self):
        for flags in ([], ["--use_kernel_type"]):
            clean = self.figures(self.ascend(), *flags)
            for name, save in {
                "Excel": lambda rows: "\ufeff" + csv_text(resaved(rows)),
                "German": lambda rows: csv_text(resaved(rows, ","), ";"),
                "German with commas": lambda rows: csv_text(resaved(rows, ",")),
                "German with times as text": lambda rows: re.sub(
                    r"\.(?=\d+[;\r])", ",", csv_text(rows, ";").replace(";20.5", ";20.500")
                ),
                "German with a length as text": lambda rows: re.sub(
                    r"\.(?=\d+[;\r])", ",", csv_text(rows, ";").replace(";20.5", ";20.500\t")
                ),
                "separator named": lambda rows: "sep=;\n" + csv_text(rows, ";"),
                "Unicode text": lambda rows: csv_text(resaved(rows), "\t").encode("utf-16"),
                "Mac": lambda rows: csv_text(rows, ending="\r"),
                "empty cells": lambda rows: csv_text([[*row, "", ""] for row in [*rows, []]]),
                "no last line end": lambda rows: csv_text(rows).rstrip(),
                "columns moved": lambda rows: csv_text([row[::-1] for row in rows]),
            }.items():
                with self.subTest(name):
                    self.assertEqual(self.figures(self.ascend(save=save), *flags), clean)

    def test_a_table_without_exact_times_is_not_split_into_steps_unnoticed(self):
        folder = self.ascend(save=lambda rows: csv_text(resaved(rows)))
        report = self.figures(folder, "--base_step", 50)
        self.assertEqual(named(report["memory"])["aten::mm"]["base"]["bytes"], 2048)
        self.assertIn("operator_memory.csv has no exact times", self.result.stderr)

    def test_a_bad_table_is_named_with_its_line(self):
        folder = self.ascend(save=lambda rows: csv_text(rows).replace("1040.5", "fast"))
        self.assert_refused("kernel_details.csv: line 2 has 'fast'", "compare", folder, folder)

    def test_lines_are_counted_within_quotes_and_with_any_ending(self):
        rows = [["Name", "Duration(us)"], [], ["two;\nlines", "1"], ["a", "fast"]]
        folder = self.ascend()
        table = folder / "ASCEND_PROFILER_OUTPUT/kernel_details.csv"
        for ending in ("\n", "\r\n", "\r"):
            text = csv_text(rows, ";", ending)
            self.write(table, text)
            self.assert_refused("line 5 has 'fast'", "compare", folder, folder)
            self.write(table, text.replace("a;fast", 'a"b;1'))
            self.assert_refused("line 5 has a stray quote", "compare", folder, folder)
        self.write(table, 'Name,Duration(us)\n"' + "a\n" * (1 << 20))
        self.assert_refused("line 2 is over the limit of 1 MiB", "compare", folder, folder)

    def test_a_table_cut_short_loses_only_its_last_row(self):
        folder = self.ascend()
        table = folder / "ASCEND_PROFILER_OUTPUT/kernel_details.csv"
        for rest in (b"b", b'b,"2'):
            self.write(table, b"Name,Duration(us)\r\ncaf\xe9,1\r\n" + rest)
            report = self.figures(folder)
            self.assertEqual(list(named(report["kernels"])), ["caf\ufffd"])
            self.assertIn("kernel_details.csv is cut short", report["warnings"][0])

    def test_utf16_characters_may_straddle_the_pieces_of_a_file(self):
        name = "\U0001f680a" * 100_000
        text = json.dumps([span("kernel", name, 0, 1)], ensure_ascii=False)
        report = self.figures(self.write("wide.json", text.encode("utf-16")))
        self.assertTrue(report["kernels"][0]["name"] == name)

    def test_a_name_cannot_end_the_script_of_the_page(self):
        self.figures(self.write("a.json", [span("kernel", "</script><!--", 0, 1)]))
        (page,) = self.folder.glob("out/*.html")
        self.assertIn(r"\u003c/script>\u003c!--", page.read_text())
        self.assertNotIn("</script><!--", page.read_text())

    def test_a_file_cut_short_is_read_as_far_as_it_goes(self):
        text = json.dumps({"traceEvents": [span("kernel", f"k{n}", n, 1) for n in range(3000)]})
        for content in (text[: len(text) // 2], gzip.compress(text.encode())[:-5000]):
            report = self.figures(self.write("cut.json", content))
            self.assertIn(len(report["kernels"]), range(1000, 2900))
            self.assertRegex(self.result.stderr, "warning: .*cut.json: it is cut short")

    def test_a_cut_between_events_is_noticed_where_it_shows(self):
        for text, warning in [
            (BARE[:-1] + ",\n", "may be cut short"),
            (json.dumps(ascend_events()[:9])[:-1], "is cut short"),
            ('{"traceEvents":[{"ph":"M","name":"xfer_group"}],"finished":false}', "was killed"),
        ]:
            self.assertIn(warning, self.figures(self.write("cut.json", text))["warnings"][0])

    def test_thousands_are_not_taken_for_decimals(self):
        folder = self.ascend()
        table = folder / "ASCEND_PROFILER_OUTPUT/op_statistic.csv"
        heading = ["OP Type", "Count", "Total Time(us)", "Min Time(us)"]
        for separator, cells in [
            (",", ["1,203", "1,959", ""]),
            (",", ["1.203", "1.959", "0,5"]),
            (";", ["1.203", "1.959,0", ""]),
            (";", ["1203.0", "1959,000", "1,500"]),
        ]:
            self.write(table, csv_text([heading, ["Add", *cells], ["Total", *cells]], separator))
            (row,) = self.figures(folder, "--use_kernel_type")["kernels"]
            self.assertEqual((row["base"]["calls"], row["base"]["total_us"]), (1203, 1959))
        self.assertEqual(row["base"]["min_us"], 1.5)
        self.write(table, "")
        self.assertIn("op_statistic.csv is empty", self.figures(folder)["warnings"][0])

    def test_what_is_no_trace_is_refused(self):
        good = self.write("good.json", CLEAN)
        damaged = bytearray(gzip.compress(CLEAN.encode()))
        damaged[-6] ^= 1
        for content, cause in [
            ("", "empty"),
            ("Name,Type\n", "no trace"),
            (b"\x7fELF\x02\x01", "no trace"),
            ('{"a": 1}', "no list of traceEvents"),
            ("[1, 2]", "no trace"),
            ('[{"a": 1}]', "no trace"),
            ("[]", "no trace"),
            (CLEAN.replace('"ph":', '"ph"', 1), "line 4, .* not valid JSON"),
            ('[{"name":' + '"a' * 2_000_000, "not valid JSON"),
            (CLEAN + CLEAN, "more text follows"),
            (bytes(damaged), "gzip data is damaged"),
            ('{"xfer": {"version": 2}}', "later xfer"),
            ('[{"args":' + "[" * 100_000, "limit of 64 levels"),
            (gzip.compress(b'{"a":' * 100_000), "limit of 64 levels"),
            (gzip.compress(b'[{"a":"' + b"a" * (70 << 20), 1), "limit of 64 MiB"),
            (gzip.compress(b"[") + gzip.compress(b" " * (1 << 20)) * 9000, "200 times its size"),
        ]:
            with self.subTest(cause):
                bad = self.write("bad.json", content)
                self.assert_refused(f"bad.json: .*{cause}", "compare", good, bad)
        self.assert_refused("nowhere: No such file", "compare", "nowhere", good)
        (self.folder / "empty").mkdir()
        self.assert_refused("empty: it has no trace", "compare", "empty", good)
        self.assert_refused("has 2 traces; name one", "compare", ".", good)
        self.assertEqual(list(self.folder.glob("performance*")), [])

    def test_force_skips_the_checks_on_permissions_and_size(self):
        path = self.write("a.json", CLEAN)
        path.chmod(0o666)
        self.assert_refused("any user may write.*--force", "compare", path, path)
        self.figures(path, "--force")
        path.chmod(0o644)
        os.truncate(path, 9 << 30)
        self.assert_refused("limit of 8 GiB.*--force", "compare", path, path)

    @unittest.skipIf(os.geteuid() != 0, "giving a file away needs root")
    def test_another_users_file_needs_force(self):
        path = self.write("a.json", CLEAN)
        os.chown(path, 12345, 12345)
        self.folder.chmod(0o777)
        # It keeps the right to reach a build under root's home.
        user = ["setpriv", "--reuid=12346", "--inh-caps=+dac_read_search"]
        user += ["--ambient-caps=+dac_read_search", XFER, "compare", path, path]
        self.assertIn("belongs to another user", run(*user, cwd=self.folder).stderr)
        self.assertEqual(run(*user, "--force", cwd=self.folder).returncode, 0)

    def test_progress_is_shown_on_a_large_file(self):
        path = self.write("large.json", BARE[:-1] + " " * (70 << 20))
        self.figures(path)
        self.assertIn("read 100% of 140", self.result.stderr)
