"""What vLLM's `--middleware` names. Importing it also restricts where media is fetched from.

vLLM imports it in each API server before that serves, so a bad setting stops the start. An error
in the middleware's constructor would only fail requests.
"""

import contextlib
import os
from typing import Any

import requests
from vllm.connections import global_http_connection
from vllm.exceptions import VLLMValidationError

from .addresses import MediaPolicy
from .clients import MediaClients
from .embed_salt import add_salt_to, keeping_embed_bodies
from .keys import App, Message, Receive, Send
from .sleep import guarded

_KEY = os.environ.get("VLLM_API_KEY", "")
if not _KEY:
    raise ValueError("VLLM_API_KEY is empty, so nobody could call this engine; set it")

_clients = MediaClients(MediaPolicy.from_environment(os.environ), VLLMValidationError)


class Guard:
    def __init__(self, app: App) -> None:
        self._app = guarded(keeping_embed_bodies(app), _KEY)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def _restrict(connection: Any) -> None:
    if not (hasattr(connection, "get_sync_client") and hasattr(connection, "get_async_client")):
        raise ImportError("tokenyard cannot guard media URLs in this release of vLLM")
    sync_session = _clients.sync_session()
    async_session = None

    async def get_async_client() -> Any:
        nonlocal async_session  # It can only be made inside the event loop.
        async_session = async_session or _clients.async_session()
        return async_session

    connection.get_sync_client = lambda: sync_session
    connection.get_async_client = get_async_client


def _get(url: Any, params: Any = None, **options: Any) -> requests.Response:
    with _clients.sync_session() as session:
        return session.get(url, params=params, **options)


_restrict(global_http_connection)
# Mistral's tokenizer fetches each URL a second time, with this.
requests.get = _get
# An older vLLM has no such route.
with contextlib.suppress(ImportError):
    from vllm.entrypoints.pooling.embed.protocol import CohereEmbedRequest

    add_salt_to(CohereEmbedRequest)
