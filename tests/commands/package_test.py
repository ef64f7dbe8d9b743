"""The installed package, moved elsewhere and used by the examples."""

import os
import tempfile
import unittest
from pathlib import Path

from running import BUILD, SOURCE, mpirun, output_of


class Package(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        output_of("cmake", "--install", BUILD, "--prefix", cls.folder / "installed")
        cls.prefix = (cls.folder / "installed").rename(cls.folder / "moved")

    def test_the_programs_find_their_library(self):
        self.assertIn("transports", output_of(self.prefix / "bin/xfer", "info"))
        self.assertIn("--schema", output_of(self.prefix / "bin/xfer-bench", "--help"))

    def test_the_examples_build_with_cmake_and_run(self):
        build = self.folder / "examples"
        options = [f"-DCMAKE_PREFIX_PATH={self.prefix}", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON"]
        output_of("cmake", "-S", SOURCE / "examples", "-B", build, "-G", "Ninja", *options)
        output_of("cmake", "--build", build)
        self.assertEqual(output_of(*mpirun(3), build / "quant_all_reduce"), "y[5] = 15\n")
        self.assertEqual(output_of(*mpirun(3), build / "device_stream"), "largest: 3\n")

        # The run's id keeps it apart from other jobs on this host.
        lines = output_of(build / "recovery", TORCHELASTIC_RUN_ID=str(os.getpid())).splitlines()
        self.assertEqual(lines.count("lost rank 1"), 1)
        sizes = {3: 2, 4: 2, 5: 2, 6: 3, 7: 3, 8: 3}
        steps = [f"step {step}: {size} ranks, sum {step * size}" for step, size in sizes.items()]
        self.assertEqual(lines[-6:], steps)

    def test_the_c_example_builds_with_pkg_config_as_strict_c99(self):
        (pc_file,) = self.prefix.rglob("xfer.pc")
        flags = output_of("pkgconf", "--cflags", "--libs", pc_file).split()
        program = self.folder / "from_pkg_config"
        strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
        output_of("mpicc", *strict, SOURCE / "examples/quant_all_reduce.c", "-o", program, *flags)
        found = output_of(*mpirun(2), program, LD_LIBRARY_PATH=str(pc_file.parents[1]))
        self.assertEqual(found, "y[5] = 7.5\n")
