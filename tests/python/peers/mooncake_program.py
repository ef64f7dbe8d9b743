"""A program for Mooncake's store, which prints the result of each call.

The tests run it as it is, and with xfer.mooncake in the import. Its argument is the master's
address. mooncake_program.txt has what it prints on Mooncake 0.3.13.
"""

import sys

import numpy as np
from mooncake.store import MooncakeDistributedStore, ReplicateConfig

SEGMENT, BUFFER = 64 << 20, 16 << 20


def plain(value):
    if isinstance(value, list):
        return [plain(each) for each in value]
    if type(value).__name__ == "BufferHandle":
        return ("handle", value.size(), len(value), value.ptr() != 0, bytes(value))
    return value


def show(label, call, *arguments, **keywords):
    try:
        result = plain(call(*arguments, **keywords))
    except Exception as error:
        result = "TypeError" if isinstance(error, TypeError) else type(error).__name__
    print(f"{call.__name__} {label}: {result!r}", flush=True)


def config(**fields):
    made = ReplicateConfig()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def values(store):
    show("new", store.put, "a", b"first")
    show("existing", store.put, "a", b"second")
    show("existing", store.get, "a")
    show("missing", store.get, "none")
    show("empty value", store.put, "empty", b"")
    show("empty value", store.is_exist, "empty")
    show("empty key", store.put, "", b"value")
    show("empty key", store.get, "")
    show("empty key", store.is_exist, "")
    show("empty key", store.get_size, "")
    show("empty key", store.remove, "")
    show("oversized value", store.put, "huge", bytes(2 * SEGMENT))
    show("oversized value", store.is_exist, "huge")
    show("text", store.put, "text", "value")
    show("array", store.put, "array", np.arange(3, dtype="uint8"))
    show("array", store.get, "array")
    for key in ("k" * 1024, "k" * 5000, "k" * 5000 + "2", "ключ\0/é"):
        label = f"key of {len(key)}"
        show(label, store.is_exist, key)
        show(label, store.put, key, key[-3:].encode())
        show(label, store.get, key)
    show("new", store.put_parts, "parts", b"ab", bytearray(b"cd"), memoryview(b"e"))
    show("existing", store.put_parts, "parts", b"x", config=config())
    show("parts", store.get, "parts")
    show("none", store.put_parts, "no parts")
    show("mixed", store.put_batch, ["b", "a", "c"], [b"bb", b"other", b"ccc"])
    show("uneven", store.put_batch, ["d", "e"], [b"dd"])
    show("oversized", store.put_batch, ["huge"], [bytes(2 * SEGMENT)])
    show("nothing", store.put_batch, [], [])
    show("mixed", store.get_batch, ["a", "none", "c"])
    show("existing", store.get_buffer, "a")
    show("missing", store.get_buffer, "none")
    show("mixed", store.batch_get_buffer, ["none", "b"])
    show("existing", store.is_exist, "a")
    show("missing", store.is_exist, "none")
    show("mixed", store.batch_is_exist, ["a", "none", "b"])
    show("nothing", store.batch_is_exist, [])
    show("existing", store.get_size, "a")
    show("missing", store.get_size, "none")


def upserts(store):
    show("new", store.upsert, "u", b"one")
    show("existing", store.upsert, "u", b"longer")
    show("existing", store.upsert_parts, "u", b"par", b"ts")
    show("new", store.upsert_from, "v", at, 3)
    show("existing", store.upsert_from, "v", at + 1, 4)
    show("mixed", store.upsert_batch, ["w", "x"], [b"w", b"x"])
    show("mixed", store.batch_upsert_from, ["x", "y"], [at, at + 2], [2, 2])
    show("upserted", store.get_batch, list("uvwxy"))


