"""The public routes that the gateway answers itself."""

from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from tokenyard_gateway.errors import GatewayError, unavailable
from tokenyard_gateway.fleet.catalogue import Catalogue
from tokenyard_gateway.pacing import paced
from tokenyard_gateway.tenancy.caller import Caller
from tokenyard_gateway.tenancy.directory import Directory

_MAX_QUOTED_CHARS = 200


class ModelCard(BaseModel):
    id: str
    object: str = "model"
    created: int
    owned_by: str
    """The engine, as an engine itself would say; `simulated` for one that runs no model."""
    max_model_len: int | None
    """The longest context among its pods. For a route, what all its models can take."""
    parent: str | None = None
    """An adapter's base model, if the caller may use that too."""


class ModelList(BaseModel):
    object: str = "list"
    data: list[ModelCard]


def model_routes(catalogue: Catalogue, directory: Directory, ready: Callable[[], bool]) -> FastAPI:
    app = FastAPI(title="tokenyard", docs_url=None, redoc_url=None, redirect_slashes=False)

    @app.get("/v1/models")
    async def list_models(request: Request) -> ModelList:
        caller = directory.identify(dict(request.headers.raw))
        names = paced(catalogue.names_for(caller))
        # One may be removed while the list is being made.
        cards = [_card(it, catalogue, caller) async for it in names if catalogue.behind(it, caller)]
        return ModelList(data=cards)

    @app.get("/v1/models/{name:path}", response_model=ModelCard | ModelList)
    async def get_model(name: str, request: Request) -> ModelCard | ModelList:
        caller = directory.identify(dict(request.headers.raw))
        return _card(name, catalogue, caller) if name else await list_models(request)

    @app.get("/health")
    async def health() -> Response:
        """Needs no key, as on an engine."""
        if not ready():
            raise unavailable("not_ready", "The gateway is starting or stopping.")
        return Response()

    @app.exception_handler(GatewayError)
    async def refuse(_: Request, error: GatewayError) -> Response:
        headers = {name.decode(): value.decode() for name, value in error.headers}
        return Response(error.body, error.status, headers)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"][:_MAX_QUOTED_CHARS]
        hint = "" if path.startswith("/v1/") else " A base URL for OpenAI's clients ends in /v1."
        message = f"There is no route {request.method} {path}.{hint}"
        return await refuse(request, GatewayError(error.status_code, "unknown_route", message))

    return app


def _card(name: str, catalogue: Catalogue, caller: Caller) -> ModelCard:
    if not (models := [catalogue.resolve(each)[0] for each in catalogue.behind(name, caller)]):
        raise catalogue.not_found(name, caller)
    first = models[0]
    lengths = [it.longest_context_tokens for it in models]
    return ModelCard(
        id=name,
        created=first.created,
        owned_by=first.dialect.name,
        max_model_len=min(filter(None, lengths), default=None),
        parent=first.name if name in catalogue.adapters and caller.may_use(first.name) else None,
    )
