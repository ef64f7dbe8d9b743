"""The xfer command."""

import unittest

from running import BUILD, SOURCE, output_of, run

XFER = BUILD / "bin/xfer"


class Info(unittest.TestCase):
    def test_shows_devices_transports_simd_and_settings(self):
        report = output_of(XFER, "info", XFER_STAGING_SIZE="4096K", XFER_SIMD="portable")
        self.assertRegex(report, r"devices +16 emulated")
        self.assertRegex(report, r"transports +shm")
        self.assertRegex(report, r"SIMD +portable")
        self.assertIn("XFER_STAGING_SIZE = 4 MiB  [from the environment]", report)
        self.assertIn("XFER_SEGMENT_SIZE = 1 GiB\n", report)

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
