"""The objects of a Model that spans nodes: a StatefulSet for each group, and what they share."""

import copy
from collections.abc import Mapping

from tokenyard_core.engines.dialects import KV_EVENTS_PORT
from tokenyard_core.kube.resources import ENGINE_PORT_NAME, MODEL_LABEL, POOL_LABEL, Object
from tokenyard_core.specs import Model
from tokenyard_operator.cluster.kinds import GROUP_LABEL
from tokenyard_operator.render import objects
from tokenyard_operator.render.overrides import field_at

SCHEDULER_DOMAINS = ("kueue.x-k8s.io", "volcano.sh")
_VOLCANO_SIZE_ANNOTATION = "scheduling.volcano.sh/group-min-member"


def service_name(model: str) -> str:
    return objects.object_name("group", model)


def for_schedulers(metadata: Mapping[str, str]) -> dict[str, str]:
    """The labels or annotations that Kueue and Volcano read."""
    return {
        key: value
        for key, value in metadata.items()
        if key.partition("/")[0].endswith(SCHEDULER_DOMAINS)
    }


def spread_terms(pod: Object) -> list[Object]:
    path = "affinity", "podAntiAffinity", "requiredDuringSchedulingIgnoredDuringExecution"
    return field_at(pod, list, *path)


def stateful_set(
    model: Object, name: str, template: Object, members: int, annotations: Mapping[str, str]
) -> Object:
    template = copy.deepcopy(template)
    on_pods, pod = template["metadata"], template["spec"]
    on_pods["labels"][GROUP_LABEL] = name
    selector = {"matchLabels": {GROUP_LABEL: name}}
    spread_terms(pod).append({"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"})
    spec = {
        "replicas": members,
        "serviceName": service_name(model["metadata"]["name"]),
        "podManagementPolicy": "Parallel",
        # A group is never changed, only replaced.
        "updateStrategy": {"type": "OnDelete"},
        "selector": selector,
        "template": template,
    }
    labels = {key: on_pods["labels"][key] for key in (MODEL_LABEL, POOL_LABEL)}
    labels |= for_schedulers(on_pods["labels"])
    annotations = {**annotations, **for_schedulers(on_pods["annotations"])}
    if pod.get("schedulerName") == "volcano":
        annotations = {_VOLCANO_SIZE_ANNOTATION: str(members), **annotations}
    return objects.owned(model, ("apps/v1", "StatefulSet"), name, spec, labels, annotations)


def shared(owner: Object, model: Model) -> list[Object]:
    """Members find their head by name, and others reach only the ports that gateways use."""
    name, labels = service_name(model.name), {MODEL_LABEL: model.name}
    in_a_group = [{"key": GROUP_LABEL, "operator": "Exists"}]
    members = {"matchLabels": labels, "matchExpressions": in_a_group}
    public: list[Object] = [{"port": ENGINE_PORT_NAME}]
    if model.spec.routing.kv_events:
        public.append({"port": KV_EVENTS_PORT, "endPort": KV_EVENTS_PORT + 1})
    ingress: list[Object] = [{"from": [{"podSelector": members}]}, {"ports": public}]
    return [
        objects.network_policy(owner, name, members, ingress),
        objects.headless_service(owner, name, labels),
    ]
