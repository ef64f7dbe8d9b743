"""spin checks the model of the agreement, and finds the split that each weaker rule allows."""

import shutil
import tempfile
import unittest

from running import SOURCE, run


def verify(*rules):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(SOURCE / "tests/model/agreement.pml", folder)
        defines = [f"-D{rule}" for rule in rules]
        return run("spin", *defines, "-run", "-DSAFETY", "-O1", "agreement.pml", cwd=folder).stdout


class Model(unittest.TestCase):
    def test_no_two_sides_go_on(self):
        report = verify()
        self.assertIn("errors: 0", report)
        self.assertNotRegex(report, "too small|not completed|out of memory")

    def test_each_weaker_rule_lets_two_sides_go_on(self):
        for rule in ["RESET_IS_DEATH", "PLEDGE_IS_IGNORED", "EXCLUSION_IS_PROOF"]:
            with self.subTest(rule):
                self.assertRegex(verify(rule), r"assertion violated .*gone_on")
