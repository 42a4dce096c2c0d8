"""A report in a folder: one self-contained page, tidy tables as CSV and JSON, and each chart as SVG."""

import csv
import io
import itertools
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from brigand.common.errors import InputError
from brigand.common.results import AgentRow, Result, RoundRow
from brigand.report import pages, wording
from brigand.report.folder import FIGURES, PAGE, replace_report
from brigand.report.sweeps import figures
from brigand.report.sweeps.summary import Sweep
from brigand.report.view import Rows
from brigand.report.views import view_of

# A spreadsheet would run a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@")
_COLUMNS_IF_EMPTY = {
    "rounds": tuple(RoundRow.__annotations__),
    "agents": tuple(AgentRow.__annotations__),
    "holdings": ("agent", "arm"),
    "curves": ("pulls", "regret", "low", "high"),
}


def write_report(results: Result | list[Result], folder: str | os.PathLike[str]) -> Path:
    """Of what `run`, `simulate`, `Agent.result` or `Client.status(name, details=True)` gave. Returns the page."""
    tables: Mapping[str, Rows]
    listed = results if isinstance(results, list) else [results]
    if listed and all("run_table" in result for result in listed):
        sweep = Sweep(listed)
        sections = list(figures.sections(sweep))
        page, tables = pages.sweep_page(sweep, sections), sweep.tables()
    elif len(listed) == 1 and listed[0].keys() & {"agent_table", "shares"}:
        view = view_of(listed[0])
        page, tables, sections = pages.experiment_page(listed[0]), view.tables(), list(view.sections())
    else:
        raise InputError("a report is made from the result of run, simulate or Client.status(name, details=True)")
    groups = [("report", {".html": page})]
    for name, rows in tables.items():
        as_json = {".json": json.dumps(rows) + "\n"} if isinstance(rows, list) else {}
        groups.append((name, {".csv": _csv(name, rows)} | as_json))
    for chart in filter(None, (chart for section in sections for chart in section.charts)):
        texts = {".svg": pages.figure(chart), ".csv": _csv("", chart.rows())}
        groups.append((f"{FIGURES}/{wording.slug(chart.title)}", texts))
    replace_report(folder, groups)
    return Path(folder, PAGE)


def _csv(name: str, table: Rows) -> str:
    rows: Iterable[Iterable[Any]]
    if isinstance(table, list):
        columns = list({key: None for row in table for key in row} or _COLUMNS_IF_EMPTY.get(name, ()))
        rows = (map(row.get, columns) for row in table)
    else:
        columns, rows = list(table), zip(*table.values(), strict=True)
    text = io.StringIO()
    # All text is quoted, or a spreadsheet that also splits at semicolons would find a formula in `a;=b`.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_inert, row) for row in itertools.chain([columns], rows))
    return text.getvalue()


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell
