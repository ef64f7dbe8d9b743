"""Runs the xfer command on traces."""

import json

from running import BUILD, output_of


def report_of(folder, *arguments):
    """Its page and workbook are then in `folder`."""
    output_of(BUILD / "bin/xfer", *arguments, "-o", folder, "--json", folder / "report.json")
    return json.loads((folder / "report.json").read_text())
