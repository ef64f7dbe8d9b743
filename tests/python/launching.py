"""Starts Python programs as users do."""

import os
import sys

from ranks import free_port
from running import output_of


def torchrun(script, *arguments, python=sys.executable, **keywords):
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    keywords = {"XFER_INTERFACE": "lo", **keywords}
    return output_of(python, "-m", "torch.distributed.run", *launch, script, *arguments, **keywords)


def python_path(*folders):
    return os.pathsep.join([os.environ["PYTHONPATH"], *map(str, folders)])
