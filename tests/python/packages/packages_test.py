"""The wheel, pip's own build and the .deb, each used away from the checkout."""

import os
import re
import shutil
import sys
import sysconfig

import pytest
import torch
from launching import torchrun
from running import SOURCE, mpirun, output_of

pytestmark = pytest.mark.timeout(1500)

QUANT_ALL_REDUCE = """
import numpy as np, xfer
comm = xfer.init()
y = comm.quant_all_reduce(np.full(128, 3, "int8"), np.float32([comm.rank + 1]))
if comm.rank == 0:
    print(y[5], xfer.__file__)
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return output_of(
        SOURCE / "scripts/package", tmp_path_factory.mktemp("dist"), limit=1400
    ).split()


def install_and_use(folder, requirement):
    """Returns the new environment's bin."""
    output_of(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    python = folder / "venv/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    output_of(
        *pip, requirement, cwd=folder, PYTHONPATH="", CXX=os.environ.get("CXX", "c++"), limit=1400
    )
    value, path = output_of(
        *mpirun(2), python, "-c", QUANT_ALL_REDUCE, cwd=folder, PYTHONPATH=""
    ).split()
    assert value == "9.0"
    assert path.startswith(str(folder))
    assert "transports" in output_of(python.parent / "xfer", "info", PYTHONPATH="")
    return python.parent


def test_the_wheel_carries_its_libraries_and_registers_the_backend(built, tmp_path):
    (wheel,) = (path for path in built if path.endswith(".whl"))
    programs = install_and_use(tmp_path, wheel)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    for binary in [*packages.glob("xfer/_native*.so"), packages / "xfer/bin/xfer"]:
        outside = re.findall(rf"(\S+)\.so\S* => (?!{tmp_path})", output_of("ldd", binary))
        # The manylinux policy counts on the system for these.
        assert set(outside) <= {"libc", "libm", "libstdc++", "libgcc_s", "libz"}
    assert (packages / "xfer/py.typed").exists()
    on_opencl = {"PYTHONPATH": "", "XFER_DEVICE_TYPE": "opencl"}
    name = output_of(
        programs / "python", "-c", "import xfer; print(xfer.device_name(0))", **on_opencl
    )
    assert name.startswith("OpenCL device 0")
    assert list(packages.glob("xfer_comm-*/licenses/libprotobuf*"))

    # With torch from this environment, and nothing but the one word.
    (packages / "with_torch.pth").write_text(sysconfig.get_path("purelib"))
    (script := tmp_path / "job.py").write_text(f"""
import torch, torch.distributed as dist
{"" if torch.__version__ >= (2, 14) else "import xfer.torch"}
dist.init_process_group("xfer")
dist.all_reduce(total := torch.ones(1))
print(str(total.item()) + " ", end="")
""")
    assert torchrun(script, python=programs / "python", PYTHONPATH="") == "2.0 2.0 "


def test_pip_builds_it_from_a_git_url(tmp_path):
    # Of the files as they are now, committed or not.
    listed = output_of("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=SOURCE)
    repository = tmp_path / "repository"
    for name in listed.split("\0"):
        if (SOURCE / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(SOURCE / name, repository / name)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        output_of(*git, *command)
    install_and_use(tmp_path, f"git+file://{repository}")


def test_the_deb_names_what_it_needs_and_serves_cmake(built, tmp_path):
    (deb,) = (path for path in built if path.endswith(".deb"))
    assert re.search(
        "libprotobuf-lite.*libsodium.*libssl", output_of("dpkg-deb", "--field", deb, "Depends")
    )
    output_of("dpkg-deb", "--extract", deb, tmp_path)
    assert "OpenCL device" in output_of(
        tmp_path / "usr/bin/xfer", "info", XFER_DEVICE_TYPE="opencl"
    )
    build, prefix = tmp_path / "examples", f"-DCMAKE_PREFIX_PATH={tmp_path}/usr"
    output_of("cmake", "-S", SOURCE / "examples", "-B", build, "-G", "Ninja", prefix)
    output_of("cmake", "--build", build, "--target", "quant_all_reduce")
    assert output_of(*mpirun(2), build / "quant_all_reduce") == "y[5] = 7.5\n"
