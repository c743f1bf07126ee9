import shutil

import pytest

from tests.support.programs import required
from tools.cache import Unavailable


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    with required():
        if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
            raise Unavailable("chromium is not on PATH")
    # No name resolves, so the browser can call nothing but the page's own address.
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=program, args=[*offline, "--disable-gpu"])
