"""`status`, `explain`, `dashboard` and the page itself, on one `tokenyard up`."""

import hashlib
import json
import os
import re
import subprocess
import sys

import pytest
import yaml
from playwright.sync_api import expect

from tests.support.dashboard_fleet import WIDTHS
from tests.support.laptop import UP, Up
from tests.support.release import manifest
from tools.processes import Process, free_port

MARKUP = "<img src=x onerror=alert(1)>[red]"


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    model = {
        "source": "hf://meta-llama/Llama-3.1-8B-Instruct",
        "engine": {"name": "simulated", "args": ["--speed=20"]},
    }
    manifests = [
        manifest("GPUPool", "h100", {"accelerator": "H100", "pricePerHour": 3}),
        manifest("Model", "chat", model | {"replicas": 2, "slo": {"ttft": "30s"}}),
        manifest("Tenant", "search", {"keyHashes": [hashlib.sha256(b"key").hexdigest()]}),
    ]
    (home / "all.yaml").write_text(yaml.safe_dump_all(manifests))
    env = {"HOME": str(home), "XDG_STATE_HOME": str(home), "KUBECONFIG": str(home / "none")}
    with Process([*UP, "--port=0", "-f", home / "all.yaml"], home / "log", env=env) as process:
        up = Up(process)
        up.env, up.client.headers["x-api-key"] = os.environ | env, "key"
        up.says("(?s)ready after.*ready after")
        up.says("Serving chat")
        yield up


def run(up, *arguments, **env):
    command = [sys.executable, "-m", "tokenyard", *arguments]
    return subprocess.run(command, env=up.env | env, text=True, capture_output=True, timeout=60)


def test_status_and_explain_find_the_fleet_by_themselves(up):
    body = {"model": "chat", "prompt": "a", "stream": True}
    reply = up.client.post("/completions", json=body)
    request_id, pod = reply.headers["x-request-id"], reply.headers["x-tokenyard-backend"]

    told, shown = run(up, "explain", request_id[:8]).stdout, run(up, "status").stdout
    overview = json.loads(run(up, "status", "--json").stdout)

    assert f"it went to {pod}." in told
    assert run(up, "dashboard").stdout.strip() == up.says(r"Dashboard: (\S+)")[1]
    assert all(words in told for words in ("chat-1", "chat-2", "predicted TTFT", "within 30.00 s"))
    assert all(words in shown for words in ("chat (simulated)", "h100/tp1 2/2", "6.00", "search"))
    assert overview["models"][0]["traffic"]["attainment"] == 1
    assert overview["tenants"][0]["tokens_per_s"] > 0


def test_they_say_what_to_do_when_they_cannot_answer(up, tmp_path):
    admin_url = up.says(r"Dashboard: (\S+)#")[1]
    failures = {
        "no gateway remembers": run(up, "explain", "unknown"),
        "Set TOKENYARD_ADMIN_KEY": run(up, "status", "--admin-url", admin_url),
        "Start `tokenyard up`": run(up, "status", XDG_STATE_HOME=str(tmp_path)),
    }

    for advice, failure in failures.items():
        assert (failure.returncode, advice in failure.stderr) == (1, True), failure.stderr


def test_status_keeps_watching(up, spawn):
    watcher = spawn([sys.executable, "-m", "tokenyard", "status", "--watch", "--json"], env=up.env)

    watcher.wait_until(lambda: watcher.output().count('{"models"') >= 2, "a second overview")


def test_the_dashboard_asks_for_the_key_shows_the_fleet_and_explains_a_chat(up, browser):
    url, key = up.says(r"Dashboard: (\S+)#key=(\S+)").groups()
    page, requested, errors = browser.new_page(), [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", errors.append)
    page.goto(url)
    page.get_by_label("Admin key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#login-problem")).to_contain_text("not valid")

    page.get_by_label("Admin key").fill(key)
    page.keyboard.press("Enter")
    page.get_by_role("link", name="chat", exact=True).click()
    for words in "h100/tp1 2/2", "$6.00/h", "chat-2", "Fixed":
        expect(page.locator("#page")).to_contain_text(words)
    for tab, words in ("Tenants", "search"), ("Pools", "2 GPUs"):
        page.get_by_role("link", name=tab).click()
        expect(page.locator("#page")).to_contain_text(words)
    page.get_by_role("link", name="Chat", exact=True).click()
    page.get_by_label("Message").fill("Hello")
    page.keyboard.press("Enter")

    expect(page.locator("#record")).to_contain_text(re.compile(r"Sent to chat-\d\. It was"))
    assert len(page.locator("#turns p").last.inner_text()) > 100
    assert page.locator("#record tr").count() == 3
    assert not errors
    assert all(each.startswith(url) for each in requested)
    page.close()


