"""Templates made into pages that are whole in themselves, and in which users' text stays text."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
import tomli_w

from brigand.common.results import Result
from brigand.report import wording
from brigand.report.axes import LinearAxis
from brigand.report.charts import Chart
from brigand.report.sweeps.summary import Sweep
from brigand.report.view import ARMS_SHOWN, Section
from brigand.report.views import view_of

MOST_ROWS = 500
MOST_RECIPES = 8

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
_templates.filters |= {"slug": wording.slug, "printable": wording.printable}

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
    agents = sorted(result.get("agent_table", []), key=lambda agent: agent["health"] not in ("lost", "silent"))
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
        recipes=[]
        if result.spec.get("live")
        else [_recipe(result, result.get("options", result.spec) | {"seed": result.seed})],
    )


def sweep_page(sweep: Sweep, sections: Sequence[Section]) -> str:
    """Results that came from several commands get a spec file for each."""
    recipes = (_recipe(each, each.get("options", each.spec) | {"runs": each.runs}) for each in sweep.results)
    return render("sweep.html", sweep=sweep, sections=sections, recipes=list(dict.fromkeys(recipes))[:MOST_RECIPES])


def figure(chart: Chart) -> str:
    """As an SVG file."""
    return render("figure.svg", chart=chart)


def _recipe(result: Result, options: dict[str, Any]) -> str:
    """A spec file, with a comment for what a file cannot hold."""
    command = "create NAME" if "options" not in result else "run" if "latency_ms" in result else "simulate"
    remarks = [f"brigand {command} SPEC.toml, with version {result.version}"]
    remarks += [f"Give the same {key} again." for key, value in options.items() if value is None]
    if "options" not in result:
        remarks.append("Give the same arms and, for real rewards, the same source.")
    if "family" in options and "runs" not in result:
        remarks.append("The family has learned more since, so the pulls will differ.")
    written = tomli_w.dumps({key: value for key, value in options.items() if value is not None})
    # Each list goes on one line. Every line break is the writer's own, since it escapes those in text.
    written = re.sub(r",\n +", ", ", re.sub(r"(?<=\[)\n +|,\n *(?=\])", "", written))
    return "".join(f"# {remark}\n" for remark in remarks) + written