def addresses(store):
    def read(label, call, *arguments):
        memory[100:140] = 0
        show(label, call, *arguments)
        print("  memory:", memory[100:140].tobytes().hex())

    into = at + 100
    show("new", store.put_from, "p", at, 10)
    show("existing", store.put_from, "p", at + 1, 5)
    show("empty", store.put_from, "zero", at, 0)
    show("oversized", store.put_from, "huge", at, 2 * SEGMENT)
    read("exact", store.get_into, "p", into, 10)
    read("roomy", store.get_into, "p", into, 30)
    read("short", store.get_into, "p", into, 9)
    read("missing", store.get_into, "none", into, 10)
    keys = ["q", "p", "huge", "zero", "r"]
    show("mixed", store.batch_put_from, keys, [at + 10] * 5, [4, 4, 2 * SEGMENT, 0, 6])
    show("uneven", store.batch_put_from, ["s", "t"], [at], [1, 1])
    show("nothing", store.batch_put_from, [], [], [])
    keys = ["q", "none", "p", "r"]
    read("mixed", store.batch_get_into, keys, [into + 10 * n for n in range(4)], [10, 10, 3, 6])
    read("uneven", store.batch_get_into, ["q", "r"], [into], [10, 10])
    pieces, sizes = [[at + 5, at], [at], [at, at]], [[2, 3], [1], [SEGMENT, SEGMENT]]
    show("mixed", store.batch_put_from_multi_buffers, ["m", "p", "huge"], pieces, sizes)
    show("uneven", store.batch_put_from_multi_buffers, ["n", "o"], [[at]], [[1]])
    pieces = [[into + 4, into], [into + 10], [into + 20, into + 25], [into + 30, into + 35]]
    sizes = [[1, 4], [5], [2, 2], [4, 2]]
    read("mixed", store.batch_get_into_multi_buffers, ["m", "none", "p", "r"], pieces, sizes)
    read("uneven", store.batch_get_into_multi_buffers, ["m", "r"], [[into]], [[5]])
    show("new", store.put_from_with_metadata, "meta", at, at + 20, 3, 2)
    show("with metadata", store.get, "meta")


def placement(store):
    fresh = ReplicateConfig()
    print("config:", fresh.replica_num, fresh.with_hard_pin, repr(fresh.preferred_segment))
    show("no replica", store.put, "r0", b"value", config(replica_num=0))
    show("more replicas than members", store.put, "r3", b"value", config(replica_num=3))
    show("more replicas than members", store.get, "r3")
    show("pinned", store.put, "pinned", b"value", config(with_hard_pin=True))
    show("own segment", store.put, "own", b"value", config(preferred_segment=store.get_hostname()))
    show("unknown field", setattr, fresh, "replicas", 2)
    print("hostname:", store.get_hostname().split(":")[0])


def removals(store):
    store.put_batch(["old/1", "old/2", "old/3", "very old/4", "older"], [b"value"] * 5)
    show("existing", store.remove, "old/1")
    show("missing", store.remove, "old/1")
    show("just read", store.remove, "a", True)
    show("mixed", store.batch_remove, ["old/2", "none"])
    show("anywhere in the key", store.remove_by_regex, "old/")
    show("from the start", store.remove_by_regex, "^older$")
    show("malformed", store.remove_by_regex, "(")
    show("long keys", store.remove_by_regex, "^kkk", force=True)
    show("all", store.remove_all, force=True)
    show("none", store.remove_all)
    show("removed", store.is_exist, "b")


memory = np.zeros(2 * SEGMENT + 100, "uint8")
memory[:100] = np.arange(1, 101)
at = memory.ctypes.data

store = MooncakeDistributedStore()
show("before setup", store.health_check)
show("", store.setup, "127.0.0.1", "P2PHANDSHAKE", SEGMENT, BUFFER, "tcp", "", sys.argv[1])
show("", store.health_check)
show("", store.register_buffer, at, memory.size)
show("twice", store.register_buffer, at, memory.size)
for part in (values, upserts, addresses, placement, removals):
    part(store)
show("", store.unregister_buffer, at)
show("twice", store.unregister_buffer, at)
show("", store.close)
show("after close", store.health_check)
show("twice", store.close)

store = MooncakeDistributedStore()
named = {"local_hostname": "127.0.0.1", "metadata_server": "P2PHANDSHAKE"}
show("without a name", store.setup, {"master_server_addr": sys.argv[1]})
show(
    "dict", store.setup, {**named, "master_server_addr": sys.argv[1], "global_segment_size": "32MB"}
)
show("", store.put, "key", b"value")
show("", store.close)
