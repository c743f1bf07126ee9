"""The dashboard's page, scripts and styles. They are public, and hold no data."""

from pathlib import Path

from fastapi import APIRouter, Request, Response

_FOLDER = Path(__file__).with_name("dashboard")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def file_routes() -> APIRouter:
    files = {
        f"/{path.relative_to(_FOLDER).as_posix()}".removesuffix("index.html"): path
        for path in _FOLDER.rglob("*")
        if path.suffix in _MEDIA_TYPES
    }

    async def file(request: Request) -> Response:
        path = files[request.scope["path"]]
        return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    routes = APIRouter()
    for address in files:
        routes.add_route(address, file, ["GET"], include_in_schema=False)
    return routes
