"""Whether the names that manifests claim are free, and those that they list lead anywhere."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tokenyard_core.manifests.problems import Problem
from tokenyard_core.model_patterns import ModelPatterns
from tokenyard_core.model_routes import RouteTable
from tokenyard_core.served_names import NameClaim, ServedNames, manifest_claims, served_names
from tokenyard_core.specs import Adapter, GPUPool, Model, Tenant

if TYPE_CHECKING:
    from tokenyard_core.manifests.loading import Manifest


def reference_problems(manifests: Sequence["Manifest"]) -> Iterator[Problem]:
    yield from (problem for problem, is_error in _refusals(manifests) if is_error)
    owners: dict[str, str] = {}
    pools = (each.resource for each in manifests if isinstance(each.resource, GPUPool))
    unpriced = [pool.name for pool in pools if pool.spec.price_per_hour is None]
    for manifest in manifests:
        if isinstance(tenant := manifest.resource, Tenant):
            short = len(tenant.spec.key_hashes)
            for at, key_hash in enumerate(tenant.spec.all_hashes):
                if (owner := owners.setdefault(key_hash, tenant.name)) != tenant.name:
                    message = f"is also a key of the Tenant {owner}; give each its own"
                    where = ("keyHashes", at) if at < short else ("keys", at - short, "hash")
                    yield manifest.document.problem(("spec", *where), message)
            if tenant.spec.budget and unpriced:
                message = f"needs a pricePerHour in every GPUPool, and {unpriced[0]} has none"
                yield manifest.document.problem(("spec", "budget"), message)


def reference_warnings(manifests: Sequence["Manifest"]) -> Iterator[Problem]:
    yield from (problem for problem, is_error in _refusals(manifests) if not is_error)
    table = RouteTable(_served_names(manifests).routes)
    for manifest in manifests:
        if isinstance(tenant := manifest.resource, Tenant):
            allowed = tenant.spec.models or []
            patterns = ModelPatterns(allowed)
            for at, name in enumerate(allowed):
                reached = set(table.destinations(name, b""))
                if barred := sorted(each for each in reached if each not in patterns):
                    message = f"the route also leads to {', '.join(barred)}, which this Tenant "
                    message += "will not reach; list them too, unless that is meant"
                    yield manifest.document.problem(("spec", "models", at), message)


def _refusals(manifests: Sequence["Manifest"]) -> Iterator[tuple[Problem, bool]]:
    """Each with whether it is an error. Files without any Model do not say which Models exist."""
    has_models = any(isinstance(each.resource, Model) for each in manifests)
    documents = {id(each.resource): each.document for each in manifests}
    names = _served_names(manifests)
    for refusal in (*names.refusals, *names.gaps):
        claim = refusal.claim
        if claim.kind is Adapter:
            continue
        problem = documents[id(claim.resource)].problem
        if claim.kind is Model:
            holder = names.models[claim.name].key[1]
            message = f"Model {holder} also claims {claim.name!r}, and the older keeps it"
            yield problem(refusal.field, message), False
        else:
            is_error = has_models or refusal.reason not in ("UnknownTarget", "TargetRefused")
            yield problem(refusal.field, refusal.message), is_error


def _served_names(manifests: Sequence["Manifest"]) -> ServedNames:
    """An Adapter whose Model is not in these files counts as served: the cluster may have it."""
    claims = manifest_claims(each.resource for each in manifests)
    models = {claim.key for claim in claims if claim.kind is Model}
    return served_names(
        NameClaim(Adapter, claim.key, claim.name)
        if isinstance(claim.resource, Adapter)
        and (claim.key[0], claim.resource.spec.model) not in models
        else claim
        for claim in claims
    )
