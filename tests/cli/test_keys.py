import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from typer.testing import CliRunner

from tokenyard.keyring import StoredKey
from tokenyard.keyring.files import TenantFiles
from tokenyard.main import app
from tokenyard_core.api_keys import key_hash
from tokenyard_core.manifests import load, read_files
from tokenyard_core.specs import Tenant

OLD = "a" * 64
HEAD = (
    "# Équipe 🙂\napiVersion: tokenyard.dev/v1alpha1\nkind: Tenant\nmetadata: {name: team} # ours\n"
)
NEXT = "\n# The next one\n---\n" + HEAD.replace("team", "other")
LAYOUTS = [
    HEAD,
    HEAD.rstrip(),
    HEAD + NEXT,
    HEAD + "spec: # later\n" + NEXT,
    HEAD + "spec: null\n",
    HEAD + "spec: {}\n",
    HEAD + "spec: {weight: 2, } # flow\n",
    HEAD + "spec:\n    limits:\n        concurrency: 2 # few\n" + NEXT,
    HEAD + "spec:\n  cacheGroup: >-\n    group\nstatus: {}\n",
    HEAD + "spec:\n  keyHashes: # none yet\n  weight: 2\n",
    HEAD + "spec:\n  keyHashes: [] # none yet\n",
    HEAD + f"spec:\n  keyHashes: [{OLD}] # one\n",
    HEAD + f"spec:\n  keyHashes: # all\n  # Ann's\n  - {OLD} # hers\n  # Next\n  weight: 2\n",
    (HEAD + f"spec:\n  keyHashes:\n    - '{OLD}'\n").replace("\n", "\r\n"),
    json.dumps({"kind": "List", "items": [yaml.safe_load(HEAD)]}, indent=2),
    json.dumps(yaml.safe_load(HEAD) | {"spec": {"keyHashes": [OLD]}}, indent=2),
]


def keys(*arguments, **options):
    return CliRunner().invoke(app, ["keys", *map(str, arguments)], **options)


def hashes(path, name="team"):
    return {each.name: each.spec.key_hashes for each in load(read_files([path])).of(Tenant)}[name]


@pytest.mark.parametrize("text", LAYOUTS, ids=range(len(LAYOUTS)))
def test_keys_come_and_go_in_any_layout_and_comments_stay(tmp_path, text):
    (path := tmp_path / "t.yaml").write_bytes(text.encode())
    before = hashes(path)
    made = [keys("create", "team", "-f", path).stdout.strip() for _ in range(2)]
    assert hashes(path) == [*before, *map(key_hash, made)]
    assert not any(key in path.read_text() for key in made)
    ids = json.loads(keys("list", "-f", path, "--json").stdout)["team"]
    assert keys("revoke", "team", ids[-2], "-f", path).exit_code == 0
    assert keys("revoke", "team", "-", "-f", path, input=made[1] + "\n").exit_code == 0
    assert hashes(path) == before
    after = path.read_bytes().decode()
    assert re.findall("#.*", after) == re.findall("#.*", text)
    assert after == text or not before
    if before:
        keys("revoke", "team", OLD[:12], "-f", path)
        assert hashes(path) == []
    if text.startswith("{"):
        json.loads(path.read_text())


def test_a_tenant_is_added_only_when_asked_for(tmp_path):
    (path := tmp_path / "t.yaml").write_text(HEAD.rstrip())
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    typo = keys("create", "teem", "-f", link)
    assert (typo.exit_code, typo.stdout) == (1, "")
    assert "did you mean team?" in typo.stderr
    assert keys("create", "Bad Name", "--new", "-f", link).exit_code == 2
    for name in "no", "1e3", "second":
        key = keys("create", name, "--new", "-f", link).stdout.strip()
        assert hashes(path, name) == [key_hash(key)]
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)


def test_an_edit_that_would_reach_another_tenant_is_refused(tmp_path):
    first, second = yaml.safe_load(HEAD), yaml.safe_load(HEAD.replace("team", "other"))
    first["spec"] = second["spec"] = {"weight": 2}
    (path := tmp_path / "t.yaml").write_text(text := yaml.safe_dump([first, second]))
    result = keys("create", "team", "-f", path)
    assert (result.exit_code, result.stdout, path.read_text()) == (1, "", text)
    assert "anchors" in result.stderr


def test_a_mistyped_key_is_not_repeated(tmp_path):
    (path := tmp_path / "t.yaml").write_text(HEAD)
    for arguments in ("team", "ty-secret"), ("ty-secret", "team"):
        result = keys("revoke", *arguments, "-f", path)
        assert result.exit_code == 1
        assert "ty-secret" not in result.output


def test_edits_at_the_same_time_all_land(tmp_path):
    (tmp_path / "t.yaml").write_text(HEAD)
    wanted = [key_hash(str(number)) for number in range(12)]
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda each: TenantFiles(tmp_path).add("team", StoredKey(each), is_new=False),
                wanted,
            )
        )
    assert sorted(hashes(tmp_path)) == sorted(wanted)


@pytest.mark.parametrize("neighbour", ["kind: [Model", "kind: Modle", "\xff", None])
def test_a_key_is_revoked_whatever_else_is_in_the_folder(tmp_path, neighbour):
    text = HEAD + f"spec:\n  keyHashes: [{OLD}]\n"
    (tmp_path / "b.yaml").write_text(text)
    (tmp_path / "a.yaml").write_bytes(neighbour.encode("latin-1") if neighbour else text.encode())
    assert keys("revoke", "team", OLD[:12], "-f", tmp_path).exit_code == 0
    assert not any(OLD.encode() in path.read_bytes() for path in tmp_path.iterdir())


def test_a_key_that_a_broken_file_lists_too_is_not_called_revoked(tmp_path):
    (tmp_path / "a.yaml").write_text(HEAD + f"spec:\n  keyHashes: [{OLD}\n")
    (tmp_path / "b.yaml").write_text(HEAD + f"spec:\n  keyHashes: [{OLD}]\n")
    result = keys("revoke", "team", OLD[:12], "-f", tmp_path)
    assert (result.exit_code, "Revoked" in result.output) == (1, False)
    assert "a.yaml, which has a mistake" in result.output


@pytest.mark.parametrize("text", LAYOUTS, ids=range(len(LAYOUTS)))
def test_a_key_with_a_name_and_an_expiry_comes_and_goes_in_any_layout(tmp_path, text):
    (path := tmp_path / "t.yaml").write_bytes(text.encode())
    before = hashes(path)

    def named():
        [team] = (it for it in load(read_files([path])).of(Tenant) if it.name == "team")
        return [(each.name, each.hash, each.expires) for each in team.spec.keys]

    key = keys("create", "team", "--name=ci", "--expires=2999-01-31", "-f", path).stdout.strip()
    assert named() == [("ci", key_hash(key), "2999-01-31")]
    assert re.search(r"team +\w{12} +ci +2999-01-31", keys("list", "-f", path).output)
    assert "has a key named ci" in keys("create", "team", "--name=ci", "-f", path).output
    assert keys("create", "team", "--expires=2020-01-01", "-f", path).exit_code == 2
    assert keys("revoke", "team", "ci", "-f", path).exit_code == 0
    assert (named(), hashes(path)) == ([], before)
