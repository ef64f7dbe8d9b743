"""The docs' shell blocks. Each is run as a script, in a folder that looks like a built checkout.

Each line must match a pattern below, and the first that it matches counts.
"""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from blocks import BLOCKS
from ranks import free_port
from running import BUILD, SOURCE, output_of, run

SHELL_BLOCKS = [block for block in BLOCKS if block.language == "sh"]

# These are not run here. Their paths and flags are checked.
NOT_RUN = {
    r"^scripts/test": "it is the command that runs this test",
    r"^cmake (--build )?--preset": "it makes the build under test; clean-root runs it",
    r"^torchrun --nnodes": "it needs a second machine",
    r"^scripts/peers": "it downloads two more MPIs, and builds everything for each",
    r"^scripts/benchmarks/scaling.py (measure|fit)": "it needs root and ten idle minutes",
    r" --msprof ": "it needs Ascend's tool, and a profile from an NPU",
}
# Nor are these, since the named test runs them, and they are slow.
RUN_ELSEWHERE = {
    r"^scripts/package|^python3 -m venv|^pip install dist/": "python/packages/packages_test.py",
    r"^scripts/bundle|^tar xf xfer-device-check": "commands/opencl_test.py",
    r"^torchrun .*/(train_ddp|collectives).py$|/ddp_step.py$": "python/examples/examples_test.py",
    r"/(fine_tune|model_step|healing|recovery).py": "python/examples/examples_test.py",
    r"/verdicts.py": "python/examples/examples_test.py",
    r"^XFER_VLLM=1 vllm serve": "python/peers/vllm_test.py",
    r"^torchrun .*/(groups|call_overhead).py": "python/examples/examples_test.py",
}

# xfer-bench takes the last of a flag's values.
SMALL = "-b 64K -e 64K -n 1 -w 0 --rounds 1"

# What is run in a line's place. {} is the line, after PLACEHOLDERS.
RUN_AS = {
    r"^cmake --install|^export |--run python train.py": "{}",
    r"^xfer (analyze|merge) traces$|^xfer compare traces": "{}",
    r"^mpirun .*\./program": "{}",
    r"^mpirun .*xfer-bench-tracing": "{} 1",
    r"^RANK=3 ": "for rank in {{0..2}} {{4..15}}; do other {others}; done; {}",
    r" --rank 2$": f"for rank in 0 1 3; do other {{others}} {SMALL}; done; {{}} {SMALL}",
    # Only within namespaces may the file's addresses be used.
    r"^xfer-bench --config (\S+)": rf"scripts/cluster.py \1 --run {{}} --rank {{{{rank}}}} {SMALL}",
    # Its first line of output says that it listens.
    r"^xfer store serve": "exec 3< <(exec {}); trap 'kill $!' EXIT; read -r <&3",
    r"^xfer store stats": "{}",
    r"^xfer (analyze DIR|merge DIR|compare BASE)": "trace DIR; trace BASE; trace OTHER; {}",
    r"^xfer analyze traces -o": "trace traces; {}",
    r"/large_job.py": "{} --ranks 4 --megabytes 0.5",
    r"^scripts/benchmarks/plot_compression.py": "cp 1.json 10.json; {}",
    r"^scripts/benchmarks/scaling.py curves": "{} --ranks 16",
    r"/xfer-bench-start ranks|/xfer-bench-scaling$": "{}",
    r"^(\S+/xfer-bench-start meeting)": r"\1 40",
    r"/train_ddp.py": "{} --steps 1",
    r"/convergence.py": "{} --steps 1 --seeds 1",
    r"/profiles.py": "{} --scale 0.001",
    r"/experts\.(py|yaml)|^scripts/run dispatch": "{} --tokens 4 --hidden 128 --rounds 1",
    r" --keys ": f"{{}} {SMALL} --keys 2000",
    r"scripts/run|xfer-bench |scripts/cluster.py(?!.* --run )": f"{{}} {SMALL}",
}
PLACEHOLDERS = {
    r" \[flags\]|[][]": "",
    r"--steps N-M": "--steps 1-9",
    r"--ranks 0,2-3": "--ranks 0",
    r"(node0|127.0.0.1)(:\d+)?": "127.0.0.1:$port",
    r"/tmp/": "./",
    r"^((?:.* )?torchrun)": r"\1 --master-addr 127.0.0.1 --master-port $port",
}

PRELUDE = f"""
set -eu
others=()
other() {{ env "$@" >/dev/null & others+=($!); }}
trace() {{ XFER_TRACE=$1 xfer-bench all_reduce {SMALL} -n 9; }}
"""
EPILOGUE = 'for pid in "${others[@]}"; do wait "$pid"; done'


def lines_of(block):
    lines = (re.sub(r"(^|\s+)#.*", "", line) for line in block.text.replace("\\\n", "").split("\n"))
    return [line for line in lines if line]


