"""`status.lastStart`: where the time of a Model's latest start went. Pure."""

from datetime import UTC, datetime

from tokenyard_core.engines import LogReading
from tokenyard_core.kube.resources import ENGINE_CONTAINER, Object
from tokenyard_core.specs import Model
from tokenyard_operator.cluster.events import timestamp
from tokenyard_operator.cluster.fields import unix_time
from tokenyard_operator.cluster.pods import Pod
from tokenyard_operator.controllers.model.diagnosis import LogQuery, Logs
from tokenyard_operator.controllers.model.workload import Workload
from tokenyard_operator.render.weights import FETCH_CONTAINER

_FRESH_S = 60.0
"""After this, the engine's log has moved on, and a pod's time of readiness may be a later one."""


def last_start(workload: Workload, logs: Logs, now: float) -> tuple[Object | None, LogQuery | None]:
    """The status, and the log that it still needs."""
    before, model = workload.model.status.get("lastStart"), workload.model.parsed
    since = unix_time(before["createdAt"]) if before else 0
    fresh = [
        pod
        for pod in workload.pods
        if pod.ready_at and now - pod.ready_at < _FRESH_S and pod.created_at >= since
        if ENGINE_CONTAINER in pod.runs and not pod.engine_restarts
    ]
    if not fresh or not isinstance(model, Model):
        return before, None
    pod = max(fresh, key=lambda each: (each.created_at, each.key))
    status = before if before and before["pod"] == pod.key[1] else _from_pod(pod)
    if "compileSeconds" in status:
        return status, None
    query = LogQuery(pod.key, ENGINE_CONTAINER, 0, False, False, model.engine)
    if isinstance(reading := logs.get(query), LogReading) and reading.compile_s is not None:
        compile_s = min(round(reading.compile_s), status["loadSeconds"])
        load_s = status["loadSeconds"] - compile_s
        return status | {"loadSeconds": load_s, "compileSeconds": compile_s}, None
    return status, query


def _from_pod(pod: Pod) -> Object:
    """Each moment is held within the last and the next, since a node has a clock of its own."""
    ready_at = max(pod.ready_at or 0, pod.created_at)
    scheduled_at = min(max(pod.scheduled_at or 0, pod.created_at), ready_at)
    engine_at = min(max(pod.runs[ENGINE_CONTAINER][0], scheduled_at), ready_at)
    began, ended = pod.runs.get(FETCH_CONTAINER, (0.0, None))
    download_s = min(max((ended or began) - began, 0), engine_at - scheduled_at)
    return {
        "pod": pod.key[1],
        "createdAt": timestamp(datetime.fromtimestamp(pod.created_at, UTC)),
        "totalSeconds": round(ready_at - pod.created_at),
        "schedulingSeconds": round(scheduled_at - pod.created_at),
        "imageSeconds": round(engine_at - scheduled_at - download_s),
        "downloadSeconds": round(download_s),
        "loadSeconds": round(ready_at - engine_at),
    }
