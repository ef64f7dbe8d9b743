"""Tensor operations, with NumPy as the oracle."""

import contextlib
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from ranks import as_test, run_processes, wait_until

import xfer

TYPES = [np.int8, np.int32, np.int64, np.float16, np.float32, np.float64, ml_dtypes.bfloat16]


def in_a_process(body):
    """Endpoints have threads, and the tests' own process forks."""
    return as_test(body, lambda call: run_processes(1, call))


def placed(values, place):
    if place == "heap":
        return values.copy()
    array = xfer.empty(values.shape, values.dtype, device=0 if place == "device" else None)
    xfer.copy(array, values)
    return array


def on_host(array):
    return array.numpy() if isinstance(array, xfer.DeviceArray) else array


def strided(array, random):
    """A function that gives one view of any array of that shape."""
    steps = tuple(slice(None, None, random.choice([1, 1, 2, -1])) for _ in array.shape)
    order = random.permutation(array.ndim)
    return lambda each: each[steps].transpose(order)


class Case:
    """A tensor, and its model: the whole array, and the view of it."""

    def __init__(self, random, reach, near, far):
        self.random, self.near = random, near
        self.dtype = TYPES[random.integers(len(TYPES))]
        self.whole = self.values(random.integers(1, 7, random.integers(1, 5)))
        self.array = placed(self.whole, far)
        view = (lambda each: each) if far == "device" else strided(self.whole, random)
        self.model = view(self.whole)
        self.tensor = reach(view(self.array))

    def values(self, shape):
        return np.asarray(self.random.integers(-50, 50, tuple(shape)) / 4).astype(self.dtype)

    def output(self, shape):
        return placed(np.ones(shape, self.dtype), self.near)

    def tile(self):
        shape = self.random.integers(0, 8, self.model.ndim)
        offsets = [self.random.integers(0, length + 1) for length in self.model.shape]
        part = self.model[tuple(slice(o, o + s) for o, s in zip(offsets, shape, strict=True))]
        return tuple(shape), offsets, part

    def indices(self):
        count = self.random.integers(1, self.model.ndim + 1)
        shapes = [(5,), (3, 1), (), (1, 5)]
        return tuple(
            np.asarray(
                self.random.integers(-length, length, shapes[self.random.integers(4)]),
                self.random.choice(["int32", "int64"]),
            )
            for length in self.model.shape[:count]
        )

    def clone(self):
        shape, offsets, part = self.tile()
        valid = [self.random.integers(0, length + 1) for length in part.shape]
        if self.random.random() < 0.7:
            valid = None
        corner = tuple(map(slice, valid or part.shape))
        expected = np.zeros(shape, self.dtype)
        expected[corner] = part[corner]
        view = self.tensor.view(shape, offsets, valid)
        if self.random.random() < 0.5:
            shape = tuple(self.random.permutation([shape[0], 1, np.prod(shape[1:], dtype=int)]))
            view, expected = view.reshape(shape), expected.reshape(shape)
        np.testing.assert_array_equal(on_host(view.clone(out=self.output(shape))), expected)

    def assemble(self):
        shape, offsets, part = self.tile()
        tile = self.values(shape)
        self.tensor.assemble(placed(tile, self.near), offsets)
        part[...] = tile[tuple(map(slice, part.shape))]

    def assemble_from_itself(self):
        (shape, start, source), (_, offsets, _) = self.tile(), self.tile()
        self.tensor.assemble(self.tensor.view(shape, start), offsets)
        part = self.model[
            tuple(slice(o, o + s) for o, s in zip(offsets, source.shape, strict=True))
        ]
        part[...] = source.copy()[tuple(map(slice, part.shape))]

    def index_put(self):
        indices, accumulate = self.indices(), self.random.random() < 0.5
        shape = self.model[indices].shape
        kept = shape[self.random.integers(len(shape) + 1) :]
        values = self.values([length if self.random.random() < 0.8 else 1 for length in kept])
        given = tuple(placed(index, self.near) for index in indices)
        self.tensor.index_put_(given, placed(values, self.near), accumulate)
        stretched, rows = np.broadcast_to(values, shape), np.broadcast_arrays(*indices)
        for at in np.ndindex(rows[0].shape):
            row = tuple(index[at] for index in rows)
            self.model[row] = self.model[row] + stretched[at] if accumulate else stretched[at]

    def index_select(self):
        indices = self.indices()
        expected = self.model[indices]
        got = self.tensor.index_select(indices, out=self.output(expected.shape))
        np.testing.assert_array_equal(on_host(got), expected)


