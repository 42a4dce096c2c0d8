"""A report in a folder: one self-contained page, and tidy tables as CSV and JSON."""

import csv
import io
import json
import os
from pathlib import Path
from typing import Any

from brigand.common.errors import InputError
from brigand.common.results import AgentRow, Result, RoundRow
from brigand.report import wording
from brigand.report.experiment_page import experiment_page
from brigand.report.folder import PAGE, replace_report
from brigand.report.sweep_page import options_of, sweep_page

Row = dict[str, Any]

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
    elif len(listed) == 1 and "round_table" in listed[0]:
        page, tables = experiment_page(listed[0]), _experiment_tables(listed[0])
    else:
        raise InputError("a report is made from the result of run, simulate or Client.status(name, details=True)")
    texts = {PAGE: page}
    for name, rows in tables.items():
        texts |= {f"{name}.csv": _csv(name, rows), f"{name}.json": json.dumps(rows) + "\n"}
    replace_report(folder, texts)
    return Path(folder, PAGE)


def _figures(result: Row) -> Row:
    """Its single values, with percentiles as columns of their own."""
    row = {key: value for key, value in result.items() if not isinstance(value, dict | list)}
    for timing in ("latency_ms", "wait_ms"):
        row |= {f"{timing}_{rank}": value for rank, value in result.get(timing, {}).items()}
    return row


def _experiment_tables(result: Result) -> dict[str, list[Row]]:
    fates, agents = wording.fates(result), result.agent_table
    tables = {
        "summary": [_figures(result)],
        "arms": [_arm_row(result, arm) | {"status": fates.get(arm)} for arm in result.means],
        "rounds": result.round_table,
        "agents": [agent | {"arms": len(agent["arms"])} for agent in agents],
        "holdings": [{"agent": agent["agent"], "arm": arm} for agent in agents for arm in agent["arms"]],
    }
    return tables | ({"tasks": result.task_table} if "task_table" in result else {})


def _arm_row(result: Result, arm: str) -> Row:
    low, high = result.intervals[arm] or (None, None)
    row = {
        "arm": arm,
        "pulls": wording.arm_pulls(result, arm),
        "rewards": result.rewards[arm],
        "mean": result.means[arm],
    }
    if "decisions" in result:
        row["decisions"] = result.decisions[arm]
    return row | {"low": low, "high": high, "p_best": result.p_best[arm]}


def _sweep_tables(results: list[Result]) -> dict[str, list[Row]]:
    tables: dict[str, list[Row]] = {"summary": [], "runs": [], "curves": [], "arms": []}
    for result in results:
        options = {key: value for key, value in options_of(result).items() if value is not None}
        low, high = result.regret_interval or (None, None)
        tables["summary"].append(options | _figures(result) | {"regret_low": low, "regret_high": high})
        tables["runs"] += [options | _figures(run) for run in result.run_table]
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
