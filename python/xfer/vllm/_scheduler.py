"""The scheduler's half of the KV connector: which blocks to load, and which to save."""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata
from vllm.logger import init_logger

from xfer._errors import Error
from xfer.vllm._keys import Worker, key_of, prefix_of
from xfer.vllm._options import ConnectorOptions

_LOG = init_logger("vllm.xfer")

Blocks = dict[str, int]  # The name of each block in the store, and its number in the cache.


@dataclasses.dataclass
class StepPlan(KVConnectorMetadata):  # type: ignore[misc]
    """What the workers do in one step. Requests are given by their ids."""

    step: int
    loads: dict[str, Blocks] = dataclasses.field(default_factory=dict)
    saves: dict[str, Blocks] = dataclasses.field(default_factory=dict)
    # Their blocks are reused in this step, so their saves must end first.
    preempted: set[str] = dataclasses.field(default_factory=set)
    # The scheduler keeps their blocks until the workers report that their saves have ended.
    finished: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class _Progress:
    request: Any
    saved_blocks: int = 0
    last_save: int = 0  # The step.
    has_loaded: bool = False


class BlockScheduler:
    def __init__(self, vllm_config: Any, options: ConnectorOptions) -> None:
        self._config = vllm_config
        self._options = options
        self._block_size: int = vllm_config.cache_config.block_size
        self._store = options.join(contributes=False)
        self._paused_until = 0.0
        self._prefix = ""
        self._workers: list[Worker] = []
        self._requests: dict[str, _Progress] = {}
        self._first_match: dict[str, int] = {}
        self._next = StepPlan(1)
        self._is_private = False
        self.saved_through = 0  # All workers have ended the saves of the steps up to this one.

    def set_layouts(self, layouts: Mapping[Worker, str]) -> None:
        self._prefix = prefix_of(self._config, self._options.revision, layouts)
        self._workers = sorted(layouts)
        _LOG.info("KV blocks are kept in the store at %s, as %s", self._store.address, self._prefix)

    def match(self, request: Any, computed_tokens: int) -> int:
        """Returns how many tokens after the computed ones the store has, for all workers."""
        progress = self._requests.get(request.request_id)
        # A load is not tried twice: a block may be listed and yet be out of reach.
        if not self._options.loads or self._is_paused() or (progress and progress.has_loaded):
            return 0
        first = self._first_match[request.request_id] = computed_tokens // self._block_size
        # The last token is computed in any case, for its logits.
        names = self._names(request, first, (request.num_tokens - 1) // self._block_size)
        try:
            found = self._store.batch_object_size(
                [key_of(name, worker) for name in names for worker in self._workers]
            )
        except Error as error:
            pause = self._options.pause
            _LOG.warning("Serving without the store for %g s: %s", pause, error)
            self._paused_until = time.monotonic() + pause
            return 0
        present = next((at for at, result in enumerate(found) if not result), len(found))
        return present // len(self._workers) * self._block_size

    def admit(self, request: Any, block_ids: Sequence[int], tokens_to_load: int) -> None:
        progress = self._requests.setdefault(request.request_id, _Progress(request))
        first = self._first_match.pop(request.request_id, 0)
        if tokens_to_load > 0:
            progress.has_loaded = True
            end = first + tokens_to_load // self._block_size
            self._next.loads[request.request_id] = self._blocks(request, block_ids, first, end)

    def plan(self, output: Any, block_ids_of: Callable[[str], Sequence[int]]) -> StepPlan:
        plan, self._next = self._next, StepPlan(self._next.step + 1)
        plan.preempted = set(output.preempted_req_ids or ())
        for request_id in plan.preempted & self._requests.keys():
            progress = self._requests[request_id]
            progress.saved_blocks = progress.last_save = 0
            progress.has_loaded = request_id in plan.loads
        if not self._options.saves or self._is_paused():
            return plan
        for request_id, scheduled in output.num_scheduled_tokens.items():
            progress = self._requests[request_id]
            request, first = progress.request, progress.saved_blocks
            computed = (request.num_computed_tokens + scheduled) // self._block_size
            # Blocks that the store has are put too, which costs no copy and counts as their use.
            if (end := min(computed, len(request.block_hashes))) > first:
                plan.saves[request_id] = self._blocks(request, block_ids_of(request_id), first, end)
                progress.saved_blocks, progress.last_save = end, plan.step
        return plan

    def finish(self, request_id: str) -> bool:
        """Returns whether a worker may still be reading the request's blocks."""
        self._first_match.pop(request_id, None)
        progress = self._requests.pop(request_id, None)
        if progress is None or progress.last_save <= self.saved_through:
            return False
        self._next.finished.add(request_id)
        return True

    def reset(self) -> None:
        """The weights may have changed in place, so from now on the server shares no blocks."""
        if self._is_private:
            with contextlib.suppress(Error):  # They would be evicted in time.
                self._store.remove_prefix(self._prefix)
        self._prefix, self._is_private = f"vllm/private/{secrets.token_hex(16)}/", True
        _LOG.info("The cache was reset, so KV blocks are now kept as %s", self._prefix)

    def close(self) -> None:
        self._store.close()

    def _is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def _names(self, request: Any, first: int, end: int) -> list[str]:
        """vLLM's hash of a block covers all tokens up to its end, the salt and the LoRA."""
        return [self._prefix + each.hex() for each in request.block_hashes[first:end]]

    def _blocks(self, request: Any, block_ids: Sequence[int], first: int, end: int) -> Blocks:
        return dict(zip(self._names(request, first, end), block_ids[first:end], strict=True))
