"""Which keys work after an edit that is refused."""

import hashlib

import pytest
import yaml

from tests.support.tenants import manifest
from tokenyard.laptop import manifest_watch
from tokenyard.laptop.manifest_watch import ManifestWatch
from tokenyard_core.manifests import ManifestError

KEPT, REMOVED, OTHER = (hashlib.sha256(key).hexdigest() for key in (b"a", b"b", b"c"))
TYPO = "kind: [Tenant\n"


def tenant(name, *hashes, **spec):
    return yaml.safe_dump(manifest("Tenant", name, keyHashes=list(hashes), **spec))


BOTH = tenant("a", KEPT, REMOVED)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (tenant("a", KEPT), TYPO, {KEPT}),
        (tenant("a", KEPT), tenant("b", OTHER, wieght=2), {KEPT, OTHER}),
        (None, tenant("b", OTHER, wieght=2), {OTHER}),
        (None, None, set()),
        ("", "", set()),
        (f"{tenant('a', KEPT)}---\n{TYPO}", tenant("b", OTHER), {KEPT, OTHER}),
        (TYPO + BOTH, tenant("b", OTHER), {KEPT, REMOVED, OTHER}),
        (TYPO + BOTH.replace(f"- {REMOVED}", f"# - {REMOVED}"), tenant("b", OTHER), {OTHER}),
    ],
    ids=range(8),
)
async def test_a_removed_key_never_works(tmp_path, monkeypatch, first, second, expected):
    monkeypatch.setattr(manifest_watch, "POLL_S", 0.001)
    files = tmp_path / "a.yaml", tmp_path / "b.yaml"
    files[0].write_text(BOTH)
    files[1].write_text(tenant("b", OTHER))
    watch = ManifestWatch([tmp_path])

    for file, text in zip(files, (first, second), strict=True):
        file.unlink() if text is None else file.write_text(text)

    assert isinstance(await anext(watch.edits()), ManifestError)
    assert {key for each in watch.tenants for key in each.spec.key_hashes} == expected


@pytest.mark.parametrize(
    ("values", "stays"),
    [
        ("[search, 'a@b.example']", True),
        ("\n    - a@b.example\n    - search  # the team\n    - more", True),
        ("[search]  # a@b.example", False),
        ("[search-leads, a@b.example]", False),
    ],
)
async def test_a_removed_group_never_signs_in(tmp_path, monkeypatch, values, stays):
    monkeypatch.setattr(manifest_watch, "POLL_S", 0.001)
    text = tenant("a", KEPT) + "  oidc:\n    claim: groups\n    values: "
    (file := tmp_path / "a.yaml").write_text(text + "[search, a@b.example]\n")
    watch = ManifestWatch([file])
    file.write_text(f"{text}{values}\n  wieght: 2\n")

    assert isinstance(await anext(watch.edits()), ManifestError)
    assert bool(watch.tenants) == stays
