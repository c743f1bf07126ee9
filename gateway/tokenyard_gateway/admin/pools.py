"""From the models' pods to who holds each pool's GPUs. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tokenyard_core.offerings import Shape
from tokenyard_core.offerings.names import pool_in, shape_in
from tokenyard_core.specs import GPUPool
from tokenyard_core.wire.overview import Holding, ModelView, PodView, PoolView
from tokenyard_core.wire.overview.health import is_faulty
from tokenyard_gateway.pacing import paced

_Seat = tuple[str, PodView]
"""A model's name, and one of its pods."""


async def pool_views(pools: Sequence[GPUPool], models: Sequence[ModelView]) -> list[PoolView]:
    """Engines that someone else runs are in no pool."""
    specs = {pool.name: pool.spec for pool in pools}
    seats: dict[str, dict[tuple[str, str], list[_Seat]]] = {name: {} for name in specs}
    awaited: dict[str, Counter[str]] = defaultdict(Counter)
    async for model in paced(models):
        for pod in model.pods:
            if pod.offering:
                holder = ("", pod.host) if pod.host else (model.name, pod.name)
                seats.setdefault(pod.pool, {}).setdefault(holder, []).append((model.name, pod))
        for it in model.offerings:
            present = sum(pod.offering == it.name and not pod.host for pod in model.pods)
            if (missing := it.wanted - present) > 0:
                awaited[pool_in(it.name)][model.name] += missing * _gpus(it.name)
    views = []
    for name, holders in sorted(seats.items()):
        holdings = [_holding(key[1], holders[key]) async for key in paced(sorted(holders))]
        spec = specs.get(name)
        views.append(
            PoolView(
                name=name,
                accelerator=spec.accelerator if spec else None,
                max_gpus=spec.max_gpus if spec else None,
                awaited_gpus=awaited[name].total(),
                awaited_by=sorted(awaited[name]),
                cost_per_hour=_total(it.cost_per_hour for it in holdings),
                idle_cost_per_hour=_total(it.cost_per_hour for it in holdings if it.is_idle),
                holdings=sorted(holdings, key=lambda it: not it.is_idle),
            )
        )
    return views


def _holding(name: str, seats: Sequence[_Seat]) -> Holding:
    pods = [pod for _, pod in seats]
    return Holding(
        name=name,
        is_shared=bool(pods[0].host),
        gpus=_gpus(pods[0].offering or ""),
        models={model: pod.state for model, pod in seats},
        is_idle=all(pod.is_idle and not is_faulty(pod) for pod in pods),
        cost_per_hour=_total(pod.cost_per_hour for pod in pods),
    )


def _gpus(offering: str) -> int:
    return (shape_in(offering) or Shape()).gpus


def _total(prices: Iterable[float | None]) -> float | None:
    each = list(prices)
    return None if None in each else sum(filter(None, each))