def test_names_and_answers_stay_text(up, browser):
    def hostile_overview(route):
        text = route.fetch().text()
        for word in "chat-1", "h100", "search", "Fixed", "Ready":
            text = text.replace(f'"{word}"', json.dumps(MARKUP))
        route.fulfill(body=text, content_type="application/json")

    answer = json.dumps({"choices": [{"delta": {"content": MARKUP}}]})
    page = browser.new_page()
    page.route("**/overview", hostile_overview)
    page.route("**/chat", lambda route: route.fulfill(body=f"data: {answer}\n\n"))
    page.goto(up.says(r"Dashboard: (\S+)")[1])
    for address in "models", "model?name=chat", "pools", "tenants", f"model?name={MARKUP}":
        page.evaluate("address => { location.hash = address }", address)
        expect(page.locator("body")).to_have_attribute("data-page", address.partition("?")[0])
        expect(page.locator("#page")).to_contain_text(MARKUP)
        assert page.locator("img").count() == 0
    page.get_by_role("link", name="Chat", exact=True).click()
    page.get_by_label("Message").fill(MARKUP)
    page.keyboard.press("Enter")

    expect(page.locator("#turns p")).to_have_text([MARKUP, MARKUP])
    assert page.locator("img").count() == 0
    assert "key" not in page.url
    page.unroute_all(behavior="ignoreErrors")
    page.close()


def test_a_model_that_cannot_start_says_why(browser, spawn, tmp_path):
    model = {"source": "hf://meta-llama/Llama-3.1-8B-Instruct", "engine": {"name": "simulated"}}
    mistaken = {"engine": {"name": "simulated", "args": ["--wrong"]}, "replicas": 1}
    manifests = [
        manifest("GPUPool", "h100", {"accelerator": "H100", "maxGPUs": 1}),
        manifest("Model", "broken", model | mistaken),
        manifest("Model", "fixed", model | {"replicas": 1}),
        manifest("Model", "scaled", model),
        manifest("Model", "guest", model | {"gpuSharing": {"group": "a"}}),
    ]
    (tmp_path / "m.yaml").write_text(yaml.safe_dump_all(manifests))
    env = {"HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
    up, page = Up(spawn([*UP, "--port=0", "-f", tmp_path / "m.yaml"], env=env)), browser.new_page()

    page.goto(up.says(r"Dashboard: (\S+)")[1])

    expect(page.locator("#health")).to_have_text("4 failing")
    for name in "fixed", "scaled", "guest":
        row = page.locator(f"#models [data-key={name}]")
        expect(row).to_contain_text(re.compile("Raise maxGPUs.*GPULimit"))
    problem = page.locator("#models [data-key=broken] .problem")
    expect(problem).to_have_text(re.compile("No such option: --wrong[^│]*$"))
    page.close()


def test_open_pages_outlive_a_restart_and_no_replica_is_not_starting(browser, spawn, tmp_path):
    model = {"source": "hf://meta-llama/Llama-3.1-8B-Instruct", "engine": {"name": "simulated"}}
    models = [manifest("Model", f"off-{at}", model | {"replicas": 0}) for at in range(40)]
    (tmp_path / "m.yaml").write_text(yaml.safe_dump_all(models))
    command = [*UP, f"--port={free_port()}", "-f", tmp_path / "m.yaml"]
    env = {"HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
    first = Up(spawn(command, env=env))
    pages = [browser.new_page(viewport={"width": it, "height": 844}) for it in WIDTHS.values()]
    for page in pages:
        page.goto(first.says(r"Dashboard: (\S+)")[1])
        expect(page.locator("#models td.state")).to_have_text(["ScaledToZero"] * 40)

    first.process.stop()
    for page in pages:
        expect(page.locator("#health")).to_have_text("The gateway does not answer")
    spawn(command, env=env)

    for page in pages:
        expect(page.locator("#health")).to_have_text("All healthy")
        page.close()
    [kept] = (tmp_path / "tokenyard/dashboards").iterdir()
    assert kept.stat().st_mode & 0o077 == 0
