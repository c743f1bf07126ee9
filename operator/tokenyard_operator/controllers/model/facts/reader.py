"""Reads facts in the background, from the Hub or through a pod, until it has them."""

import asyncio
import base64
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future

import msgspec

from tokenyard_core.facts import ModelFacts
from tokenyard_core.facts.reader import read_facts
from tokenyard_core.kube.client import ApiError
from tokenyard_core.kube.resources import Key, Object, condition_of, key_of
from tokenyard_core.sources.errors import FetchError, Reason
from tokenyard_core.sources.selection import Want
from tokenyard_operator.cluster.drift import DIGEST_ANNOTATION
from tokenyard_operator.cluster.fields import unix_time
from tokenyard_operator.cluster.kinds import JOBS, PODS, SECRETS
from tokenyard_operator.cluster.pods import Pod
from tokenyard_operator.controllers.context import ControllerContext
from tokenyard_operator.controllers.model.facts.requests import (
    POD_FAILED,
    FactsFailure,
    FactsReading,
    FactsRequest,
)
from tokenyard_operator.controllers.model.fetch_progress import read_failure
from tokenyard_operator.render import own_image
from tokenyard_operator.render.facts_job import DEADLINE_S

FIRST_RETRY_S, LAST_RETRY_S = 2.0, 300.0
KEEP_S = 600.0
HUB_TIMEOUT_S = 30.0
MAX_HUB_READS = 4
POLL_INTERVAL_S = 1.0
_CREATION_LIMIT_S = 15.0

log = logging.getLogger(__name__)


class FactsReader:
    """The latest reading of each source. `ModelController` owns it, and its tasks end with that."""

    def __init__(
        self, context: ControllerContext, tasks: asyncio.TaskGroup, on_change: Callable[[], None]
    ) -> None:
        self._client = context.client
        self._writer = context.writer
        self._tasks = tasks
        self._on_change = on_change
        self._slots = asyncio.Semaphore(MAX_HUB_READS)
        self._followers: dict[str, tuple[FactsRequest, asyncio.Task[None]]] = {}
        self.readings: dict[str, FactsReading] = {}

    def follow(self, requests: Mapping[str, FactsRequest]) -> None:
        """Read these, by source, and no others. A changed request is tried at once."""
        for source, (request, task) in list(self._followers.items()):
            if requests.get(source) != request:
                task.cancel()
                del self._followers[source]
                is_read = isinstance(self.readings.get(source), ModelFacts)
                if is_read:  # The status that is to keep it may take several tries to write.
                    asyncio.get_running_loop().call_later(KEEP_S, self.readings.pop, source, None)
                else:
                    self.readings.pop(source, None)
        for source in requests.keys() - self._followers.keys():
            task = self._tasks.create_task(self._follow(source, requests[source]))
            self._followers[source] = requests[source], task

    async def _follow(self, source: str, request: FactsRequest) -> None:
        delay_s = FIRST_RETRY_S
        while True:
            reading = await self._ask_hub(request) or await self._ask_pod(source, request.job)
            self._note(source, reading)
            if isinstance(reading, ModelFacts):
                return
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, LAST_RETRY_S)

    def _note(self, source: str, reading: FactsReading) -> None:
        if self.readings.get(source) != reading:
            self.readings[source] = reading
            self._on_change()

    async def _ask_hub(self, request: FactsRequest) -> FactsReading | None:
        """None where a pod may do better: it has more rights to Secrets, and another network."""
        if (variables := await self._token(request)) is None:
            return None
        want = Want.ONE_FILE if request.is_one_file else Want.FOLDER
        try:
            async with self._slots, asyncio.timeout(HUB_TIMEOUT_S):
                return await _in_thread(
                    lambda: read_facts(request.source, want, variables=variables)
                )
        except FetchError as error:
            message = str(error).removeprefix(f"{error.reason}: ")
            is_ours = error.reason == Reason.UNREACHABLE
            return None if is_ours else FactsFailure(error.reason.value, message)
        except Exception as error:  # A stranger's files must not end the operator.
            log.warning("Cannot read %s: %s", request.source, type(error).__name__)
            return None

    async def _token(self, request: FactsRequest) -> dict[str, str] | None:
        if request.token_secret is None:
            return None
        try:
            secret = await self._client.request("GET", SECRETS.path(*request.token_secret))
        except ApiError as error:
            return {} if error.status == 404 else None
        data = secret.get("data", {})
        if request.takes_whole_secret and data.keys() - {"token"}:
            return None
        return {"HF_TOKEN": base64.b64decode(data.get("token", "")).decode(errors="replace")}

    async def _ask_pod(self, source: str, wanted: Object) -> FactsReading:
        key = key_of(wanted)
        if own_image.is_used(wanted["spec"]["template"]["spec"]):
            return FactsFailure(POD_FAILED, "a pod must read it: start the operator with --image")
        try:
            return await self._await_report(source, wanted)
        except ApiError as error:
            message = f"the API server refused Job {key[1]}: {error}"
            # Only a refusal says anything of the next attempt.
            return FactsFailure(POD_FAILED, message, is_final=error.status in (400, 403, 422))
        finally:
            await self._remove(key, wanted)

    async def _await_report(self, source: str, wanted: Object) -> FactsReading:
        key, deadline = key_of(wanted), time.monotonic() + DEADLINE_S
        stuck = None
        while time.monotonic() < deadline:
            # One that the last leader made is taken over, if it asks the same.
            job = await self._job(key) or await self._writer.create(JOBS, wanted)
            if not _is_same(job, wanted):
                await self._writer.delete(JOBS, key, job["metadata"]["uid"])
            elif (pod := await self._pod_of(job)) and (report := report_of(pod)):
                return report
            elif condition_of(job, "Failed"):
                break
            elif (stuck := _why_stuck(job, pod)) and source not in self.readings:
                self._note(source, FactsFailure(POD_FAILED, stuck, is_final=False))
            await asyncio.sleep(POLL_INTERVAL_S)
        return FactsFailure(POD_FAILED, stuck or f"Job {key[1]} gave no report in {DEADLINE_S} s")

    async def _job(self, key: Key) -> Object | None:
        try:
            return await self._client.request("GET", JOBS.path(*key))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def _pod_of(self, job: Object) -> Object | None:
        params = {"labelSelector": f"batch.kubernetes.io/controller-uid={job['metadata']['uid']}"}
        found = await self._client.request("GET", PODS.path(key_of(job)[0]), params=params)
        return next(iter(found["items"] or ()), None)

    async def _remove(self, key: Key, wanted: Object) -> None:
        """If this fails, Kubernetes removes it a while after it has ended."""
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(2):
                if (job := await self._job(key)) and _is_same(job, wanted):
                    await self._writer.delete(JOBS, key, job["metadata"]["uid"])


