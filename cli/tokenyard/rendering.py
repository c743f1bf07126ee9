"""What the operator would first make of manifests: its own plan, on a cluster in memory."""

import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from typing import Any, NamedTuple

from tokenyard.source_facts import query_for, read_all
from tokenyard_core.kube.resources import Object, condition_of
from tokenyard_core.manifests import Loaded, Manifest, ManifestError, Problem
from tokenyard_core.sources import PathSource, VolumeSource, parse_source
from tokenyard_core.sources.errors import FetchError
from tokenyard_core.specs import GPUPool, Model
from tokenyard_operator.cluster.installation import Installation
from tokenyard_operator.cluster.state import Cluster
from tokenyard_operator.cluster.store import ObjectStore
from tokenyard_operator.controllers.model.diagnosis import ReadyReason
from tokenyard_operator.controllers.model.facts.requests import (
    ONLY_IN_ENGINE_POD,
    FactsReading,
    source_id,
)
from tokenyard_operator.controllers.model.plan import PlanInputs, plan

_BEGINNING = datetime(2000, 1, 1, tzinfo=UTC)
"""The output must not depend on when it is made."""


class Rendering(NamedTuple):
    objects: list[Object]
    warnings: list[Problem]


def render(loaded: Loaded) -> Rendering:
    """Blocks while it reads the sources. Raises `ManifestError` for whatever could not run."""
    stored = [_as_stored(each, number) for number, each in enumerate(loaded.manifests)]
    facts, warnings, problems = _facts(loaded, stored)
    cluster = Cluster()
    stores: dict[str, ObjectStore[Any]] = {
        "Model": cluster.models,
        "GPUPool": cluster.pools,
        "Adapter": cluster.adapters,
        "KVCache": cluster.caches,
        "ModelRoute": cluster.routes,
    }
    for obj in stored:
        if obj["kind"] in stores:
            stores[obj["kind"]].put(obj)
    now = _BEGINNING + timedelta(seconds=len(stored))
    planned = plan(cluster, _installation(), PlanInputs(facts=facts), now)

    objects: list[Object] = []
    for writes in sorted(planned.writes, key=lambda each: int(each.subject.uid)):
        document = loaded.manifests[int(writes.subject.uid)].document
        ready = condition_of({"status": writes.status}, "Ready")
        problem = document.problem((), f"{ready['reason']}: {ready['message']}")
        if ready["reason"] == ReadyReason.READING_SOURCE:
            continue  # Why it could not be read is among the problems already.
        if writes.is_held:
            problems.append(problem)
        elif ready["reason"] in set(ReadyReason) and ReadyReason(ready["reason"]).is_fault:
            warnings.append(problem)
        objects += map(_without_owner, writes.apply)
    objects += map(_without_owner, planned.hosts.apply)
    if problems:
        raise ManifestError(problems)
    return Rendering(objects, warnings)


def _installation() -> Installation:
    tag = version("tokenyard")
    return Installation(root_key="", image=f"tokenyard:{tag}", ray_image=f"vllm-ray:{tag}")


def _as_stored(manifest: Manifest, number: int) -> Object:
    """As the API server would hold it, had the files been applied in order."""
    resource = manifest.resource
    metadata = {
        "name": resource.name,
        "uid": str(number),
        "generation": 1,
        "resourceVersion": "1",
        "creationTimestamp": (_BEGINNING + timedelta(seconds=number)).isoformat(),
    }
    if not isinstance(resource, GPUPool):
        metadata["namespace"] = resource.metadata.namespace or "default"
    written = resource.model_dump(mode="json", exclude_unset=True, exclude={"status"})
    return written | {"metadata": written["metadata"] | metadata}


def _facts(
    loaded: Loaded, stored: list[Object]
) -> tuple[dict[str, FactsReading], list[Problem], list[Problem]]:
    """With the warnings, and the problems."""
    models = list(_reading_models(loaded, stored))
    queries = [query_for(model, manifest.document.file) for model, manifest in models]
    readings = read_all(query for query in queries if _is_within_reach(query.source))
    facts: dict[str, FactsReading] = {}
    warnings, problems = [], []
    for (model, manifest), query in zip(models, queries, strict=True):
        if isinstance(reading := readings.get(query), FetchError):
            problems.append(manifest.document.problem(("spec", "source"), str(reading)))
            continue
        facts[source_id(model)] = reading or ONLY_IN_ENGINE_POD
        if reading is None:
            message = "is not on this machine, so the Model is shown unsized and without parsers"
            warnings.append(manifest.document.problem(("spec", "source"), message))
    return facts, warnings, problems


def _reading_models(loaded: Loaded, stored: list[Object]) -> Iterator[tuple[Model, Manifest]]:
    for manifest, obj in zip(loaded.manifests, stored, strict=True):
        if isinstance(manifest.resource, Model) and manifest.resource.engine.reads_source:
            yield Model.model_validate(obj), manifest


def _is_within_reach(source: str) -> bool:
    parsed = parse_source(source)
    if isinstance(parsed, PathSource):
        return os.path.exists(parsed.path)
    return not isinstance(parsed, VolumeSource)


def _without_owner(obj: Object) -> Object:
    """An owner has no uid until a cluster gives it one."""
    metadata = {key: value for key, value in obj["metadata"].items() if key != "ownerReferences"}
    return obj | {"metadata": metadata}
