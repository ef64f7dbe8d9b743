"""The plain collectives against MPI's."""

import unittest

from running import BUILD, mpirun, output_of


class Conformance(unittest.TestCase):
    def test_on_shared_memory(self):
        for ranks in [1, 2, 3, 5]:
            with self.subTest(ranks=ranks):
                # Open MPI's vector ops saturate 8- and 16-bit sums, where its scalar ones wrap.
                launch = [*mpirun(ranks), "--mca", "op", "^avx"]
                report = output_of(*launch, BUILD / "bin/conformance", "--gtest_color=no")
                self.assertEqual(report.count("[  PASSED  ] 4 tests."), ranks, report)