@pytest.mark.parametrize("path", ["local", "shm", "tcp", "fabric"])
@in_a_process
def test_random_operations_agree_with_numpy(_, path):
    provider = "tcp;ofi_rxm" if path == "fabric" else None
    settings = {"transport": path.replace("local", "auto"), "fabric_provider": provider}
    owner, guest = xfer.Endpoint(**settings), xfer.Endpoint(**settings)

    def reach(array):
        return xfer.Tensor(array) if path == "local" else guest.attach(owner.expose(array, True))

    random = np.random.default_rng(len(path))
    operations = [Case.clone, Case.assemble, Case.assemble_from_itself, Case.index_put]
    for near in ("heap", "device"):
        for far in ("heap", "xfer", "device"):
            for _ in range(25):
                case = Case(random, reach, near, far)
                for operation in [*operations, Case.index_select] * 2:
                    operation(case)
                    np.testing.assert_array_equal(on_host(case.array), case.whole, str(operation))


@in_a_process
def test_reshape_is_a_view_just_where_numpys_is(_):
    random = np.random.default_rng(1)
    for _ in range(300):
        whole = np.arange(96).reshape(4, 2, 1, 12)
        array = strided(whole, random)(whole)
        shape = [1, 1, 1]
        for factor in (2, 2, 2, 2, 2, 3):
            shape[random.integers(3)] *= factor if array.size // np.prod(shape) % factor == 0 else 1
        reshaped, expected = xfer.Tensor(array).reshape(-1, *shape[1:]), array.reshape(shape)
        np.testing.assert_array_equal(reshaped.clone(), expected)
        is_view = np.shares_memory(expected, whole)
        with contextlib.nullcontext() if is_view else pytest.raises(ValueError, match="clone it"):
            reshaped.view(shape, (0, 0, 0))


@in_a_process
def test_index_put_means_what_it_does_in_torch(_):
    rows, columns = torch.tensor([0, 2, 0, -1]), torch.tensor([1, 1, 1, 0], dtype=torch.int32)
    values = torch.arange(12.0).reshape(4, 3).to(torch.bfloat16) / 3
    for accumulate in (False, True):
        ours, theirs = (torch.ones(3, 2, 3, dtype=torch.bfloat16) for _ in range(2))
        tensor = xfer.Tensor(ours).index_put_([rows, columns], values, accumulate)
        assert torch.equal(tensor.clone(), theirs.index_put_((rows, columns), values, accumulate))


@in_a_process
def test_indices_in_an_overhang_read_zeros_and_write_nothing(_):
    array = np.arange(6).reshape(3, 2)
    tile = xfer.Tensor(array).view((3, 3), (1, 0))
    assert tile.index_select([0, -1]).tolist() == [[2, 3, 0], [0, 0, 0]]
    tile.index_put_([1, 2], 9)
    assert array.tolist() == [[0, 1], [2, 3], [9, 9]]
    assert tile.index_select([]).shape == (0, 3)


@in_a_process
def test_requests_keep_their_arrays_and_handles_theirs(_):
    with xfer.Endpoint() as endpoint:
        target = np.zeros(1 << 20, np.int32)
        exposed = weakref.ref(target)
        handle = endpoint.expose(target, writable=True)
        remote = endpoint.attach(handle)
        remote.write(np.arange(1 << 20, dtype=np.int32), 0, 0, 4 << 20, notify="dropped")
        assert endpoint.notification(60) == b"dropped"
        assert target[-1] == (1 << 20) - 1
        del target
        got = bytearray(8)
        batch = remote.prepare_read(got, [4, 0], np.array([8, 12], np.uint8), 4)
        request = batch.post(notify=b"\0")
        request.wait(60)
        assert request.done()
        assert np.frombuffer(got, np.int32).tolist() == [3, 2]
        assert (endpoint.notification(), endpoint.notification(0)) == (b"\0", None)
        assert exposed() is not None
        endpoint.revoke(handle)
        gc.collect()
        assert exposed() is None
    with pytest.raises(xfer.ArgumentError, match="closed"):
        endpoint.attach(handle)


