"""A short chaos run, with each kind of fault once."""

import sys
import unittest

from running import SOURCE, output_of


class Chaos(unittest.TestCase):
    def survive(self, transport):
        options = ["--faults", 9, "--seed", 1, "--heartbeat", 1.5]
        report = output_of(sys.executable, "-B", SOURCE / "scripts/chaos.py", transport, *options)
        self.assertIn("9 faults", report)

    def test_on_shared_memory(self):
        self.survive("shm")

    def test_on_tcp(self):
        self.survive("tcp")

    def test_on_the_fabric(self):
        self.survive("fabric")
