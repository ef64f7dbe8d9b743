"""Runs the `xfer` command, which comes with the package."""

import os
import sys
from pathlib import Path


def main() -> None:
    os.execv(Path(__file__).parent / "bin/xfer", ["xfer", *sys.argv[1:]])


if __name__ == "__main__":
    main()