@in_a_process
def test_a_failure_that_nobody_waits_for_is_a_warning(_):
    endpoint = xfer.Endpoint()
    remote = endpoint.attach(handle := endpoint.expose(bytearray(4), writable=True))
    endpoint.revoke(handle)
    with pytest.warns(RuntimeWarning, match="revoked"):
        remote.write(b"1234", 0, 0, 4)


@in_a_process
def test_a_failed_request_is_done_and_only_a_wait_raises(_):
    endpoint = xfer.Endpoint()
    remote = endpoint.attach(handle := endpoint.expose(bytearray(4), writable=True))
    endpoint.revoke(handle)
    request = remote.write(b"1234", 0, 0, 4)
    wait_until(request.done)
    with pytest.raises(xfer.Error, match="revoked"):
        request.wait()
    assert request.done() is True


@in_a_process
def test_closing_ends_another_threads_wait_for_a_notification(_):
    with ThreadPoolExecutor() as pool:
        with xfer.Endpoint() as endpoint:
            waiting = pool.submit(endpoint.notification)
            assert endpoint.notification(0.05) is None
        assert "closed" in str(waiting.exception(60))


@in_a_process
def test_wrong_arguments_are_named(_):
    endpoint, local = xfer.Endpoint(), np.zeros(4, np.float32)
    handle = endpoint.expose(np.zeros((2, 2), np.float32), writable=True)
    remote = endpoint.attach(handle)
    for call, text in [
        (lambda: endpoint.expose(b"constant", writable=True), "read-only"),
        (lambda: endpoint.expose(np.zeros(2, bool)), "cannot be of bool"),
        (lambda: endpoint.attach(handle.hex()), "is a str"),
        (lambda: remote.read(b"abcd", 0, 0, 4), "read-only"),
        (lambda: remote.read(local[::2], 0, 0, 4), "contiguous"),
        (lambda: remote.read(local, [0, 4], [0], 4), "entries"),
        (lambda: remote.read(local, -4, 0, 4), "local_offsets"),
        (lambda: remote.read(local, 0, 0, 1.5), "lengths"),
        (lambda: remote.read(local, 0, 0, 4, timeout=0), "timeout"),
        (lambda: remote.view((1,), (0, 0)), "2 axes"),
        (lambda: remote.view((1, 1), (0, -1)), "negative"),
        (lambda: remote.reshape(-1, 3), "elements"),
        (lambda: remote.clone(out=local), "out is"),
        (lambda: remote.clone(local), "positional"),
        (lambda: remote.index_select([0], local), "positional"),
        (lambda: remote.read(local, 0, 0, 4, "read"), "positional"),
        (lambda: remote.index_put_([0], np.zeros(2)), "fp64"),
        (lambda: remote.index_put_([0.5], 1), "type of index"),
        (lambda: remote.index_select((0, 0, 0)), "3 axes"),
    ]:
        with pytest.raises(xfer.ArgumentError, match=text):
            call()
    for call, status in [
        (lambda: endpoint.attach(handle[:-9]), xfer.Status.BAD_HANDLE),
        (lambda: endpoint.attach(os.urandom(5000)), xfer.Status.BAD_HANDLE),
        (
            lambda: remote.read(local, 0, np.array([1 << 63], np.uint64), 4),
            xfer.Status.OUT_OF_RANGE,
        ),
        (lambda: remote.index_put_([-3], 1), xfer.Status.OUT_OF_RANGE),
    ]:
        with pytest.raises(xfer.Error) as raised:
            call()
        assert raised.value.status == status
