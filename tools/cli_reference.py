"""Rewrites `docs/cli.md` from the commands themselves.

python -m tools.cli_reference
"""

import inspect
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main

from tokenyard.main import app

PAGE = Path(__file__).parents[1] / "docs" / "cli.md"

_OPENING = """\
<!-- Generated from the commands by: python -m tools.cli_reference -->
# Commands

Every command takes `--help`, and `tokenyard --version` prints the version. A duration has
a unit: `50ms`, `1.5s`, `1m30s`. `…` marks what may be repeated."""

_STARTED_BY_TOKENYARD = ("agent", "facts", "inject", "sidecar")
"""Nobody types these, so their options are left to `--help`."""

_VALUES = {"int": "N", "float": "NUMBER", "Path": "PATH"}


def reference_page() -> str:
    commands = dict(_commands(typer.main.get_command(app)))
    parts = {name: commands.pop(name) for name in _STARTED_BY_TOKENYARD}
    shown = {
        name: [each for each in command.params if not each.hidden]
        for name, command in commands.items()
    }
    shared = _shared([each for parameters in shown.values() for each in parameters])
    links = [f"[`{name}`](#tokenyard-{name.replace(' ', '-')})" for name in commands]
    lines = [_OPENING, "", ", ".join(links), "", "## Shared options", ""]
    lines += ["These mean the same in every command that names them.", "", *sorted(shared)]
    for name, command in commands.items():
        lines += ["", f"## tokenyard {name}", "", _help(command)]
        if own := [_entry(each) for each in shown[name] if _entry(each) not in shared]:
            lines += ["", *own]
        if others := [f"`{each.opts[0]}`" for each in shown[name] if _entry(each) in shared]:
            lines += ["", f"[Shared options](#shared-options): {', '.join(others)}."]
    lines += ["", "## Commands that run in pods", "", "Their `--help` lists their options.", ""]
    lines += [f"- `tokenyard {name}`: {_help(it).splitlines()[0]}" for name, it in parts.items()]
    return "\n".join(lines) + "\n"


def _shared(parameters: list[Any]) -> set[str]:
    """The entry of each option that several commands word alike: one for a name, at most."""
    options = [each for each in parameters if each.param_type_name == "option"]
    uses = Counter((each.opts[0], _entry(each)) for each in options)
    commonest: dict[str, str] = {}
    for (name, entry), count in uses.most_common():
        if count > 1:
            commonest.setdefault(name, entry)
    return set(commonest.values())


def _commands(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, command in sorted(group.commands.items()):
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix}{name} ")
        elif not command.hidden:
            yield prefix + name, command


def _help(command: Any) -> str:
    return inspect.cleandoc(command.help)


def _entry(parameter: Any) -> str:
    meaning = [parameter.help or ""]
    if choices := parameter.type_descriptor.choices:
        meaning.append(f"One of {', '.join(f'`{choice}`' for choice in choices)}.")
    if parameter.envvar:
        meaning.append(f"Also read from `{parameter.envvar}`.")
    if parameter.required:
        meaning.append("Required.")
    elif default := _default(parameter):
        meaning.append(f"Default: {default}.")
    return " ".join(f"- {_usage(parameter)}: {' '.join(meaning)}".split())


def _usage(parameter: Any) -> str:
    repeats = "…" * (parameter.multiple or parameter.nargs == -1)
    if parameter.param_type_name == "argument":
        return f"`{parameter.metavar or parameter.name.upper()}`{repeats}"
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return f"`{names}`"
    return f"`{names} {parameter.metavar or _VALUES.get(parameter.bare_type(), 'VALUE')}`{repeats}"


def _default(parameter: Any) -> str:
    default = parameter.default
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    if isinstance(default, bool):
        if not parameter.secondary_opts:
            return ""
        default = (parameter.opts if default else parameter.secondary_opts)[0]
    return "" if default in (None, "") or not parameter.show_default else f"`{default}`"


if __name__ == "__main__":
    PAGE.write_text(reference_page(), encoding="utf-8")
    print(PAGE)
