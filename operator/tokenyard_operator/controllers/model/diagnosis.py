"""Why a pod is not ready, from its status and its log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from tokenyard_core.engines import Engine, LogReading
from tokenyard_core.kube.resources import ENGINE_CONTAINER, Key, Object, condition_of
from tokenyard_core.specs import Model
from tokenyard_operator.cluster.custom_resources import ObservedModel
from tokenyard_operator.cluster.pods import Container, Pod
from tokenyard_operator.controllers.model.fetch_progress import read_failure, read_progress
from tokenyard_operator.render.weights import FETCH_CONTAINER


class ReadyReason(StrEnum):
    """The reasons of the Ready condition. Where several apply, the first is reported."""

    INVALID_SPEC = "InvalidSpec"
    NAME_CONFLICT = "NameConflict"
    APPLY_FAILED = "ApplyFailed"
    NO_SUCH_POOL = "NoSuchPool"
    NO_SUCH_CACHE = "NoSuchKVCache"
    INVALID_SHAPE = "InvalidShape"
    INVALID_CONTEXT = "InvalidContext"
    INVALID_QUANTIZATION = "InvalidQuantization"
    NEEDS_REMOTE_CODE = "NeedsRemoteCode"
    NO_POOL_FITS = "NoPoolFits"
    START_FAILED = "StartFailed"
    ROLLOUT_BLOCKED = "RolloutBlocked"
    POD_REJECTED = "PodRejected"
    EVICTED = "Evicted"
    DISK_FULL = "DiskFull"
    ACCESS_DENIED = "AccessDenied"
    SOURCE_NOT_FOUND = "NotFound"
    SOURCE_INVALID = "Invalid"
    SOURCE_CORRUPT = "Corrupt"
    SOURCE_UNREACHABLE = "Unreachable"
    OUT_OF_MEMORY = "OutOfMemory"
    CRASH_LOOP = "CrashLoop"
    IMAGE_PULL_FAILED = "ImagePullFailed"
    CONTAINER_CONFIG_ERROR = "ContainerConfigError"
    UNSCHEDULABLE = "Unschedulable"
    GPU_LIMIT = "GPULimit"
    READING_SOURCE = "ReadingSource"
    DOWNLOADING = "Downloading"
    LOADING = "Loading"
    STARTING = "Starting"
    ROLLOUT_QUEUED = "RolloutQueued"
    SCALING = "Scaling"
    SCALED_TO_ZERO = "ScaledToZero"
    READY = "Ready"

    @property
    def rank(self) -> int:
        return list(ReadyReason).index(self)

    @property
    def is_fault(self) -> bool:
        return self.rank < ReadyReason.READING_SOURCE.rank

    @property
    def is_ready(self) -> bool:
        return self.rank >= ReadyReason.ROLLOUT_QUEUED.rank

    @property
    def comes_with_growth(self) -> bool:
        """A healthy Model meets these whenever demand rises."""
        return ReadyReason.UNSCHEDULABLE.rank <= self.rank <= ReadyReason.STARTING.rank


@dataclass(frozen=True, slots=True)
class LogQuery:
    pod: Key
    container: str
    restarts: int
    previous: bool
    """Of the run before the current one."""
    has_ended: bool
    engine: Engine

    def read(self, tail: str) -> "Reading":
        is_download = self.container == FETCH_CONTAINER and not self.has_ended
        return read_progress(tail) if is_download else self.engine.read_log(tail)


@dataclass(frozen=True, slots=True)
class Diagnosis:
    reason: ReadyReason
    message: str
    log: LogQuery | None = None
    """The log that this finding rests on, or would if it had been read."""

    @property
    def is_out_of_gpu_memory(self) -> bool:
        """A kill for host memory rests on no log."""
        return self.reason == ReadyReason.OUT_OF_MEMORY and self.log is not None


Reading = LogReading | str | None
"""What an engine's log says, or how far a download has come."""
Logs = Mapping[LogQuery, Reading]

_DOWNLOAD_FAILURES = {
    reason.value: reason
    for reason in ReadyReason
    if ReadyReason.DISK_FULL.rank <= reason.rank <= ReadyReason.SOURCE_UNREACHABLE.rank
}
"""They have the names that `tokenyard fetch` prints."""


def worst(diagnoses: list[Diagnosis]) -> Diagnosis:
    return min(diagnoses, key=lambda diagnosis: (diagnosis.reason.rank, diagnosis.message))


def evictions(evicted: Sequence[Pod], live: Sequence[Pod]) -> list[Diagnosis]:
    """An evicted pod is replaced at once, so its successor only ever shows a fresh start.

    Evicted pods linger. One says nothing once a later pod has become ready.
    """
    latest = max(evicted, key=lambda pod: pod.created_at, default=None)
    if latest is None or any((pod.ready_at or 0) >= latest.created_at for pod in live):
        return []
    return [Diagnosis(ReadyReason.EVICTED, f"Pod {latest.key[1]} was evicted: {latest.eviction}")]


