"""The table of features that combine says what `validate` does."""

import json
import re
from itertools import combinations
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tokenyard.main import app
from tokenyard_core.specs import API_VERSION

PAGE = (Path(__file__).parents[2] / "docs/combinations.md").read_text()
FEATURES = {
    "nodes": {"parallelism": {"tensor": 2, "nodes": 2}},
    "data": {"parallelism": {"data": 2}},
    "adapters": {"adapters": {}},
    "kvCache": {"kvCache": {"name": "shared"}},
    "disaggregation": {"disaggregation": {}},
    "kvEvents": {"routing": {"kvEvents": True}},
    "storedResponses": {"storedResponses": True},
    "gpuSharing": {"gpuSharing": {"group": "small"}},
}


def documented():
    header, *rows = (re.findall(r"`(\w+)`|\b(yes|no)\b", it) for it in re.findall(r"\| .*", PAGE))
    return {
        (column, row): cell == "yes"
        for (row, _), *cells in rows
        for (column, _), (_, cell) in zip(header, cells, strict=False)
    }


def is_accepted(*features):
    spec = {"source": "hf://org/name"}
    for field, value in (item for name in features for item in FEATURES[name].items()):
        spec[field] = spec[field] | value if field in spec else value
    model = {"apiVersion": API_VERSION, "kind": "Model", "metadata": {"name": "m"}, "spec": spec}
    return CliRunner().invoke(app, ["validate", "-f", "-"], input=json.dumps(model)).exit_code == 0


@pytest.mark.parametrize("feature", FEATURES)
def test_each_is_accepted_alone(feature):
    assert is_accepted(feature)


def test_the_table_has_every_pair_right():
    assert documented() == {pair: is_accepted(*pair) for pair in combinations(FEATURES, 2)}
