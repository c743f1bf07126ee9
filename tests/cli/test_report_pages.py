"""What `plan` and `simulate` say first, and how their pages look in a browser."""

import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tokenyard.main import app

EXAMPLE = Path(__file__).parents[2] / "examples/autoscaling.yaml"
STEADY = ["--rate=5", "--prompt-tokens=1000", "--output-tokens=200", "--requests=300"]
WAKING = ["--trace=shared-prompt", "--requests=20", "--rate=1", "--startup=60s"]


def report(folder, *arguments):
    path = folder / f"{arguments[0]}.html"
    result = CliRunner().invoke(app, [*arguments, f"--file={EXAMPLE}", f"--html={path}"])
    assert result.exit_code == 0, result.output
    return result.stdout.splitlines()[1], path


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    return report(tmp_path_factory.mktemp("plan"), "plan", *STEADY)


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    scalings = "--scaling=slo", "--scaling=kpa=2"
    return report(tmp_path_factory.mktemp("simulate"), "simulate", *WAKING, *scalings)


def test_a_plans_charts_show_the_cost_in_its_table(planned):
    opening, path = planned
    assert opening.startswith("The cheapest fleet is 1 on l40s, for $1.00/h")
    for chart in re.findall(r"<figure>.*?</figure>", path.read_text()):
        [level] = re.findall(r'y="([\d.]+)" text-anchor="end">1<', chart)
        cheapest = re.findall(r'<polyline points="([^"]*)"', chart)[-1].split()
        at_the_target = cheapest[-6]  # Five looser targets follow it.
        assert float(at_the_target.split(",")[1]) == pytest.approx(float(level) - 4, abs=0.2)


def test_a_curve_that_lies_on_another_lets_it_show(planned):
    for chart in re.findall(r"<figure>.*?</figure>", planned[1].read_text()):
        only_l40s, _, cheapest = re.findall(r'<polyline [^>]*dasharray="([^"]*)"', chart)
        assert only_l40s == "none" != cheapest


def test_a_simulation_says_so_when_every_scaling_missed(simulated):
    assert simulated[0].startswith("Every scaling missed the target of 90%.")


@pytest.mark.parametrize("width", [1280, 390])
def test_a_page_opens_with_its_answer_and_every_figure_is_on_screen(
    browser, planned, simulated, width
):
    page = browser.new_page(viewport={"width": width, "height": 800})
    for (opening, path), marks in (planned, ["best"]), (simulated, ["missed", "missed"]):
        page.goto(path.as_uri())
        assert page.locator("h1 + p").inner_text() == opening
        assert page.locator("td small").all_inner_texts() == marks
        edges = page.locator("td").evaluate_all(
            "cells => cells.map(cell => cell.getBoundingClientRect().right)"
        )
        assert max(edges) <= width
    page.close()
