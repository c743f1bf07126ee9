"""`kubectl port-forward` to a gateway, started again whenever it ends, as it does with its pod."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from tokenyard.admin_ports import AdminError, GatewayPod

_PAUSE_S = 1.0


async def keep_forwarding(
    find: Callable[[], Awaitable[GatewayPod]],
    port: int,
    on_open: Callable[[GatewayPod], None],
    on_problem: Callable[[str], None],
) -> None:
    """Until cancelled. Raises AdminError only if the port has never been open."""
    has_opened, last_problem = False, ""
    while True:
        try:
            pod = await find()
            async with _forwarded(pod, port) as output:
                has_opened, last_problem = True, ""
                on_open(pod)
                while await output.read(2**16):
                    pass
        except AdminError as error:
            if not has_opened:
                raise
            if str(error) != last_problem:
                on_problem(last_problem := str(error))
        await asyncio.sleep(_PAUSE_S)


@contextlib.asynccontextmanager
async def _forwarded(pod: GatewayPod, port: int) -> AsyncIterator[asyncio.StreamReader]:
    arguments = ["port-forward", "--address=127.0.0.1", f"--namespace={pod.namespace}"]
    arguments += [f"pod/{pod.name}", f"{port}:{pod.port}"]
    try:
        kubectl = await asyncio.create_subprocess_exec(
            "kubectl", *arguments, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.STDOUT
        )
    except OSError as error:
        raise AdminError(f"kubectl cannot be run: {error.strerror}. Put it on PATH.") from None
    try:
        assert kubectl.stdout
        said = b""
        while not (line := await kubectl.stdout.readline()).startswith(b"Forwarding from"):
            if not line:
                words = " ".join(said.decode(errors="replace").split())
                raise AdminError(f"kubectl cannot forward port {port}: {words}")
            said += line
        yield kubectl.stdout
    finally:
        with contextlib.suppress(ProcessLookupError):
            kubectl.terminate()
        await kubectl.wait()
