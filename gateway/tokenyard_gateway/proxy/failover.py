"""Where an exchange goes next when a pod has failed it, and when it gives up."""

from tokenyard_gateway.errors import GatewayError, unavailable
from tokenyard_gateway.fleet.health import Fault
from tokenyard_gateway.fleet.model import LiveModel
from tokenyard_gateway.fleet.pod import Pod
from tokenyard_gateway.fleet.retries import RequestFailures
from tokenyard_gateway.protocol.streams.token_routes import TokenRoutes
from tokenyard_gateway.proxy import resume
from tokenyard_gateway.proxy.attempt import Attempt, AttemptFailedError, EngineReply
from tokenyard_gateway.proxy.lifecycle import Destination
from tokenyard_gateway.routing.state.replica import InFlightRequest
from tokenyard_gateway.routing.types import RoutingRequest


def reroute(
    to: Destination,
    route: RoutingRequest,
    avoid: list[str],
    *,
    weights: str | None,
    needs_token_routes: bool,
) -> InFlightRequest | None:
    """Without waiting. An answer that has begun gives the `weights` that it must go on with."""
    admission, pods = to.model.admission, to.model.pods.items()
    # One answer from two models would be wrong unseen. After an error, a client asks again.
    if weights:
        alike = weights, None
        avoid = avoid + [name for name, it in pods if it.backend.weights_identity not in alike]
    if needs_token_routes:
        # Pods without token routes are still tried last: a new one's may be unknown as yet.
        unable = [name for name, it in pods if it.token_routes is TokenRoutes.ABSENT]
        if unable and (in_flight := admission.reroute(route, avoid + unable, to.only_pod)):
            return in_flight
    return admission.reroute(route, avoid, to.only_pod)


def others_are_stalled(model: LiveModel, pod: Pod) -> bool:
    """Each of the model's other engines is on a host, and needs more than a wake."""
    others = (it for it in model.pods.values() if it is not pod)
    return all(it.engine and it.engine.is_stalled for it in others)


def may_retry(
    model: LiveModel, failures: RequestFailures, attempt: Attempt, fault: Fault, restarts: bool
) -> bool:
    """It adds the fault to `failures`. A pod whose engine `restarts` may be tried again."""
    pod = attempt.pod
    is_out = not model.ejector.in_service(pod)
    if not failures.allows_another(
        pod.name,
        fault,
        made_tokens=attempt.first_token_at is not None,
        pod_at_fault=restarts or (is_out and attempt.started_at <= pod.health.failing_since),
        budget=model.admission.retry_budget,
    ):
        return False
    if restarts:
        del failures.faults[pod.name]
    return True


def give_up(
    model: LiveModel, failures: RequestFailures, failure: AttemptFailedError, *, is_resuming: bool
) -> EngineReply:
    """Returns the engine's own error if the client can have it, or raises the gateway's."""
    for name in failures.wrongly_blamed():
        model.ejector.withdraw_strike(name)
    if is_resuming:
        raise resume.cut(f"no other pod could continue it ({failure})")
    if failure.reply is not None:
        return failure.reply
    if failure.fault is Fault.TIMEOUT:
        raise GatewayError(504, "engine_timeout", f"No pod answered in time: {failure}.")
    raise unavailable("engine_unavailable", f"No pod could answer: {failure}.")
