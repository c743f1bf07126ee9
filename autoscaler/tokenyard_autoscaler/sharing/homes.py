"""Whether a model that may share GPUs should do so now, and what it would be as a guest.

It gets replicas of its own when it has needed `BUSY` of a GPU for a while, and goes back when it
has needed under `QUIET` for much longer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil, inf, log2

from msgspec import structs

from tokenyard_autoscaler.decision import Place
from tokenyard_autoscaler.observed import Host, ModelObservation, Pool, Targets
from tokenyard_autoscaler.policies.capacity import Sizes, capacity
from tokenyard_autoscaler.policies.daily import DAY_S
from tokenyard_autoscaler.policies.traffic import TrafficHistory
from tokenyard_autoscaler.sharing.crowding import Guest
from tokenyard_autoscaler.sharing.usage import Home, Lodging, Usage, open_requests
from tokenyard_autoscaler.shortlist import on_target
from tokenyard_autoscaler.state import ModelState
from tokenyard_core.offerings.footprints import Footprint
from tokenyard_core.wire.demand import PoolSpeed

BUSY, QUIET = 0.7, 0.35
BUSY_FOR_S, QUIET_FOR_S = 30.0, 600.0
_RETRY_FAILED_S = 3600.0
_LONGEST_START_S = 1800.0
_CONTEXT_MEMORY_DAYS = 3
_SLIGHT_WORK = 0.02
_OPEN_IN_A_GPU = 16.0
"""Requests, for a model of unknown speed."""
_KV_SPARE = 3.0
_WORTH_THE_WHOLE_CONTEXT = 0.1
"""Of the GPU. For no more than this, a place holds the longest prompts before any has come."""
_USUAL_TARGETS = 10.0, 0.1
"""The TTFT and TPOT to keep to where a model states none."""
_USUAL_TOKENS = 1024.0, 256.0
_USUAL_REQUEST_S = 2.0


@dataclass(frozen=True)
class Member:
    """One model of a group, as one step sees it."""

    model: ModelObservation
    state: ModelState
    usage: Usage
    lodging: Lodging
    pools: Mapping[str, Pool]
    hosts: Mapping[str, Host]
    """Its group's."""

    @property
    def footprints(self) -> Mapping[str, Footprint]:
        assert self.model.sharing
        return self.model.sharing.footprints

    @property
    def traffic(self) -> TrafficHistory:
        return self.state.traffic

    @cached_property
    def serving(self) -> list[Place]:
        name = self.model.name
        return [
            Place(host.name, host.pool, host.guests[name])
            for host in self.hosts.values()
            if name in host.serving and name in host.guests and not host.is_terminating
        ]

    @property
    def is_at_home(self) -> bool:
        if self.lodging.home == "own":
            return bool(self.model.ready)
        place = self.lodging.place
        return place is not None and any(each.host == place.host for each in self.serving)

    @cached_property
    def sizes(self) -> Sizes | None:
        return self.traffic.sizes()

    @cached_property
    def speeds(self) -> dict[str, PoolSpeed]:
        """By offering. They are those of a GPU that it has to itself."""
        offerings = *self.model.offerings, *(each.offering for each in self.footprints.values())
        guessed = {it.name: PoolSpeed(it.step, it.kv_tokens) for it in offerings if it.step}
        return {name: self.state.saved.speeds.get(name, it) for name, it in guessed.items()}

    @cached_property
    def choices(self) -> dict[str, Guest]:
        """By pool: what it would be in a new place. A lone place is kept off spot nodes."""
        offerings = *self.model.offerings, *(each.offering for each in self.footprints.values())
        able = on_target({each.name for each in offerings}, self.speeds, self.model.targets)
        context_tokens, kv_tokens = self.lodging.context_tokens, _KV_SPARE * self.kv_tokens
        found = {
            pool: self.as_guest(pool, share)
            for pool, each in self.footprints.items()
            if pool in self.pools
            and each.offering.name in able
            and (share := _share(each, _doubled_to(context_tokens), _doubled_to(kv_tokens)))
            and _holds(each, share, context_tokens, 0)
        }
        return {pool: it for pool, it in found.items() if not self.pools[pool].is_spot} or found

    @property
    def kv_tokens(self) -> float:
        """What its requests hold while it is present."""
        return self.usage.open_when_present * sum(self._tokens)

    @cached_property
    def _tokens(self) -> tuple[float, float]:
        """Of a mean prompt and answer."""
        if (sizes := self.sizes) is None:
            return _USUAL_TOKENS
        return float(sizes.share @ sizes.prompt_tokens), float(sizes.share @ sizes.output_tokens)

    def as_guest(self, pool: str, memory_share: float) -> Guest:
        footprint, usage, targets = self.footprints[pool], self.usage, self.model.targets
        speed = self.speeds.get(footprint.offering.name)
        step_s = speed.step.base_s if speed else 0.0
        prefill_s, work_s = self._work_s(speed) if speed else (0.0, 0.0)
        return Guest(
            memory_share,
            footprint.asleep_share,
            footprint.host_bytes,
            footprint.wake_s,
            usage.presence,
            request_s=work_s + step_s * self._tokens[1] or _USUAL_REQUEST_S,
            prefill_s=prefill_s,
            step_s=step_s,
            work=usage.long_per_s / max(usage.long_presence, 1e-3) * work_s,
            ttft_s=targets.ttft_s or _USUAL_TARGETS[0],
            tpot_s=targets.tpot_s or max(_USUAL_TARGETS[1], 2 * step_s),
            attainment=targets.attainment,
        )

    def _work_s(self, speed: PoolSpeed) -> tuple[float, float]:
        """A mean request's prefill, and all that it adds to steps."""
        (prompt, output), sizes = self._tokens, self.sizes
        cached = float(sizes.share @ sizes.cached_tokens) if sizes else 0.0
        prefill_s = speed.step.prefill_s(max(prompt - cached, 1), cached)
        return prefill_s, prefill_s + output * speed.step.decode_s(prompt + output / 2)

    def gpus_needed(self) -> float:
        """By its present rate: where it lives, or else in the pool that suits it best."""
        if not self.traffic.has_rate or self.sizes is None:
            return 0.0
        place = self.lodging.place
        pools = [place.pool] if place and place.pool in self.footprints else self.choices
        rate = self.traffic.rate_per_s(BUSY_FOR_S)
        return min((self._gpus_for(rate, pool, self.sizes) for pool in pools), default=inf)

    def _gpus_for(self, rate_per_s: float, pool: str, sizes: Sizes) -> float:
        speed = self.speeds.get(self.footprints[pool].offering.name)
        if speed is None:
            return self.usage.short_presence * self.usage.open_when_present / _OPEN_IN_A_GPU
        if (work := rate_per_s * self._work_s(speed)[1]) < _SLIGHT_WORK:
            return work
        # Waits are judged by `crowding`. This is about throughput.
        targets = Targets(None, self.model.targets.tpot_s, self.model.targets.attainment)
        found = capacity(sizes, {pool: speed}, targets, rate_per_s)
        return rate_per_s * float(found.replica_s[pool].sum())

    def has_outgrown(self, place: Place) -> bool:
        """Whether a place elsewhere would hold what this one does not."""
        footprint, guest = self.footprints[place.pool], self.choices.get(place.pool)
        if _holds(footprint, place.memory_share, self.lodging.context_tokens, self.kv_tokens):
            return False
        return guest is None or guest.memory_share > place.memory_share

    def going(self, home: Home, why: str, now: float) -> "Member":
        lodging = structs.replace(self.lodging, home=home, why=why, place=None, moved_at=now)
        usage = replace(self.usage, busy_since=inf, quiet_since=inf)
        return replace(self, lodging=lodging, usage=usage)


