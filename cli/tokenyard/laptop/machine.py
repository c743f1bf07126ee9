"""What this machine must have for a Model to run on it."""

import os
import shutil
import socket
import sysconfig
from collections.abc import Iterator, Mapping

from tokenyard.laptop.desired_state import LOOPBACK, MAX_REPLICAS_PER_MODEL, local_env, local_name
from tokenyard.source_facts import beside
from tokenyard_core.manifests import Loaded, Manifest, Problem
from tokenyard_core.manifests.problems import closest
from tokenyard_core.served_names import manifest_claims, served_names
from tokenyard_core.sources import PathSource, VolumeSource, parse_source
from tokenyard_core.specs import Adapter, KVCache, Model

REDIS_PROGRAMS = ("redis-server", "valkey-server")


def find_program(name: str, env: Mapping[str, str] = {}) -> str | None:
    """Looks beside tokenyard too, for a virtual environment that is not activated."""
    path = env.get("PATH", os.environ.get("PATH", os.defpath))
    folders = os.pathsep.join([path, sysconfig.get_path("scripts")])
    return shutil.which(name, path=folders)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def obstacles(loaded: Loaded) -> Iterator[Problem]:
    """Why valid manifests cannot run here."""
    yield from _unservable_adapters(loaded)
    pools = [pool.name for pool in loaded.pools]
    for manifest in loaded.manifests:
        model, problem = manifest.resource, manifest.document.problem
        yield from _unmet_references(manifest, loaded)
        if not isinstance(model, Model) or model.spec.replicas == 0:
            continue
        engine, source = model.engine, parse_source(model.spec.source)
        if isinstance(source, PathSource):
            source = beside(manifest.document.file, source)
        if not find_program(engine.local_command[0], dict(local_env(model))):
            yield problem(
                ("spec", "engine", "name"),
                f"{engine.local_command[0]} is not on PATH; {engine.install_advice}, "
                "or set engine.name to simulated",
            )
        if (
            engine.reads_source
            and isinstance(source, PathSource)
            and not os.path.exists(source.path)
        ):
            yield problem(("spec", "source"), f"{source.path} does not exist; correct the path")
        for path, count in (
            (("spec", "replicas"), model.spec.replicas or 0),
            (("spec", "scaling", "minReplicas"), model.spec.scaling.min_replicas),
            (("spec", "disaggregation", "prefill"), _least_replicas(model.prefill)),
        ):
            if count > MAX_REPLICAS_PER_MODEL:
                limit = f"one machine runs at most {MAX_REPLICAS_PER_MODEL} replicas of a Model"
                yield problem(path, f"{limit}; lower it")
        usable = [pool for pool in loaded.pools if pool.name in (model.spec.pools or pools)]
        gpus = model.spec.split.gpus
        if usable and all(0 < (pool.spec.max_gpus or 0) < gpus for pool in usable):
            yield problem(
                ("spec", "parallelism"),
                f"a replica needs {gpus} GPUs, more than any of its pools' maxGPUs; lower it",
            )
        named = {("pools", at): name for at, name in enumerate(model.spec.pools)}
        for at, name in enumerate(model.prefill.spec.pools if model.prefill else ()):
            named["disaggregation.prefill.pools", at] = name
        for (field, at), name in named.items():
            if pools and name not in pools:
                near = closest(name, pools)
                advice = f"did you mean {near}?" if near else f"use one of: {', '.join(pools)}"
                message = f"no GPUPool {name} in these files; {advice}"
                yield problem(("spec", *field.split("."), at), message)


def _unservable_adapters(loaded: Loaded) -> Iterator[Problem]:
    documents = {id(each.resource): each.document for each in loaded.manifests}
    for each in served_names(manifest_claims(it.resource for it in loaded.manifests)).refusals:
        if each.reason in ("ModelNotFound", "Unsupported"):
            yield documents[id(each.claim.resource)].problem(each.field, each.message)


def _least_replicas(model: Model | None) -> int:
    return max(model.spec.replicas or 0, model.spec.scaling.min_replicas) if model else 0


def _unmet_references(manifest: Manifest, loaded: Loaded) -> Iterator[Problem]:
    resource, problem = manifest.resource, manifest.document.problem
    if isinstance(resource, Model | Adapter) and isinstance(
        parse_source(resource.spec.source), VolumeSource
    ):
        yield problem(("spec", "source"), "there are no volume claims here; give a path")
    if isinstance(resource, Model) and (use := resource.spec.kv_cache):
        caches = [local_name(cache) for cache in loaded.of(KVCache)]
        if local_name(resource, use.name) not in caches:
            yield problem(("spec", "kvCache", "name"), f"no KVCache {use.name} in these files")
    is_managed = isinstance(resource, KVCache) and not resource.spec.external
    if is_managed and not any(map(find_program, REDIS_PROGRAMS)):
        advice = "install Redis or Valkey, or set spec.external"
        yield problem(("spec",), f"redis-server is not on PATH; {advice}")
