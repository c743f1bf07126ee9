"""What flex requests add to real vLLM on a CPU, and what they cost its online requests.

    python -m tools.isolation .venv/bin/python -m benchmarks.background.real

Capacity is the rate that the engine sustains with every slot busy, which is more than it could
serve within any target. The targets are multiples of a lone request's latency. The same online
arrivals are then sent twice: alone, and beside more unstreamed flex requests than can run.
"""

import argparse
import asyncio
import secrets
import tempfile
import time
from pathlib import Path
from random import Random
from statistics import median

import httpx
import psutil
import uvloop

from benchmarks.live.sending import send_in_turn
from tests.support.gateways import GatewayProcess
from tokenyard_lab.report import SLO, Outcome, summarize
from tokenyard_lab.traces import Trace, TraceRequest, prompt_text
from tools.cpu_vllm.server import VllmServer

_BLOCK_TOKENS = 32
_SLOTS = 16
_TTFT_TIMES, _TPOT_TIMES = 10, 5


def sized(source: Random, arrival_s: float = 0.0) -> TraceRequest:
    return TraceRequest(arrival_s, source.randint(16, 48), source.randint(12, 36))


def poisson(rate_per_s: float, seconds: float) -> Trace:
    source = Random(0)
    times_s = [source.uniform(0, seconds) for _ in range(max(round(rate_per_s * seconds), 2))]
    return Trace.of("poisson", [sized(source, at_s) for at_s in times_s], _BLOCK_TOKENS)


def send(trace: Trace, url: str) -> list[Outcome]:
    return uvloop.run(send_in_turn(trace, [url]))[0]


def targets_of(url: str) -> SLO:
    lone = [send(Trace.of("one", [sized(Random(n))], _BLOCK_TOKENS), url)[0] for n in range(3)]
    ttft_s, tpot_s = (median(getattr(it, name) for it in lone) for name in ("ttft_s", "tpot_s"))
    return SLO(_TTFT_TIMES * ttft_s, _TPOT_TIMES * tpot_s)


def capacity_per_s(url: str) -> float:
    source = Random(1)
    burst = Trace.of("burst", [sized(source) for _ in range(2 * _SLOTS)], _BLOCK_TOKENS)
    outcomes = send(burst, url)
    return len(outcomes) / max(each.total_s or 0.0 for each in outcomes)


async def beside_flex(trace: Trace, url: str, model: str) -> tuple[list[Outcome], int]:
    """Also returns the tokens of the flex requests that ended by the last online arrival."""
    source, tokens, until = Random(2), 0, time.monotonic() + trace.duration_s

    async def keep_asking(http: httpx.AsyncClient) -> None:
        nonlocal tokens
        while True:
            request = sized(source)
            text = prompt_text(request, _BLOCK_TOKENS, secrets.token_hex(8))
            body = {"model": model, "messages": [{"role": "user", "content": text}]}
            fields = {"max_tokens": request.output_tokens, "ignore_eos": True}
            reply = await http.post(
                "/v1/chat/completions", json=body | fields | {"service_tier": "flex"}
            )
            usage = reply.raise_for_status().json()["usage"]
            if usage["completion_tokens"] != request.output_tokens:
                raise RuntimeError(f"asked for {request.output_tokens} tokens, and got {usage}")
            tokens += usage["total_tokens"] if time.monotonic() <= until else 0

    async with (
        httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http,
        asyncio.TaskGroup() as group,
    ):
        askers = [group.create_task(keep_asking(http)) for _ in range(2 * _SLOTS)]
        outcomes, _ = await send_in_turn(trace, [url])
        for each in askers:
            each.cancel()
    return outcomes, tokens


def report(label: str, outcomes: list[Outcome], slo: SLO) -> int:
    summary = summarize(outcomes, slo)
    if summary.failed or not (summary.ttft_s and summary.tpot_s):
        raise SystemExit(f"requests failed, so the run says nothing: {summary.errors}")
    print(
        f"{label}: {sum(it.meets(slo) for it in outcomes)} of {len(outcomes)} in time, "
        f"TTFT p50 {summary.ttft_s.p50:.2f} s, TPOT p50 {summary.tpot_s.p50 * 1000:.0f} ms; "
        f"load average {psutil.getloadavg()[0]:.1f}",
        flush=True,
    )
    return sum(each.prompt_tokens + each.output_tokens for each in outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--load", type=float, default=0.3, help="online, as a share of capacity")
    parser.add_argument("--seconds", type=float, default=80, help="of each of the two runs")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        VllmServer(Path(folder), f"--block-size={_BLOCK_TOKENS}") as vllm,
    ):
        vllm.wait_ready()
        slo, capacity = targets_of(vllm.url), capacity_per_s(vllm.url)
        print(
            f"CPU vLLM: capacity {capacity:.2f}/s, online load {options.load:.0%}, "
            f"targets {slo.ttft_s:.2f} s and {slo.tpot_s * 1000:.0f} ms",
            flush=True,
        )
        trace = poisson(options.load * capacity, options.seconds)
        flags = f"--slo-ttft={slo.ttft_s * 1000:.0f}ms", f"--slo-tpot={slo.tpot_s * 1000:.0f}ms"
        with GatewayProcess(Path(folder), [vllm.url], *flags) as gateway:
            alone = report("alone", send(trace, gateway.url), slo)
            outcomes, flex = uvloop.run(beside_flex(trace, gateway.url, vllm.model_name))
            total = report("beside flex", outcomes, slo) + flex
            evictions = gateway.metric("evictions_total")
    seconds = trace.duration_s
    print(f"Tokens a second: {alone / seconds:.0f} alone, {total / seconds:.0f} with flex")
    print(f"Ratio: {total / alone:.2f} (target 2 or more), with {evictions:.0f} evictions")


if __name__ == "__main__":
    main()
