"""A report in a folder: one self-contained page, and tidy tables as CSV and JSON."""

import csv
import io
import json
import os
from pathlib import Path
from typing import Any

from brigand.common.errors import InputError
from brigand.common.results import AgentRow, Result, RoundRow
from brigand.report.folder import PAGE, replace_report
from brigand.report.pages import experiment_page
from brigand.report.sweep_page import options_of, sweep_page
from brigand.report.view import Row, single_values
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
    """Of what `run`, `simulate` or `Client.status(name, details=True)` returned. Returns the page's path."""
    listed = results if isinstance(results, list) else [results]
    if listed and all("run_table" in result for result in listed):
        page, tables = sweep_page(listed), _sweep_tables(listed)
    elif len(listed) == 1 and "agent_table" in listed[0]:
        page, tables = experiment_page(listed[0]), view_of(listed[0]).tables()
    else:
        raise InputError("a report is made from the result of run, simulate or Client.status(name, details=True)")
    texts = {PAGE: page}
    for name, rows in tables.items():
        texts |= {f"{name}.csv": _csv(name, rows), f"{name}.json": json.dumps(rows) + "\n"}
    replace_report(folder, texts)
    return Path(folder, PAGE)


def _sweep_tables(results: list[Result]) -> dict[str, list[Row]]:
    tables: dict[str, list[Row]] = {"summary": [], "runs": [], "curves": [], "arms": []}
    for result in results:
        options = {key: value for key, value in options_of(result).items() if value is not None}
        low, high = result.regret_interval or (None, None)
        tables["summary"].append(options | single_values(result) | {"regret_low": low, "regret_high": high})
        tables["runs"] += [options | single_values(run) for run in result.run_table]
        tables["curves"] += [options | point for point in result.get("curve", [])]
        tables["arms"] += [options | {"arm": arm, "pulls": pulls} for arm, pulls in result.pulls.items()]
    return tables


def _csv(name: str, rows: list[Row]) -> str:
    text, columns = io.StringIO(), {key: None for row in rows for key in row} or _COLUMNS_IF_EMPTY.get(name, ())
    # All text is quoted, or a spreadsheet that also splits at semicolons would find a formula in `a;=b`.
    writer = csv.DictWriter(text, columns, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell
