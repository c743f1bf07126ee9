import itertools
import json
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tokenyard.laptop.desired_state import EMPTY, desired_state
from tokenyard.laptop.host_plan import GuestState
from tokenyard.laptop.machine import obstacles
from tokenyard.laptop.processes.replica import restart_delay_s
from tokenyard.laptop.replica_plan import ReplicaPlan, plan_replicas
from tokenyard_core.manifests import File, load
from tokenyard_core.wire.demand import BackendLoad, Meter, ModelDemand
from tokenyard_operator.controllers.model.role import ReplicaState
from tokenyard_operator.controllers.model.unhealthy_pods import HUNG_AFTER_S


def resource(kind, name, spec):
    metadata = {"name": name}
    return {
        "apiVersion": "tokenyard.dev/v1alpha1",
        "kind": kind,
        "metadata": metadata,
        "spec": spec,
    }


def model(name="chat", **spec):
    return resource("Model", name, {"source": "hf://org/name", **spec})


def pool(name, **spec):
    return resource("GPUPool", name, spec)


def desired_by(*resources, before=EMPTY):
    return desired_state(
        load([File("/project/m.json", json.dumps(resources).encode())]), {}, before
    )


def plan(desired, running=(), loads=(), before=None, now=0):
    reports = {"gateway": ModelDemand(Meter(0).counters(now), backends=list(loads))}
    demand = dict.fromkeys(desired.roles, reports)
    return plan_replicas(desired, dict(running), demand, before or ReplicaPlan(), now)


def changes(models, running, loads=()):
    planned = plan(desired_by(*models), running, loads)
    return planned.start, planned.retire


def replica(name, template, ready):
    state = ReplicaState(
        key=("", name),
        model=template.model,
        pool=template.pool,
        offering=template.offering,
        revision=template.revision,
        created_at=0,
        ready_at=0 if ready else None,
        node=name,
    )
    return state, template


def template(**spec):
    return plan(desired_by(model(**spec))).start[0]


def edited(replicas):
    return model(source="hf://org/new", replicas=replicas)


OLD, NEW, OTHER = template(), template(source="hf://org/new"), template(name="other")


def test_only_what_starts_an_engine_changes_its_template():
    assert template(replicas=3, slo={"ttft": "1s"}, routing={"policy": "random"}) == OLD
    assert template(engine={"image": "other"}, podTemplate={"spec": {}}) == OLD
    assert template(engine={"env": [{"name": "A", "value": "b"}]}) != OLD
    assert template(storedResponses=True) != OLD


def test_a_relative_source_starts_from_the_manifest():
    assert template(source="./weights").launch.source.path == "/project/weights"


def test_the_cheapest_pool_fills_first_and_lends_its_accelerator():
    result = desired_by(
        pool("dear", accelerator="H100", pricePerHour=3, maxGPUs=2),
        pool("cheap", accelerator="A100", pricePerHour=1, maxGPUs=4),
        model(replicas=4, parallelism={"tensor": 2}),
    )
    counts = Counter(each.launch.accelerator for each in plan(result).start)
    assert counts == {"A100": 2, "H100": 1}
    assert "3 of 4 replicas" in plan(result).decisions["chat"].shortfall


def test_the_older_model_keeps_a_contested_name_until_it_leaves():
    elder, rival = model("elder", servedName="chat"), model("rival", servedName="chat")

    contested = desired_by(rival, elder, before=desired_by(elder))

    assert list(contested.roles) == ["elder"]
    assert "rival does not run" in contested.notes[0].message
    assert desired_by(rival, before=contested).served["chat"].name == "rival"


def test_cluster_only_fields_are_named():
    engine = {"image": "a", "env": [{"name": "A", "valueFrom": {"fieldRef": {}}}]}
    result = desired_by(
        model(engine=engine, pools=["h100"], sourceSecret="s", podTemplate={"spec": {}})
    )

    named = {note.field[-1] for note in result.notes}
    assert named == {"image", "valueFrom", "pools", "sourceSecret", "podTemplate"}
    assert [each.env for each in plan(result).start] == [()]


def test_an_old_replica_goes_only_as_a_new_one_becomes_ready():
    old = [replica("old-1", OLD, True), replica("old-2", OLD, True)]
    assert changes([edited(2)], old) == ([NEW, NEW], [])
    new = [replica("new-1", NEW, True), replica("new-2", NEW, False)]
    busy = [BackendLoad("old-1", in_flight=1)]
    assert changes([edited(2)], old + new, busy) == ([], ["old-2"])


def test_the_replica_that_the_autoscaler_chose_goes_unless_another_is_not_ready():
    running = [replica(name, OLD, True) for name in "abc"]
    loads = [BackendLoad(name, in_flight=5 * (name != "a")) for name in "abc"]
    assert changes([model(replicas=2)], running, loads) == ([], ["a"])
    assert changes([model(replicas=3)], [*running, replica("d", OLD, False)], loads) == ([], ["d"])


def test_a_renamed_model_hands_over_and_a_removed_one_does_not_wait():
    running = [replica("old", OLD, True)]
    assert changes([model("renamed", servedName="chat")], running)[1] == []
    assert changes([model(servedName="renamed")], running)[1] == []
    assert changes([model("other")], running)[1] == ["old"]


