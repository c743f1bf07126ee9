"""A fleet given as URLs. Each engine says which models it serves."""

import asyncio
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import httpx

from tokenyard_core.addresses import url_host
from tokenyard_core.engines import detect
from tokenyard_gateway.discovery.source import Backend, Publish, ServedModel

_log = logging.getLogger(__name__)
_TIMEOUT_S = 2.0
_RETRY_S = 0.5
_REFRESH_S = 5.0
_API_SUFFIX = re.compile(r"(/v1(/models|/completions|/chat/completions)?)?/*$")


def backend_from_url(typed: str, api_key: str | None = None) -> Backend:
    """Take a URL as people type it: no scheme, a trailing slash or `/v1`, IPv6."""
    text = typed.strip()
    if "://" not in text:
        bare_ipv6 = text.count(":") > 1 and "[" not in text and "@" not in text
        text = f"http://[{text}]" if bare_ipv6 else f"http://{text}"
    advice = "write it as HOST:PORT, http://HOST:PORT or http://[IPV6]:PORT"
    try:
        parts = urlsplit(text)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        raise ValueError(f"{typed!r} is not a URL: {advice}") from None
    if parts.username is not None:
        raise ValueError("a backend URL cannot hold a password: use --backend-api-key")
    well_formed = re.fullmatch(r"[\w.:%-]+", host) and port != 0 and not parts.query
    if parts.scheme not in ("http", "https") or not well_formed:
        raise ValueError(f"{typed!r} is not a backend's URL: {advice}")
    name = url_host(host) + (f":{port}" if port else "")
    name += quote(_API_SUFFIX.sub("", parts.path, count=1), safe="/%")
    return Backend(name, f"{parts.scheme}://{name}", api_key)


class _Listing(NamedTuple):
    engine: str
    parents: Mapping[str, str | None]
    """By name: the model that it adapts, if it is an adapter."""


class UrlSource:
    """A FleetSource that lives as long as the gateway, and keeps what each backend last listed."""

    def __init__(self, backends: Sequence[Backend], *, stored_responses: bool = False) -> None:
        self._backends = list({backend.name: backend for backend in backends}.values())
        self._stored_responses = stored_responses
        # An engine that is down keeps its models: clients then get a 503, and not a 404.
        self._listings: dict[Backend, _Listing] = {}
        self._problems: dict[Backend, str] = {}

    async def run(self, publish: Publish) -> None:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        # Requests never go through a proxy from the environment, so these must not either.
        transport = httpx.AsyncHTTPTransport(limits=limits)
        async with httpx.AsyncClient(transport=transport, timeout=_TIMEOUT_S) as client:
            await asyncio.gather(*(self._ask(client, backend) for backend in self._backends))
            publish(self._fleet(), is_partial=self._is_partial)
            async with asyncio.TaskGroup() as tasks:
                for backend in self._backends:
                    tasks.create_task(self._follow(client, backend, publish))

    @property
    def _is_partial(self) -> bool:
        return len(self._listings) < len(self._backends)

    def awaited(self, names: Iterable[str]) -> list[ServedModel]:
        """Unknown names as models that are down, while a backend has yet to say what it serves."""
        if not self._is_partial:
            return []
        return [ServedModel(name, (), stored_responses=self._stored_responses) for name in names]

    async def _follow(self, client: httpx.AsyncClient, backend: Backend, publish: Publish) -> None:
        while True:
            await asyncio.sleep(_RETRY_S if backend in self._problems else _REFRESH_S)
            before = self._listings.get(backend)
            await self._ask(client, backend)
            if self._listings.get(backend) != before:
                publish(self._fleet(), is_partial=self._is_partial)

    async def _ask(self, client: httpx.AsyncClient, backend: Backend) -> None:
        headers = {"authorization": f"Bearer {backend.api_key}"} if backend.api_key else {}
        try:
            reply = await client.get(f"{backend.url}/v1/models", headers=headers)
            if reply.status_code != 200:
                hint = "; check --backend-api-key" if reply.status_code in (401, 403) else ""
                return self._report(backend, f"/v1/models gave status {reply.status_code}{hint}")
            page = reply.json()
            cards = {card["id"]: card for card in page["data"] if isinstance(card["id"], str)}
            models = [name for name, card in cards.items() if card.get("parent") not in cards]
        except httpx.HTTPError as error:
            return self._report(backend, str(error) or type(error).__name__)
        except (ValueError, LookupError, TypeError):
            return self._report(backend, "/v1/models did not give a list of models")
        parents = {name: card.get("parent") for name, card in cards.items()}
        listing = _Listing(detect(page).name, parents | dict.fromkeys(models))
        if self._problems.pop(backend, None) or listing != self._listings.get(backend):
            _log.info(
                "Backend %s serves %r, and %d adapters",
                backend.url,
                models,
                len(cards) - len(models),
            )
        self._listings[backend] = listing
        return None

    def _report(self, backend: Backend, problem: str) -> None:
        if self._problems.get(backend) != problem:
            _log.warning(
                "Backend %s is not answering, and will be retried: %s", backend.url, problem
            )
        self._problems[backend] = problem

    def _fleet(self) -> list[ServedModel]:
        """Adapters are names of their model, so that an engine is watched and modelled once."""
        serving: dict[str, list[Backend]] = {}
        parents: dict[str, set[str | None]] = {}
        for backend in filter(self._listings.__contains__, self._backends):
            for name, parent in self._listings[backend].parents.items():
                serving.setdefault(name, []).append(backend)
                parents.setdefault(name, set()).add(parent)
        adapters: dict[str, dict[str, frozenset[str]]] = {}
        for name, (parent, *others) in parents.items():
            # A name on which backends disagree stays a model of its own.
            if parent and not others and parents[parent] == {None}:
                hosts = frozenset(backend.name for backend in serving.pop(name))
                adapters.setdefault(parent, {})[name] = hosts
        return [
            ServedModel(
                name,
                tuple(backends),
                engine=self._common_dialect(backends),
                stored_responses=self._stored_responses,
                preloaded_adapters=adapters.get(name, {}),
            )
            for name, backends in serving.items()
        ]

    def _common_dialect(self, backends: Sequence[Backend]) -> str:
        """A mix of engines is spoken to as an unknown engine is, assuming nothing of any."""
        names = {self._listings[backend].engine for backend in backends}
        return names.pop() if len(names) == 1 else detect(None).name
