"""The xfer command."""

import tempfile
import unittest

from running import BUILD, SOURCE, output_of, run

XFER = BUILD / "bin/xfer"


class Info(unittest.TestCase):
    def test_shows_devices_transports_simd_and_settings(self):
        report = output_of(XFER, "info", XFER_STAGING_SIZE="4096K", XFER_SIMD="portable")
        self.assertRegex(report, r"devices +16 emulated")
        self.assertRegex(report, r"transports +shm, tcp, fabric")
        self.assertRegex(report, r"SIMD +portable")
        self.assertIn("XFER_STAGING_SIZE = 4 MiB  [from the environment]", report)
        self.assertIn("XFER_ALLOC_SEGMENT_SIZE = 1 GiB\n", report)

    def test_shows_the_fabrics_provider_and_hides_the_token(self):
        report = output_of(XFER, "info", XFER_FABRIC_PROVIDER="shm", XFER_TOKEN="open sesame")
        self.assertIn("fabric (provider shm on shm)", report)
        self.assertIn("XFER_TOKEN = (hidden)", report)
        self.assertNotIn("sesame", report)

    def test_warns_of_unknown_variables_but_not_of_cmakes(self):
        result = run(XFER, "info", XFER_TIMEOUTS="1", XFER_ROOT="/opt", XFER_DIR="/opt")
        self.assertEqual(result.returncode, 0)
        (warning,) = result.stderr.splitlines()
        self.assertIn("XFER_TIMEOUTS is not a setting", warning)

    def test_a_malformed_variable_is_an_error(self):
        result = run(XFER, "info", XFER_TIMEOUT="soon")
        self.assertEqual(result.returncode, 1)
        self.assertIn("XFER_TIMEOUT: 'soon'", result.stderr)

    def test_the_manual_has_the_settings_table(self):
        table = output_of(XFER, "info", "--markdown")
        self.assertIn(table, (SOURCE / "docs/settings.md").read_text())

    def test_an_unknown_command_lists_the_known_ones(self):
        result = run(XFER, "inof")
        self.assertEqual(result.returncode, 2)
        self.assertRegex(result.stderr, r"(?s)inof.*info")


class Check(unittest.TestCase):
    def check(self, text):
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
            file.write(text)
            file.flush()
            return run(XFER, "check", file.name)

    def test_every_file_in_configs_is_right(self):
        for path in (SOURCE / "configs").iterdir():
            self.assertRegex(output_of(XFER, "check", path), r"\nranks +\d+\n")

    def test_shows_the_layout(self):
        report = output_of(XFER, "check", SOURCE / "configs/rank_table.json")
        self.assertEqual(
            [" ".join(line.split()) for line in report.splitlines() if line],
            [
                *["format HCCL rank table 1.2", "ranks 3", "hosts 2", "rendezvous 10.77.0.1:29650"],
                *["host node_0 at 10.77.0.1", "rank 0 on device 4", "rank 1 on device 5"],
                *["host 10.77.0.2", "rank 2 on device 0"],
            ],
        )

    def test_hides_the_token(self):
        self.assertIn("token = (hidden)", self.check("settings: {token: sesame}").stdout)

    def test_names_the_place_of_a_mistake_in_a_case(self):
        result = self.check("cases:\n  - operation: barrier\n  - {operation: reduce, op: summ}\n")
        self.assertEqual((result.returncode, result.stdout), (1, ""))
        self.assertRegex(result.stderr, r"\.yaml: line 3: .*'summ'")
