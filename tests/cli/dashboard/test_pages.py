"""The dashboard's pages in headless Chromium, at two widths, on one gateway with 40 models."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.dashboard_fleet import KEY, SCALING_REASON, WIDTHS, DashboardFleet
from tokenyard_core.wire.gpu_findings import Finding
from tokenyard_gateway.fleet import catalogue
from tools.waiting import wait_until


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(catalogue, "_MAX_SCRAPES_PER_S", 10)
        with DashboardFleet(tmp_path_factory.mktemp("gateway")) as fleet:
            yield fleet


@pytest.fixture(scope="module")
def tab(browser, fleet):
    tab = browser.new_page()
    tab.goto(f"{fleet.url}#key={KEY}")
    return tab


@pytest.fixture(params=WIDTHS)
def page(request, tab):
    errors = []
    tab.on("pageerror", note := lambda error: errors.append(error))
    tab.set_viewport_size({"width": WIDTHS[request.param], "height": 844})
    yield tab
    tab.remove_listener("pageerror", note)
    assert not errors
    assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


def go(page, address):
    """With fresh figures, as when the tab comes back into view."""
    page.evaluate("address => { location.hash = address; scrollTo(0, 0) }", address)
    refresh(page)
    expect(page.locator("body")).to_have_attribute("data-page", address.partition("?")[0])


def refresh(page):
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def row(page, words):
    return page.locator("#page tbody tr", has_text=words)


def has(locator, *texts):
    for text in texts:
        expect(locator).to_contain_text(text)


def say(page, model, words):
    expect(page.locator("#send")).to_be_enabled()
    page.get_by_label("Chat with").select_option(model)
    page.get_by_label("Message").fill(words)
    page.keyboard.press("Enter")


def test_trouble_comes_first_and_the_header_says_so_wherever_one_scrolls(page):
    go(page, "models")
    has(row(page, "zephyr"), "Down", "127.0.0.1:8000 does not answer", "0/1")
    has(row(page, "whisper"), "Degraded", "1/2")
    has(row(page, "yi-34b"), "CrashLoop", "CUDA error")

    rows = page.locator("#models tbody tr")
    expect(rows).to_have_count(40)
    for at, name in enumerate(["yi-34b", "zephyr"]):
        expect(rows.nth(at)).to_have_attribute("data-key", name)
    expect(rows.nth(1)).to_be_in_viewport()
    assert page.locator("#models").bounding_box()["height"] < 40 * 65
    rows.last.scroll_into_view_if_needed()
    expect(page.locator("#health").get_by_text("2 failing")).to_be_in_viewport()
    expect(page).to_have_title(re.compile("^2 failing"))

    page.get_by_role("link", name="Models", exact=True).click()
    expect(rows.first).to_be_in_viewport()
    page.get_by_role("link", name="2 failing").click()
    expect(rows).to_have_count(2)


def test_a_filter_leads_to_a_models_page_whose_pod_names_stay_whole(page):
    go(page, "models")
    page.get_by_label("Filter models").fill("WHIS h100")
    expect(page.locator("#models tbody tr")).to_have_count(1)
    page.get_by_role("link", name="whisper").click()

    has(page.locator("#page"), "h100/tp1 1/2")
    has(row(page, "x2k41"), "unreachable")
    assert row(page, "x2k41").locator("td.lead").bounding_box()["height"] < 35


def test_a_models_page_says_why_it_was_scaled(page):
    go(page, "model?name=chat")

    has(page.locator(".card", has_text="Scaling decisions"), "ScaledUp", SCALING_REASON)


def test_two_refusals_are_counted_while_a_selection_and_the_focus_stay(page, fleet):
    go(page, "models")
    link = page.get_by_role("link", name="busy")
    link.focus()
    link.evaluate("it => getSelection().selectAllChildren(it)")

    fleet.ask("busy", "overload", times=2)
    refresh(page)

    has(row(page, "busy"), "Overloaded", re.compile(r"refused [2-4] of"))
    expect(link).to_be_focused()
    page.get_by_role("link", name="chat", exact=True).evaluate(
        "it => getSelection().selectAllChildren(it)"
    )
    with page.expect_response("**/overview"):
        refresh(page)
    assert page.evaluate("getSelection().toString()") == "chat"


@pytest.mark.parametrize(
    ("model", "words", "verdict", "phase"),
    [
        ("coder", "slowly", r"TPOT took [\d.]+ m?s, [\d.]+ m?s over its 30.0 ms target", "decode"),
        ("coder", "stall", "Longest delay: stall on coder-", "stall"),
        ("rerank", "Hi", "over its 100 ms target", "wake"),
        ("chat", "drop once", "the pod dropped it", "lost"),
    ],
)
def test_a_request_says_what_it_missed_and_where_its_time_went(
    page, fleet, model, words, verdict, phase
):
    if phase == "wake":
        go(page, "pools")
        has(row(page, "shared-1"), "rerank asleep")
    short_id = fleet.ask(model, words)[:8]
    go(page, "requests")

    has(row(page, short_id), re.compile(verdict))
    assert row(page, short_id).locator("td.prose").bounding_box()["width"] > 300
    page.get_by_role("link", name=short_id).click()

    has(page.locator("#request .verdict"), re.compile(verdict))
    expect(page.locator(f"#request .timeline .fill.{phase}").first).to_be_visible()


def test_a_limited_tenant_takes_one_row_and_any_request_can_be_found(page, fleet):
    fine, slow = fleet.ask("chat"), fleet.ask("coder", "slowly")
    fleet.ask("chat", who="scraper", times=55)
    go(page, "requests")

    has(row(page, "scraper"), "'scraper' is at its limit of 1 requests a minute", "more like it")
    expect(row(page, slow[:8])).to_be_visible()
    times = page.locator("#requests td.time").all_inner_texts()
    assert times == sorted(times, reverse=True) or times[0] < "01"  # Midnight has just passed.
    page.get_by_role("link", name="more like it").click()
    expect(row(page, "scraper")).to_have_count(50)
    page.get_by_role("link", name="Show more").click()
    expect(row(page, "scraper").nth(52)).to_be_attached()

    page.get_by_label("Tenant", exact=True).select_option("search")
    page.get_by_label("Model", exact=True).select_option("chat")
    page.get_by_label("Outcome").select_option("any")
    expect(row(page, fine[:8])).to_be_visible()
    expect(row(page, slow[:8])).to_have_count(0)
    for typed, shown in (f" {fine[:8]}", fine), ("no-such-id", "no longer remembers"):
        page.get_by_label("Request id").fill(typed)
        page.keyboard.press("Enter")
        has(page.locator("#request"), shown)


def test_pools_budgets_and_batches(page, fleet):
    batch = fleet.run_batch()

    go(page, "pools")
    has(page.locator(".pool", has_text="H100"), "13 of 16 GPUs", "$39.00/h", "2 wanted, not ready")
    has(page.locator(".pool", has_text="H100"), "1 faulty", "Not ready:yi-34b")
    expect(row(page, "faulty").get_by_text("whisper-7d9f8b6c5-x2k41")).to_be_visible()
    has(row(page, "DeepSeek"), "idle", "$24.00")
    has(row(page, "shared-1"), "embed", "rerank asleep", "$1.00")
    has(page.locator("#page"), "another $6.00/h", "tuned-30")
    go(page, "tenants")
    has(row(page, "search"), "of $500.00 a month", "renews")
    go(page, "models")
    has(page.get_by_label("Alerts"), "trial has spent its budget")
    go(page, "batches")
    has(row(page, batch), "search", "of 1 done")


def test_a_gpu_fault_shows_for_as_long_as_it_lasts(page, fleet):
    about = {"id": "1", "gpu": "GPU-0", "code": "xid-119", "meaning": "timeout", "source": "drill"}
    fleet.report_gpu_faults({"node-1": [Finding(action="reset-gpu", drain=True, at=0, **about)]})
    go(page, "models")
    page.get_by_role("link", name="xid-119").click()
    has(page.locator("#page"), "GPU faults", "node-1")

    fleet.report_gpu_faults({})
    refresh(page)

    expect(page.locator("#page")).not_to_contain_text("xid-119")


def test_a_lost_gateway_never_looks_live_and_the_right_address_cures_a_wrong_key(page, fleet):
    go(page, "models")
    # What a port-forward does once its pod is gone.
    page.route("**/overview", lambda route: route.abort("connectionreset"))
    refresh(page)
    expect(page.locator("#health")).to_have_text("The gateway does not answer")
    expect(page.locator("#connection")).not_to_contain_text("Live")
    page.unroute_all(behavior="ignoreErrors")
    expect(page.locator("#connection")).to_have_text("Live")

    page.goto(f"{fleet.url}#key=wrong")
    has(page.locator("#login-problem"), "not valid")
    page.goto(f"{fleet.url}#key={KEY}")

    expect(page.locator("#models")).to_be_visible()
    assert "key" not in page.url


def test_chat_takes_a_route_shows_a_failure_and_really_clears(page, fleet):
    go(page, "chat")
    say(page, "assistant", "at length")
    has(page.locator("#record"), "256 of 278 tokens cached", "What the router expected")
    expect(page.locator("#record")).not_to_contain_text(re.compile(r"(?<!\d)0%"))

    say(page, "yi-34b", "Hi")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    has(page.locator("#record"), "status 503")

    say(page, "chat", "for ever")
    expect(page.locator("#turns p").last).to_have_text("Hello")
    page.get_by_role("button", name="Clear").click()
    wait_until(fleet.has_no_open_answer, "the answer to be stopped")
    expect(page.locator("#turns p")).to_have_count(0)
    with page.expect_request("**/chat") as sent:
        say(page, "chat", "Anew")
    assert sent.value.post_data_json["messages"] == [{"role": "user", "content": "Anew"}]
    has(page.locator("#record"), "answered")
    page.get_by_role("button", name="Clear").click()
