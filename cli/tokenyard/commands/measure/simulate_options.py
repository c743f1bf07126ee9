"""The options of `tokenyard simulate`, and what they mean with or without manifests."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenyard.commands.options import positive_s
from tokenyard_lab import traces
from tokenyard_lab.baselines.admission import ADMISSIONS
from tokenyard_lab.report import SLO, check_writable
from tokenyard_lab.simulator import ALL_POLICIES, BatchWork
from tokenyard_lab.traces import Trace


@dataclass(frozen=True, slots=True, kw_only=True)
class SimulateOptions:
    """As they were typed. Every method raises ValueError, which names the option to change."""

    trace: str
    fleet: str | None
    source: str | None
    tensor: int | None
    file: list[Path] | None
    model: str | None
    scaling: list[str] | None
    startup: str | None
    arrivals: str | None
    duration: str | None
    policy: list[str] | None
    rate: list[float] | None
    rate_of: list[str] | None
    goodput: bool
    requests: int | None
    slo_ttft: str | None
    slo_tpot: str | None
    host_memory: str | None
    redis_memory: str | None
    prefill: str | None
    through_cache: bool
    network: float | None
    batch: str | None
    batch_requests: int | None
    batch_window: str | None
    gateways: int
    sharing: bool
    noisy: bool
    seed: int
    json_path: Path | None
    html_path: Path | None

    def check(self, *, shares_gpus: bool = False) -> None:
        """Refuses options that do not go together, and reports that could not be written."""
        if self.goodput and self.rate:
            raise ValueError("--goodput chooses the rates itself: leave out --rate")
        if not self.file and (self.model or self.scaling or self.startup or self.arrivals):
            raise ValueError("autoscaling needs a Model and its GPUPools: give them with -f")
        if self.rate_of and not shares_gpus:
            raise ValueError("--rate-of is for -f with Models that have gpuSharing, and no --model")
        if self.scaling and shares_gpus:
            raise ValueError("Models that share GPUs scale as they say: for --scaling, add --model")
        if self.duration and not (self.arrivals or shares_gpus):
            raise ValueError("--duration is of --arrivals. To shorten a trace, use --requests")
        if (self.batch_requests and not self.batch) or (
            self.batch_window and not (self.batch and self.file)
        ):
            raise ValueError("--batch-requests needs --batch, and --batch-window needs -f too")
        if self.batch and (self.goodput or shares_gpus):
            raise ValueError("--batch is for one model at a given rate: not for --goodput")
        if self.file:
            self._check_with_manifests()
        has_link = self.redis_memory or self.file
        if not self.prefill and (self.through_cache or (self.network and not has_link)):
            raise ValueError("nothing moves KV: add --prefill, or for --network, --redis-memory")
        for read in filter(None, (self.trace, self.arrivals, self.batch, *(self.file or ()))):
            check_writable(self.json_path, self.html_path, keep=Path(read))

    def _check_with_manifests(self) -> None:
        if self.fleet or self.goodput or len(self.policies()) > 1 or len(self.rate or ()) > 1:
            raise ValueError("-f takes one --policy and one --rate, and no --fleet or --goodput")
        if self.source or self.tensor:
            raise ValueError("with -f, the Model says its source and parallelism")
        if self.host_memory or self.redis_memory or self.prefill:
            raise ValueError("with -f, the manifests say whether there is a cache or a split")

    def slo(self) -> SLO:
        return SLO(
            positive_s("--slo-ttft", "2s" if self.slo_ttft is None else self.slo_ttft),
            positive_s("--slo-tpot", "50ms" if self.slo_tpot is None else self.slo_tpot),
        )

    def policies(self) -> list[str]:
        return _policies(self.policy or ["slo"], ALL_POLICIES)

    def duration_s(self) -> float | None:
        return None if self.duration is None else positive_s("--duration", self.duration)

    def batch_work(self) -> BatchWork | None:
        if not self.batch:
            return None
        window_s = positive_s("--batch-window", self.batch_window or "24h")
        return BatchWork(traces.load(self.batch, self.batch_requests, self.seed + 1), window_s)

    def replays(self) -> list[Trace]:
        """The trace at each `--rate`, or else once."""
        duration_s = self.duration_s()
        if self.arrivals:
            rate_per_s = self.rate[0] if self.rate else None
            times_s = traces.arrival_times(self.arrivals, duration_s, rate_per_s, self.seed)
            return [traces.load_at(self.trace, times_s[: self.requests], self.seed)]
        loaded = traces.load(self.trace, self.requests, self.seed)
        return [loaded.at_rate(each) for each in self.rate] if self.rate else [loaded]


def _policies(given: Sequence[str], known: Collection[str]) -> list[str]:
    names = [name.strip().lower() for group in given for name in group.split(",")]
    for name, plus, admission in (each.partition("+") for each in names):
        if plus and (admission not in ADMISSIONS or name == "all"):
            rules = ", ".join(f"+{rule}" for rule in ADMISSIONS)
            raise ValueError(f"--policy: one policy's name may be followed by one of {rules}")
        if name != "all" and name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
            raise ValueError(f"--policy: there is no {name!r}; {advice}")
    return list(dict.fromkeys(it for name in names for it in (known if name == "all" else [name])))
