"""The operator's statuses and the gateway's catalogue, from the same objects."""

import asyncio
import json
import re
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.planned_cluster import START, World
from tests.support.release import ROOT_KEY, manifest
from tokenyard_core.kube.name_records import NameRecord, config_map_name
from tokenyard_core.kube.resources import ADAPTERS, MODEL_ROUTES, MODELS, condition_of, key_of
from tokenyard_core.manifests import File, load, warnings
from tokenyard_core.served_names import NameClaim, served_name, served_names
from tokenyard_core.specs import Adapter, Model, ModelRoute
from tokenyard_gateway.discovery.kubernetes import KubernetesSource
from tokenyard_gateway.fleet.catalogue import Catalogue
from tokenyard_gateway.settings import Settings
from tokenyard_gateway.telemetry.metrics import Metrics
from tokenyard_operator.controllers import model_route
from tokenyard_operator.controllers.adapter.controller import AdapterController
from tokenyard_operator.controllers.model.plan import PlanInputs, plan
from tokenyard_operator.controllers.name_record import RESERVE_AFTER_S, new_records

RESOURCES = {"Model": MODELS, "Adapter": ADAPTERS, "ModelRoute": MODEL_ROUTES}
NOT_SERVED = {"Invalid", "NameConflict", "ModelNotFound", "ModelNotServed", "Unsupported"}
SOURCE = "hf://org/name"


def stored(kind, name, spec, namespace="one", second=0, state="valid"):
    obj = manifest(kind, name, spec | ({"ofALaterRelease": 1} if state == "invalid" else {}))
    obj["metadata"] |= {
        "namespace": namespace,
        "uid": f"{kind}/{namespace}/{name}",
        "generation": 1,
        "creationTimestamp": (START + timedelta(seconds=second)).isoformat(),
    }
    if state == "terminating":
        obj["metadata"]["deletionTimestamp"] = START.isoformat()
    return obj


def model(name, engine="vllm", served_as=None, **metadata):
    spec = {"source": f"{SOURCE}/w.gguf" if engine == "llamacpp" else SOURCE, "replicas": 1}
    spec |= {"engine": {"name": engine}} | ({"servedName": served_as} if served_as else {})
    return stored("Model", name, spec, **metadata)


def adapter(name, base, **metadata):
    return stored("Adapter", name, {"model": base, "source": SOURCE}, **metadata)


def route(name, target, fallbacks=(), served_as=None, **metadata):
    spec = {"targets": [{"model": target}], "fallbacks": list(fallbacks)}
    return stored(
        "ModelRoute", name, spec | ({"servedName": served_as} if served_as else {}), **metadata
    )


def some(build, names, *arguments, **options):
    """Few names, namespaces and seconds, so that clashes and ties are common."""
    one = st.builds(
        build,
        st.sampled_from(names),
        *arguments,
        namespace=st.sampled_from(["one", "one", "two"]),
        second=st.integers(0, 2),
        state=st.sampled_from(["valid"] * 5 + ["invalid", "terminating"]),
        **options,
    )
    return st.lists(one, min_size=1, max_size=4, unique_by=key_of)


NAMES = st.sampled_from("mmnxyrs")
ALIASES = st.sampled_from([None, None, None, "m", "x", "r"])
OBJECTS = st.tuples(
    some(model, "mn", st.sampled_from(["vllm", "vllm", "llamacpp"]), served_as=ALIASES),
    some(adapter, "xxyn", st.sampled_from("mn")),
    some(route, "rrsy", NAMES, st.lists(NAMES, max_size=1), served_as=ALIASES),
).map(lambda kinds: [obj for objects in kinds for obj in objects])

UNSUPPORTED_FALLBACK = [model("m", "llamacpp"), adapter("x", "m"), route("r", "m", ["x"])]


