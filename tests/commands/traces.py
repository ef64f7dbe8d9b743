"""Makes traces whose figures can be worked out by hand, and compares them."""

import json
import tempfile
import unittest
from pathlib import Path

from running import BUILD, run

XFER = BUILD / "bin/xfer"
HOST, BACKWARD, STREAM, OTHER_STREAM = (1, 1), (1, 2), (0, 7), (0, "stream 8")


def span(category, name, start, length, where=HOST, **arguments):
    event = {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length}
    arguments = {key.replace("__", " "): value for key, value in arguments.items()}
    return {**event, "pid": where[0], "tid": where[1], "args": arguments}


def flow(category, number, start, source, end, target):
    """The end comes first, as it may in a real file."""
    common = {"cat": category, "id": number, "name": category}
    return [
        {**common, "ph": "f", "bp": "e", "pid": target[0], "tid": target[1], "ts": end},
        {**common, "ph": "s", "pid": source[0], "tid": source[1], "ts": start},
    ]


def memory(time, size, address, total, device=1):
    arguments = {"Bytes": size, "Addr": address, "Total Allocated": total, "Device Type": device}
    return {"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": time, "args": arguments}


def gpu_step(number=1, gemm=40, shape=8):
    """A step of 1000 us. Each kernel is tied to its operator in a different way."""
    t, n = 1000 * number, 10 * number
    return [
        span("user_annotation", f"ProfilerStep#{number}", t, 1000),
        span("python_function", "nn.Module: Net_0", t + 5, 95),
        span("python_function", "nn.Module: Linear_0", t + 8, 40),
        span("cpu_op", "aten::linear", t + 10, 30, Input__Dims=[[shape, 4], []]),
        span("cpu_op", "aten::mm", t + 12, 10),
        memory(t + 13, 512, n, 4608),
        *flow("ac2g", n, t + 14, HOST, t + 100, STREAM),
        span("kernel", "void gemm<8>(float*)", t + 100, gemm, STREAM),
        span("cpu_op", "aten::add_", t + 25, 10),
        span("cuda_runtime", "cudaLaunchKernel", t + 26, 4, correlation=n + 1),
        span("kernel", "void add<1>(int)", t + 200, 10, STREAM, correlation=n + 1),
        span("cpu_op", "aten::relu", t + 60, 10, External__id=n + 2),
        span("Kernel", "void add<2>(int)", t + 220, 20, STREAM, External__id=n + 2),
        memory(t + 63, -512, n, 4096),
        memory(t + 64, 1 << 30, n + 1, 1 << 30, device=0),
        *flow("fwdbwd", n, t + 12, HOST, t + 300, BACKWARD),
        span("cpu_op", "MmBackward0", t + 300, 20, BACKWARD),
        *flow("ac2g", n + 3, t + 305, BACKWARD, t + 400, STREAM),
        span("kernel", "flash_bwd", t + 400, 100, STREAM),
        span("gpu_user_annotation", "backward", t + 390, 500, STREAM),
        span("kernel", "ncclDevKernel_AllReduce_Sum_f32", t + 450, 150, OTHER_STREAM),
        span("kernel", "ncclKernel_Broadcast_RING", t + 600, 10, OTHER_STREAM),
        span("gpu_memcpy", "Memcpy DtoH", t + 700, 5, STREAM),
    ]


ASCEND_TABLES = {
    "kernel_details.csv": [
        ["Step Id", "Name", "Type", "Start Time(us)", "Duration(us)", "Input Shapes"],
        ["50", "aclnnMm_1", "MatMulV2", "1736408883700100.001\t", "1040.5", '"8,4;4,4"'],
        ["50", "hcom_allReduce__5_0_1", "N/A", "1736408883701000.001\t", "300", "N/A"],
    ],
    "op_statistic.csv": [
        ["OP Type", "Count", "Total Time(us)", "Min Time(us)", "Max Time(us)"],
        ["MatMulV2", "2", "2081.25", "1040.5", "1040.75"],
    ],
    "operator_memory.csv": [
        ["Name", "Size(KB)", "Allocation Time(us)", "Duration(us)"],
        ["aten::mm", "1.5", "1736408883700011.000\t", "20.5"],
        ["aten::mm", "0.5", "1736408883700012.000\t", ""],
        ["", "-4", "", ""],
    ],
    "memory_record.csv": [
        ["Component", "Timestamp(us)", "Total Allocated(MB)", "Total Reserved(MB)"],
        ["APP", "1736408883700011.000\t", "", "8.5"],
        ["PTA", "1736408883700012.000\t", "2.25", "4"],
    ],
}


def ascend_events():
    def at(time):
        return f"{1736408883700000 + time}.001"

    hardware, hccl, overlap = (20, 2), (21, 0), (22, 0)
    events = [
        span("cpu_op", "ProfilerStep#50", at(0), 2000),
        span("cpu_op", "aten::mm", at(10), 10, Input__Dims="8,4;\r\n4,4"),
        span("cpu_op", "c10d::allreduce_", at(30), 10),
        span("", "AscendCL@aclnnMm", at(12), 3, (23, 1)),
        span("", "aclnnMm_1", at(100), 1040.5, hardware, Task__Type="AI_CORE"),
        span("", "Notify Wait", at(1000), 200, (20, 4), Task__Type="Notify Wait"),
        span("", "hcom_allReduce__5_0_1", at(1000), 300, hccl, count=100, data_type="FP32"),
        span("", "Notify_Wait", at(1000), 200, (21, 1)),
        span("", "Computing", at(100), 1040.5, overlap),
        span("", "Communication", at(1000), 300, overlap),
        span("", "Communication(Not Overlapped)", "1736408883701140.501", 159.5, overlap),
        span("", "Free", at(1300), 50, overlap),
        # As doubles, these two ids would be one.
        *flow("async_npu", 1736408883700100001, at(10), HOST, at(100), hardware),
        *flow("async_npu", 1736408883700100002, at(30), HOST, at(1000), hccl),
    ]
    names = {20: "Ascend Hardware", 21: "HCCL", 22: "Overlap Analysis", 23: "CANN"}
    return events + [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
        for pid, name in names.items()
    ]


def csv_text(rows, separator=",", ending="\r\n"):
    def quoted(cell):
        return '"' + cell.replace('"', '""') + '"' if {separator, '"'} & set(cell) else cell

    return "".join(separator.join(map(quoted, row)) + ending for row in rows)


def named(rows):
    return {row["name"]: row for row in rows}


class TraceCase(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, (str, bytes)):
            content = json.dumps(content, indent=1)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        path.chmod(0o644)
        return path

    def ascend(self, name="run_ascend_pt", save=csv_text):
        self.write(f"{name}/profiler_info_0.json", {})
        self.write(f"{name}/ASCEND_PROFILER_OUTPUT/trace_view.json", ascend_events())
        for table, rows in ASCEND_TABLES.items():
            self.write(f"{name}/ASCEND_PROFILER_OUTPUT/{table}", save(rows))
        return self.folder / name

    def xfer(self, *arguments):
        return run(XFER, *arguments, cwd=self.folder)

    def report(self, *arguments):
        self.result = self.xfer(*arguments, "-o", "out", "--json", "out/report.json")
        self.assertEqual(self.result.returncode, 0, self.result.stderr)
        return json.loads((self.folder / "out/report.json").read_text())

    def assert_refused(self, pattern, *arguments, status=1):
        result = self.xfer(*arguments)
        self.assertEqual(result.returncode, status, result.stderr)
        self.assertRegex(result.stderr, pattern)
