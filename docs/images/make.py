"""Makes the pictures in this folder from real reports. Needs Chromium and the `test` extra."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

HERE = Path(__file__).parent
DEMO = "run --seed 1"
ALGORITHMS = "independent,paper,paper-literal,demab,dpe2,elimination,pooled,central"
SWEEP = f"simulate --seed 1 --agents 16 --horizon 25000 --runs 40 --algorithm {ALGORITHMS} --rounds 5,10,20,100"


def report(command: str, out: str) -> Path:
    subprocess.run([sys.executable, "-m", "brigand", *command.split(), "--out", out], check=True)
    return Path(out)


with tempfile.TemporaryDirectory() as out, sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    tab = browser.new_page()
    tab.set_viewport_size({"width": 1040, "height": 800})
    tab.goto((report(DEMO, out) / "report.html").as_uri())
    cut = tab.locator("section", has_text="Communication").evaluate("section => section.offsetTop")
    tab.screenshot(path=HERE / "report.png", full_page=True, clip={"x": 0, "y": 0, "width": 1040, "height": cut - 1})

    tab = browser.new_page(device_scale_factor=1.5)
    tab.set_content((report(SWEEP, out) / "figures/regret-against-messages.svg").read_text())
    tab.locator("svg").screenshot(path=HERE / "regret-against-communication.png")
