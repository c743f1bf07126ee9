"""The tutorial's commands, run in order, print what it shows."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

from tools.processes import free_port

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
STEP = r"(?ms)^```sh\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"


def shows(expected, output):
    """Compares whole texts, but for `…`, durations and the width of columns."""

    def plain(text):
        return re.sub(r"\d+(\.\d+)? ?m?s\b", "TIME", " ".join(text.split()))

    parts = (re.escape(part.strip()) for part in plain(expected).split("…"))
    return re.fullmatch(".*".join(parts), plain(output))


def test_each_step_prints_what_the_tutorial_shows(spawn, tmp_path):
    port = free_port()
    steps = re.findall(STEP, TUTORIAL.replace("8080", str(port)))
    assert sum(bool(text) for _, text in steps) == TUTORIAL.count("```text")
    env = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
        "HOME": str(tmp_path),
    }

    def run(commands, expected):
        """Functions and the key last from one step to the next, as in one terminal."""
        script = f". ./shell\n{commands}{{ declare -f; echo KEY=${{KEY-}}; }} > shell"
        done = subprocess.run(
            ["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        print(f"$ {commands}{done.stdout}{done.stderr}")
        return done.returncode == 0 and shows(expected, done.stdout)

    def start(command, expected):
        variables = (f"{name}={value}" for name, value in env.items())
        up = spawn(["env", "-i", *variables, *command.split(), "--port", port], cwd=tmp_path)
        up.wait_until(lambda: shows(expected, up.output()), expected)
        return up

    (tmp_path / "shell").touch()
    up = None
    for commands, expected in steps:
        if commands.startswith("tokenyard up"):
            up = start(commands, expected)
        elif up and expected:
            # An edit takes a moment to arrive, so a reader would try again too.
            up.wait_until(partial(run, commands, expected), expected)
        else:
            assert run(commands, expected)
