"""Container images for the real nodes, built with no registry and no Docker."""

import re
import shutil
import subprocess
import tomllib
from pathlib import Path

from tools.cache import cached, fetch
from tools.cluster.debian import minimal_root, node_programs, with_node_programs
from tools.programs import conda_environment, find_program

CHECKOUT = Path(__file__).parents[2]
PAUSE_IMAGE = "localhost/pause:1"
_PYTHON_VERSION = "3.12"
_PYTHON_IMAGE = f"docker.io/library/python:{_PYTHON_VERSION}-slim"
_BUILDAH_SCRIPT = Path(__file__).with_name("buildah.sh")


def base_image_parts() -> dict[str, Path]:
    """Return, by the name that Dockerfiles here copy from, what has to be downloaded."""
    return {
        "debian": minimal_root(),
        "python": conda_environment(f"python={_PYTHON_VERSION}", "pip"),
        "programs": node_programs(),
        "wheels": _wheels(),
    }


class ImageBuilder:
    """Builds images in a scratch folder. Its methods return archives that a node can import."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._parts = base_image_parts()

    def pause(self) -> Path:
        """The image that holds a pod's namespaces open."""
        self._assemble(
            PAUSE_IMAGE,
            'COPY --from=programs /usr/bin/catatonit /pause\nENTRYPOINT ["/pause", "-P"]',
        )
        return self._export(PAUSE_IMAGE)

    def product(self, *tags: str) -> list[Path]:
        """The checkout's Dockerfile, on a stand-in for its base whose pip reads local wheels."""
        self._assemble(
            _PYTHON_IMAGE,
            """
            COPY --from=debian / /
            COPY --from=python / /usr/local/
            ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
            RUN sed -i '1c #!/usr/local/bin/python' /usr/local/bin/pip /usr/local/bin/pip3
            """,
        )
        more = [f"--tag={tag}" for tag in tags[1:]]
        self._build(tags[0], CHECKOUT, *more, f"--volume={self._parts['wheels']}:/wheels:ro")
        return [self._export(tag) for tag in tags]

    def redis_stand_in(self, tag: str) -> Path:
        """This machine's `redis-server`."""
        context = self._folder / "redis"
        _copy_program(Path(find_program("redis-server")), context)
        self._assemble(tag, "COPY . /\nENV PATH=/usr/bin LD_LIBRARY_PATH=/usr/lib", context)
        return self._export(tag)

    def vllm_stand_in(self, tag: str, environment: Path) -> Path:
        """The official image's entrypoint, and `sleep` for keepers. Engine pods mount the rest."""
        context = self._folder / "vllm"
        for folder in ("etc", "root", "tmp", "usr/lib64"):
            (context / folder).mkdir(parents=True)
        for folder in ("bin", "lib", "lib64"):
            (context / folder).symlink_to(f"usr/{folder}")
        _copy_program(Path("/bin/sleep"), context)
        (context / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        instructions = f"""
            COPY . /
            ENV PATH={environment}/bin:/usr/bin
            ENTRYPOINT ["vllm", "serve"]
        """
        self._assemble(tag, instructions, context)
        return self._export(tag)

    def _assemble(self, tag: str, instructions: str, context: Path | None = None) -> None:
        if context is None:
            context = self._folder / "empty"
            context.mkdir(exist_ok=True)
        dockerfile = self._folder / "Dockerfile"
        dockerfile.write_text(f"FROM scratch\n{instructions}\n")
        parts = [f"--build-context={name}={path}" for name, path in self._parts.items()]
        self._build(tag, context, f"--file={dockerfile}", *parts)

    def _build(self, tag: str, context: Path, *options: str) -> None:
        offline = ["--pull-never", "--isolation=chroot", "--network=host"]
        self._buildah("build", *offline, f"--tag={tag}", *options, context)

    def _export(self, tag: str) -> Path:
        archive = self._folder / f"{tag.rpartition('/')[2].replace(':', '-')}.tar"
        self._buildah("push", "--quiet", tag, f"docker-archive:{archive}:{tag}")
        return archive

    def _buildah(self, *arguments: str | Path) -> None:
        command = with_node_programs(["bash", _BUILDAH_SCRIPT, self._folder, *arguments])
        subprocess.run(command, check=True)


def _wheels() -> Path:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    builders = project["build-system"]["requires"]
    pins = CHECKOUT / "requirements.txt"

    def download(folder: Path) -> None:
        # Environment markers follow the interpreter that runs pip, so the image's own runs it.
        python = conda_environment(f"python={_PYTHON_VERSION}", "pip") / "bin/python"
        command = [python, "-m", "pip", "download", "--quiet", f"--dest={folder}"]
        fetch("the image's wheels", [*command, "--requirement", pins, *builders])

    return cached("image-wheels", (_PYTHON_VERSION, builders, pins.read_text()), download)


def _copy_program(program: Path, root: Path) -> None:
    """With the libraries that it loads."""
    linked = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    loader = re.search(r"(?m)^\s*(/\S+) \(0x", linked)
    assert loader, linked
    copies = {Path("usr/bin", program.name): program, Path(loader[1][1:]): Path(loader[1])}
    copies |= {Path("usr/lib", Path(it).name): Path(it) for it in re.findall(r"=> (/\S+)", linked)}
    for place, file in copies.items():
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / place)