async def written_statuses(objects):
    """The objects that are not being deleted, each with the status that the operator writes."""
    world = World()
    for obj in objects:
        world.put(world.cluster.stores[RESOURCES[obj["kind"]]], obj)
    planned = plan(world.cluster, world.installation, PlanInputs(), START)
    written = {it.subject.uid: it.subject.raw | {"status": it.status} for it in planned.writes}
    expected = sum("deletionTimestamp" not in obj["metadata"] for obj in objects)

    async def set_status(subject, status):
        written[subject.uid] = subject.raw | {"status": status}
        return True

    context = SimpleNamespace(
        cluster=world.cluster,
        installation=world.installation,
        writer=SimpleNamespace(set_status=set_status),
        gateways=SimpleNamespace(demand_for=lambda name: {}),
    )
    async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
        controllers = AdapterController(context).run(), model_route.run(context)
        running = [tasks.create_task(each) for each in controllers]
        while len(written) < expected:  # noqa: ASYNC110
            await asyncio.sleep(0)
        for task in running:
            task.cancel()
    return list(written.values())


class ListingClient:
    """In place of an API server, which would refuse a later release's fields."""

    def __init__(self, objects):
        self._objects = objects

    async def list_all(self, resource, keep):
        listed = (obj for obj in self._objects if RESOURCES[obj["kind"]] == resource)
        return {key_of(obj): keep(obj) for obj in listed}, "1"

    async def watch(self, *_):
        yield await asyncio.Future()

    async def aclose(self):
        pass


async def catalogue_of(objects):
    snapshots = asyncio.Queue()
    source = KubernetesSource(SimpleNamespace(namespace="one"), ROOT_KEY)
    with patch("tokenyard_gateway.discovery.kubernetes.Client", lambda _: ListingClient(objects)):
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(source.run(lambda *it: snapshots.put_nowait(it)))
            models, _, routes, *_ = await snapshots.get()
            running.cancel()
    catalogue = Catalogue(Settings(), Metrics())
    catalogue.publish(models, routes)
    await catalogue.close()
    return catalogue


def reason(obj):
    return condition_of(obj, "Ready")["reason"]


@settings(max_examples=60)
@given(OBJECTS)
@example(UNSUPPORTED_FALLBACK)
def test_the_operators_statuses_and_the_gateways_catalogue_agree(objects):
    statuses = asyncio.run(written_statuses(objects))
    catalogue = asyncio.run(catalogue_of(objects))

    models, adapters, routes = ([it for it in statuses if it["kind"] == kind] for kind in RESOURCES)
    models = [it for it in models if it["status"].get("servedName")]
    adapters = [it for it in adapters if reason(it) not in NOT_SERVED]
    routes = [it for it in routes if reason(it) == "Served"]
    names = [served_name(it) for it in (*models, *adapters, *routes)]
    assert len(names) == len(set(names))

    assert set(catalogue.models) == {it["status"]["servedName"] for it in models}
    base_names = {key_of(it): served_name(it) for it in models}
    assert {name: base.spec.name for name, (base, _) in catalogue.adapters.items()} == {
        served_name(it): base_names[key_of(it)[0], it["spec"]["model"]] for it in adapters
    }
    served = catalogue.routes.served
    assert {name: [each.model for each in it.targets] for name, it in served.items()} == {
        served_name(it): [each["model"] for each in it["spec"]["targets"] if each["model"] in names]
        for it in routes
    }
    for name in names:
        assert set() < set(catalogue.routes.destinations(name, b""))
        assert set(catalogue.routes.destinations(name, b"")) <= {
            *catalogue.models,
            *catalogue.adapters,
        }


async def test_a_route_says_which_adapter_it_goes_without():
    statuses = {served_name(it): it for it in await written_statuses(UNSUPPORTED_FALLBACK)}
    assert (reason(statuses["x"]), reason(statuses["r"])) == ("Unsupported", "Served")
    gap = condition_of(statuses["r"], "TargetsServed")
    assert (gap["status"], gap["reason"]) == ("False", "TargetRefused")
    assert gap["message"].startswith("spec.fallbacks[0]: the Adapter x is refused")


def test_files_may_route_to_an_adapter_whose_model_they_do_not_hold():
    objects = [model("m"), adapter("x", "elsewhere"), route("r", "m", ["x"])]
    assert list(warnings(load([File("f.json", json.dumps(objects).encode())]))) == []


