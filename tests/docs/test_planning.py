"""The planning page's example prints what it shows."""

import re
import shlex
from pathlib import Path

from typer.testing import CliRunner

from tokenyard.main import app

ROOT = Path(__file__).parents[2]


def test_the_plan_opens_as_shown(monkeypatch):
    page = (ROOT / "docs/planning.md").read_text()
    [(command, shown)] = re.findall(r"(?s)```console\n\$ tokenyard (.*?)\n(.*?)```", page)
    monkeypatch.chdir(ROOT)

    assert CliRunner().invoke(app, shlex.split(command)).stdout.startswith(shown)
