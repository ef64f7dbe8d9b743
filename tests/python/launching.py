"""Starts Python programs as users do."""

import os
import sys
import sysconfig

from ranks import free_port
from running import output_of

# Put before a command, runs it where there is only loopback. Frameworks listen on all addresses,
# and connect to the host's name.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--uts", "sh", "-ec"),
    'hostname "$0"; PATH=$PATH:/usr/sbin:/sbin ip link set lo up; exec "$@"',
    "localhost",
]
# A PATH for DeepSpeed, which compiles an extension when it starts, with the ninja that it installs.
WITH_NINJA = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])


def torchrun(script, *arguments, python=sys.executable, **keywords):
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    keywords = {"XFER_INTERFACE": "lo", **keywords}
    return output_of(python, "-m", "torch.distributed.run", *launch, script, *arguments, **keywords)


def python_path(*folders):
    return os.pathsep.join([os.environ["PYTHONPATH"], *map(str, folders)])
