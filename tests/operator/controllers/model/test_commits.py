"""Every replica of a Model downloads one state of its source."""

from dataclasses import replace

import pytest

from tests.support.model_configs import LLAMA_8B, facts_of
from tests.support.planned_cluster import SOURCE, World
from tokenyard_core.kube.resources import KV_IDENTITY_ANNOTATION, WEIGHTS_ANNOTATION
from tokenyard_operator.cluster.pods import revision_of

FIRST, PUSHED = "a" * 40, "b" * 40


def push(world, commit):
    world.facts[SOURCE] = replace(facts_of(LLAMA_8B), commit=commit)


def edit(world, **spec):
    raw = world.cluster.models.items["ns", "m"].raw
    generation = raw["metadata"]["generation"] + 1
    world.put(world.cluster.models, raw | {"spec": raw["spec"] | spec}, generation=generation)


def templates(planned):
    workloads = planned.applied() + planned.applied("StatefulSet")
    return [each["spec"]["template"] for each in workloads]


def commits(planned):
    pods = [each["spec"] for each in templates(planned)]
    fetches = [it for pod in pods for it in pod["initContainers"] if it["name"] == "fetch"]
    return [word[9:] for it in fetches for word in it["args"] if word.startswith("--commit=")]


@pytest.mark.parametrize(
    ("spec", "workloads"),
    [
        ({}, 1),
        ({"parallelism": {"pipeline": 2, "nodes": 2, "backend": "native"}}, 1),
        ({"disaggregation": {}}, 2),
    ],
)
def test_a_push_reaches_no_pod_until_the_owner_changes_the_revision(spec, workloads):
    world = World()
    push(world, FIRST)
    world.model("m", replicas=1, **spec)
    first = world.step_and_report()["m"]
    assert commits(first) == [FIRST] * workloads
    assert first.status["facts"]["commit"] == FIRST

    push(world, PUSHED)
    edit(world, engine={"args": ["--seed=1"]})
    edited = world.step_and_report()["m"]
    assert set(commits(edited)) == {FIRST}

    edit(world, revision="2")
    moved = world.step_and_report()["m"]
    assert set(commits(moved)) == {PUSHED}
    assert revision_of(templates(moved)[0]) != revision_of(templates(edited)[0])
    weights = [
        {it["metadata"]["annotations"][WEIGHTS_ANNOTATION] for it in templates(planned)}
        for planned in (first, edited, moved)
    ]
    assert weights[0] == weights[1] != weights[2]
    if "disaggregation" in spec:
        before, after = (
            {it["metadata"]["annotations"][KV_IDENTITY_ANNOTATION] for it in templates(planned)}
            for planned in (edited, moved)
        )
        assert len(before) == len(after) == 1
        assert before != after


@pytest.mark.parametrize(("source", "rolls"), [(SOURCE, False), ("pvc://models/m", True)])
def test_a_new_revision_restarts_nothing_if_the_commit_shows_the_same_weights(source, rolls):
    world = World()
    push(world, FIRST)
    world.model("m", source=source)
    world.step_and_report()
    edit(world, revision="2")
    assert bool(world.step()["m"].applied()) == rolls
