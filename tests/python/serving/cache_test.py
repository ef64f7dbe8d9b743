"""What serving needs of the store: prefixes, asynchronous batches, config, metrics and traces."""

import asyncio
import json
import os
import signal
import socket
import sys
import urllib.error
import urllib.request

import numpy as np
import pytest
from directories import serving
from ranks import free_port, run_processes, run_ranks, suspend
from running import BUILD, output_of, run

import xfer

XFER = BUILD / "bin/xfer"
MOONCAKE = {"local_hostname": "127.0.0.1:7", "metadata_server": "P2PHANDSHAKE", "protocol": "tcp"}


def alone(body):
    def test():
        run_processes(1, lambda _: body(xfer.Store("127.0.0.1:0", "4MB", serve=True)))

    return test


@alone
def test_keys_are_listed_as_they_can_be_passed_back(store):
    for key in ("b/é", "a", b"b/\xff"):
        store.put(key, b"value")
    assert store.keys(b"b/") == ["b/é".encode(), b"b/\xff"]
    assert [store.get(key) for key in store.keys("")] == [b"value"] * 3
    assert (store.remove_prefix("b/"), store.keys(), store.clear(), store.keys()) == (
        2,
        ["a"],
        1,
        [],
    )
    with pytest.raises(xfer.ArgumentError, match="prefix is empty"):
        store.remove_prefix("")


@alone
def test_sizes_may_be_texts(store):
    assert store.stats().capacity_bytes == 4 << 20
    with xfer.Store(store.address, "1.5 MiB", "2m"):
        assert store.stats().capacity_bytes == 11 << 19
    with pytest.raises(xfer.ArgumentError, match="segment_size: '4 apples' is not a size"):
        xfer.Store(store.address, "4 apples")


@alone
def test_an_asynchronous_batch_keeps_its_arrays_and_fills_strided_ones(store):
    for turn in range(50):
        values = [[np.full(1000, turn, "i4")]]
        store.batch_upsert_from_async(["key"], values)
        values[0].clear()
    results = store.batch_put_from_async(["key", "other"], [b"late", b"new"]).wait()
    assert [each.status for each in results] == [xfer.Status.EXISTS, xfer.Status.OK]

    async def read():
        return await store.batch_get_into_async(["key", "none"], [room[:, 1], bytearray(1)])

    room = np.zeros((1000, 2), "i4")
    assert [each.nbytes for each in asyncio.run(read())] == [4000, 0]
    assert room.sum(axis=0).tolist() == [0, 49000]


def test_a_batch_that_has_not_begun_can_be_cancelled_and_one_failure_ends_a_close():
    def body(_):
        store = xfer.Store(address, "1MB", timeout=1)
        suspend(directory.pid)
        futures = [store.batch_put_from_async([str(key)], [b"value"]) for key in range(1000)]
        assert futures[1].cancel()
        store.close()
        for future, status in zip(
            futures, ["TIMED_OUT", "CANCELLED", *998 * ["TIMED_OUT"]], strict=True
        ):
            with pytest.raises(xfer.Error) as raised:
                future.wait(0)
            assert raised.value.status.name == status

    with serving() as (directory, address):
        try:
            run_processes(1, body)
        finally:
            os.kill(directory.pid, signal.SIGCONT)


def test_mooncakes_config_gives_the_address_and_the_sizes(tmp_path):
    path, address = tmp_path / "mooncake.json", f"127.0.0.1:{free_port()}"
    sizes = {"global_segment_size": "2mb", "local_buffer_size": 1 << 21, "device_name": ""}
    path.write_text(json.dumps({**MOONCAKE, **sizes, "master_server_address": address}))
    assert f"directory = {address}" in output_of(XFER, "check", path)

    def body(_):
        with xfer.Store(config=path) as store, xfer.Store(segment_size="1M", config=path):
            assert (store.address, store.stats().capacity_bytes) == (address, 3 << 20)
            assert "of 3 MiB" in output_of(XFER, "store", "stats", "--config", path)
        with pytest.raises(xfer.ArgumentError, match="pass the directory's address"):
            xfer.Store()

    with serving("--config", path):
        run_processes(1, body)


