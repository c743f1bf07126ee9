"""What one model's demand asks of a GPU, by the latency model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import ceil, inf, log2

from tokenyard_autoscaler.decision import Place
from tokenyard_autoscaler.observed import ModelObservation, Pool, Targets
from tokenyard_autoscaler.policies.capacity import Sizes, capacity
from tokenyard_autoscaler.policies.traffic import TrafficHistory
from tokenyard_autoscaler.sharing.crowding import GuestLoad
from tokenyard_autoscaler.sharing.usage import ModelActivity
from tokenyard_autoscaler.shortlist import on_target
from tokenyard_core.offerings import Offering
from tokenyard_core.offerings.footprints import Footprint
from tokenyard_core.wire.demand import PoolSpeed

_SLIGHT_WORK = 0.05
_OPEN_IN_A_GPU = 16.0
"""Requests, for a model of unknown speed."""
_KV_SPARE = 3.0
_WORTH_THE_WHOLE_CONTEXT = 0.1
"""Of the GPU. For no more than this, a place holds the longest prompts before any has come."""
_USUAL_TTFT_S, _USUAL_TPOT_S = 10.0, 0.1
"""To keep to where a model states no target."""
_USUAL_TOKENS = 1024.0, 0.0, 256.0
_USUAL_REQUEST_S = 2.0


@dataclass(frozen=True)
class GpuDemand:
    """It lives for one step, and works out nothing until it is asked."""

    model: ModelObservation
    pools: Mapping[str, Pool]
    usage: ModelActivity
    traffic: TrafficHistory
    context_tokens: int
    learned: Mapping[str, PoolSpeed]
    """By offering, on GPUs that it had to itself."""
    tolerance: float = 1.0
    """The part of its allowed misses that neighbours may be predicted to cost it."""

    @cached_property
    def footprints(self) -> dict[str, Footprint]:
        found = self.model.sharing.footprints if self.model.sharing else {}
        return {pool: each for pool, each in found.items() if pool in self.pools}

    @cached_property
    def choices(self) -> dict[str, GuestLoad]:
        """By pool: what it would be in a new place. Its only place is kept off spot nodes."""
        able = on_target({it.name for it in self.offerings}, self._speeds, self.model.targets)
        tokens = doubled_to(self.context_tokens), doubled_to(_KV_SPARE * self._kv_tokens)
        found = {
            pool: self.as_guest(pool, share)
            for pool, each in self.footprints.items()
            if each.offering.name in able
            and _holds(each, share := _share(each, *tokens), self.context_tokens)
        }
        return {pool: it for pool, it in found.items() if not self.pools[pool].is_spot} or found

    @property
    def why_it_cannot_share(self) -> str | None:
        prints, tokens = self.footprints.values(), self.context_tokens
        if self.choices:
            return None
        if not prints:
            return "It cannot share, since no single GPU of its pools holds it."
        if not any(_holds(each, each.stated_share or 1.0, tokens) for each in prints):
            return f"It cannot share, since one GPU does not hold its prompts of {tokens:,} tokens."
        return "It cannot share, since one GPU is too slow for its SLO."

    def as_guest(self, pool: str, memory_share: float) -> GuestLoad:
        footprint, usage, targets = self.footprints[pool], self.usage, self.model.targets
        speed = self._speeds.get(footprint.offering.name)
        step_s = speed.step.least_s if speed else 0.0
        prefill_s, work_s = self._work_s(speed) if speed else (0.0, 0.0)
        return GuestLoad(
            memory_share,
            footprint.asleep_share,
            footprint.host_bytes,
            footprint.wake_s,
            usage.presence,
            request_s=work_s + step_s * self._tokens[2] or _USUAL_REQUEST_S,
            prefill_s=prefill_s,
            step_s=step_s,
            work=usage.long_per_s / max(usage.long_presence, 1e-3) * work_s,
            ttft_s=targets.ttft_s or _USUAL_TTFT_S,
            tpot_s=targets.tpot_s or max(_USUAL_TPOT_S, 2 * step_s),
            attainment=1 - (1 - targets.attainment) * self.tolerance,
        )

    def gpus_needed(self, rate_per_s: float, place: Place | None) -> float:
        """Where it lives, or else in the pool that suits it best."""
        pools = [place.pool] if place else self.choices
        return min((self._gpus_in(pool, rate_per_s) for pool in pools), default=inf)

    def has_outgrown(self, place: Place) -> bool:
        """Whether a place elsewhere would hold what this one does not."""
        footprint, guest = self.footprints[place.pool], self.choices.get(place.pool)
        if _holds(footprint, place.memory_share, self.context_tokens, self._kv_tokens):
            return False
        return guest is None or guest.memory_share > place.memory_share

    @cached_property
    def offerings(self) -> tuple[Offering, ...]:
        """Its own, and one whole GPU of each pool that it could share."""
        return *self.model.offerings, *(each.offering for each in self.footprints.values())

    @cached_property
    def sizes(self) -> Sizes | None:
        return self.traffic.sizes()

    @cached_property
    def _speeds(self) -> dict[str, PoolSpeed]:
        guessed = {it.name: PoolSpeed(it.step, it.kv_tokens) for it in self.offerings if it.step}
        return {name: self.learned.get(name, each) for name, each in guessed.items()}

    @cached_property
    def _tokens(self) -> tuple[float, ...]:
        """A mean request's prompt, the cached part of that, and its answer."""
        if (sizes := self.sizes) is None:
            return _USUAL_TOKENS
        columns = sizes.prompt_tokens, sizes.cached_tokens, sizes.output_tokens
        return tuple(float(sizes.share @ each) for each in columns)

    @property
    def _kv_tokens(self) -> float:
        """What its requests hold while it is present."""
        prompt, _, output = self._tokens
        return self.usage.open_when_present * (prompt + output)

    def _work_s(self, speed: PoolSpeed) -> tuple[float, float]:
        """A mean request's prefill, and all that it adds to steps."""
        prompt, cached, output = self._tokens
        prefill_s = speed.step.prefill_s(max(prompt - cached, 1), cached)
        return prefill_s, prefill_s + output * speed.step.decode_s(prompt + output / 2)

    def _gpus_in(self, pool: str, rate_per_s: float) -> float:
        speed = self._speeds.get(self.footprints[pool].offering.name)
        if speed is None:
            return self.usage.short_presence * self.usage.open_when_present / _OPEN_IN_A_GPU
        work = rate_per_s * self._work_s(speed)[1]
        if work < _SLIGHT_WORK or self.sizes is None:
            return work
        # Waits are judged by `crowding`. This is about throughput.
        targets = Targets(None, self.model.targets.tpot_s, self.model.targets.attainment)
        found = capacity(self.sizes, {pool: speed}, targets, rate_per_s)
        return rate_per_s * float(found.replica_s[pool].sum())


def doubled_to(tokens: float) -> int:
    return int(2 ** ceil(log2(max(tokens, 1))))


@lru_cache(maxsize=4096)
def _share(footprint: Footprint, context_tokens: int, kv_tokens: int) -> float:
    share = footprint.share_for(context_tokens, kv_tokens) or 1.0
    whole = footprint.share_for(footprint.offering.context_tokens or 0, kv_tokens) or 1.0
    return max(whole, share) if whole - share <= _WORTH_THE_WHOLE_CONTEXT else share


def _holds(footprint: Footprint, share: float, context_tokens: int, kv_tokens: float = 0) -> bool:
    room = footprint.room(share)
    return room is None or (room.context_tokens >= context_tokens and room.tokens >= kv_tokens)
