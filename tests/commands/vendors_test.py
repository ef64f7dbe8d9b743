"""What counts as communication and as a device's work, in the traces of several vendors."""

from traces import STREAM, TraceCase, ascend_events, named, span


class Vendors(TraceCase):
    def figures(self, events):
        path = self.write("trace.json", events)
        self.last = self.report("compare", path, path)
        overall = self.last["overall"]["base"]
        return overall["total_us"], overall["compute_us"], overall["communication_us"]

    def calls(self):
        return {row["name"]: row["base"]["calls"] for row in self.last["communication"]}

    def kernels(self, *names):
        return [span("kernel", name, 100 * n, 100, STREAM) for n, name in enumerate(names)]

    def test_the_collective_kernels_of_frameworks_are_communication(self):
        events = self.kernels(
            "gemm",
            "void multimem_all_reduce_kernel<bf16, 16>(bf16*)",
            "void vllm::cross_device_reduce_2stage<bf16, 4>(int)",
        )
        self.assertEqual(self.figures(events), (300, 100, 200))
        self.assertEqual(self.calls(), {"all_reduce": 2})
        for name, collective in {
            "void sglang::cross_device_reduce_1stage<half, 8>(int)": "all_reduce",
            "void (anonymous namespace)::multimem_all_gather_kernel<16>(char*)": "all_gather",
            "fbgemm_gpu::one_shot_all_reduce(int)": "all_reduce",
            "oneShotAllReduceKernel": "all_reduce",
            "c10d::symmetric_memory::barrier_kernel(int)": "barrier",
            "void deep_ep::intranode::dispatch<8, 768>(int)": "dispatch",
        }.items():
            self.assertEqual(self.figures(self.kernels(name)), (100, 0, 100), name)
            self.assertEqual(self.calls(), {collective: 1})

    def test_kernels_that_only_sound_like_collectives_are_compute(self):
        events = self.kernels(
            "triton_poi_fused_add_all_reduce_0",
            "void at::native::reduce_kernel<512, AllReduceOp>(int)",
            "all_gather_gemm_kernel",
            "small_reduce_kernel",
            "smallGatherKernel",
            "void at::native::vectorized_gather_kernel<16>(int)",
            "void flash::flash_fwd_splitkv_combine_kernel<4>(int)",
        )
        self.assertEqual(self.figures(events), (700, 700, 0))

    def test_a_kernel_is_communication_by_the_operator_that_launches_it(self):
        def launched(category, name):
            kernels = [span("kernel", "k", t, 50, STREAM, External__id=1) for t in (100, 150)]
            return [span(category, name, 0, 5, External__id=1), *kernels]

        for category, name in [
            ("cpu_op", "_C_custom_ar::all_reduce"),
            ("cpu_op", "sgl_kernel::all_reduce"),
            ("cpu_op", "symm_mem::two_shot_all_reduce_"),
            ("user_annotation", "nccl:all_reduce"),
            ("user_annotation", "xfer:all_reduce"),
        ]:
            self.assertEqual(self.figures(launched(category, name)), (100, 0, 100), name)
            self.assertEqual(self.calls(), {"all_reduce": 1})
        for category, name in [
            ("cpu_op", "symm_mem::fused_all_gather_matmul"),
            ("cpu_op", "AllReduceBackward"),
            ("cpu_op", "fsdp::all_gather_copy_in"),
            ("user_annotation", "FSDP::all_gather"),
        ]:
            self.assertEqual(self.figures(launched(category, name)), (100, 100, 0), name)

    def test_a_copy_that_a_collective_asks_of_another_operator_is_compute(self):
        events = [span("cpu_op", "c10d::allgather_", 0, 9), span("cpu_op", "aten::copy_", 1, 5)]
        events[1]["args"]["External id"] = 1
        events.append(span("kernel", "elementwise", 20, 50, STREAM, External__id=1))
        self.assertEqual(self.figures(events), (50, 50, 0))

    def other_device(self, runtime, category):
        return [
            span("cpu_op", "aten::mm", 0, 10),
            span(runtime, "launch", 2, 5, correlation=1),
            span(category, "job", 20, 1000, (0, 3), correlation=1),
        ]

    def test_mtia_is_a_device(self):
        self.assertEqual(
            self.figures(self.other_device("mtia_runtime", "mtia_ccp_events"))[0], 1000
        )
        self.assertEqual(named(self.last["operators"])["aten::mm"]["base"]["total_us"], 1000)
        self.assertEqual(self.last["warnings"], [])

    def test_a_category_that_is_not_known_draws_a_warning(self):
        events = self.other_device("new_runtime", "new_tasks")
        self.assertEqual(self.figures(events)[0], 1000)
        self.assertRegex(
            self.result.stderr, "'new_tasks' is not known; .* taken for a device's work"
        )
        self.assertEqual(self.figures([*events, *self.kernels("gemm")])[0], 100)
        self.assertRegex(self.result.stderr, "'new_tasks' is not known; .* left out")

    def test_mindspores_collectives_have_xfers_names(self):
        for name, collective in {
            "Default/AllReduce-op534_0": "all_reduce",
            "Gradients/Default/net_a_b_c_d/ReduceScatter-op7_1": "reduce_scatter",
            "Default/network-Cell/AllGather-op0": "all_gather",
        }.items():
            events = [e | {"name": name} if "hcom" in e["name"] else e for e in ascend_events()]
            self.figures(events)
            self.assertEqual(self.calls(), {collective: 1})

    def test_ascends_tasks_show_the_bytes_that_travelled(self):
        def task(name, size, peer, thread=1):
            ends = {"src__rank": 0, "dst__rank": peer, "size(Byte)": size}
            return span("", name, "1736408883701010", 5, (21, thread), **ends)

        other_group = span("", "hcom_broadcast__6_0_1", "1736408883701005", 90, (21, 5))
        tasks = [task("Memcpy", 300, 1), task("Reduce_Inline", 40, 2), task("Memcpy", 5000, 0)]
        path = self.write(
            "t.json", [*ascend_events(), *tasks, other_group, task("Memcpy", 7, 1, 6)]
        )
        rows = self.report("analyze", path)["bandwidth"]
        self.assertEqual(
            [(row["name"], row["sent_bytes"], row["remote_bytes"]) for row in rows],
            [("all_reduce", 340, None), ("broadcast", 7, None)],
        )
