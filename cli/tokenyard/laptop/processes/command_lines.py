"""The command lines of one replica's processes: what its pod's containers would be."""

import os
import secrets
import sys
from dataclasses import replace
from pathlib import Path

import tokenyard_kvcache
from tokenyard.laptop.desired_state import LOOPBACK, RedisShard, ReplicaTemplate
from tokenyard.laptop.folders import downloads_folder
from tokenyard.laptop.host_plan import DesiredGuest
from tokenyard.laptop.machine import find_program, free_port
from tokenyard.laptop.processes.caches import LocalCaches
from tokenyard_core.engines import CacheAccess, Launch
from tokenyard_core.sources import PathSource, short_name
from tokenyard_core.wire.host import KEY_VARIABLE, Endpoint
from tokenyard_kvcache.settings import PASSWORD_VARIABLE
from tokenyard_runtime import guard

# -P keeps the working directory off the import path.
_MODULE = (sys.executable, "-P", "-m")
_TOKENYARD = (*_MODULE, "tokenyard")
_GPU_PROGRAMS = ("nvidia-smi", "rocm-smi")
_CLIENTS_VARIABLES = ("TOKENYARD_API_KEY", "TOKENYARD_ADMIN_KEY")
_INJECTED = {
    tokenyard_kvcache.__name__: Path(tokenyard_kvcache.__file__).parent,
    guard.INJECTED_NAME: Path(guard.__file__).parent,
}


class CommandLines:
    """Shared by all replicas. It holds their key, which lasts as long as the supervisor."""

    def __init__(self, folder: Path, caches: LocalCaches) -> None:
        self.engine_key = secrets.token_hex(32)
        self._folder, self._caches = folder, caches

    def launch(self, template: ReplicaTemplate, folder: str | Path) -> Launch:
        """With new ports, for one start. The link to its download goes in `folder`."""
        launch = replace(template.launch, port=free_port(), transfer_port=free_port())
        if template.downloads:
            link = self._folder / folder / short_name(launch.source)
            launch = replace(launch, source=PathSource(str(link)))
        if template.shards:
            urls = (
                self._caches.url(it) if isinstance(it, RedisShard) else it for it in template.shards
            )
            launch = replace(launch, cache=CacheAccess(tuple(urls), template.host_bytes))
        return launch

    def environment(self, template: ReplicaTemplate, launch: Launch) -> dict[str, str]:
        env = self.host_environment() | template.engine.environment(launch) | dict(template.env)
        env[template.engine.api_key_variable] = env["TOKENYARD_ENGINE_API_KEY"] = self.engine_key
        if template.shards or template.engine.needs_guard:
            paths = [str(self._injected_folder()), env.get("PYTHONPATH", "")]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        if template.shards and isinstance(template.shards[0], RedisShard):
            env[PASSWORD_VARIABLE] = self._caches.password
        return env

    def fetch(self, template: ReplicaTemplate, launch: Launch) -> list[str]:
        Path(launch.weights_path).parent.mkdir(exist_ok=True)
        command = [*_TOKENYARD, "fetch", template.source, f"--link={launch.weights_path}"]
        command += [f"--commit={template.commit}"] if template.commit else []
        return command + _storage(template) + template.engine.fetch_options(launch)

    def engine(self, template: ReplicaTemplate, launch: Launch) -> list[str]:
        engine = template.engine
        program, *subcommand = engine.local_command
        key = f"$({engine.api_key_variable})"
        arguments = [self.engine_key if each == key else each for each in engine.arguments(launch)]
        return [find_program(program, dict(template.env)) or program, *subcommand, *arguments]

    def sidecar(self, template: ReplicaTemplate, launch: Launch, port: int) -> list[str]:
        assert launch.adapters
        options = {
            "host": LOOPBACK,
            "port": port,
            "engine": template.engine.name,
            "engine-url": f"http://{LOOPBACK}:{launch.port}",
            "served-name": launch.served_name,
            "base-source": template.source,
            "slots": launch.adapters.slots,
            "max-rank": launch.adapters.max_rank,
        } | ({"hold": launch.weights_path} if template.downloads else {})
        flags = [f"--{name}={value}" for name, value in options.items()]
        return [*_TOKENYARD, "sidecar", *flags, *_storage(template)]

    def host_environment(self) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if k not in _CLIENTS_VARIABLES}
        return inherited | {KEY_VARIABLE: self.engine_key}

    def host(self, folder: Path, port: int) -> list[str]:
        options = [f"--state={folder / 'state'}", f"--host={LOOPBACK}", f"--port={port}"]
        return [*_MODULE, "tokenyard_runtime.host", *_host_files(folder), *options]

    def fetcher(self, folder: Path) -> list[str]:
        cache = f"--cache={downloads_folder()}"
        return [*_MODULE, "tokenyard_runtime.host.fetcher", *_host_files(folder), cache]

    def endpoint(self, guest: DesiredGuest, name: str, fetched: Path) -> Endpoint:
        """It holds no key, and only the variables that its host does not have already."""
        template, engine = guest.template, guest.template.engine
        launch = self.launch(template, fetched / name)
        # vLLM refuses its sleep mode on a CPU, where a sleep has no memory to move.
        launch = replace(launch, sleeps=launch.sleeps and any(map(find_program, _GPU_PROGRAMS)))
        own = self.environment(template, launch).items() - self.host_environment().items()
        return Endpoint(
            name=name,
            model=template.model,
            served_name=launch.served_name,
            port=launch.port,
            command=self.engine(template, launch),
            memory_share=guest.memory_share,
            asleep_share=guest.asleep_share,
            wake_s=guest.wake_s,
            weights_identity=template.weights_identity,
            context_tokens=guest.context_tokens,
            environment={key: value for key, value in own if key != engine.api_key_variable},
            key_variable=engine.api_key_variable,
            health_path=engine.health_path,
            drain_s=engine.drain_timeout_s(launch.args),
            fetch=self.fetch(template, launch)[len(_TOKENYARD) + 1 :] if template.downloads else [],
            fetch_variables=[key for key, _ in template.env],
        )

    def _injected_folder(self) -> Path:
        """vLLM may have a Python of its own, which must see these packages and none of the rest."""
        folder = self._folder / "python"
        folder.mkdir(exist_ok=True)
        for name, package in _INJECTED.items():
            if not (folder / name).exists():
                (folder / name).symlink_to(package)
        return folder


def _host_files(folder: Path) -> list[str]:
    return [f"--config={folder / 'config.json'}", f"--fetched={folder / 'fetched'}"]


def _storage(template: ReplicaTemplate) -> list[str]:
    flags = [f"--cache={downloads_folder()}"]
    return [*flags, f"--size={template.storage_size}"] if template.storage_size else flags