def member_of(
    model: ModelObservation,
    state: ModelState,
    pools: Mapping[str, Pool],
    hosts: Mapping[str, Host],
    now: float,
) -> Member:
    """With what has been seen since the last step."""
    lodging = state.saved.lodging or _adopted(model, hosts, now)
    usage = state.usage or Usage.inherited(lodging)
    member = Member(model, state, usage, lodging, pools, hosts)
    opened, traffic = open_requests(model), state.traffic
    can_serve = bool(member.serving or model.ready)
    if can_serve and traffic.heard:
        usage = usage.after(opened, traffic.just_offered, now)
    is_starting = not can_serve and now - lodging.moved_at < _LONGEST_START_S
    is_called = opened or traffic.just_offered
    if is_called or is_starting or traffic.whole_since == inf or usage.active_at is None:
        usage = replace(usage, active_at=now)
    return replace(member, usage=usage, lodging=usage.noted_in(_with_context(member, now)))


def _with_context(member: Member, now: float) -> Lodging:
    """Rounded up, so that a growing conversation is not a write for every turn."""
    lodging, day = member.lodging, int(now // DAY_S)
    tokens = max((report.context_tokens for report in member.model.reports), default=0)
    is_forgotten = lodging.context_tokens and day - lodging.context_day > _CONTEXT_MEMORY_DAYS
    if tokens > lodging.context_tokens or is_forgotten:
        limits = [each.offering.context_tokens or inf for each in member.footprints.values()]
        limits += [each.context_tokens or inf for each in member.model.offerings]
        kept = min([_doubled_to(tokens), *(each for each in limits if each >= tokens)])
        return structs.replace(lodging, context_tokens=int(kept), context_day=day)
    if 2 * tokens > lodging.context_tokens and day != lodging.context_day:
        return structs.replace(lodging, context_day=day)
    return lodging


def _adopted(model: ModelObservation, hosts: Mapping[str, Host], now: float) -> Lodging:
    """With nothing saved, it stays where it is found."""
    if any(model.placed.values()):
        return Lodging("own", "It has replicas of its own, until it is quiet.", moved_at=now)
    for host in sorted(hosts.values(), key=lambda host: model.name not in host.serving):
        if model.name in host.guests and not host.is_terminating:
            place = Place(host.name, host.pool, host.guests[model.name])
            return Lodging("host", "It was found on a shared GPU.", place, now)
    return Lodging("host", "It is new, and taken to be quiet.", moved_at=now)


def woken(member: Member, now: float) -> Member:
    """Asked at every step, since a request waits for the answer."""
    is_called = open_requests(member.model) or member.traffic.just_offered
    if member.lodging.home == "none" and (is_called or member.model.scaling.min_replicas):
        return member.going("host", "It is wanted again.", now)
    return member


def rehomed(member: Member, now: float) -> Member:
    lodging, scaling = member.lodging, member.model.scaling
    if lodging.home == "none":
        return member
    if why := _why_it_cannot_share(member):
        is_known = lodging.home == "own" and lodging.why == why
        return member if is_known else member.going("own", why, now)
    host = member.hosts.get(lodging.place.host) if lodging.place else None
    if host and member.model.name in host.failing:
        member = member.going("own", "Its engine kept failing on a shared GPU.", now)
        return replace(member, usage=replace(member.usage, quiet_since=now + _RETRY_FAILED_S))
    needed, usage = member.gpus_needed(), member.usage
    is_quiet = needed < QUIET and member.traffic.whole_since < inf
    usage = replace(
        usage,
        busy_since=min(usage.busy_since, now) if needed > BUSY else inf,
        quiet_since=(now if usage.quiet_since == inf else usage.quiet_since) if is_quiet else inf,
    )
    member = replace(member, usage=usage)
    if not scaling.min_replicas and now - (usage.active_at or 0) >= max(scaling.idle_s, 1e-9):
        return member.going("none", f"No request for {scaling.idle_s:g} s.", now)
    if lodging.home == "host" and now - usage.busy_since >= BUSY_FOR_S:
        why = f"It left its shared GPU, since its requests needed {needed:.0%} of one."
        return member.going("own", why, now)
    if lodging.home == "own" and now - usage.quiet_since >= QUIET_FOR_S:
        why = f"It has needed under {QUIET:.0%} of a GPU for {QUIET_FOR_S / 60:g} minutes."
        return member.going("host", why, now)
    return member


def _why_it_cannot_share(member: Member) -> str | None:
    if member.choices:
        return None
    usable = [each for pool, each in member.footprints.items() if pool in member.pools]
    if not usable:
        return "It cannot share, since no single GPU of its pools holds it."
    tokens = member.lodging.context_tokens
    if not any(_holds(each, each.stated_share or 1.0, tokens, 0) for each in usable):
        return f"It cannot share, since one GPU does not hold its prompts of {tokens:,} tokens."
    return "It cannot share, since one GPU is too slow for its SLO."


def _doubled_to(tokens: float) -> int:
    return int(2 ** ceil(log2(max(tokens, 1))))


@lru_cache(maxsize=4096)
def _share(footprint: Footprint, context_tokens: int, kv_tokens: int) -> float:
    share = footprint.share_for(context_tokens, kv_tokens) or 1.0
    whole = footprint.share_for(footprint.offering.context_tokens or 0, kv_tokens) or 1.0
    return max(whole, share) if whole - share <= _WORTH_THE_WHOLE_CONTEXT else share


def _holds(footprint: Footprint, share: float, context_tokens: int, kv_tokens: float) -> bool:
    room = footprint.room(share)
    return room is None or (room.context_tokens >= context_tokens and room.tokens >= kv_tokens)
