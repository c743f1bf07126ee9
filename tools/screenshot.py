"""Makes docs/images/dashboard.png: a simulated fleet, after five minutes of traffic."""

import asyncio
import random
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import httpx
import yaml
from playwright.async_api import async_playwright, expect

from tools.processes import Process, free_port

IMAGE = Path(__file__).parents[1] / "docs/images/dashboard.png"
_CURVE_S = 300
_SHARED = {"pools": ["l40s"], "gpuSharing": {"group": "quiet"}, "slo": {"ttft": "20s"}}
_SLEEPY = {"scaling": {"minReplicas": 0, "idleTimeout": "30s"}}
# Each Model's fields, and its requests a second.
_MODELS: dict[str, tuple[dict[str, Any], float]] = {
    "chat": ({"pools": ["h100"], "replicas": 2}, 4),
    "code-review": ({"pools": ["h100"], "replicas": 2}, 2),
    "extraction": ({"pools": ["l40s"]}, 1.5),
    "moderation": ({"pools": ["l40s"]}, 2),
    "search": ({"pools": ["h100"]}, 2.5),
    "summaries": ({"pools": ["l40s"]}, 1),
    "support": ({"pools": ["l40s"]}, 1),
    "sql": ({"pools": ["l40s"]}, 0.6),
    "triage": ({"pools": ["l40s"]}, 0.8),
    "translation": (_SHARED, 0.3),
    **dict.fromkeys(["legal", "marketing", "onboarding", "recruiting", "sales"], (_SHARED, 0)),
    **dict.fromkeys(["captions", "chat-canary", "evaluation", "labelling"], (_SLEEPY, 0)),
    **dict.fromkeys(["nightly-reports", "research", "sandbox", "tutor"], (_SLEEPY, 0)),
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        manifests, port = Path(folder, "fleet.yaml"), free_port()
        manifests.write_text(_manifests())
        command = [sys.executable, "-m", "tokenyard", "up", f"--port={port}", manifests]
        with Process(command, Path(folder, "log"), env={"XDG_STATE_HOME": folder}) as up:
            for name in (name for name, (_, rate) in _MODELS.items() if rate):
                _printed(up, f"Serving {name} ")
            asyncio.run(_visit(f"http://127.0.0.1:{port}", _printed(up, r"Dashboard: (\S+)")[1]))
            up.stop()
    print(f"Wrote {IMAGE}")


def _manifests() -> str:
    model = {
        "source": "hf://meta-llama/Llama-3.1-8B-Instruct",
        "engine": {"name": "simulated"},
        "slo": {"ttft": "2s", "tpot": "50ms"},
    }
    resources = [
        ("GPUPool", "h100", {"accelerator": "H100", "pricePerHour": 3}),
        ("GPUPool", "l40s", {"accelerator": "L40S", "pricePerHour": 1}),
        *(("Model", name, model | fields) for name, (fields, _) in _MODELS.items()),
    ]
    return yaml.safe_dump_all(
        {"apiVersion": "tokenyard.dev/v1alpha1", "kind": kind, "metadata": {"name": name}}
        | {"spec": spec}
        for kind, name, spec in resources
    )


def _printed(up: Process, pattern: str) -> re.Match[str]:
    return up.wait_until(lambda: re.search(pattern, up.output()), pattern, timeout_s=300)


async def _visit(endpoint: str, dashboard: str) -> None:
    async with (
        httpx.AsyncClient(base_url=endpoint, trust_env=False, timeout=60) as client,
        asyncio.TaskGroup() as tasks,
    ):
        senders = [
            tasks.create_task(_send(client, tasks, name, rate))
            for name, (_, rate) in _MODELS.items()
            if rate
        ]
        await asyncio.sleep(_CURVE_S)
        await _photograph(dashboard)
        for each in senders:
            each.cancel()


async def _send(
    client: httpx.AsyncClient, tasks: asyncio.TaskGroup, model: str, rate: float
) -> None:
    chance = random.Random(model)
    while True:
        prompt = f"{chance.random()} {'word ' * chance.randint(100, 800)}"
        body = {"model": model, "prompt": prompt, "max_tokens": 16, "stream": True}
        tasks.create_task(client.post("/v1/completions", json=body))
        await asyncio.sleep(chance.expovariate(rate))


async def _photograph(dashboard: str) -> None:
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page(
            viewport={"width": 1400, "height": 965}, device_scale_factor=1.5
        )
        await page.goto(dashboard)
        await page.get_by_label("Chat with").select_option("chat")
        await page.get_by_label("Message").fill("Who is answering me?")
        await page.keyboard.press("Enter")
        await page.locator("#record .verdict").wait_for()
        await page.locator("#turns").evaluate("it => it.scrollTo(0, 0)")
        await page.get_by_label("Message").blur()
        await expect(page.locator("#connection")).to_have_text("Live")
        await page.screenshot(path=IMAGE)


if __name__ == "__main__":
    main()