def claimant(kind, namespace, second):
    """One that claims `chat`, with the Model that it needs."""
    base, where = f"base-{namespace}", {"namespace": namespace, "second": second}
    rival = {
        "Model": model("rival", served_as="chat", **where),
        "Adapter": adapter("chat", base, **where),
        "ModelRoute": route("rival", base, served_as="chat", **where),
    }
    return [rival[kind], model(base, **where)]


def names_of(objects, *records):
    kinds = {kind.__name__: kind for kind in (Model, Adapter, ModelRoute)}
    claims = [
        NameClaim.from_object(kind, obj, kind.model_validate(obj | {"status": None}))
        for obj in objects
        for kind in [kinds[obj["kind"]]]
    ]
    return served_names(claims, records)


def holder_of_chat(objects, *records):
    holder = names_of(objects, *records).holders.get("chat")
    return holder and (holder.key[0], holder.kind.__name__)


@pytest.mark.parametrize("theirs", RESOURCES)
@pytest.mark.parametrize("ours", RESOURCES)
async def test_whoever_serves_a_name_keeps_it(ours, theirs):
    prod, older, newer = claimant(ours, "prod", 5), *(claimant(theirs, "dev", at) for at in (0, 9))
    holder = f"{ours}/{prod[0]['metadata']['name']}"
    record = NameRecord(("system", "name.chat"), "chat", "prod", holder)
    assert holder_of_chat([*older, *prod], record) == ("prod", ours)
    assert holder_of_chat(older, record) is None
    # Without a record, as at an upgrade, statuses decide. Without those, the first to come.
    assert holder_of_chat([*older, *await written_statuses(prod)]) == ("prod", ours)
    assert holder_of_chat([*newer, *prod]) == ("prod", ours)
    if ours != theirs:
        neighbour = claimant(theirs, "prod", 0)
        assert holder_of_chat([neighbour[0], *prod], record) == ("prod", ours)
        assert holder_of_chat(neighbour, record) == ("prod", theirs)


async def test_a_renamed_model_does_not_overtake_a_route_that_the_operator_has_not_seen():
    [older] = await written_statuses([model("older", namespace="dev")])
    older["spec"]["servedName"] = "chat"
    assert holder_of_chat([older, *claimant("ModelRoute", "prod", 5)]) == ("prod", "ModelRoute")


@given(st.sets(st.from_regex(r"[aA0][aA0._:/@+-]{0,252}", fullmatch=True), min_size=2))
@example({"a-a", "a.a", "a/a", "A-a", "a" * 60, "a" * 61})
def test_each_name_has_its_own_record_that_kubernetes_takes(names):
    spelled = set(map(config_map_name, names))
    assert len(spelled) == len(names)
    label = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
    assert all(re.fullmatch(rf"{label}(\.{label})*", it) and len(it) <= 253 for it in spelled)


def reservations(objects, *records, waited_s=RESERVE_AFTER_S):
    names = names_of(objects, *records)
    written = new_records(names, records, dict.fromkeys(names.awaited(), waited_s), "system")
    return [each for each in written if not each.holder]


@pytest.mark.parametrize("theirs", RESOURCES)
@pytest.mark.parametrize("listed", [("chat", []), ("up", ["chat"])], ids=["target", "fallback"])
def test_a_name_that_a_route_waits_for_is_kept_for_its_namespace(listed, theirs):
    prod = [route("front", *listed, namespace="prod"), model("up", namespace="prod")]
    assert reservations(prod, waited_s=RESERVE_AFTER_S - 1) == []
    [record] = reservations(prod)
    assert reservations(prod, record) == []
    dev = claimant(theirs, "dev", 9)
    assert holder_of_chat([*prod, *dev], record) is None
    assert holder_of_chat([*prod, *claimant(theirs, "prod", 9)], record) == ("prod", theirs)
    # Applied with the route, or released by an admin.
    assert reservations([*prod, *dev]) == []
    assert "front" in names_of([*prod, *dev]).holders
    assert holder_of_chat([*prod, *dev]) == ("dev", theirs)


def test_a_route_takes_no_name_that_another_namespace_has_or_claims():
    front = route("front", "chat", namespace="prod")
    assert (
        reservations([front], NameRecord(("system", "name.chat"), "chat", "dev", "Model/m")) == []
    )
    assert reservations([front, adapter("chat", "not-yet", namespace="dev")]) == []
