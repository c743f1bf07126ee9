"""The supervisor's API, which `tokenyard_core.wire.host` describes."""

from aiohttp import web

from tokenyard_core.wire.host import HEALTH_PATH, LEASE_PATH, STATE_PATH, Claims
from tokenyard_runtime.host.supervisor import Supervisor
from tokenyard_runtime.keyed_api import json_reply, keyed_application, read_body


def application(supervisor: Supervisor, key: str) -> web.Application:
    async def lease(request: web.Request) -> web.Response:
        await supervisor.claim(await read_body(request, Claims))
        return json_reply(supervisor.state())

    async def state(_: web.Request) -> web.Response:
        return json_reply(supervisor.state(with_logs=True))

    app = keyed_application(key, HEALTH_PATH)
    app.add_routes([web.post(LEASE_PATH, lease), web.get(STATE_PATH, state)])
    return app
