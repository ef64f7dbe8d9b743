"""A store's directory, as a process of its own."""

import contextlib
import signal
import subprocess

from running import BUILD


@contextlib.contextmanager
def serving(*flags):
    command = [BUILD / "bin/xfer", "store", "serve", *(flags or ["--listen", "127.0.0.1:0"])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as directory:
        try:
            yield directory, directory.stdout.readline().split()[-1]
        finally:
            directory.send_signal(signal.SIGTERM)
        assert directory.wait(60) == 0
