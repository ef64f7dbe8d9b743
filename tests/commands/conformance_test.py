"""The plain collectives against MPI's. A transport that cannot start is a failure."""

import unittest

from running import BUILD, mpirun, output_of


class Conformance(unittest.TestCase):
    def conform(self, hosts, **variables):
        """`hosts` has a letter for each rank's host."""
        with self.subTest(hosts=hosts, **variables):
            # Open MPI's vector ops saturate 8- and 16-bit sums, where its scalar ones wrap.
            launch = [*mpirun(len(hosts)), "--mca", "op", "^avx", BUILD / "bin/conformance"]
            report = output_of(*launch, hosts, "--gtest_color=no", **variables)
            self.assertEqual(report.count("[  PASSED  ] 5 tests."), len(hosts), report)

    def test_on_shared_memory(self):
        for ranks in [1, 2, 3, 5]:
            self.conform("a" * ranks, XFER_TRANSPORT="shm")

    def test_on_tcp(self):
        self.conform("aa", XFER_TRANSPORT="tcp", XFER_TCP_CONNECTIONS="2")
        self.conform("aaaaa", XFER_TRANSPORT="tcp")

    def test_on_fabric(self):
        for provider in ["tcp;ofi_rxm", "shm"]:
            self.conform("aaa", XFER_TRANSPORT="fabric", XFER_FABRIC_PROVIDER=provider)

    def test_by_each_algorithm(self):
        for algorithm in ["two_shot", "tree", "chain", "halving"]:
            self.conform("aab", XFER_ALGORITHM=algorithm, XFER_REDUCTION_ORDER="any")
        self.conform("abacb", XFER_ALGORITHM="hierarchical", XFER_REDUCTION_ORDER="any")
        self.conform("aabb", XFER_ALGORITHM="hierarchical", XFER_REDUCTION_ORDER="rank")
