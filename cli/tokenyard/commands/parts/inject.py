"""`tokenyard inject`"""

from pathlib import Path
from typing import Annotated

import typer


def inject(
    folder: Annotated[Path, typer.Argument(help="Where to put it. Add this to PYTHONPATH.")],
) -> None:
    """Copy what runs in an engine's own image: vLLM's guard, the KV tier and two launchers.

    One is for replicas that span nodes, and one for GPUs that Models share. All are pure Python,
    and need no package that vLLM does not have.
    """
    import shutil

    import tokenyard_kvcache
    from tokenyard_core import addresses, waiting
    from tokenyard_core.wire import host as host_wire
    from tokenyard_core.wire import host_turns
    from tokenyard_runtime import group, guard, host, keyed_api

    packages = {
        tokenyard_kvcache.__name__: Path(tokenyard_kvcache.__file__).parent,
        guard.INJECTED_NAME: Path(guard.__file__).parent,
        "host/tokenyard_runtime/host": Path(host.__file__).parent,
    }
    try:
        for name, package in packages.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            for module in package.glob("*.py"):
                shutil.copyfile(module, folder / name / module.name)
        shutil.copyfile(group.__file__, folder / "group.py")
        # `python3 FOLDER/host` runs the supervisor, and shows these packages to nothing else.
        shutil.copyfile(Path(host.__file__).with_name("__main__.py"), folder / "host/__main__.py")
        for shared in (addresses, waiting, host_wire, host_turns, keyed_api):
            copy = folder / "host" / f"{shared.__name__.replace('.', '/')}.py"
            copy.parent.mkdir(parents=True, exist_ok=True)
            (copy.parent / "__init__.py").touch()
            shutil.copyfile(str(shared.__file__), copy)
    except OSError as error:
        typer.echo(f"error: cannot write to {folder}: {error.strerror or error}", err=True)
        raise typer.Exit(1) from error
