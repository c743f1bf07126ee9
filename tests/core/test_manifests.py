import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tokenyard_core.manifests import File, ManifestError, load, read_files, warnings
from tokenyard_core.specs import KINDS
from tokenyard_core.specs.crds import structural_schema

HEAD = "apiVersion: tokenyard.dev/v1alpha1\nkind: Model\nmetadata: {name: chat}\n"
MODEL = HEAD + "spec:\n  source: hf://org/name\n"
POOL = "apiVersion: tokenyard.dev/v1alpha1\nkind: GPUPool\nmetadata: {name: h100}\nspec: {}\n"
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: hf-token}\n"
FROM_KUBECTL = """\
apiVersion: v1
kind: List
metadata: {resourceVersion: ""}
items:
- apiVersion: tokenyard.dev/v1alpha1
  kind: Model
  metadata:
    name: chat
    creationTimestamp: 2026-01-02T03:04:05Z
    generation: 3
    resourceVersion: "512"
    uid: 0b0e6c1c
    managedFields: [{manager: kubectl}]
  spec: {source: "hf://org/name", engine: {name: vllm}}
  status: {fromAnotherRelease: true}
"""


def loaded(content):
    return load([File("m.yaml", content.encode() if isinstance(content, str) else content)])


def problems(content):
    with pytest.raises(ManifestError) as caught:
        loaded(content)
    return str(caught.value).splitlines()


@pytest.mark.parametrize(
    "content",
    [
        MODEL.encode("utf-8-sig"),
        MODEL.replace("\n", "\r\n").encode("utf-16"),
        b"\xfe\xff" + MODEL.encode("utf-16-be"),
        MODEL.encode("utf-32"),
        MODEL.replace("\n", "\r"),
        f"---\n# nothing\n---\n{MODEL}---\n...\n",
        f"{SECRET}---\n\ufeff{MODEL}---\napiVersion: kubeai.org/v1\nkind: Model\n",
        json.dumps(yaml.safe_load(MODEL), indent="\t"),
        json.dumps([yaml.safe_load(MODEL)]),
        FROM_KUBECTL,
        HEAD + "spec:\n  <<: [{source: 'hf://org/name'}, {source: /loses}]\n  slo:\n",
    ],
)
def test_every_way_of_saving_a_manifest_reads_alike(content):
    assert [model.spec for model in loaded(content).models] == [loaded(MODEL).models[0].spec]


def test_scalars_are_read_as_kubectl_reads_them():
    spec = (
        loaded(
            MODEL + "  storedResponses: y\n  replicas: 1e1\n  engine: {args: [2026-01-02, 1:30, =]}"
        )
        .models[0]
        .spec
    )
    assert (spec.stored_responses, spec.replicas) == (True, 10)
    assert spec.engine.args == ["2026-01-02", "1:30", "="]


@pytest.mark.parametrize(
    ("addition", "expected"),
    [
        ("  replica: 2", "6: spec.replica: unknown field; did you mean replicas?"),
        ("  served_name: a", "6: spec.served_name: unknown field; did you mean servedName?"),
        ("  ttft: 2s", "6: spec.ttft: unknown field; did you mean spec.slo.ttft?"),
        ("replicas: 2", "6: replicas: unknown field; did you mean spec.replicas?"),
        ("  zzz: 1", "6: spec.zzz: unknown field; remove it, or use one of: pools, "),
        ("  slo:\n\n    ttft: 2", "8: spec.slo.ttft: needs a unit; write 2s or 2ms"),
        ("  slo: {attainment: 99}", "6: spec.slo.attainment: must be more than 0 and at most 1"),
        ("  slo: {attainment: .nan}", "6: spec.slo.attainment: must be a finite number"),
        ("  engine: {name: vLLM}", "6: spec.engine.name: 'vLLM' is not known; did you mean vllm?"),
        ("  engine: vllm", "6: spec.engine: must be a mapping, not 'vllm'; write {name: ...}"),
        ("  engine:\n    args:\n    - -x\n    - 8", "9: spec.engine.args[1]: must be text, not 8"),
        ("  engine:\n    args:\n    - -x\n    - -tp", "9: spec.engine.args[1]: -tp cannot be set"),
        ("  pools: [a, b]\n  replicas: 2", "7: spec.replicas: replicas takes one pool"),
        ("  source: /other", "6: spec.source: is also set on line 5; remove one"),
        ("\treplicas: 2", "6: is not valid YAML: "),
        ("  pools: [a\n  replicas: 2", "7: is not valid YAML: "),
        ("  servedName: a\x07", "6: holds a control character"),
        ("  servedName: !Ref a", "6: spec.servedName: cannot read 'a' as !Ref"),
        ('  "\\e[2J": 1', "6: spec.\\x1b[2J: unknown field"),
        (f"---\n{MODEL}", "9: metadata.name: Model chat is also defined at m.yaml:3"),
        ("---\nhello", "7: is not a manifest"),
    ],
)
def test_a_problem_names_the_file_line_field_and_fix(addition, expected):
    (problem,) = problems(MODEL + addition)
    assert problem.startswith(f"m.yaml:{expected}")


