"""Asks the API server. It changes nothing."""

import asyncio
import contextlib
from dataclasses import replace

from tokenyard.preflight.facts import ADMISSION_API, INSTALL_RIGHTS, MODEL_RIGHT, Facts, Right
from tokenyard_core.kube.client import ApiError, Client
from tokenyard_core.kube.credentials import Credentials
from tokenyard_core.kube.resources import (
    ENGINE_DEPLOYMENTS,
    ENGINE_PODS,
    GPU_POOLS,
    HOST_PODS,
    NODES,
    Object,
    Resource,
)
from tokenyard_core.specs import API_VERSION

_RELEASES = replace(ENGINE_DEPLOYMENTS, label_selector="app.kubernetes.io/name=tokenyard")
_DEVICE_CLASSES = Resource("resource.k8s.io", "v1", "deviceclasses")
_RUNTIME_CLASSES = Resource("node.k8s.io", "v1", "runtimeclasses")
_REVIEWS = Resource("authorization.k8s.io", "v1", "selfsubjectaccessreviews")


async def survey(credentials: Credentials, namespace: str) -> Facts:
    """Raises ApiError if the API server does not answer, or does not know the user."""
    async with contextlib.aclosing(Client(credentials)) as client:
        groups = (await client.request("GET", "/apis"))["groups"]
        version = (await client.request("GET", "/version"))["gitVersion"]
        asked = dict.fromkeys(INSTALL_RIGHTS, "") | {MODEL_RIGHT: namespace}
        allowed = await asyncio.gather(*(_may(client, *each) for each in asked.items()))
        return Facts(
            server=credentials.server,
            version=version,
            namespace=namespace,
            api_groups={group["name"] for group in groups},
            kinds=await _kinds(client, API_VERSION) | await _kinds(client, ADMISSION_API),
            rights={right for right, may in zip(asked, allowed, strict=True) if may},
            nodes=await _list(client, NODES),
            pools=await _list(client, GPU_POOLS),
            deployments=await _list(client, _RELEASES),
            device_classes=await _list(client, _DEVICE_CLASSES),
            runtime_classes=await _list(client, _RUNTIME_CLASSES),
            engine_pods=[
                it for kind in (ENGINE_PODS, HOST_PODS) for it in await _list(client, kind) or ()
            ],
        )


async def _may(client: Client, right: Right, namespace: str) -> bool:
    asked = {"verb": right.verb, "group": right.group, "resource": right.plural}
    review = {"spec": {"resourceAttributes": asked | {"namespace": namespace}}}
    return bool((await client.request("POST", _REVIEWS.path(), review))["status"]["allowed"])


async def _kinds(client: Client, api_version: str) -> set[str]:
    try:
        served = await client.request("GET", f"/apis/{api_version}")
    except ApiError as error:
        if error.status != 404:
            raise
        return set()
    return {each["kind"] for each in served["resources"]}


async def _list(client: Client, resource: Resource) -> list[Object] | None:
    try:
        found, _ = await client.list_all(resource, lambda obj: obj)
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        return None if error.status == 403 else []
    return list(found.values())