def failed_start(model: ObservedModel) -> Diagnosis | None:
    """For a Model that sleeps: why it gave up, if no replica had become ready."""
    ready, status = condition_of(model.raw, "Ready"), model.status
    if ready.get("observedGeneration") != model.generation:
        return None
    if ready["reason"] == ReadyReason.START_FAILED:
        return Diagnosis(ReadyReason.START_FAILED, ready["message"])
    if ready["status"] == "True" or not status.get("offerings") or status.get("readyReplicas"):
        return None
    return Diagnosis(
        ReadyReason.START_FAILED,
        "It did not start and no request waits, so it gave its GPUs back. The next request tries "
        f"again. {ready['reason']}: {ready['message']}",
    )


def diagnose(pod: Pod, model: Model, logs: Logs) -> Diagnosis:
    """For a live pod that is not ready."""
    _, name = pod.key
    if pod.unschedulable is not None:
        return Diagnosis(ReadyReason.UNSCHEDULABLE, f"Pod {name} fits no node: {pod.unschedulable}")
    if pod.is_queued:
        return Diagnosis(
            ReadyReason.STARTING, f"Pod {name} is waiting in Kueue's queue {pod.queue}."
        )
    diagnoses = [
        diagnosis
        for container in pod.unready_containers
        if (diagnosis := _diagnose_container(pod, container, model, logs))
    ]
    if diagnoses:
        return worst(diagnoses)
    awaited = "its image, volumes and init containers" if pod.is_scheduled else "a node"
    return Diagnosis(ReadyReason.STARTING, f"Pod {name} is waiting for {awaited}.")


def _diagnose_container(
    pod: Pod, container: Container, model: Model, logs: Logs
) -> Diagnosis | None:
    _, name = pod.key
    subject = f"Pod {name}"
    if container.name != ENGINE_CONTAINER:
        subject = f"Container {container.name} of pod {name}"
    waiting = container.state.get("waiting", {})
    detail = waiting.get("message") or waiting.get("reason")
    if container.lacks_image:
        return Diagnosis(ReadyReason.IMAGE_PULL_FAILED, f"{subject} cannot get its image: {detail}")
    if container.is_misconfigured:
        return Diagnosis(
            ReadyReason.CONTAINER_CONFIG_ERROR, f"{subject} cannot be started: {detail}"
        )

    ended = _failed_run(container)
    is_download = container.is_init and container.name == FETCH_CONTAINER
    if is_download and (failure := download_failure(name, ended.get("message", ""))):
        return failure
    previous = bool(ended) and "terminated" not in container.state
    query = LogQuery(
        pod.key, container.name, container.restarts, previous, bool(ended), model.engine
    )
    if ended:
        return _diagnose_exit(subject, ended, query, logs)
    if "running" not in container.state:
        return None
    if is_download:
        progress = f": {reading}" if (reading := logs.get(query)) else ""
        return Diagnosis(
            ReadyReason.DOWNLOADING, f"Pod {name} is downloading the weights{progress}.", query
        )
    if container.name == ENGINE_CONTAINER:
        return Diagnosis(ReadyReason.LOADING, f"{subject} is loading the model.")
    return None


def download_failure(pod: str, log: str) -> Diagnosis | None:
    failure = read_failure(log)
    if failure and (reason := _DOWNLOAD_FAILURES.get(failure[0])):
        return Diagnosis(reason, f"Pod {pod} cannot download the weights: {failure[1]}")
    return None


def _failed_run(container: Container) -> Object:
    ended: Object = container.state.get("terminated") or container.last_exit
    if container.is_init and ended.get("exitCode") == 0:
        return {}
    # One restart is no loop: the node may have rebooted. After more, a new attempt does not
    # clear the finding until it succeeds.
    is_first_retry = "running" in container.state and container.restarts <= 1
    return {} if is_first_retry and ended.get("reason") != "OOMKilled" else ended


def _diagnose_exit(subject: str, ended: Object, query: LogQuery, logs: Logs) -> Diagnosis:
    if ended.get("reason") == "OOMKilled":
        return Diagnosis(
            ReadyReason.OUT_OF_MEMORY,
            f"{subject} was killed for using too much host memory. "
            "Give it more through resources in spec.podTemplate.",
        )
    # The status holds the log's last 2 kB, but vLLM prints the cause well before that.
    if not isinstance(reading := logs.get(query), LogReading):
        reading = query.engine.read_log(ended.get("message", ""))
    if reading.out_of_memory:
        return Diagnosis(
            ReadyReason.OUT_OF_MEMORY,
            f"{subject} ran out of memory. Raise spec.parallelism, or choose a pool with larger "
            f"GPUs, a quantised model or a shorter context. It said: {reading.error}",
            query,
        )
    said = f": {reading.error}" if reading.error else " and logged no error."
    return Diagnosis(
        ReadyReason.CRASH_LOOP, f"{subject} exited with code {ended['exitCode']}{said}", query
    )