@pytest.mark.parametrize(
    ("right", "wrong", "advice"),
    [
        ("source", "sorce", "did you mean source?"),
        ("kind: Model", "kind: model", "did you mean Model?"),
        ("kind: Model", "kind:", "kind: is required"),
        ("{name: chat}", "{}", "metadata.name: is required; add it. Up to 63"),
        ("apiVersion: ", "apiVersion:\xa0", "replace the no-break spaces"),
        ("{name: chat}", "{name: chat}\nmodels: [*-8b]", "begins with * in quotes"),
        ("{name: chat}", "{name: chat}\nmodels:\n- *", "begins with * in quotes"),
        ("kind:", "Kind:", "did you mean kind?"),
        (
            "tokenyard.dev/v1alpha1",
            "tokenyrad.dev/v1alpha1",
            "did you mean tokenyard.dev/v1alpha1?",
        ),
        ("tokenyard.dev/v1alpha1", "v1", "use one of: tokenyard.dev/v1alpha1"),
        ("hf://org/name", "org/name", "did you mean hf://org/name?"),
        ("hf://org/name", "https://huggingface.co/org/name/tree/main", "mean hf://org/name?"),
        ("hf://org/name", "model.gguf", "did you mean ./model.gguf?"),
        ("hf://org/name", "ftp://host/name", "s3://BUCKET/PATH"),
    ],
)
def test_one_slip_is_one_problem_with_its_fix(right, wrong, advice):
    (problem,) = problems(MODEL.replace(right, wrong))
    assert advice in problem


def test_all_problems_of_all_files_are_reported_in_order():
    first = File("b.yaml", f"{MODEL}  replicas: -1\n  pool: a\n---\n{HEAD}---\n[".encode())
    with pytest.raises(ManifestError) as caught:
        load([first, File("a.yaml", b"# caf\xe9")])
    places = [(problem.file, problem.line) for problem in caught.value.problems]
    assert places == [("b.yaml", 6), ("b.yaml", 7), ("b.yaml", 9), ("b.yaml", 13), ("a.yaml", 1)]


def test_a_problem_inside_a_list_is_placed_at_its_own_line():
    (problem,) = problems(FROM_KUBECTL.replace("vllm", "tgi"))
    assert problem.startswith("m.yaml:14: spec.engine.name:")


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "it is empty"), ("# later\n", "it is empty"), (SECRET, "only Secret of v1")],
)
def test_nothing_of_ours_is_an_error(content, cause):
    assert problems(content) == [f"m.yaml: holds no resource of tokenyard.dev/v1alpha1: {cause}"]


def test_a_list_with_a_misspelt_kind_is_not_skipped():
    misspelt = FROM_KUBECTL.replace("kind: List", "kind: list")
    (problem,) = problems(f"{misspelt}---\n{POOL}")
    assert problem.startswith("m.yaml:2: kind: must be List")


def test_a_comment_in_json_is_named_at_its_own_line():
    text = json.dumps(yaml.safe_load(MODEL), indent=2)
    (problem,) = problems(f"// exported\n{text}")
    assert problem.startswith("m.yaml:1: is no comment here")


def test_json_objects_in_a_row_keep_their_lines():
    pool, model = (json.dumps(yaml.safe_load(each)) for each in (POOL, MODEL))
    (problem,) = problems(f"{pool}\n\n{model.replace('source', 'sorce')}\n")
    assert problem.startswith("m.yaml:3: spec.sorce")


