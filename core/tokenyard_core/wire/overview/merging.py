"""One overview from those of several gateways."""

from collections.abc import Iterable, Sequence

from msgspec import structs

from tokenyard_core.wire.overview import ModelView, Overview, TenantView, Traffic
from tokenyard_core.wire.overview.health import is_faulty, judged, trouble_first


def merged(overviews: Sequence[Overview]) -> Overview:
    """Rates add up. Of percentiles and pods' health, which cannot be merged, the worst is kept."""
    models: dict[str, list[ModelView]] = {}
    tenants: dict[str, list[TenantView]] = {}
    for each in overviews:
        for model in each.models:
            models.setdefault(model.name, []).append(model)
        for tenant in each.tenants:
            tenants.setdefault(tenant.name, []).append(tenant)
    whole = structs.replace(
        overviews[0],
        models=[judged(_model(views)) for views in models.values()],
        tenants=[_tenant(tenants[name]) for name in sorted(tenants)],
        notable=sorted((it for each in overviews for it in each.notable), key=lambda it: -it.at),
        gateways=len(overviews),
        is_partial=any(each.is_partial for each in overviews),
    )
    return trouble_first(whole)


def _model(views: Sequence[ModelView]) -> ModelView:
    return structs.replace(
        max(views, key=lambda view: sum(map(is_faulty, view.pods))),
        traffic=_traffic([view.traffic for view in views]),
        queued=sum(view.queued for view in views),
        history=[],
    )


def _tenant(views: Sequence[TenantView]) -> TenantView:
    return structs.replace(
        views[0],
        requests_per_s=sum(it.requests_per_s for it in views),
        tokens_per_s=sum(it.tokens_per_s for it in views),
        limited_per_s=sum(it.limited_per_s for it in views),
        attainment=_attainment(views),
        limited=sum(it.limited for it in views),
    )


def _traffic(parts: Sequence[Traffic]) -> Traffic:
    return Traffic(
        requests_per_s=sum(it.requests_per_s for it in parts),
        failed_per_s=sum(it.failed_per_s for it in parts),
        attainment=_attainment(parts),
        ttft_p50_s=_worst(it.ttft_p50_s for it in parts),
        ttft_p90_s=_worst(it.ttft_p90_s for it in parts),
        tpot_p50_s=_worst(it.tpot_p50_s for it in parts),
        tpot_p90_s=_worst(it.tpot_p90_s for it in parts),
        requests=sum(it.requests for it in parts),
        failed=sum(it.failed for it in parts),
        refused=sum(it.refused for it in parts),
    )


def _worst(values: Iterable[float | None]) -> float | None:
    return max((each for each in values if each is not None), default=None)


def _attainment(parts: Sequence[Traffic | TenantView]) -> float | None:
    known = [(it.attainment, it.requests_per_s) for it in parts if it.attainment is not None]
    rate = sum(weight for _, weight in known)
    return sum(share * weight for share, weight in known) / rate if rate else None
