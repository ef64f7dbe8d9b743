"""A worker's half of the KV connector, which moves blocks between its cache and the store."""

import collections
import json
import os
import platform
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.logger import init_logger

from xfer._errors import Error, Status
from xfer._future import Future
from xfer._store import StoreResult
from xfer.vllm._keys import key_of
from xfer.vllm._options import ConnectorOptions
from xfer.vllm._scheduler import Blocks, StepPlan

_LOG = init_logger("vllm.xfer")

Batch = Future[list[StoreResult]]


class _Save(NamedTuple):
    step: int
    request_id: str
    batch: Batch


def _results_of(batch: Batch) -> list[StoreResult]:
    """Empty if the batch has failed as a whole."""
    try:
        return batch.wait()
    except Error as error:
        if error.status != Status.CANCELLED:
            _LOG.warning("The store has failed: %s", error)
        return []


class BlockMover:
    """An object is one block of all this worker's layers. It moves in place, with no copy."""

    def __init__(self, options: ConnectorOptions, blocks: int) -> None:
        self._options = options
        self._blocks = blocks
        self._store = options.join(contributes=True)
        self._worker = get_pp_group().rank_in_group, get_tp_group().rank_in_group
        self._loads: dict[str, tuple[Batch, Blocks]] = {}
        self._saves: collections.deque[_Save] = collections.deque()  # They end in this order.
        self._step = 0
        self._paused_until = 0.0
        self._finished: set[str] = set()
        self._failed_blocks: set[int] = set()

    def set_caches(self, caches: Mapping[str, torch.Tensor]) -> None:
        for name, cache in caches.items():
            if cache.shape[0] % self._blocks != 0 or not cache[0].is_contiguous():
                text = f"XferConnector needs each block of {name} to be contiguous"
                raise Error(f"{text}; it is {cache.shape}, {cache.stride()}", Status.UNSUPPORTED)
        # Layers may share a cache. A kernel may see one block as several smaller ones.
        distinct = {cache.data_ptr(): cache for _, cache in sorted(caches.items())}
        rows = [cache.view(torch.uint8).view(self._blocks, -1) for cache in distinct.values()]
        self._layers = [each.numpy() if each.is_cpu else each for each in rows]
        self._block_bytes = sum(each.shape[1] for each in rows)
        # The CPU's kernels pack a block in the way that its instructions need.
        processor = [platform.machine(), torch.backends.cpu.get_cpu_capability()]
        processor.append(str(torch.cpu._is_amx_tile_supported()))
        self.layout = json.dumps(
            [
                {
                    name: [each.device.type, str(each.dtype), each.shape[1:]]
                    for name, each in caches.items()
                },
                processor,
                os.environ.get("XFER_VLLM_COMPRESS", ""),
            ]
        )

    def start_loads(self, plan: StepPlan) -> None:
        for request_id, blocks in plan.loads.items():
            batch = self._store.batch_get_into_async(*self._objects(blocks.items()))
            self._loads[request_id] = batch, blocks

    def start_saves(self, plan: StepPlan) -> None:
        self._step = plan.step
        self._finished |= plan.finished
        if time.monotonic() < self._paused_until:
            return
        for request_id, blocks in plan.saves.items():
            # A block is of use only with those before it, so the first are to be evicted last.
            keys, values = self._objects(reversed(blocks.items()))
            batch = self._store.batch_put_from_async(keys, values, replicas=self._options.replicas)
            self._saves.append(_Save(plan.step, request_id, batch))

    @property
    def saved_through(self) -> int:
        return self._saves[0].step - 1 if self._saves else self._step

    def end_saves(self, request_ids: set[str]) -> None:
        theirs = [save for save in self._saves if save.request_id in request_ids]
        for save in [each for each in theirs if not each.batch.cancel()]:
            self._conclude(save.batch)
        for save in theirs:
            self._saves.remove(save)

    def take_saved(self) -> set[str]:
        """Returns the finished requests whose saves have all ended."""
        while self._saves and self._saves[0].batch.done():
            self._conclude(self._saves.popleft().batch)
        saved = self._finished - {save.request_id for save in self._saves}
        self._finished -= saved
        return saved

    def take_loaded(self) -> set[str]:
        loaded = {request_id for request_id, (batch, _) in self._loads.items() if batch.done()}
        for request_id in loaded:
            batch, blocks = self._loads.pop(request_id)
            if not (results := _results_of(batch)):
                for other, _ in self._loads.values():
                    other.cancel()
            arrived = {
                block
                for block, result in zip(blocks.values(), results, strict=False)
                if result and result.nbytes == self._block_bytes
            }
            self._failed_blocks |= set(blocks.values()) - arrived
        return loaded

    def take_failed_blocks(self) -> set[int]:
        failed, self._failed_blocks = self._failed_blocks, set()
        return failed

    def close(self) -> None:
        self._store.close()

    def _objects(self, blocks: Iterable[tuple[str, int]]) -> tuple[list[str], list[list[object]]]:
        named = list(blocks)
        keys = [key_of(name, self._worker) for name, _ in named]
        return keys, [[layer[block] for layer in self._layers] for _, block in named]

    def _conclude(self, save: Batch) -> None:
        results = _results_of(save)
        if not results:
            # Each of the others would hold its request's blocks for a whole timeout.
            self._paused_until = time.monotonic() + self._options.pause
            for each in self._saves:
                each.batch.cancel()
        elif any(result.status == Status.STORE_FULL for result in results):
            _LOG.warning_once("The store has no room for KV blocks; see segment_size and replicas")
