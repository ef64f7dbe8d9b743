"""xfer.mooncake by itself. tests/python/peers compares it with Mooncake's own build."""

import json
import os
import signal
import sys

import pytest
from directories import serving
from ranks import run_processes, suspend
from running import SOURCE, output_of

import xfer
from xfer.mooncake import MooncakeConfig, MooncakeDistributedStore, ReplicateConfig

PEERS = SOURCE / "tests/python/peers"
NAMED = {"local_hostname": "localhost", "metadata_server": "P2PHANDSHAKE"}


def member(address, **more):
    store = MooncakeDistributedStore()
    assert store.setup({**NAMED, "master_server_addr": address, **more}) == 0
    return store


def test_a_program_for_mooncake_prints_what_it_does_on_mooncake():
    program = (PEERS / "mooncake_program.py").read_text()
    with serving() as (_, address):
        changed = program.replace("from mooncake.store ", "from xfer.mooncake ")
        printed = output_of(sys.executable, "-c", changed, address)
    assert printed == (PEERS / "mooncake_program.txt").read_text()


def test_replicas_and_pins_reach_the_store():
    def body(_):
        first, second = member(address), member(address)
        assert first.put("key", b"value", ReplicateConfig(replica_num=2, with_hard_pin=True)) == 0
        assert xfer.Store(address, 0).stats().pinned_bytes == 2 * 128
        first.close()
        assert second.get("key") == b"value"

    with serving() as (_, address):
        run_processes(1, body)


def test_calls_give_codes_without_a_directory():
    def body(_):
        closed = MooncakeDistributedStore()
        assert [closed.put("key", b"a"), closed.is_exist("key"), closed.remove_all()] == [-600] * 3
        assert (closed.get("key"), closed.get_buffer("key")) == (b"", None)
        os.environ["XFER_TIMEOUT"] = "0.5"
        store = member(address)
        assert store.get_into("key", 0, 10) == -600
        suspend(directory.pid)
        assert (store.put("key", b"a"), store.is_exist("key"), store.health_check()) == (
            -900,
            -900,
            2,
        )
        assert closed.setup("localhost", "", 0, "1M", "tcp", "", address) == -900

    with serving() as (directory, address):
        try:
            run_processes(1, body)
        finally:
            os.kill(directory.pid, signal.SIGCONT)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("enable_ssd_offload", "true"),
        ("enable_client_http_server", True),
        ("tenant_id", "mine"),
        ("protocol", "ascend"),
        ("ipc_socket_path", "/a"),
        ("engine", object()),
    ],
)
def test_setup_refuses_by_name(name, value):
    with pytest.raises(xfer.Error, match=name) as raised:
        member("127.0.0.1:1", **{name: value})
    assert raised.value.status == xfer.Status.UNSUPPORTED


def test_other_methods_and_options_are_refused_by_name():
    def body(_):
        store, config = member(address), ReplicateConfig()
        with pytest.raises(
            AttributeError, match=r"not support MooncakeDistributedStore\.put_tensor"
        ):
            store.put_tensor("key", None)
        config.with_soft_pin = False
        with pytest.raises(xfer.Error, match=r"ReplicateConfig\.with_soft_pin"):
            config.with_soft_pin = True
        config.preferred_segment = "elsewhere"
        with pytest.raises(xfer.Error, match="preferred_segment 'elsewhere'"):
            store.put("key", b"value", config)

    with serving() as (_, address):
        run_processes(1, body)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_config_comes_from_a_file_or_the_environment(tmp_path, monkeypatch, encoding):
    fields = {**NAMED, "master_server_address": "node:1", "global_segment_size": "1.5gb", "mine": 1}
    path = tmp_path / "mooncake.json"
    path.write_text(json.dumps(fields), encoding)
    expected = MooncakeConfig("localhost", "P2PHANDSHAKE", 3 << 29, 1 << 30, "tcp", "", "node:1")
    monkeypatch.setenv("MOONCAKE_MASTER", "node:1")
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", "1536M")
    assert MooncakeConfig.load_from_env() == MooncakeConfig.from_file(path) == expected

    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(path))
    for text, cause in (
        ("[]", "not a JSON object"),
        ("{", "line 1"),
        (json.dumps(NAMED), "master_"),
    ):
        path.write_text(text, encoding)
        with pytest.raises(xfer.ArgumentError, match=f"mooncake.json: .*{cause}"):
            MooncakeConfig.load_from_env()
