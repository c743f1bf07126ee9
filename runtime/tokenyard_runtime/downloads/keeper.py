"""Serves one entry of the cache to `peers`, for as long as the process lives."""

from aiohttp import web

from tokenyard_runtime.downloads.cache import Entry
from tokenyard_runtime.downloads.peers import KeeperService, Listing
from tokenyard_runtime.keyed_api import json_reply


def serve(entry: Entry, name: str, own: KeeperService) -> None:
    """It listens only now that the weights are whole, so an open port means that it is ready."""
    paths = sorted(path for path in entry.folder.rglob("*") if path.is_file())
    files = [(str(path.relative_to(entry.folder)), path.stat().st_size) for path in paths]
    listing = Listing(entry.folder.name, own.sign(name, entry.folder.name), files)

    async def send_listing(_: web.Request) -> web.Response:
        return json_reply(listing)

    async def send_file(request: web.Request) -> web.FileResponse:
        if (number := int(request.match_info["number"])) >= len(paths):
            raise web.HTTPNotFound
        return web.FileResponse(paths[number])

    app = web.Application()
    app.router.add_get(own.path_of(name), send_listing)
    app.router.add_get(own.path_of(name) + "/{number:[0-9]{1,6}}", send_file)
    web.run_app(
        app, host=own.host, port=own.port, access_log=None, handle_signals=False, print=None
    )
