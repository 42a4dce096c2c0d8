"""Makes the pictures in this folder from real reports. Needs Chromium and the `test` extra."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

HERE = Path(__file__).parent
DEMO = "run --seed 1"
SWEEP = "simulate --seed 1 --agents 16 --horizon 25000 --algorithm independent,paper,elimination,pooled,central"


def show_report(tab: Page, command: str, width: int) -> None:
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([sys.executable, "-m", "brigand", *command.split(), "--out", out], check=True)
        tab.set_viewport_size({"width": width, "height": 800})
        tab.goto(Path(out, "report.html").as_uri())


with sync_playwright() as playwright:
    tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()

    show_report(tab, DEMO, 1040)
    cut = tab.locator("section", has_text="Communication").evaluate("section => section.offsetTop")
    tab.screenshot(path=HERE / "report.png", full_page=True, clip={"x": 0, "y": 0, "width": 1040, "height": cut - 1})

    show_report(tab, SWEEP, 720)
    plot = tab.locator("figure").first
    plot.evaluate("figure => figure.style.padding = '12px'")
    plot.screenshot(path=HERE / "regret-against-communication.png")
