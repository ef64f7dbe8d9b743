"""The KV connector's options, and the models that it serves."""

import dataclasses
from typing import Any, Self

from vllm.v1.kv_cache_interface import FullAttentionSpec

from xfer._errors import ArgumentError, Error, Status
from xfer._store import Size, Store


@dataclasses.dataclass(frozen=True)
class ConnectorOptions:
    """The keys of `kv_connector_extra_config`, and the role. docs/serving.md describes them."""

    saves: bool
    loads: bool
    address: str | None = None
    config: str | None = None
    segment_size: Size | None = None
    listen: str | None = None
    replicas: int = 1
    timeout: float = 5
    revision: str | None = None

    @classmethod
    def of(cls, transfer_config: Any) -> Self:
        given = transfer_config.kv_connector_extra_config
        known = [field.name for field in dataclasses.fields(cls)][2:]
        if unknown := sorted(given.keys() - known):
            raise ArgumentError(
                f"kv_connector_extra_config has the unknown key {unknown[0]!r}; "
                f"XferConnector takes {', '.join(known)}"
            )
        if given.get("replicas", 1) not in range(1, 17):
            raise ArgumentError(f"replicas is {given['replicas']!r}; choose 1 to 16")
        return cls(transfer_config.is_kv_producer, transfer_config.is_kv_consumer, **given)

    @property
    def pause(self) -> float:
        """The seconds for which the store is left alone after it has failed to answer."""
        return 6 * self.timeout

    def join(self, *, contributes: bool) -> Store:
        return Store(
            self.address,
            self.segment_size if contributes else 0,
            listen=self.listen if contributes else None,
            config=self.config,
            timeout=self.timeout,
        )


def require_full_attention(vllm_config: Any, kv_cache_config: Any) -> None:
    """Refuses caches in which a block is not a function of the tokens up to its end alone."""

    def refuse(what: str) -> Error:
        return Error(f"XferConnector does not support {what}", Status.UNSUPPORTED)

    groups = kv_cache_config.kv_cache_groups
    if len(groups) != 1:
        raise refuse(f"a model with {len(groups)} kinds of KV cache")
    spec = groups[0].kv_cache_spec
    for each in getattr(spec, "kv_cache_specs", {"": spec}).values():
        if not isinstance(each, FullAttentionSpec) or each.non_causal:
            raise refuse(f"this model's {type(each).__name__}; it needs causal, full attention")
    speculation, parallel = vllm_config.speculative_config, vllm_config.parallel_config
    if speculation and "ngram" not in speculation.method:
        raise refuse(f"speculative decoding with {speculation.method}")
    if speculation and parallel.pipeline_parallel_size > 1:
        # vLLM then tells only the last stage when to save.
        raise refuse("speculative decoding together with pipeline parallelism")
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        raise refuse("context parallelism")
