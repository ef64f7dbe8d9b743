"""What passes on Gloo in PyTorch's and torchft's own suites passes on xfer."""

import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from launching import ISOLATED
from running import run

HERE = Path(__file__).parent
TIMED_OUT = r"does not match .*barrier #\d+: timed out after .* did not arrive"
# These tests expect Gloo's name or its wording. Each must fail for that reason.
GLOOS_WORDS = {
    "test_barrier_timeout_full_group": TIMED_OUT,
    "test_barrier_timeout_group": TIMED_OUT,
    "test_ddp_logging_data_cpu": "'xfer' != 'gloo'",
    "test_gloo_timeout": "does not match .*rank 1 did not arrive within 0.01 s",
    "test_monitored_barrier_failure_order": TIMED_OUT,
    "test_monitored_barrier_gloo": TIMED_OUT,
    "test_monitored_barrier_gloo_rank_0_timeout": TIMED_OUT,
    "test_monitored_barrier_gloo_subgroup": TIMED_OUT,
    "test_monitored_barrier_wait_all_ranks": TIMED_OUT,
}


def outcomes(suite, backend, folder, **variables):
    """Maps each test's name to "", or to why it did not pass."""
    report = folder / f"{backend}.xml"
    command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={report}", HERE / suite]
    # torchft puts its tests in the order of a set.
    variables.update(SUITE_BACKEND=backend, PYTHONHASHSEED="0", XFER_INTERFACE="lo")
    result = run(*ISOLATED, *command, limit=900, **variables)
    assert result.returncode in (0, 1), result.stdout + result.stderr
    return {
        case.get("name"): "".join(f"{each.tag}: {each.text}" for each in case)
        for case in ElementTree.parse(report).iter("testcase")
    }


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("suite", "ranks", "least"),
    [("pytorch_suite.py", "4", 90), ("pytorch_suite.py", "8", 105), ("torchft_suite.py", "", 55)],
)
def test_what_passes_on_gloo_passes_on_xfer(suite, ranks, least, tmp_path):
    gloo, xfer = (outcomes(suite, each, tmp_path, WORLD_SIZE=ranks) for each in ("gloo", "xfer"))
    passing = [name for name, outcome in gloo.items() if not outcome]
    assert len(passing) >= least
    failing = {name: xfer[name] for name in passing if xfer[name]}
    print(f"{len(passing)} pass on Gloo; of those, xfer fails {sorted(failing)}")
    for name, outcome in failing.items():
        assert name in GLOOS_WORDS and re.search(GLOOS_WORDS[name], outcome), f"{name}: {outcome}"
