"""How closely three gateways and a real Redis hold a budget, and what checking a token costs.

    python -m benchmarks.tenancy.budgets

The budget is small enough to be spent in seconds, which is the hard case: gateways hear of each
other's usage a second or two late.
"""

import asyncio
import contextlib
import csv
import io
import json
import statistics
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.gateway.cost import Load, cpu_us
from benchmarks.gateway.instant_engine import MODEL
from benchmarks.gateway.proxies import instant_engines, tokenyard
from tests.support.gateways import LocalGateway
from tests.support.issuer import AUDIENCE, Issuer
from tests.support.redis import RedisServer
from tests.support.tenants import as_, ask, tenant, tenant_manifest
from tokenyard_gateway.discovery.source import Backend, ServedModel
from tools.waiting import await_until

_CLIENTS = 24
_ROUNDS = 7


async def spend(engine_port: int, redis_url: str, name: str, seconds: float) -> None:
    """The pod costs one a second, so the budget is that many `seconds` of it."""
    backend = Backend("pod", f"http://127.0.0.1:{engine_port}", price_per_hour=3600)
    fleet = [ServedModel(MODEL, (backend,))]
    async with contextlib.AsyncExitStack() as stack:
        gateways = []
        for _ in range(3):
            gateway = LocalGateway(fleet, redis_url=redis_url, admin_key="key-of-admin")
            gateways.append(await stack.enter_async_context(gateway))
            gateway.publish(fleet, [tenant(name, budget={"amount": seconds, "period": "day"})])

        async def are_ready() -> bool:
            return all([(await each.http.get("/health")).is_success for each in gateways])

        async def client(gateway: LocalGateway) -> int:
            answers = 0
            while True:
                reply = await ask(gateway, name, MODEL, stream=True, max_tokens=30)
                if "insufficient_quota" in reply.text:
                    return answers
                answers += reply.is_success

        await await_until(are_ready)
        began_at = time.monotonic()
        answers = await asyncio.gather(*(client(gateways[at % 3]) for at in range(_CLIENTS)))
        took_s = time.monotonic() - began_at
        await asyncio.sleep(2)
        url = f"{gateways[0].admin_url}/usage.csv?tenant={name}"
        page = (await gateways[0].http.get(url, headers=as_("admin"))).text
        spent = sum(float(row["estimated_cost"]) for row in csv.DictReader(io.StringIO(page)))
        print(f"{spent / seconds:.1%} of a budget, by {sum(answers)} requests in {took_s:.0f} s")


def token_cost(folder: Path, engine_port: int) -> None:
    manifest = tenant_manifest("a", oidc={"claim": "groups", "values": ["a"]})
    (folder / "tenant.json").write_text(json.dumps(manifest))
    flags = [f"--backend=127.0.0.1:{engine_port}", f"--file={folder}/tenant.json"]
    flags += [f"--state-dir={folder}", f"--oidc-audience={AUDIENCE}"]
    with Issuer() as issuer, tokenyard(folder, *flags, f"--oidc-issuer={issuer.url}") as running:
        groups = ["a", *(f"another-group-{number}" for number in range(25))]
        token = issuer.token(groups=groups)
        figures: dict[str, list[float]] = {"key-of-a": [], token: []}
        for _ in range(1 + _ROUNDS):
            for key, values in figures.items():
                running.keys = [key]
                values.append(cpu_us(running, Load("small request", 3000, 200, 16), 1))
    by_key, by_token = (statistics.median(values[1:]) for values in figures.values())
    print(f"A known token of {len(token)} bytes: {by_token / by_key:.2f}x the CPU of a key")


def main() -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        [port] = stack.enter_context(instant_engines(folder, 1, 0.01))
        redis = stack.enter_context(RedisServer(folder))
        for name, seconds in {"a": 5, "b": 30}.items():
            uvloop.run(spend(port, redis.url, name, seconds))
        token_cost(folder, port)


if __name__ == "__main__":
    main()
