"""The reports and flags of xfer compare."""

import re
import zipfile

from traces import HOST, STREAM, TraceCase, flow, gpu_step, named, span


def totals(rows, side="base"):
    return {row["name"]: row[side]["total_us"] for row in rows}


def pairs(rows):
    return [(row["base"]["name"], row["comparison"]["name"]) for row in rows]


class Compare(TraceCase):
    def compare(self, base, other, *flags):
        paths = [
            self.write(name, {"traceEvents": events}) if isinstance(events, list) else events
            for name, events in (("base.json", base), ("other.json", other))
        ]
        return self.report("compare", *paths, *flags)

    def test_overall_follows_the_definitions(self):
        report = self.compare(gpu_step(), gpu_step(gemm=70))
        self.assertEqual(list(report)[:2], ["overall", "kernels"])
        self.assertEqual(
            report["overall"]["base"],
            {
                **{"total_us": 605, "compute_us": 170, "communication_us": 160},
                **{"exposed_communication_us": 110, "free_us": 325, "attention_us": 100},
                **{"matmul_us": 40, "convolution_us": 0, "other_compute_us": 30},
                "peak_memory_bytes": 4608,
            },
        )
        self.assertEqual(report["overall"]["difference"]["compute_us"], 30)
        self.assertEqual(report["overall"]["ratio"]["matmul_us"], 1.75)

    def test_each_report_has_its_sums(self):
        report = self.compare(gpu_step(), gpu_step(gemm=70))
        self.assertEqual(
            totals(report["operators"]),
            {"aten::linear": 50, "aten::mm": 40, "aten::add_": 10}
            | {"aten::relu": 20, "MmBackward0": 100},
        )
        self.assertEqual(totals(report["modules"]), {"Net_0": 170, "Linear_0": 150})
        self.assertEqual(named(report["modules"])["Net_0"]["base"]["backward_us"], 100)
        self.assertEqual(totals(report["communication"]), {"all_reduce": 150, "broadcast": 10})
        self.assertEqual(len(report["kernels"]), 6)
        self.assertEqual(
            named(report["api"])["aten::linear"]["base"],
            {"calls": 1, "total_us": 30, "self_us": 10, "mean_us": 30},
        )
        self.assertEqual(
            [(row["name"], row["base"]) for row in report["memory"]],
            [("aten::mm", {"allocations": 1, "bytes": 512, "mean_lifetime_us": 50})],
        )
        self.assertEqual(
            report["operator_details"][0]["comparison"],
            {"name": "aten::linear", "shapes": "[[8,4],[]]", "kernels": "gemm; add"}
            | {"launches": 2, "total_us": 80},
        )

    def test_the_largest_regression_comes_first(self):
        report = self.compare(gpu_step(), gpu_step(gemm=70))
        self.assertEqual(report["operators"][0]["name"], "aten::mm")
        self.assertEqual(report["kernels"][0]["difference_us"], 30)
        self.assertRegex(self.result.stdout, r"Operators .*\n  aten::mm .* \+30.00 us +1.75\n")
        self.assertNotIn("aten::linear", self.result.stdout)

    def test_a_trace_does_not_differ_from_itself(self):
        for trace in (gpu_step(), self.ascend()):
            report = self.compare(trace, trace)
            self.assertEqual(set(report["overall"]["difference"].values()), {0})
            for key in ("kernels", "operators", "api", "memory", "operator_details"):
                self.assertTrue(report[key])
                self.assertEqual(
                    [r["base"] for r in report[key]], [r["comparison"] for r in report[key]]
                )

    def test_flags_choose_the_reports(self):
        operators = ["operators", "modules", "operator_details", "module_details"]
        for flags, keys in {
            "--enable_profiling_compare": ["overall"],
            "--enable_kernel_compare --enable_api_compare": ["kernels", "api"],
            "--enable_memory_compare --enable_communication_compare": ["communication", "memory"],
            "--enable_operator_compare": operators,
            "--enable_operator_compare --disable_details": operators[:2],
            "--enable_operator_compare --disable_module": operators[::2],
        }.items():
            report = self.compare(gpu_step(), gpu_step(), *flags.split())
            self.assertEqual(list(report), [*keys, "inputs", "warnings", "version"])

    def test_calls_are_aligned_around_one_that_is_new(self):
        report = self.compare(gpu_step(), [*gpu_step(), span("cpu_op", "aten::cat", 1050, 2)])
        self.assertEqual(
            pairs(report["operator_details"]),
            [("aten::linear",) * 2, (None, "aten::cat"), ("aten::relu",) * 2, ("MmBackward0",) * 2],
        )

    def test_a_pair_with_many_kernels_gives_way_to_its_children(self):
        for most, first in (2, ["aten::linear", "aten::relu"]), (1, ["aten::mm", "aten::add_"]):
            report = self.compare(gpu_step(), gpu_step(), "--max_kernel_num", most)
            self.assertEqual([name for name, _ in pairs(report["operator_details"])][:2], first)

    def test_names_can_be_made_equal_and_shapes_can_tell_calls_apart(self):
        renamed = [e | {"name": e["name"].replace("relu", "it's")} for e in gpu_step()]
        for text in ("""{'aten::relu': "aten::it's",}""", """{"aten::relu":"aten::it's"}"""):
            report = self.compare(gpu_step(), renamed, "--op_name_map", text)
            self.assertEqual(named(report["operators"])["aten::it's"]["ratio"], 1)
            self.assertIn(("aten::relu", "aten::it's"), pairs(report["operator_details"]))
        report = self.compare(gpu_step(), gpu_step(shape=9), "--use_input_shape")
        self.assertIn(("aten::linear", None), pairs(report["operator_details"]))
        self.assertIn("[[9,4],[]]", [row["shapes"] for row in report["operators"]])
        for text in ("", "[1]", "{'a': ['b']}", "{'a': 'b'"):
            self.assert_refused("op_name_map", "compare", "a", "b", "--op_name_map", text)

    def test_another_category_of_flows_can_be_named(self):
        events = [span("cpu_op", "op", 0, 5), span("kernel", "k", 9, 3, STREAM)]
        events += flow("mine", 1, 2, HOST, 9, STREAM)
        self.assertEqual(totals(self.compare(events, events)["operators"]), {"op": 0})
        report = self.compare(events, events, "--gpu_flow_cat", "mine")
        self.assertEqual(totals(report["operators"]), {"op": 3})

    def test_a_step_keeps_the_kernels_that_it_launched(self):
        late = [span("cpu_op", "late", 1990, 5), span("kernel", "late", 2010, 7, STREAM)]
        steps = (
            gpu_step(1) + late + flow("ac2g", 5, 1991, HOST, 2010, STREAM) + gpu_step(2, gemm=60)
        )
        report = self.compare(steps, steps, "--base_step", 1, "--comparison_step", 2)
        kernels = named(report["kernels"])
        self.assertEqual(kernels["void gemm<8>(float*)"]["ratio"], 1.5)
        self.assertEqual(kernels["late"]["difference_us"], -7)
        self.assertEqual(named(report["communication"])["all_reduce"]["comparison"]["calls"], 1)
        self.assert_refused("no step 3, only 1, 2", "compare", *["base.json"] * 2, "--base_step", 3)

    def test_kernels_can_be_summed_by_type(self):
        report = self.compare(gpu_step(), self.ascend(), "--use_kernel_type")
        self.assertEqual(totals(report["kernels"])["add"], 30)
        self.assertEqual(totals(report["kernels"], "comparison")["MatMulV2"], 2081.25)

    def test_both_sides_take_their_types_from_the_same_table(self):
        report = self.compare(self.ascend(), self.ascend(), "--use_kernel_type", "--base_step", 50)
        self.assertEqual([row["difference_us"] for row in report["kernels"]], [0, 0])

    def test_xfers_calls_are_a_cards_communication(self):
        events = [span("kernel", "k", 0, 10), span("user_annotation", "xfer:all_reduce", 5, 20)]
        overall = self.compare(events, events)["overall"]["base"]
        self.assertEqual(list(overall.values())[:5], [25, 10, 20, 15, 0])

    def test_an_ascend_profile_is_found_by_any_of_its_paths(self):
        folder = self.ascend()
        output = folder / "ASCEND_PROFILER_OUTPUT"
        for path, flags in (
            (folder, []),
            (output, []),
            (output / "trace_view.json", ["--base_step", 50]),
        ):
            report = self.compare(path, gpu_step(), *flags)
            overall = report["overall"]["base"]
            self.assertEqual(list(overall.values())[:5], [1250, 1040.5, 300, 159.5, 50])
            self.assertEqual(overall["peak_memory_bytes"], 2.25 * 2**20)
            self.assertEqual(totals(report["operators"])["aten::mm"], 1040.5)
            self.assertEqual(totals(report["operators"])["c10d::allreduce_"], 300)
            self.assertEqual(named(report["communication"])["all_reduce"]["ratio"], 0.5)
            self.assertEqual(totals(report["api"])["AscendCL@aclnnMm"], 3)
            self.assertEqual(
                named(report["memory"])["aten::mm"]["base"],
                {"allocations": 2, "bytes": 2048, "mean_lifetime_us": 20.5},
            )

    def test_without_a_device_the_times_are_the_hosts(self):
        events = [span("cpu_op", "aten::conv2d", 0, 50), span("cpu_op", "aten::mm", 10, 20)]
        events += [span("cpu_op", "aten::mm", 12, 5), span("cpu_op", "aten::mm", 90, 10)]
        events += [span("user_annotation", "gloo:all_reduce", 40, 30, (1, 3))]
        report = self.compare(events, events)
        self.assertEqual(
            list(report["overall"]["base"].values()), [100, 60, 30, 20, 20, 0, 10, 50, 0]
        )
        self.assertEqual(totals(report["operators"])["aten::mm"], 30)

    def test_the_gate_fails_above_its_percentage(self):
        paths = [self.write(f"{n}.json", [span("kernel", "k", 0, n)]) for n in (100, 110)]
        self.report("compare", *paths, "--fail_above", "10%")
        self.report("compare", *paths[::-1], "--fail_above", 0)
        self.assert_refused("rose by 10.00%", "compare", *paths, "--fail_above", 9.9, status=3)
        self.assert_refused("--fail_above", "compare", *paths, "--fail_above", "nan", status=2)
        cut = self.write("cut.json", paths[0].read_text()[:-2] + ',{"ph')
        self.assert_refused("not whole", "compare", paths[0], cut, "--fail_above", 5)

    def test_reports_overwrite_neither_each_other_nor_a_trace(self):
        path = self.write("a.json", gpu_step())
        for _ in range(3):
            self.assertEqual(self.xfer("compare", path, path).returncode, 0)
        for suffix in ("xlsx", "html", "json"):
            self.assertEqual(len(list(self.folder.glob(f"performance_comp*.{suffix}"))), 3)
        self.assert_refused("overwrite a trace", "compare", path, path, "--json", "a.json")
        self.assert_refused("cannot make the folder", "compare", path, path, "-o", path)
        self.assert_refused("No space", "compare", path, path, "--json", "/dev/full")

    def test_names_stay_text_in_the_terminal_and_the_workbook(self):
        names = ["=1+1", "\x1b[2J", "a_x0041_b_xyz", "\uffff"]
        report = self.compare(gpu_step(), [span("kernel", n, 0, 999) for n in names])
        self.assertLessEqual(set(names), set(named(report["kernels"])))
        self.assertNotIn("\x1b", self.result.stdout)
        with zipfile.ZipFile(next(self.folder.glob("out/*.xlsx"))) as book:
            sheet = book.read("xl/worksheets/sheet2.xml").decode()
        self.assertNotRegex(sheet, "<f[ >]|\uffff")
        self.assertLessEqual(
            {"=1+1", "a_x005F_x0041_b_xyz"}, set(re.findall("<t>(.*?)</t>", sheet))
        )
