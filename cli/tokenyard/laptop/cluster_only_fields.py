"""The fields that have no meaning outside a cluster. Each is pointed out, not ignored."""

from collections.abc import Iterator, Mapping

from tokenyard_core.manifests import Loaded, Manifest, Problem
from tokenyard_core.specs import GPUPool, KVCache, Model
from tokenyard_core.specs.scaling import ScalingSpec
from tokenyard_core.specs.schema import FieldPath
from tokenyard_kvcache.settings import PASSWORD_VARIABLE

_LOCAL_ADVICE: Mapping[str | int, str] = {
    "sourceSecret": "; here, export HF_TOKEN or the bucket's variables",
    "passwordSecret": f"; here, export {PASSWORD_VARIABLE}",
    "caSecret": "; here, export SSL_CERT_FILE",
    "valueFrom": "; here, export the variable",
    "pools": ", since these files have no GPUPool",
    "priorityClassName": ", since these files have no PriorityClass of that name",
    "nodes": "; here, a replica takes all its GPUs from this machine",
}


def cluster_only(manifest: Manifest, loaded: Loaded) -> Iterator[Problem]:
    fields: dict[FieldPath, object] = {}
    match manifest.resource:
        case GPUPool(spec=pool):
            fields = {
                ("nodeSelector",): pool.node_selector,
                ("tolerations",): pool.tolerations,
                ("resourceName",): pool.stated_resource_name,
                ("deviceClassName",): pool.device_class_name,
                ("runtimeClassName",): pool.runtime_class_name,
                ("engineImages",): pool.engine_images.model_fields_set,
                ("cachePath",): pool.cache_path,
            }
        case KVCache(spec=cache):
            fields = {
                ("image",): cache.image,
                ("podTemplate",): cache.pod_template,
                ("external", "passwordSecret"): cache.external and cache.external.password_secret,
                ("external", "caSecret"): cache.external and cache.external.ca_secret,
            }
        case Model(spec=spec):
            fields = {
                ("sourceSecret",): spec.source_secret,
                ("storage", "keep"): spec.storage.keep is not None,
                ("storage", "claim"): spec.storage.claim,
                ("engine", "image"): spec.engine.image,
                ("scaling", "pendingTimeout"): spec.scaling.pending_timeout
                != ScalingSpec().pending_timeout,
                ("podTemplate",): spec.pod_template,
                ("priorityClassName",): spec.priority_class_name
                not in (None, *(each.name for each in loaded.priority_classes)),
                ("pools",): spec.pools and not loaded.pools,
                ("parallelism", "nodes"): spec.split.nodes > 1,
            }
            for at, variable in enumerate(spec.engine.env):
                fields["engine", "env", at, "valueFrom"] = variable.value_from is not None
    for path, is_set in fields.items():
        if is_set:
            advice = _LOCAL_ADVICE.get(path[-1], "")
            yield manifest.document.problem(("spec", *path), f"applies only in a cluster{advice}")
