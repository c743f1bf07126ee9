"""vLLM's scheduler, without I/O and without a clock.

The rules are those of vLLM's V1 engine:

- In each step every decoding job makes one token. What is left of the step's token budget goes
  to prefill, first come first served, and a prompt is cut into chunks where it does not fit.
- A job starts only when its whole prompt fits in the KV cache. It skips the leading blocks that
  are cached, but always computes its last token. Its last chunk yields its first output token.
- When the decoding jobs cannot all grow, the newest job is preempted: it loses its memory, goes
  to the head of the queue and is later recomputed. Nothing starts in a step that preempted.
- A batch holds only so many adapters. A job that needs one more is passed over.
- A job that arrives during a step waits for the next one.

Nothing here visits every decoding job. Their progress is one shared step counter and their ends
are a heap. Steps that only decode are planned together as a *run*: the batch stays the same and
each step is longer than the last by a constant, so a run of any length costs the same to simulate.
"""

import heapq
import math
import random
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

from tokenyard_lab.engine.cache import CacheListener, PrefixCache
from tokenyard_lab.engine.profiles import EngineProfile

Owner = TypeVar("Owner")


@dataclass(slots=True, eq=False)
class Job(Generic[Owner]):
    """One sequence to generate."""

    owner: Owner
    """Whatever the caller needs to recognise the job by."""
    prompt_tokens: int
    output_tokens: int
    block_hashes: Sequence[int] = ()
    """A chained hash for each full block. Those that reach into the output let a later turn
    reuse the answer; any beyond the job's length are ignored."""
    adapter: str | None = None
    loaded_tokens: int = 0
    """How much of the prompt's KV has come from elsewhere: a lower tier, or a prefill server."""
    cached_tokens: int | None = field(default=None, init=False)
    """How much of the prompt was found in the cache; known once the job has started."""

    _generated: int = field(default=0, init=False)
    _computed_tokens: int = field(default=0, init=False)
    _held_blocks: int = field(default=0, init=False)


class JobEvent(NamedTuple, Generic[Owner]):
    kind: Literal["first-token", "finished"]
    job: Job[Owner]
    at_s: float


@dataclass(slots=True)
class Totals:
    steps: int = 0
    tokenless_steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


@dataclass(slots=True)
class _Run:
    """Steps whose times follow from the first. The scheduler keeps it until the batch changes."""

    start_s: float
    first_step_s: float
    growth_s: float
    steps: int
    done: int = 0

    def end_s(self, steps: int) -> float:
        return self.start_s + steps * (self.first_step_s + self.growth_s * (steps - 1) / 2)

    def steps_ended_by(self, time_s: float) -> int:
        if time_s >= self.end_s(self.steps):
            return self.steps
        # The root of end_s(n) = time_s, in a form that also holds when growth is zero.
        elapsed_s = max(time_s - self.start_s, 0.0)
        linear_s = self.first_step_s - self.growth_s / 2
        root = math.sqrt(linear_s * linear_s + 2 * self.growth_s * elapsed_s)
        steps = round(2 * elapsed_s / (linear_s + root))
        return steps if self.end_s(steps) <= time_s else steps - 1


