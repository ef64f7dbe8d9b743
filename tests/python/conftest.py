"""Keeps the tests on this host, and safe to fork from."""

import os

for name in [name for name in os.environ if name.startswith("XFER_")]:
    del os.environ[name]
os.environ.update(
    XFER_DEVICE_TYPE="emulated",
    XFER_TIMEOUT="60",
    XFER_INTERFACE="lo",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    MKL_NUM_THREADS="1",
)
