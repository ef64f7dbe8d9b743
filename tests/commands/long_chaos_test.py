"""Long chaos runs, with other seeds than the short ones. scripts/test-all runs them."""

import os
import sys
import unittest

from running import SOURCE, output_of


def run_chaos(target, faults, heartbeat, *more):
    # Other tests run beside these, so only a wait for the job's timeout counts as long.
    options = ["--faults", faults, "--seed", 2, "--heartbeat", heartbeat, "--wait-limit", 25]
    script = SOURCE / "scripts/chaos/run.py"
    return output_of(sys.executable, "-B", script, target, *options, *more, limit=1500)


class Collectives(unittest.TestCase):
    def test_a_job_survives_on_every_transport(self):
        for transport in ("shm", "tcp", "fabric"):
            with self.subTest(transport):
                self.assertIn("50 faults", run_chaos(transport, 50, 1.5))


@unittest.skipUnless(os.geteuid() == 0, "network namespaces need root")
class Healing(unittest.TestCase):
    def test_no_reset_or_black_hole_fails_a_job(self):
        self.assertIn("500 faults", run_chaos("tcp", 500, 2, "--healing"))
        self.assertIn("60 faults", run_chaos("fabric", 60, 3, "--healing"))


class Store(unittest.TestCase):
    def test_the_store_survives(self):
        self.assertIn("50 faults", run_chaos("store", 50, 2))
