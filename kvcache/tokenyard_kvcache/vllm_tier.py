"""The store as a secondary tier of vLLM's `OffloadingConnector`, which owns host memory and copies.

These `kv_transfer_params` are understood:

    max_fetch_tokens   load at most this much from Redis
    one_off_from       from this token on the prompt will not come again: evict that part first
    do_remote_decode   vLLM's hand-over. The reply's parameters name a mark, left once the prompt's
                       saves have landed, and a request that is given them waits for that mark.
"""

import copy
import glob
import logging
import secrets
import threading
from pathlib import Path
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.platforms import current_platform
from vllm.v1.kv_offload.base import LookupResult, Medium, OffloadPolicy
from vllm.v1.kv_offload.cpu.policies.lru import LRUCachePolicy
from vllm.v1.kv_offload.tiering.base import (
    JobResult,
    SecondaryTierManager,
    SecondaryTierRequestContext,
)
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

from tokenyard_kvcache import identity, vllm_identity
from tokenyard_kvcache.settings import TierSettings
from tokenyard_kvcache.store import Block, BlockStore
from tokenyard_kvcache.transfers import RequestState, Transfers
from tokenyard_kvcache.vllm_cpu import HostCopier

_MARK = "tokenyard_hand_over"
_VERDICTS = {True: LookupResult.HIT, False: LookupResult.MISS, None: LookupResult.RETRY}
log = logging.getLogger(__name__)


