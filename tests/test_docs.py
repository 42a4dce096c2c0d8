"""Each page's code blocks are run in order, in one folder, as a reader would run them.

A block with a title is a file to save. One marked `text` needs Docker, a cluster or other machines; its commands are
run by the tests of those.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from conftest import free_port

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+)")?\n((?s:.*?))^```', re.MULTILINE)
# The reader's own server may be on the default port.
GATEWAY_PORT = free_port()
PRELUDE = """set -e
brigand() {{
    if [ "$1" = server ]; then set -- "$@" --listen 127.0.0.1:{port} --pages 127.0.0.1:0; fi
    "{python}" -m brigand "$@"
}}
"""


def runnable(page):
    text = page.read_text().replace("7073", str(GATEWAY_PORT))
    return [block for block in BLOCK.findall(text) if block[1] or block[0] in ("sh", "python")]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_the_code_blocks_work(page):
    script = PRELUDE.format(port=free_port(), python=sys.executable)
    for number, (language, title, code) in enumerate(runnable(page)):
        if title:
            Path(title).write_text(code)
        elif language == "python":
            Path(f"block_{number}.py").write_text(code)
            # OpenFeature's client, unlike brigand, sends even local requests to a proxy.
            script += "no_proxy=127.0.0.1 " if "OFREPProvider" in code else ""
            script += f'"{sys.executable}" block_{number}.py\n'
        else:
            script += code
    with Path("log").open("w") as log:
        shell = subprocess.Popen(["bash", "-c", script], stdout=log, stderr=log, start_new_session=True)
    try:
        assert shell.wait() == 0, Path("log").read_text()
        assert "Traceback" not in Path("log").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]
