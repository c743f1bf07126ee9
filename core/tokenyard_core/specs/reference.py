"""`docs/resources.md`: fields from the CRDs, and engines from their dialects."""

import json
from collections.abc import Iterable, Iterator, Sequence

from tokenyard_core.durations import DURATION_PATTERN
from tokenyard_core.engines import ENGINES, Engine, Feature, Launch
from tokenyard_core.quantities import QUANTITY_PATTERN
from tokenyard_core.sources import PathSource
from tokenyard_core.specs.crds import Schema, custom_resource_definitions

_OPENING = """\
<!-- Generated from the specs by: python -m tokenyard_core.specs -->
# Resources

Every kind has `apiVersion: tokenyard.dev/v1alpha1`. A name has up to 63 lower-case letters,
digits, `-` and `.`. A duration is written as `50ms` or `1m30s`, and a size as `512Mi` or `1.5Gi`.
Unknown fields are refused, and so are [features that do not combine](combinations.md).
[examples/](../examples) has whole manifests.

## Checking manifests

```console
$ tokenyard validate -f model.yaml
model.yaml:6: spec.slo.tttf: unknown field; did you mean ttft?
```

`-f` takes YAML or JSON files, folders of them, or `-` for standard input, and may be repeated.
Lists and `kubectl get -o yaml` output are read, and other projects' kinds are skipped with a note.
It makes all of the API server's checks, and exits with 1 if one fails.
A file may hold 4 MiB, and 250,000 values nested 64 deep once its aliases are expanded.
"""

_CONDITIONS = """\
## Conditions

Wherever `status` has `conditions`, each has these fields.
"""

_ENGINES = """\
## Engines

These are the defaults, to which [the model's own files](pods.md#the-engines-command) add.
The simulated engine never reads `source`, and its `parallelism` changes only how many GPUs it
counts for.
"""

_FEATURES = "A Model that asks for what its engine lacks is refused.\n"
_NAMED_PATTERNS = {DURATION_PATTERN: "duration", f"^(?:{QUANTITY_PATTERN})$": "size"}


def reference_page() -> str:
    sections = [_OPENING]
    condition: dict[str, str] = {}
    for crd in custom_resource_definitions():
        schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        scope = "a namespace" if crd["spec"]["scope"] == "Namespaced" else "the whole cluster"
        spec = schema["properties"]["spec"]
        fields = dict(_fields(spec, top=spec))
        sections += [
            f"## {crd['spec']['names']['kind']}\n",
            f"{schema['description']} It belongs to {scope}.\n",
            _table(
                ["field of `spec`", "type", "default", "meaning"],
                (
                    [f"`{path}`", _type(f), _default(f), f["description"]]
                    for path, f in fields.items()
                ),
            ),
        ]
        if status := schema["properties"].get("status"):
            meanings = {path: it["description"] for path, it in _fields(status, top=status)}
            for path in [path for path in meanings if path.startswith("conditions[]")]:
                condition[path] = meanings.pop(path)
            sections.append(_meanings_table(meanings))
    sections += [_CONDITIONS, _meanings_table(condition)]
    engines = _table(["`engine.name`", "image", "arguments"], map(_engine_row, ENGINES.values()))
    features = _table(["feature", *ENGINES], map(_feature_row, Feature))
    return "\n".join([*sections, _ENGINES, engines, _FEATURES, features])


def _fields(schema: Schema, top: Schema, prefix: str = "") -> Iterator[tuple[str, Schema]]:
    """An object that only repeats fields of `top`, as a prefill role does, just names them."""
    required = schema.get("required", ())
    fields = sorted(schema.get("properties", {}).items(), key=lambda it: it[0] not in required)
    for name, field in fields:
        own = field | {"is_required": name in required}
        inner = field.get("properties", {})
        if inner and all(top["properties"].get(key) == it for key, it in inner.items()):
            names = ", ".join(f"`{key}`" for key in inner)
            meaning = f"{field['description']} Its fields are as above: {names}."
            yield prefix + name, own | {"description": meaning}
            continue
        yield prefix + name, own
        yield from _fields(field, top, f"{prefix}{name}.")
        yield from _fields(field.get("items", {}), top, f"{prefix}{name}[].")


def _meanings_table(meanings: dict[str, str]) -> str:
    rows = ([f"`{path}`", meaning] for path, meaning in meanings.items())
    return _table(["field of `status`", "meaning"], rows)


def _type(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if named := _NAMED_PATTERNS.get(field.get("pattern", "")):
        return named
    if "maxItems" in field:
        return f"list of up to {field['maxItems']}"
    if "maxProperties" in field:
        return f"map of up to {field['maxProperties']}"
    if "maxLength" in field:
        return f"text of up to {field['maxLength']:,}"
    if "maximum" in field:
        above = "above " if field.get("exclusiveMinimum") else ""
        return f"{field['type']}, {above}{field['minimum']:,} to {field['maximum']:,.0f}"
    return str(field["type"])


def _default(field: Schema) -> str:
    if "default" in field and "properties" not in field:
        return "`" + json.dumps(field["default"]).strip('"') + "`"
    return "required" if field["is_required"] else ""


def _engine_row(engine: Engine) -> list[str]:
    launch = Launch(PathSource("WEIGHTS"), "SERVED_NAME", host="0.0.0.0", port=8000)
    image = f"`{engine.image}`" if engine.image else "tokenyard's own"
    return [f"`{engine.name}`", image, f"`{' '.join(engine.arguments(launch))}`"]


def _feature_row(feature: Feature) -> list[str]:
    return [feature.value, *("yes" if feature in it.features else "" for it in ENGINES.values())]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
