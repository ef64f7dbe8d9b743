"""What can be known of the CUDA module without a card."""

import ctypes
import os
import re
import tempfile
import unittest
from pathlib import Path

from running import BUILD, SOURCE, mpirun, output_of, run

XFER = BUILD / "bin/xfer"
KERNELS = BUILD / "src/device/modules/kernels.fatbin"
STUB = Path(os.environ["CUDA_INCLUDE_DIR"]).parent / "lib64/stubs/libcuda.so"
ON_STAND_IN = {"XFER_DEVICE_TYPE": "cuda", "LD_LIBRARY_PATH": str(BUILD / "tests/stand_in")}


def has_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def dump(*options):
    tools = output_of(
        "bash", "-c", 'source "$0"; cuda_disassembler', SOURCE / "scripts/setup/prepare.sh"
    )
    return output_of("cuobjdump", *options, KERNELS, PATH=f"{tools.strip()}:{os.environ['PATH']}")


class Kernels(unittest.TestCase):
    def test_each_moves_16_bytes_at_a_time_and_none_spills_or_fuses_its_sums(self):
        declared = re.findall(
            r"^  X\((\w+),", (SOURCE / "src/device/kernels/parameters.h").read_text(), re.MULTILINE
        )
        _, *parts = re.split(r"Function : (\w+)", dump("--dump-sass"))
        self.assertEqual(set(parts[::2]), set(declared))
        for name, code in zip(parts[::2], parts[1::2], strict=True):
            # A run of 4-bit elements is 8 bytes long.
            width = 64 if name in ("reduce_int4", "reduce_e2m1") else 128
            # These write or read only flags, or one maximum for each 512 elements.
            writes_little = name.startswith("measure") or name == "merge_maxima"
            reads_little = name in ("finish_call", "merge_maxima")
            self.assertTrue("STG.E.128" in code or writes_little, name)
            self.assertTrue(f"LDG.E.{width}" in code or reads_little, name)
            self.assertIsNone(re.search(r"\b(LDL|STL)\b", code), name)
        # With an explicit rounding, the assembler may not fuse them either.
        ptx = dump("--dump-ptx").partition(".entry reduce_int8")[2].partition(".entry")[0]
        self.assertIn("mul.rn.f32", ptx)
        self.assertIsNone(re.search(r"fma\.|\.ftz|(mul|add)\.f32", ptx))


class Loading(unittest.TestCase):
    @unittest.skipIf(has_driver(), "this machine has the driver")
    def test_a_missing_driver_is_named(self):
        result = run(XFER, "info", XFER_DEVICE_TYPE="cuda")
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("libcuda.so.1, of NVIDIA's driver, was not found", result.stderr)

    @unittest.skipUnless(STUB.exists(), "the toolkit has no stub of the driver")
    def test_it_finds_all_its_functions_in_the_toolkits_stub_and_then_no_card(self):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "libcuda.so.1").symlink_to(STUB)
            result = run(XFER, "info", XFER_DEVICE_TYPE="cuda", LD_LIBRARY_PATH=folder)
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("NVIDIA's driver has found no card", result.stderr)


class OnOtherMachines(unittest.TestCase):
    """The stand-in for the driver, under its switches. scripts/test-all runs whole suites so."""

    def passes(self, program, count, *tests, **variables):
        option = f"--gtest_filter={':'.join(tests)}"
        report = output_of(BUILD / "bin" / program, option, **ON_STAND_IN, **variables)
        self.assertIn(f"[  PASSED  ] {count} tests", report)

    def test_a_card_that_is_too_old_is_named(self):
        result = run(XFER, "info", **ON_STAND_IN, STAND_IN_OLD_CARD="1")
        self.assertIn("older than sm_80", result.stderr)

    def test_a_driver_that_is_older_than_the_build_runs_the_kernels(self):
        tests = ("SameBits.WhenContinuing*", "SameBits.WhenOnlyTheRounding*")
        self.passes("unit_tests", 2, *tests, STAND_IN_OLD_DRIVER="1")

    def test_ranks_lend_and_pin_memory_without_virtual_memory(self):
        tests = ["CudaMemory.*", "DeviceMemory.IsAligned*", "DeviceMemory.ThatIsFreed*"]
        tests += ["Registration.*", "SendRecv.MovesAnySize*", "SendRecv.BatchesInAnyOrder*"]
        self.passes("api_tests", 8, *tests, STAND_IN_NO_VIRTUAL_MEMORY="1")


class OnAMockNetwork(unittest.TestCase):
    """libfabric's TCP provider, made to offer FI_HMEM for the stand-in's device memory."""

    def bytes_moved_in_place(self, operation, provider="mock_fabric", **variables):
        variables |= {"XFER_TRANSPORT": "fabric", "XFER_FABRIC_PROVIDER": "tcp;ofi_rxm"}
        variables |= {"XFER_DEVICE_TYPE": "cuda", "XFER_INTERFACE": "lo"}
        variables["LD_LIBRARY_PATH"] = f"{BUILD}/tests/stand_in:{BUILD}/tests/{provider}"
        sweep = ["-b", "1000", "-e", "9M", "-f", "9", "-n", "2", "-w", "1", "--rounds", "1"]
        result = run(*mpirun(3), BUILD / "bin/xfer-bench", operation, *sweep, **variables)
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return sum(map(int, re.findall(r"moved (\d+) bytes of a card", result.stderr)))

    def test_data_goes_straight_from_card_to_card(self):
        for operation in ("sendrecv", "all_gather", "all_to_all"):
            self.assertGreater(self.bytes_moved_in_place(operation), 6_000_000)

    def test_it_goes_through_the_host_where_it_must(self):
        self.assertEqual(self.bytes_moved_in_place("all_gather", provider="none"), 0)
        self.assertEqual(self.bytes_moved_in_place("all_gather", XFER_DEVICE_IPC="false"), 0)
        for refusal in ("domain", "memory"):
            self.assertEqual(self.bytes_moved_in_place("all_gather", MOCK_REFUSES=refusal), 0)
