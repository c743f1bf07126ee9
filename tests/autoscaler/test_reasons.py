"""A decision's words say what decided the count."""

import re
from math import ceil

import pytest

from tests.support.scaling import Service, World
from tokenyard_autoscaler import Scaling


def messages(service, rates):
    world, said = World(service), {}
    for service.rate in rates:
        for _ in world.ticks(100):
            said[service.decision.explanation.message] = sum(service.replicas.values())
    return said


@pytest.mark.parametrize("tokens", [(1000, 0, 100), (6000, 0, 100)])
def test_the_figures_in_a_reason_give_its_count(tokens):
    said = messages(Service(tokens=tokens, carries=3), (3, 12, 2, 2))
    sums = r"(?:more|less): ([\d.]+)/s\..* carries ([\d.]+)/s of these, so that takes (\d+)\. (.*)"
    found = [(it.groups(), n) for words, n in said.items() if (it := re.search(sums, words))]
    assert len(found) >= max(len(said) - 1, 3)
    for (wanted, each, takes, rest), replicas in found:
        exact = float(wanted) / float(each)
        assert ceil(0.99 * exact) <= int(takes) <= ceil(1.01 * exact)
        assert rest.startswith("Chose") == (int(takes) == replicas)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"scaling": Scaling(min_replicas=9)}, "so that takes 1. minReplicas asks for 9."),
        ({"missing": True}, "because more requests were late than predicted"),
        ({}, "By its estimated speed, one replica on cheap carries"),
        ({"estimates": {}}, "a replica is added while requests queue"),
        ({"scaling": Scaling("kpa", target=10), "total_metric": 60}, "over 60 s takes 6."),
        ({"scaling": Scaling("apa", target=10), "total_metric": 60}, "at most doubles"),
    ],
)
def test_a_reason_names_what_decided(fields, words):
    said = messages(Service(**fields), (2, 2, 8))
    assert any(words in each for each in said), said


def test_the_first_traffic_is_told_of_though_the_fleet_stays():
    (quiet, _), (busy, replicas) = messages(Service(), (0, 1)).items()
    assert quiet.startswith("No online request has come yet")
    assert (busy.startswith("Requests arrive at"), replicas) == (True, 1)


def test_a_rising_rate_is_never_said_to_lead_to_a_lower_one():
    said = " ".join(messages(Service(carries=1), (1, 1, 1, 1, 2, 3, 4, 5, 6, 7, 1, 9)))
    rising = re.findall(r"arrive at ([\d.]+)/s[^/]* is rising, so ([\d.]+)/s", said)
    assert "That is a burst" in said
    assert all(float(expected) >= float(now) for now, expected in rising)