def report_of(pod: Object) -> FactsReading | None:
    """None while it has not ended. It is the container that ends: a mesh's proxy may live on."""
    name, status = pod["metadata"]["name"], pod.get("status", {})
    states = {it["name"]: it.get("state", {}) for it in status.get("containerStatuses", ())}
    if not (ended := states.get("facts", {}).get("terminated")):
        has_failed = status.get("phase") == "Failed"
        said = status.get("message", "")
        return FactsFailure(POD_FAILED, f"pod {name} failed: {said}") if has_failed else None
    message = ended.get("message", "")
    if ended["exitCode"] == 0:
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            return ModelFacts.from_json(msgspec.json.decode(message))
    if (failure := read_failure(message)) and failure[0] in set(Reason):
        return FactsFailure(*failure)
    how = f"code {ended['exitCode']} ({ended.get('reason', 'Error')})"
    return FactsFailure(POD_FAILED, f"pod {name} ended with {how}, and no report")


def _why_stuck(job: Object, raw: Object | None) -> str | None:
    name, age_s = key_of(job)[1], time.time() - unix_time(job["metadata"]["creationTimestamp"])
    if raw is None:
        # A Job tells only in its Events why its pod is refused.
        is_late = age_s > _CREATION_LIMIT_S
        return f"Job {name} has no pod; `kubectl describe job {name}` says why" if is_late else None
    pod = Pod.read(raw)
    if pod.unschedulable is not None:
        return f"pod {pod.key[1]} fits no node: {pod.unschedulable}"
    said = (each.state.get("waiting", {}).get("message") for each in pod.unready_containers)
    return next((f"pod {pod.key[1]} cannot start: {each}" for each in said if each), None)


def _is_same(live: Object, wanted: Object) -> bool:
    digest = wanted["metadata"]["annotations"][DIGEST_ANNOTATION]
    return bool(live["metadata"].get("annotations", {}).get(DIGEST_ANNOTATION) == digest)


async def _in_thread(read: Callable[[], ModelFacts]) -> ModelFacts:
    """In a daemon, so that a hub that does not answer cannot delay the process's exit."""
    result: Future[ModelFacts] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(read())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
