"""The store from Python, and its command."""

import os
import signal

import numpy as np
import pytest
import torch
from directories import serving
from ranks import run_processes, signal_once_waiting, suspend, wait_until
from running import BUILD, output_of, run

import xfer

XFER = BUILD / "bin/xfer"


@pytest.fixture
def address():
    with serving() as (_, found):
        yield found


def test_values_are_arrays_bytes_or_lists_of_them(address):
    def body(_):
        holder, client = xfer.Store(address, 1 << 20), xfer.Store(address, segment_size=0)
        matrix = np.arange(12, dtype=np.int16).reshape(3, 4)
        assert client.put("naïve/key", [b"ab", matrix[:, 1], torch.tensor([7], dtype=torch.uint8)])
        assert not holder.put("naïve/key".encode(), b"other")
        assert holder.get("naïve/key") == b"ab" + matrix[:, 1].tobytes() + b"\7"
        head, device, tail = (
            bytearray(2),
            xfer.empty(2, np.int16, device=0),
            np.full((4, 2), 9, "u1"),
        )
        assert client.get_into("naïve/key", (head, device, tail[:, 0])) == 9
        assert (head, device.numpy().tolist()) == (b"ab", [1, 5])
        assert tail.T.tolist() == [[9, 0, 7, 9], [9, 9, 9, 9]]

        client.upsert("naïve/key", b"")
        assert (client.get("naïve/key"), client.object_size("naïve/key")) == (b"", 0)
        assert "naïve/key" in client
        assert (client.set_pinned("naïve/key", True), client.set_pinned("no", True)) == (
            True,
            False,
        )
        assert (client.remove("naïve/key"), client.remove("naïve/key")) == (True, False)
        assert (client.get("no"), client.object_size("no"), client.get_into("no", head)) == (
            None,
        ) * 3

    run_processes(1, body)


def test_a_batch_has_a_result_for_each_key():
    def body(_):
        with xfer.Store("127.0.0.1:0", 1 << 20, serve=True) as store:
            keys = ["a", "a", "k" * 1025, "large"]
            results = store.batch_put_from(keys, [b"12", b"34", b"", bytes(1 << 20)])
            names = [result.status.name for result in results]
            assert names == ["OK", "EXISTS", "KEY_TOO_LONG", "STORE_FULL"]
            assert [bool(result) for result in results] == [True, False, False, False]
            assert all(store.batch_upsert_from(["a", "b"], [b"567", b""]))
            results = store.batch_get_into(
                ["a", "a", "c"], values=[bytearray(n) for n in (2, 4, 4)]
            )
            assert not isinstance(results[0], tuple)
            assert [(result.status, result.nbytes) for result in results] == [
                (xfer.Status.BUFFER_TOO_SMALL, 3),
                (xfer.Status.OK, 3),
                (xfer.Status.NOT_FOUND, 0),
            ]
            assert [result.nbytes for result in store.batch_object_size(["a", "b"])] == [3, 0]
            with pytest.raises(xfer.Error, match="'a': it has 3 bytes, and the buffer 1"):
                store.get_into("a", bytearray(1))
            for call, text in [
                (lambda: store.put(7, b""), "is a int"),
                (lambda: store.put("key", "text"), "is a str"),
                (lambda: store.get_into("a", b"abc"), "read-only"),
                (lambda: store.batch_put_from(["a"], []), "1 keys and 0 values"),
                (lambda: store.batch_remove("ab"), "one key"),
                (lambda: xfer.Store(store.address, -1), "negative"),
            ]:
                with pytest.raises(xfer.ArgumentError, match=text):
                    call()
            assert store.put(b"a\0\xff", b"hashed")
            assert all(store.batch_set_pinned([b"a\0\xff"], True))
            assert all(store.batch_remove(["a", "b", b"a\0\xff"]))
            assert store.stats().objects == 0

    run_processes(1, body)


def test_ctrl_c_ends_a_wait_for_the_directory_and_for_a_notification():
    def body(_):
        with xfer.Store("127.0.0.1:0", 0, serve=True) as store:
            gone = store.address
        for wait in (lambda: xfer.Store(gone, 0), xfer.Endpoint().notification):
            signal_once_waiting()
            with pytest.raises(KeyboardInterrupt):
                wait()

    run_processes(1, body)


def test_an_interrupted_put_keeps_no_room():
    def body(_):
        def interrupt(*_):
            os.kill(directory.pid, signal.SIGCONT)
            wait_until(lambda: "0 B of" not in output_of(XFER, "store", "stats", store.address))
            raise KeyboardInterrupt

        with serving() as (directory, address), xfer.Store(address, 1 << 20) as store:
            signal.signal(signal.SIGINT, interrupt)
            suspend(directory.pid)
            signal_once_waiting()
            with pytest.raises(KeyboardInterrupt):
                store.put("key", bytes(900_000))
            assert store.put("other", bytes(900_000))

    run_processes(1, body)


def test_the_command_shows_use_and_hit_rate(address):
    def body(_):
        store = xfer.Store(address, 1 << 20)
        store.put("key", bytes((1 << 18) - 64), pinned=True)
        assert [store.get(key) is None for key in ("key", "key", "key", "no")].count(True) == 1
        table = output_of(XFER, "store", "stats", address)
        assert "256 KiB of 1 MiB (25.0%), 256 KiB pinned" in table
        assert "75.0% (3 of 4 gets)" in table
        lines = output_of(XFER, "store", "stats", address, "--prometheus").splitlines()
        assert "# TYPE xfer_store_hits_total counter" in lines
        samples = dict(line.split() for line in lines if not line.startswith("#"))
        assert [int(value) for value in samples.values()] == list(vars(store.stats()).values())
        refused = run(XFER, "store", "stats", address, XFER_TOKEN="wrong")
        assert (refused.returncode, "XFER_TOKEN" in refused.stderr) == (1, True)

    run_processes(1, body)
