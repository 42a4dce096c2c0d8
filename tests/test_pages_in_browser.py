"""The pages as a person meets them, in headless Chromium."""

import re
import shutil
from pathlib import Path

import pytest
from conftest import INTERFACES, free_port
from playwright.sync_api import expect, sync_playwright

import brigand
from brigand.report.writer import write_report

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [INTERFACES, pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")]
expect.set_options(timeout=60_000)

# The test decides how far the run gets: a pull waits until the file `allowed` holds a number above its own.
GATED_REWARD = """
import itertools, pathlib, time

pulls = itertools.count()

def reward(arm):
    number = next(pulls)
    while number >= int(pathlib.Path("allowed").read_text() or 0):
        time.sleep(0.02)
    return (number % 4 > 0) == (arm != "b")
"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])


@pytest.fixture
def tab(browser):
    """As narrow as a phone. A script that fails, or anything that the page's own policy blocks, fails the test."""
    complaints = []
    with browser.new_page(viewport={"width": 375, "height": 700}, ignore_https_errors=True) as tab:
        tab.on("pageerror", lambda error: complaints.append(error))
        tab.on("console", lambda message: "Content Security" in message.text and complaints.append(message.text))
        yield tab
    assert not complaints


def fits(tab):
    return tab.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_live_page_follows_a_real_run(tab, spawn):
    Path("gated.py").write_text(GATED_REWARD)
    Path("arms.csv").write_text("arm\n<script>alert(1)</script>\nb\n")
    Path("allowed").write_text("0")
    options = "--arms", "arms.csv", "--reward-fn", "gated:reward", "--algorithm", "pooled", "--agents", 2
    run = spawn("run", *options, "--horizon", 300, "--json")
    url = re.search(r"http://\S+", run.stderr.readline())[0]
    asked = []
    tab.on("request", lambda request: asked.append(request.url))

    tab.goto(url)
    tab.get_by_role("link", name="run", exact=True).click()
    expect(tab.locator("#agents")).to_contain_text("2 alive")
    expect(tab.locator(".answer")).to_have_text("No rewards have been handed in.")
    Path("allowed").write_text("100")
    expect(tab.locator(".answer")).to_contain_text("The best arm so far is <script>alert(1)</script>")
    expect(tab.get_by_role("img", name="Traffic in each round")).to_be_visible()
    assert fits(tab)
    assert set(asked) == {url, f"{url}experiment?name=run"}

    Path("allowed").write_text("300")
    assert run.wait() == 0
    expect(tab.locator("#offline:visible, h1 .finished")).to_have_count(1)


def test_the_whole_link_opens_locked_pages_and_leaves_the_address_bar(tab, unstarted_server):
    port = free_port()
    server = unstarted_server.start("--pages", f"0.0.0.0:{port}", "--advertise-pages", f"127.0.0.1:{port}")
    tab.goto((server.data / "page.url").read_text().strip())
    assert tab.url == f"https://127.0.0.1:{port}/"
    server.admin.create("later", agents=2)
    expect(tab.get_by_role("link", name="later")).to_be_visible()

    server.kill()
    expect(tab.locator("#offline")).to_be_visible()
    expect(tab.get_by_role("link", name="later")).to_be_visible()


def test_a_report_is_styled_fits_a_phone_and_loads_nothing(tab):
    results = brigand.simulate(arms={"W" * 900: 0.6, "b": 0.4}, agents=[2, 4], horizon=500, runs=2)
    url, asked = write_report(results, "out").resolve().as_uri(), []
    tab.on("request", lambda request: asked.append(request.url))
    tab.goto(url)
    expect(tab.locator("figure polyline").first).to_have_css("fill", "none")
    assert fits(tab)
    assert asked == [url]
