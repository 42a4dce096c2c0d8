"""Templates made into pages that are whole in themselves, and in which users' text stays text."""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2

from brigand.report import wording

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


# Compiled now, so that the first page does not seem a costly one.
for _name in _templates.list_templates(["html"]):
    _templates.get_template(_name)


def render(template: str, *, served: bool = False, polls: bool = False, **context: Any) -> str:
    """A `served` page links to the server's list, and one that `polls` keeps itself up to date."""
    return _templates.get_template(template).render(served=served, polls=polls, **context)


def toml(spec: Mapping[str, Any], separator: str = "\n") -> str:
    def written(value: Any) -> str:
        if isinstance(value, Mapping):
            return f"{{{toml(value, ', ')}}}"
        return (
            f"[{', '.join(map(written, value))}]" if isinstance(value, list) else json.dumps(value, ensure_ascii=False)
        )

    return separator.join(f"{key} = {written(value)}" for key, value in spec.items())