@pytest.mark.parametrize(
    "extra", [{"enable_ssd_offload": True}, {"tenant_id": "a"}, {"protocol": "nvlink"}, {"odd": 1}]
)
def test_what_the_store_lacks_is_refused_by_name(tmp_path, extra):
    path = tmp_path / "mooncake.json"
    path.write_text(json.dumps({**MOONCAKE, "master_server_address": "127.0.0.1:1", **extra}))
    refused = run(XFER, "check", path)
    assert refused.returncode == 1
    assert min(extra) in refused.stderr


def test_metrics_are_served_on_loopback_whatever_other_clients_do():
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with serving("--listen", "127.0.0.1:0", "--metrics", "0") as (directory, address):
        url = directory.stdout.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        run_processes(1, lambda _: xfer.Store(address, "1MB").put("key", b"value"))
        place = "127.0.0.1", int(url.split(":")[2].removesuffix("/metrics"))
        idle = [socket.create_connection(place, 60) for _ in range(80)]
        for connection, junk in zip(
            idle[-2:], (b"\xff\0\r\n\r\n", b"GET /" + bytes(b"a" * 9000)), strict=True
        ):
            connection.sendall(junk)
        assert idle[0].recv(1) == b""

        with fetch(url + "?a=b", timeout=60) as answer:
            assert answer.headers["Content-Type"].startswith("text/plain; version=0.0.4")
            text = answer.read().decode()
        assert "\nxfer_store_puts_total 1\n" in text
        assert text == output_of(XFER, "store", "stats", address, "--prometheus")
        for code, arguments in ((404, [url + "x"]), (405, [url, b""])):
            with pytest.raises(urllib.error.HTTPError, match=str(code)):
                fetch(*arguments, timeout=60)
        taken = run(XFER, "store", "serve", "--listen", "127.0.0.1:0", "--metrics", str(place[1]))
        assert "cannot serve metrics at 127.0.0.1" in taken.stderr


def test_transfers_and_store_calls_are_traced_beside_the_ranks(tmp_path):
    program = """if True:
        import numpy as np, xfer
        with xfer.Store("127.0.0.1:0", "4MB", serve=True) as store:
            store.put("key", bytes(1000))
            store.batch_get_into_async(["key", "none"], [bytearray(1000)] * 2).wait()
            store.keys()
        with xfer.Endpoint(transport="tcp") as owner, xfer.Endpoint(transport="tcp") as other:
            handle = owner.expose(np.zeros(300, "f4"), writable=True)
            remote = other.attach(handle)
            remote.index_put_([0], [1.0], accumulate=True)
            owner.revoke(handle)
            try:
                remote.clone()
            except xfer.Error:
                pass
    """
    output_of(sys.executable, "-c", program, XFER_TRACE=str(tmp_path))
    (path,) = tmp_path.glob("access-*.json")
    trace = json.loads(path.read_text())
    assert trace["finished"]
    calls = [(each["name"], each["args"]) for each in trace["traceEvents"] if each["ph"] == "X"]
    assert [
        (name, args["bytes"], args["keys"], args["failed_keys"])
        for name, args in calls
        if args["group"] == "store"
    ] == [("store_put", 1000, 1, 0), ("store_get", 1000, 2, 1), ("store_list", 0, 1, 0)]
    assert [
        (name, args["bytes"], args["transport"], "failed" in args)
        for name, args in calls
        if args["group"] == "one_sided" and args["bytes"] != 8
    ] == [
        ("write", 1000, "mapped", False),
        ("read", 1000, "mapped", False),
        ("accumulate", 4, "tcp", False),
        ("read", 1200, "tcp", True),
    ]

    report = ["-o", tmp_path / "report"]
    output_of(XFER, "compare", path, path, *report, "--json", tmp_path / "report/both.json")
    assert "store_get" in (tmp_path / "report/both.json").read_text()
    run_ranks(2, lambda comm: comm.barrier(), trace=str(tmp_path))
    output_of(XFER, "analyze", tmp_path, *report, "--json", tmp_path / "report/job.json")
    ranks = json.loads((tmp_path / "report/job.json").read_text())["ranks"]
    assert sorted((row["file"], row["calls"]) for row in ranks) == [
        ("rank0.json", 1),
        ("rank1.json", 1),
    ]
    assert sum(row["times_last"] for row in ranks) == 1
