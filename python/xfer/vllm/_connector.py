"""vLLM's KV connector on the store. Its scheduler and each worker have one half of it."""

import dataclasses
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorRole,
    KVConnectorWorkerMetadata,
)

from xfer.vllm._options import ConnectorOptions, require_full_attention
from xfer.vllm._scheduler import BlockScheduler, StepPlan
from xfer.vllm._worker import BlockMover


@dataclasses.dataclass
class CacheLayout(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """How a worker lays out its blocks."""

    text: str


@dataclasses.dataclass
class SavedThrough(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """The last step up to which all saves have ended."""

    step: int

    def aggregate(self, other: "SavedThrough") -> "SavedThrough":
        return SavedThrough(min(self.step, other.step))


class XferConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """Keeps the KV cache of prefixes in the store, where all servers of the model find it."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        require_full_attention(vllm_config, kv_cache_config)
        options = ConnectorOptions.of(self._kv_transfer_config)
        # The store is a cache, so a block that is gone must not fail its request.
        self._kv_transfer_config.kv_load_failure_policy = "recompute"
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = BlockScheduler(vllm_config, options)
        else:
            self._mover = BlockMover(options, kv_cache_config.num_blocks)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        (self._scheduler if self.role == KVConnectorRole.SCHEDULER else self._mover).close()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, CacheLayout]) -> None:
        self._scheduler.set_layouts({worker: each.text for worker, each in metadata.items()})

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> StepPlan:
        return self._scheduler.plan(
            scheduler_output, lambda request_id: self._kv_cache_manager.get_block_ids(request_id)[0]
        )

    def update_connector_output(self, connector_output: Any) -> None:
        if (report := connector_output.kv_connector_worker_meta) is not None:
            self._scheduler.saved_through = report.step

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        return self._scheduler.finish(request.request_id), None

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # In a worker. Whole blocks move in the background, so nothing happens for single layers.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._mover.set_caches(kv_caches)

    def get_handshake_metadata(self) -> CacheLayout:
        return CacheLayout(self._mover.layout)

    def handle_preemptions(self, kv_connector_metadata: StepPlan) -> None:
        self._mover.end_saves(kv_connector_metadata.preempted)

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        self._mover.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        self._mover.start_saves(self._get_connector_metadata())

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        return self._mover.take_saved(), self._mover.take_loaded()

    def build_connector_worker_meta(self) -> SavedThrough:
        return SavedThrough(self._mover.saved_through)

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._mover.take_failed_blocks()