class TokenyardConnector(OffloadingConnector):
    """A tier is told neither which model it serves nor a request's adapter. This tells it."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(_with_tier(vllm_config), role, kv_cache_config)
        if self.connector_scheduler is not None:
            [self._tier] = self.connector_scheduler.manager.secondary_tiers
            _unlink_host_memory(self._tier)
            threading.Thread(target=self._tier.join, args=[vllm_config], daemon=True).start()

    @classmethod
    def build_prom_metrics(cls, vllm_config: Any, *others: Any) -> Any:
        return super().build_prom_metrics(_with_tier(vllm_config), *others)

    def on_new_request(self, request: Any) -> None:
        if not isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params = None  # `vllm_xargs` lets a client put anything there.
        params, adapter = request.kv_transfer_params or {}, request.lora_request
        state = RequestState(
            uses_store=not adapter or identity.is_content_addressed(adapter.lora_path)
        )
        if type(limit := params.get("max_fetch_tokens")) is int:
            state.fetch_tokens = limit
        state.one_off_from = _one_off_from(params)
        if self._tier.settings.hands_over and params.get("do_remote_decode"):
            if state.uses_store and self._tier.transfers.store:
                state.publishes = secrets.token_hex(16)
        elif isinstance(mark := params.get(_MARK), str):
            state.awaits = mark[:64]
        self._tier.requests[request.request_id] = state
        super().on_new_request(request)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        state = self._tier.requests.get(request.request_id)
        keeps_blocks, params = super().request_finished(request, block_ids)
        return keeps_blocks, {_MARK: state.publishes} if state and state.publishes else params

    request_finished_all_groups = request_finished


# Beside NIXL, vLLM finds the owner of each connector's statistics by its class's name.
KVConnectorFactory.register_connector(TokenyardConnector.__name__, __name__, "TokenyardConnector")


def _unlink_host_memory(tier: Any) -> None:
    """All processes have mapped it. Left there, it would outlive a crash and fill /dev/shm."""
    path = Path(tier._offloading_spec._scheduler_mmap.mmap_path)
    for segment in path.parent.glob(f"{glob.escape(path.name)}*"):
        segment.unlink(missing_ok=True)


def _with_tier(vllm_config: Any) -> Any:
    config = copy.copy(vllm_config)
    config.kv_transfer_config = transfer = copy.copy(config.kv_transfer_config)
    extra = transfer.kv_connector_extra_config
    if "eviction_policy" not in extra:
        policy = {"eviction_policy": OneOffFirst.__name__, "cache_policy_module_path": __name__}
        extra = extra | policy
    transfer.kv_connector_extra_config = extra | {
        "spec_name": Spec.__name__,
        "spec_module_path": __name__,
        "secondary_tiers": [{"type": RedisTier.__name__, "module_path": __name__}],
    }
    return config


class Spec(TieringOffloadingSpec):
    def get_worker(self, kv_caches: Any) -> Any:
        if current_platform.is_cpu():
            return HostCopier(self, kv_caches)
        return super().get_worker(kv_caches)


class OneOffFirst(LRUCachePolicy):
    """The host tier's order of eviction: what one-off prompts added, then the least recently used.

    vLLM's own leases protect blocks instead. One for every turn would cost a record for each block.
    """

    def on_request_finished(
        self, key_groups: Any, insertion_only_keys: Any, reused_keys: Any, req_context: Any
    ) -> None:
        super().on_request_finished(key_groups, insertion_only_keys, reused_keys, req_context)
        first = _one_off_from(req_context.kv_transfer_params or {})
        for key in insertion_only_keys:
            if key not in self.chunks or _block(key, req_context).end_token <= first:
                continue
            # Below every other rank, and still in their own order.
            self._ranks[key] = -1, self._ranks[key][0]
            if key in self._evictable:
                self._push_evictable(key)


class RedisTier(SecondaryTierManager):
    """Redis as a tier below host memory. vLLM's scheduler owns one while the engine runs."""

    medium = Medium.STORAGE

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        spec = self._offloading_spec
        self.settings = TierSettings.read(spec.extra_config)
        self.requests: dict[str, RequestState] = {}
        self._memory = self._primary_kv_view.cast("B")
        self._chunk_tokens = max(spec.tokens_per_block) * spec.blocks_per_chunk
        self.transfers = Transfers(self.settings.timeout_s, len(self._memory) // 2)
        self._loading: dict[int, Any] = {}

    def join(self, vllm_config: Any) -> None:
        """Hashing a folder of weights takes a while, and the server answers meanwhile."""
        try:
            name = vllm_identity.namespace(vllm_config, self._offloading_spec)
        except Exception as error:
            log.warning("Serving without Redis, since the model cannot be identified: %s", error)
            return
        self.transfers.store = BlockStore(self.settings.addresses, name, self.settings.timeout_s)
        log.info("Sharing KV through Redis, in the namespace %s", name)

    def on_new_request(self, req_context: Any) -> Any:
        # Also offered what it already had, a server refills a flushed Redis and keeps ranks fresh.
        return SecondaryTierRequestContext(policy=OffloadPolicy.REQUEST_LEVEL)

    def lookup(self, key: bytes, req_context: Any) -> Any:
        return _VERDICTS[self.transfers.holds(self._request(req_context), _block(key, req_context))]

    def on_schedule_end(self, context: Any) -> None:
        self.transfers.flush()

    def submit_load(self, job: Any) -> None:
        self._loading[job.job_id] = job.keys
        self.transfers.load(job.job_id, self._request(job.req_context), self._blocks(job))

    def submit_store(self, job: Any) -> None:
        self.transfers.save(job.job_id, self._request(job.req_context), self._blocks(job))

    def get_finished_jobs(self) -> list[Any]:
        results = []
        for job, is_load, succeeded, moved_bytes, busy_s in self.transfers.finished():
            keys = self._loading.pop(job) if is_load else ()
            loaded = [key for key, has in zip(keys, succeeded, strict=False) if has]
            results.append(JobResult(job, all(succeeded), loaded or None, busy_s, moved_bytes))
        return results

    def on_request_finished(self, req_context: Any) -> None:
        if request := self.requests.pop(req_context.req_id, None):
            self.transfers.end(request)

    def has_pending_work(self) -> bool:
        return self.transfers.open_jobs > 0

    def drain_jobs(self) -> None:
        self.transfers.drain()

    def shutdown(self) -> None:
        self.transfers.close()
        self._memory.release()

    @classmethod
    def config_info_keys(cls, tier_config: Any) -> tuple[str, ...]:
        return "tokenyard_host_tokens", "tokenyard_token_bytes"

    def config_info(self) -> dict[str, int]:
        """On the metrics page, where a gateway finds out that the server has the tier."""
        spec = self._offloading_spec
        groups = len(spec.tokens_per_block)
        return {
            "tokenyard_host_tokens": spec.num_chunks * self._chunk_tokens // groups,
            "tokenyard_token_bytes": self.block_size_bytes * groups // self._chunk_tokens,
        }

    def _request(self, req_context: Any) -> RequestState:
        return self.requests.get(req_context.req_id) or RequestState(uses_store=False)

    def _blocks(self, job: Any) -> list[Block]:
        size = self.block_size_bytes
        return [
            _block(key, job.req_context)._replace(memory=self._memory[at * size : (at + 1) * size])
            for key, at in zip(job.keys, job.chunk_ids.tolist(), strict=True)
        ]


def _one_off_from(params: dict[str, Any]) -> float:
    return first if type(first := params.get("one_off_from")) is int else float("inf")


def _block(key: bytes, req_context: Any) -> Block:
    return Block(key, req_context.get_offload_key_position(key) or 0)