@given(st.text() | st.sampled_from(["\U0001f600", "\\ud83d\\ude00"]))
def test_any_text_survives_jsons_escapes(note):
    model = yaml.safe_load(MODEL) | {"metadata": {"name": "chat", "annotations": {"note": note}}}
    assert loaded(json.dumps(model)).models[0].metadata.annotations == {"note": note}


def test_a_duration_means_the_same_in_any_unit():
    slos = [
        loaded(f"{MODEL}  slo: {{ttft: {ttft}}}").models[0].spec.slo for ttft in ("1.5s", "1500ms")
    ]
    assert [slo.ttft_s for slo in slos] == [1.5, 1.5]


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [{f'*a{level},' * 9}]\n" for level in range(12)
)


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        pytest.param(ALIAS_BOMB, "250,000 values", id="aliases"),
        pytest.param("&a [*a]", "64 levels", id="cycle"),
        pytest.param("&a {<<: *a}", "64 levels", id="merge cycle"),
        pytest.param("[" * 65 + "]" * 65, "64 levels", id="nesting"),
        pytest.param("[" * 1_000_000, "nest", id="nesting that would overflow a stack"),
        pytest.param(MODEL + "#" * 2**22, "4 MiB", id="size"),
    ],
)
def test_limits(content, limit):
    (problem,) = problems(content)
    assert limit in problem


def test_warns_of_what_is_valid_but_unlikely():
    rival = MODEL.replace("chat", "rival") + "  servedName: chat\n  pools: [h10]\n"
    assert [str(each) for each in warnings(loaded(f"{POOL}---\n{MODEL}---\n{rival}"))] == [
        "m.yaml:17: spec.servedName: Model chat also claims 'chat', and the older keeps it",
        "m.yaml:18: spec.pools[0]: no GPUPool h10 in these files; did you mean h100?",
    ]


def test_folders_and_repeats_read_each_manifest_once(tmp_path):
    for name in ("model.yaml", ".#model.yaml", "notes.txt"):
        (tmp_path / name).write_text(MODEL)
    assert len(read_files([tmp_path, tmp_path / "model.yaml"])) == 1
    with pytest.raises(ManifestError, match=r"no such file; did you mean .*/model\.yaml"):
        read_files([tmp_path / "model.yml"])


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "examples").glob("*.yaml")), ids=lambda p: p.name
)
def test_examples_are_valid(path):
    assert list(warnings(load(read_files([path])))) == []


def test_examples_are_valid_together():
    assert list(warnings(load(read_files([Path(__file__).parents[2] / "examples"])))) == []


def field_names(schema):
    for name, field in schema.get("properties", {}).items():
        yield name
        yield from field_names(field.get("items", field))


FIELDS = sorted({name for kind in KINDS.values() for name in field_names(structural_schema(kind))})
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=4)
    ),
    max_leaves=8,
)


def assert_loads_or_explains(text):
    try:
        loaded(text)
    except ManifestError as error:
        lines = str(error).splitlines()
    else:
        lines = []
    assert all(re.match(r"m\.yaml(:\d+)?: \S", line) for line in lines)


@given(st.sampled_from([MODEL, POOL]), st.sampled_from(["spec", "metadata", "kind"]), VALUES)
def test_any_value_is_loaded_or_explained(text, field, value):
    assert_loads_or_explains(yaml.safe_dump(yaml.safe_load(text) | {field: value}))


@given(st.integers(0, len(FROM_KUBECTL)), st.text("[]{}:,-?&*!|>'\"%@<=#\n\t a0.", max_size=6))
def test_any_damage_is_loaded_or_explained(at, damage):
    assert_loads_or_explains(FROM_KUBECTL[:at] + damage + FROM_KUBECTL[at:])


def test_namespaces_do_not_tell_two_tenants_of_one_name_apart():
    head = "apiVersion: tokenyard.dev/v1alpha1\nkind: Tenant\nspec: {}\n"
    twins = [f"{head}metadata: {{name: app, namespace: {team}}}\n" for team in "ab"]
    (problem,) = problems("---\n".join(twins))
    assert "Tenant app is also defined at m.yaml:4" in problem
