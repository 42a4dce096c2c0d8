"""Templates made into pages that are whole in themselves, and in which users' text stays text."""

import base64
import hashlib
from collections import Counter
from importlib.resources import files
from typing import Any

import jinja2
import tomli_w

from brigand.common.results import Result
from brigand.report import wording
from brigand.report.charts import LinearAxis
from brigand.report.view import ARMS_SHOWN
from brigand.report.views import view_of

MOST_ROWS = 500

_STYLE, _SCRIPT = (
    files("brigand.report").joinpath("templates", name).read_text("utf-8") for name in ("page.css", "live.js")
)


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


# A page may use its own style and script, and ask its own server for news; nothing else.
POLICY = (
    f"default-src 'none'; style-src {_digest(_STYLE)}; script-src {_digest(_SCRIPT)}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
)

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("brigand.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {"wording": wording, "policy": POLICY, "style": _STYLE, "script": _SCRIPT}
_templates.filters |= {"amount": wording.amount, "clipped": wording.clipped, "counted": wording.counted}
_templates.filters |= {"toml": tomli_w.dumps, "slug": wording.slug}

# Compiled now, so that the first page does not seem a costly one.
for _name in _templates.list_templates(["html"]):
    _templates.get_template(_name)


def render(template: str, *, served: bool = False, polls: bool = False, **context: Any) -> str:
    """A `served` page links to the server's list, and one that `polls` keeps itself up to date."""
    return _templates.get_template(template).render(served=served, polls=polls, **context)


def experiment_page(result: Result, *, served: bool = False) -> str:
    """However large the experiment, its page is bounded."""
    view = view_of(result)
    arms = view.leading_arms(ARMS_SHOWN)
    ends = [end for arm in arms for end in result.intervals[arm] or ()]
    # Agents in trouble come first, so that they are among those shown.
    agents = sorted(result.agent_table, key=lambda agent: agent["health"] not in ("lost", "silent"))
    spec = result.spec | ({"delay_ms": result.delay_ms} if result.get("delay_ms") else {})
    return render(
        "experiment.html",
        served=served,
        polls=served and (result.state in wording.UNFINISHED or result.spec.get("live")),
        result=result,
        view=view,
        arms=arms,
        scale=LinearAxis("mean", ends) if ends else None,
        agents=agents[:MOST_ROWS],
        health=Counter(agent["health"] for agent in agents),
        tasks=result.get("task_table", [])[-MOST_ROWS:],
        spec=spec | {"seed": result.seed},
    )