def first_match(patterns, line):
    return next((found for each in patterns if (found := re.search(each, line))), None)


def is_run(line):
    return not first_match(NOT_RUN | RUN_ELSEWHERE, line)


def reduced(line):
    found = first_match(RUN_AS, line)
    assert found, f"nothing in {Path(__file__).name} covers: {line}"
    for pattern, replacement in PLACEHOLDERS.items():
        line = re.sub(pattern, replacement, line)
    if run("unshare", "--net", "true").returncode != 0:
        line = re.sub(r" --rate \S+", "", line)  # Only root can shape a link.
    others = re.sub(r"(RANK=|--rank )\d+", r"\1$rank", line)
    return found.expand(RUN_AS[found.re.pattern]).format(line, others=others)


@pytest.fixture
def checkout(tmp_path):
    for name in ("build", "docs", "scripts/setup"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "build/release").symlink_to(BUILD)
    for path in [
        *SOURCE.glob("scripts/*"),
        *(SOURCE / n for n in ("bench", "configs", "examples")),
    ]:
        if path.name != "setup":
            (tmp_path / path.relative_to(SOURCE)).symlink_to(path)
    files = {
        # The scripts find this one, which neither installs nor builds.
        "scripts/setup/prepare.sh": f"source {shlex.quote(str(SOURCE))}/scripts/setup/prepare.sh\n"
        "root=$PWD; install_packages() { :; }; build() { :; }",
        # The reader's own.
        ".xfer-token": "a token",
        "program": f"#!/bin/sh\nexec xfer-bench barrier --distributed {SMALL}",
        "train.py": "import xfer\nwith xfer.init() as comm: assert comm.size == 2",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    (tmp_path / "program").chmod(0o700)
    return tmp_path


@pytest.mark.parametrize(
    "block", [b for b in SHELL_BLOCKS if any(map(is_run, lines_of(b)))], ids=str
)
def test_the_block_runs(block, checkout):
    lines = [reduced(line) for line in lines_of(block) if is_run(line)]
    # A line's own PYTHONPATH must not hide the package, which the reader has installed.
    script = "\n".join(lines).replace("PYTHONPATH=", "PYTHONPATH=$PYTHONPATH:")
    output_of(
        *("bash", "-c", "\n".join([PRELUDE, script, EPILOGUE])),
        cwd=checkout,
        port=str(free_port()),
        HOME=str(checkout),
        PATH=os.pathsep.join(
            [f"{BUILD}/bin", str(Path(sys.executable).parent), os.environ["PATH"]]
        ),
        SLURM_JOB_ID=str(checkout),  # It keeps this job apart from those of other tests.
        XFER_INTERFACE="lo",
        XFER_TIMEOUT="60",
        OMPI_MCA_hwloc_base_binding_policy="none",
        OMPI_MCA_mpi_yield_when_idle="1",
    )


def manual_of(words):
    """Where the flags of a line that is not run must be found."""
    paths = [SOURCE / word for word in words]
    if "scripts/peers" in words:  # It passes its arguments on.
        paths.append(SOURCE / "scripts/benchmarks/peers.py")
    manual = "".join(path.read_text() for path in paths if path.is_file())
    if "torchrun" in words:
        (launcher,) = Path(sys.prefix).glob("lib/*/site-packages/torch/distributed/run.py")
        manual += launcher.read_text()
    if "vllm" in words:  # The tests that run it have each flag.
        for name in ("bench/python/vllm_server.py", "tests/python/peers/vllm_jobs.py"):
            manual += (SOURCE / name).read_text()
    if "cmake" in words:
        manual += output_of("cmake", "--help") + (SOURCE / "CMakeLists.txt").read_text()
        presets = output_of("cmake", "--list-presets", cwd=SOURCE)
        assert f'"{words[words.index("--preset") + 1]}"' in presets
    return manual + (" -m " if "python3" in words else "")


@pytest.mark.parametrize("line", [n for b in SHELL_BLOCKS for n in lines_of(b) if not is_run(n)])
def test_a_line_that_is_not_run_has_real_paths_and_flags(line):
    words = shlex.split(line)
    manual = manual_of(words)
    for word in words:
        if re.match(r"(bench|configs|examples|scripts)/", word):
            assert (SOURCE / word).is_file()
        elif word.startswith("-"):
            assert re.search(rf"{re.sub('^-D|=.*', '', word)}(?![\w-])", manual), word


def test_no_pattern_is_left_over():
    lines = [line for block in SHELL_BLOCKS for line in lines_of(block)]
    for pattern in NOT_RUN | RUN_ELSEWHERE | RUN_AS:
        assert any(re.search(pattern, line) for line in lines), pattern
    for test in RUN_ELSEWHERE.values():
        assert (SOURCE / "tests" / test).is_file()
