"""What tests read from a report's folder."""

import csv
import html
import re
from pathlib import Path


def rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def page(folder):
    return Path(folder, "report.html").read_text("utf-8")


def chart_titles(folder):
    return [html.unescape(title) for title in re.findall("<h3>(.*?)</h3>", page(folder))]


def specs(folder):
    return [html.unescape(spec) for spec in re.findall("<pre.*?>(.*?)</pre>", page(folder), re.DOTALL)]


def save_spec(folder):
    """Somewhere other than where the command was given."""
    Path(folder, "again.toml").write_text(specs(folder)[0])
    return Path(folder, "again.toml")