def test_undoing_an_edit_keeps_the_replica_that_still_serves():
    running = [replica("old", OLD, True), replica("broken", NEW, False)]
    assert changes([model()], running) == ([], ["broken"])


def test_slow_replicas_go_one_at_a_time_and_only_while_all_others_are_ready():
    def replaced(*ready):
        running = [
            replica(name, OLD, is_ready) for name, is_ready in zip("abc", ready, strict=False)
        ]
        loads = [BackendLoad(name, slow=True) for name in "ab"]
        planned = plan(desired_by(model(replicas=len(ready))), running, loads)
        return [each.pod.name for each in planned.unhealthy]

    assert replaced(True, True, True) == ["a"]
    assert replaced(True, True, False) == replaced(True) == []


def test_a_replica_that_the_gateway_keeps_ejected_is_replaced():
    desired = desired_by(model(replicas=2))
    running = [replica(name, OLD, True) for name in "ab"]
    loads = [BackendLoad("a", available=False), BackendLoad("b", "")]
    first = plan(desired, running, loads)
    later = plan(desired, running, loads, before=first, now=HUNG_AFTER_S)
    assert (first.unhealthy, [each.pod.name for each in later.unhealthy]) == ([], ["a"])


TEMPLATES = st.sampled_from([OLD, NEW, OTHER])


@settings(max_examples=40)
@given(st.integers(0, 3), st.integers(0, 3), st.lists(st.tuples(TEMPLATES, st.booleans())))
def test_a_plan_reaches_what_is_wanted_and_costs_no_needed_capacity(chat, other, states):
    models = [edited(chat), model("other", replicas=other)]
    running = [replica(str(at), *state) for at, state in enumerate(states)]
    start, retire = changes(models, running)
    after = [each for each in running if each[0].name not in retire]
    after += [replica(f"new-{at}", each, False) for at, each in enumerate(start)]

    def ready(replicas, *templates):
        return sum(state.is_ready and template in templates for state, template in replicas)

    assert changes(models, after) == ([], [])
    for each, count in {NEW: chat, OTHER: other}.items():
        assert sum(template == each for _, template in after) == count
        assert ready(after, each) == min(ready(running, each), count)
    assert ready(after, OLD, NEW) == min(ready(running, OLD, NEW), chat)


def test_restarts_back_off_until_a_good_run():
    delays = itertools.accumulate([1.0] * 8, restart_delay_s, initial=0)
    assert list(delays)[1:] == [0.5, 1, 2, 4, 8, 16, 30, 30]
    assert restart_delay_s(30, served_s=600) == 0.5


def test_a_replica_too_large_for_every_pool_is_refused_before_anything_stops():
    def refused(*limits):
        pools = [pool(f"p{at}", maxGPUs=limit) for at, limit in enumerate(limits)]
        grown = model(engine={"name": "simulated"}, parallelism={"tensor": 2})
        loaded = load([File("m.json", json.dumps([grown, *pools]).encode())])
        return [problem.field for problem in obstacles(loaded)]

    assert refused(1) == [("spec", "parallelism")]
    assert refused(1, 2) == refused(1, None) == refused() == []


def test_both_roles_share_a_kv_identity_that_follows_the_weights_and_the_engine():
    def identities(**spec):
        roles = desired_by(model(disaggregation={}, **spec)).roles.values()
        return [each.kv_identity for role in roles for each in role.templates.values()]

    edits = {}, {"source": "hf://org/name@v2"}, {"engine": {"args": ["--dtype=float16"]}}
    pairs = [identities(**edit) for edit in edits]

    assert all(decode == prefill for decode, prefill in pairs)
    assert len({decode for decode, _ in pairs}) == len(edits)
    assert identities(replicas=3) == pairs[0]


def test_a_priority_class_in_the_files_and_a_quota_decide_who_runs():
    critical = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 5}
    desired = desired_by(
        critical | {"metadata": {"name": "critical"}},
        pool("p", quotas=[{"namespace": "default", "maxGPUs": 1}]),
        model("old"),
        model("new", priorityClassName="critical"),
    )
    assert [each.model for each in plan(desired).start] == ["new"]
    assert not [note for note in desired.notes if "riority" in str(note)]


def test_an_edited_engine_on_a_shared_gpu_serves_until_its_successor_does():
    def guests_after(source, running, before):
        desired = desired_by(model(source=source, gpuSharing={"group": "quiet"}))
        demand = {"chat": {"gateway": ModelDemand(Meter(0).counters(0))}}
        return plan_replicas(desired, {}, demand, before, 0, running)

    starting, serving = GuestState(False, False), GuestState(True, False)
    first = guests_after("hf://org/old", {}, ReplicaPlan())
    (old,) = first.guests
    assert not first.start
    edit = guests_after("hf://org/new", {old: serving}, first)
    new, kept = edit.guests
    assert (kept, new.host, new.template.source) == (old, old.host, "hf://org/new")
    assert guests_after("hf://org/new", {old: serving, new: starting}, edit).guests == [new, old]
    assert guests_after("hf://org/new", {old: serving, new: serving}, edit).guests == [new]
    alone = plan_replicas(desired_by(model()), {}, {"chat": {}}, edit, 0, {new: serving})
    assert (len(alone.start), alone.guests) == (1, [new])
