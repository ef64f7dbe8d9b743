"""These tests need a card, which their ranks share. Only the ranks may start CUDA."""

import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def has_card():
    probe = "import sys, ctypes; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    return (
        subprocess.run([sys.executable, "-c", probe], capture_output=True, check=False).returncode
        == 0
    )


@pytest.fixture(autouse=True)
def card(has_card, monkeypatch):
    if not has_card:
        pytest.skip("there is no CUDA card")
    monkeypatch.setitem(os.environ, "XFER_DEVICE_TYPE", "auto")
    monkeypatch.setitem(os.environ, "XFER_DEVICE_ID", "0")
