"""The public interface against its record."""

import sys

import pytest
from running import BUILD, SOURCE, output_of

RECORDED = set((SOURCE / "interface.txt").read_text().splitlines())


@pytest.fixture(scope="module")
def present():
    return set(output_of(sys.executable, SOURCE / "scripts/interface.py", BUILD).splitlines())


def test_nothing_recorded_is_removed_or_changed(present):
    assert sorted(RECORDED - present) == [], "programs rely on these"


def test_all_that_is_public_is_recorded(present):
    assert sorted(present - RECORDED) == [], "add these to interface.txt, or make them private"
