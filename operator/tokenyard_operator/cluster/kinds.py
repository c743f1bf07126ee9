"""The kinds of object that only the operator reads and writes, and its marks on them."""

from tokenyard_core.kube import resources
from tokenyard_core.kube.resources import Resource

MANAGED_BY = {"app.kubernetes.io/managed-by": "tokenyard"}
GROUP_LABEL = "tokenyard.dev/group"
SLOT_LABEL = "tokenyard.dev/slot"
"""Tells a role's further Deployments on one pool from its first, which has none."""
CACHE_LABEL = "tokenyard.dev/kvcache"
KEEPER_LABEL = "tokenyard.dev/keeper"
"""On a pod that keeps a Model's weights: that Model's name."""
CACHE_VOLUME = "tokenyard-cache"
"""Where a pod keeps its downloads, unless on a claim."""
GUEST_VOLUME_PREFIX = "tokenyard-guest-"
"""Of the volumes in which a host has its Models' Secrets."""

REVISION_ANNOTATION = "tokenyard.dev/revision"
"""On a pod: the digest of the template that it was made from, less tokenyard's own image."""
NODE_BOUND_ANNOTATION = "tokenyard.dev/node-bound-claim"
"""On a pod that must join its Model's other pods: the claim that attaches to only one node."""
KEY_DIGEST_ANNOTATION = "tokenyard.dev/key-digest"
"""On a pod: the digest of the engine key that it started with."""
OWN_IMAGE_ANNOTATION = "tokenyard.dev/image"
"""On a Deployment or a group: the image of tokenyard that its pods run."""
ADAPTERS_ANNOTATION = "tokenyard.dev/had-adapters"
"""On a Deployment whose pods have room for adapters only because an Adapter named its Model."""
FORMED_ANNOTATION = "tokenyard.dev/formed"
"""On a group: the digest of its members and their restarts, when it first served."""
ATTEMPTS_ANNOTATION = "tokenyard.dev/failed-placements"
RETRY_ANNOTATION = "tokenyard.dev/retry-at"
"""On a group that has given its GPUs back, in Unix time."""
EVICTION_ANNOTATION = "tokenyard.dev/eviction"
"""On such a group, if a kubelet was the cause: what it said."""
HOST_GROUP_ANNOTATION, HOST_NAME_ANNOTATION = "tokenyard.dev/host-group", "tokenyard.dev/host-name"
"""On a host pod: what `step` knows it by."""
NO_CACHE_PATH_ANNOTATION = "tokenyard.dev/cache-path-refused"
"""On a host pod whose namespace refused its pool's `cachePath`. Later Models learn it from this."""

_OURS = "app.kubernetes.io/managed-by=tokenyard"
STATEFUL_SETS = Resource("apps", "v1", "statefulsets", label_selector=_OURS)
DAEMON_SETS = Resource("apps", "v1", "daemonsets", label_selector=KEEPER_LABEL)
KEEPER_PODS = Resource("", "v1", "pods", label_selector=KEEPER_LABEL)
"""Only the leader watches these."""
SERVICES = Resource("", "v1", "services", label_selector=_OURS)
NETWORK_POLICIES = Resource("networking.k8s.io", "v1", "networkpolicies", label_selector=_OURS)
BUDGETS = Resource("policy", "v1", "poddisruptionbudgets", label_selector=_OURS)
REPLICA_SETS = Resource("apps", "v1", "replicasets", label_selector=resources.HOST_LABEL)
CLAIMS = Resource("", "v1", "persistentvolumeclaims")
JOBS = Resource("batch", "v1", "jobs")
PODS = Resource("", "v1", "pods")
SECRETS = Resource("", "v1", "secrets")
"""These three are not watched. They are for reading a source's facts."""
CLAIM_TEMPLATES = Resource("resource.k8s.io", "v1", "resourceclaimtemplates")
"""Never watched, since Kubernetes before 1.34 does not serve it. One goes with its Model."""

BY_KIND = {
    "DaemonSet": DAEMON_SETS,
    "Deployment": resources.ENGINE_DEPLOYMENTS,
    "NetworkPolicy": NETWORK_POLICIES,
    "PodDisruptionBudget": BUDGETS,
    "ReplicaSet": REPLICA_SETS,
    "ResourceClaimTemplate": CLAIM_TEMPLATES,
    "Secret": resources.ENGINE_KEYS,
    "Service": SERVICES,
    "StatefulSet": STATEFUL_SETS,
}
"""What the operator applies."""
WITH_STATUS = {
    "Adapter": resources.ADAPTERS,
    "KVCache": resources.KV_CACHES,
    "Model": resources.MODELS,
    "ModelRoute": resources.MODEL_ROUTES,
}