class Scheduler(Generic[Owner]):
    """One engine. Call `advance(now)` before `submit`, `abort` or reading any state."""

    def __init__(
        self, profile: EngineProfile, seed: int = 0, listener: CacheListener | None = None
    ) -> None:
        self.profile = profile
        self.cache = PrefixCache(profile.kv_capacity_tokens, profile.block_tokens, listener)
        self.totals = Totals()
        self._random = random.Random(seed)
        self._now_s = 0.0
        self._run: _Run | None = None
        self._waiting: deque[Job[Owner]] = deque()
        # Both in order of admission. The values: tokens in this step; the step joined at.
        self._prefilling: dict[Job[Owner], int] = {}
        self._decoding: dict[Job[Owner], int] = {}
        self._context_tokens = 0
        self._ends: list[tuple[int, int, Job[Owner]]] = []
        self._joins = 0
        self._adapters: Counter[str] = Counter()
        self._stall_s = 0.0

    @property
    def running(self) -> int:
        return len(self._prefilling) + len(self._decoding)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def decoding(self) -> Collection[Job[Owner]]:
        return self._decoding.keys()

    @property
    def kv_usage(self) -> float:
        """As vLLM reports it: a prompt's memory is kept free, but is taken a chunk at a time."""
        unscheduled_tokens = sum(
            job.prompt_tokens + job._generated - job._computed_tokens - chunk
            for job, chunk in self._prefilling.items()
        )
        return self.cache.usage - unscheduled_tokens / self.cache.capacity_tokens

    @property
    def next_event_s(self) -> float:
        """No event comes before this time, unless a job is submitted. Infinite when idle."""
        return self._run.end_s(self._run.steps) if self._run else math.inf

    @property
    def next_step_s(self) -> float:
        """When the step in progress ends. Infinite when idle."""
        return self._run.end_s(self._run.done + 1) if self._run else math.inf

    def generated(self, job: Job[Owner]) -> int:
        """How many tokens `job` has made so far."""
        step = self.totals.steps
        return job._generated + step - self._decoding.get(job, step)

    def submit(self, job: Job[Owner]) -> None:
        """Queue `job` at the time of the last `advance`."""
        if job.prompt_tokens < 1 or job.output_tokens < 1:
            raise ValueError("a job needs at least one prompt token and one output token")
        if (tokens := job.prompt_tokens + job.output_tokens) > self.profile.kv_capacity_tokens:
            raise ValueError(
                f"a job of {tokens} tokens can never fit "
                f"a KV cache of {self.profile.kv_capacity_tokens}"
            )
        self._waiting.append(job)
        if self._run is None:
            self._run = self._plan(self._now_s)
        elif len(self._waiting) == 1 or self._adapters:
            self._run.steps = self._run.done + 1

    def stall(self, seconds: float) -> None:
        """Delay the next step, as reading an adapter does."""
        if self._run:
            self._stall_s += seconds
            self._run.steps = self._run.done + 1

    def abort(self, job: Job[Owner]) -> None:
        """Drop `job` and free its memory. Does nothing if it has already ended."""
        if job in self._decoding or job in self._prefilling:
            self._evict(job)
        elif job in self._waiting:
            self._waiting.remove(job)
        else:
            return
        if self._run:
            self._run.steps = self._run.done + 1

    def advance(self, until_s: float) -> list[JobEvent[Owner]]:
        """Complete every step that ends by `until_s`. How time is sliced changes nothing."""
        events: list[JobEvent[Owner]] = []
        while (run := self._run) and (ended := run.steps_ended_by(until_s)) > run.done:
            self._decode(ended - run.done)
            run.done = ended
            if ended < run.steps:
                break
            end_s = run.end_s(ended)
            self._complete_prefills(end_s, events)
            self.totals.tokenless_steps += not self._decoding
            self._complete_decodes(end_s, events)
            self._run = self._plan(end_s)
        self._now_s = until_s
        return events

    def _plan(self, start_s: float) -> _Run | None:
        preempted = self._preempt_until_decodes_fit()
        self._fill_with_prefill(may_admit=not preempted)
        if not self.running:
            return None
        sequences = len(self._decoding)
        chunks = [(job._computed_tokens, tokens) for job, tokens in self._prefilling.items()]
        steps = 1
        if not chunks and not preempted:
            steps = min(self._next_end() - self.totals.steps, self.cache.free_tokens // sequences)
        slowdown = self.profile.quirks.slowdown(self._random)
        first_step_s = self.profile.step_s(chunks, sequences, self._context_tokens)
        growth_s = self.profile.step.context_token_s * sequences
        start_s, self._stall_s = start_s + self._stall_s, 0.0
        return _Run(start_s, first_step_s * slowdown, growth_s * slowdown, steps)

    def _preempt_until_decodes_fit(self) -> bool:
        before = self.totals.preemptions
        while self.cache.free_tokens < len(self._decoding):
            newest = next(reversed(self._prefilling or self._decoding))
            self._evict(newest)
            self._waiting.appendleft(newest)
            self.totals.preemptions += 1
        return self.totals.preemptions > before

    def _fill_with_prefill(self, may_admit: bool) -> None:
        budget = self.profile.max_batched_tokens - len(self._decoding)
        for job in self._prefilling:
            budget -= self._schedule_chunk(job, budget)
        passed_over = []
        while may_admit and budget and self._waiting:
            adapter = self._waiting[0].adapter
            is_full = len(self._adapters) >= self.profile.adapters_per_batch
            if adapter and is_full and adapter not in self._adapters:
                passed_over.append(self._waiting.popleft())
            elif self._admit(self._waiting[0]):
                budget -= self._schedule_chunk(self._waiting.popleft(), budget)
            else:
                break
        self._waiting.extendleft(reversed(passed_over))

    def _admit(self, job: Job[Owner]) -> bool:
        if self.running >= self.profile.max_sequences:
            return False
        cache = self.cache
        tokens = job.prompt_tokens + job._generated
        hits, idle_hits = cache.match(job.block_hashes[: (tokens - 1) // cache.block_tokens])
        cached_tokens = hits * cache.block_tokens
        needed = tokens - cached_tokens + idle_hits * cache.block_tokens
        if needed > cache.free_tokens - len(self._decoding):
            return False
        cache.hold(job.block_hashes[:hits])
        cache.claim(tokens - cached_tokens)
        cached_tokens, job.loaded_tokens = max(cached_tokens, min(job.loaded_tokens, tokens - 1)), 0
        job._held_blocks, job._computed_tokens = hits, cached_tokens
        if job.adapter:
            self._adapters[job.adapter] += 1
        if job.cached_tokens is None:
            job.cached_tokens = cached_tokens
        return True

    def _schedule_chunk(self, job: Job[Owner], budget: int) -> int:
        chunk = min(budget, job.prompt_tokens + job._generated - job._computed_tokens)
        self._prefilling[job] = chunk
        # As in vLLM, blocks are reusable once scheduled, even by a job in the same step.
        self._store_blocks(job, job._computed_tokens + chunk)
        return chunk

    def _store_blocks(self, job: Job[Owner], tokens: int) -> None:
        full_blocks = min(tokens // self.cache.block_tokens, len(job.block_hashes))
        if full_blocks > job._held_blocks:
            self.cache.store(job.block_hashes, job._held_blocks, full_blocks)
            job._held_blocks = full_blocks

    def _decode(self, steps: int) -> None:
        tokens = steps * len(self._decoding)
        self.totals.steps += steps
        self._context_tokens += tokens
        self.totals.generated_tokens += tokens
        self.cache.claim(tokens)

    def _complete_prefills(self, now_s: float, events: list[JobEvent[Owner]]) -> None:
        for job, chunk in list(self._prefilling.items()):
            job._computed_tokens += chunk
            if job._computed_tokens < job.prompt_tokens + job._generated:
                continue
            del self._prefilling[job]
            job._generated += 1
            self.totals.generated_tokens += 1
            if job._generated == 1:
                self.totals.prompt_tokens += job.prompt_tokens
                self.totals.cached_tokens += job.cached_tokens or 0
                events.append(JobEvent("first-token", job, now_s))
            self._decoding[job] = self.totals.steps
            self._context_tokens += job._computed_tokens
            self._joins += 1
            end = self.totals.steps + job.output_tokens - job._generated
            heapq.heappush(self._ends, (end, self._joins, job))

    def _complete_decodes(self, now_s: float, events: list[JobEvent[Owner]]) -> None:
        while self._decoding and self._next_end() == self.totals.steps:
            job = heapq.heappop(self._ends)[2]
            self._evict(job)
            events.append(JobEvent("finished", job, now_s))

    def _next_end(self) -> int:
        """The step at which a decoding job next ends, past entries left by evicted jobs."""
        while True:
            end, _, job = self._ends[0]
            joined = self._decoding.get(job)
            if joined is not None and end == joined + job.output_tokens - job._generated:
                return end
            heapq.heappop(self._ends)

    def _evict(self, job: Job[Owner]) -> None:
        if job.adapter:
            self._adapters -= Counter([job.adapter])
        if job in self._decoding:
            job._generated = self.generated(job)
            del self._decoding[job]
            # The newest token has been sampled but has no KV yet.
            tokens = job.prompt_tokens + job._generated - 1
            self._context_tokens -= tokens
            self._store_blocks(job, tokens)
        else:
            del self._prefilling[job]
            tokens = job.prompt_tokens + job._generated
        private_tokens = tokens - job._held_blocks * self.cache.block_tokens
        self.cache.release(job.block_hashes[: job._held_blocks], private_tokens)
