"""What a Model's status says of its places on hosts. Pure."""

from tokenyard_core.kube.resources import Object
from tokenyard_core.specs import Model
from tokenyard_core.wire.host import Endpoint, EndpointState
from tokenyard_operator.controllers.model.diagnosis import (
    Diagnosis,
    Logs,
    ReadyReason,
    diagnose,
    download_failure,
    evictions,
)
from tokenyard_operator.controllers.sharing.live_hosts import LiveHost

_SETTLED = {"draining": "Awake", "waking": "Asleep"}
"""States that pass in a moment are not worth a write."""


def place_status(host: LiveHost, endpoint: Endpoint) -> Object:
    said = host.state_of(endpoint)
    status = {
        "host": host.controller.host.name,
        "pool": host.controller.pool,
        "memoryShare": endpoint.memory_share,
        "state": _SETTLED.get(said.state, said.state.title()) if said else "Pending",
    }
    return status | ({"pod": host.pod.key[1]} if host.pod else {})


def diagnose_place(
    host: LiveHost | None, endpoint: Endpoint, model: Model, logs: Logs
) -> Diagnosis:
    if host is None or (pod := host.pod) is None:
        if host and (refusal := host.controller.create_failure):
            return Diagnosis(ReadyReason.POD_REJECTED, refusal)
        return Diagnosis(ReadyReason.STARTING, "Waiting for its host's pod to be created.")
    name = pod.key[1]
    if not pod.is_ready:
        evicted = evictions([it for it in host.pods if it.eviction is not None], [pod])
        return next(iter(evicted), None) or diagnose(pod, model, logs)
    if host.serves(endpoint):
        return Diagnosis(ReadyReason.READY, f"It shares the GPU of pod {name}.")
    if host.state is None:
        return Diagnosis(
            ReadyReason.STARTING,
            f"Waiting for pod {name} to answer. If it never does, a NetworkPolicy may keep the "
            "operator from its port 8100.",
        )
    said = host.state_of(endpoint) or EndpointState("cold")
    if said.failure:
        return _diagnose_failure(name, said, model)
    if said.is_downloading:
        return Diagnosis(ReadyReason.DOWNLOADING, f"Pod {name} is downloading the weights.")
    if said.state == "cold":
        return Diagnosis(ReadyReason.STARTING, f"It waits for its turn to start in pod {name}.")
    return Diagnosis(ReadyReason.LOADING, f"Pod {name} is loading the model.")


def _diagnose_failure(pod: str, said: EndpointState, model: Model) -> Diagnosis:
    failure = said.failure or ""
    if said.is_downloading and (found := download_failure(pod, failure)):
        return found
    if not said.log_tail:
        is_ours = failure.startswith("its engine")
        reason = ReadyReason.CRASH_LOOP if is_ours else ReadyReason.CONTAINER_CONFIG_ERROR
        return Diagnosis(reason, f"In pod {pod}, {failure}.")
    reading = model.engine.read_log(said.log_tail)
    reason = ReadyReason.OUT_OF_MEMORY if reading.out_of_memory else ReadyReason.CRASH_LOOP
    return Diagnosis(reason, f"In pod {pod}, {failure}: {reading.error}")
