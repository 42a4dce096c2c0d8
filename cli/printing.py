"""Results on standard output, for people or as JSON. Users' text is never read as markup or as terminal codes."""

import heapq
import json as jsonlib
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from brigand.common import wording
from brigand.common.results import Result
from brigand.common.wording import amount

ARMS_SHOWN = 10
# These are for reports, and would swamp a line of JSON.
_TABLES = ("round_table", "agent_table", "run_table", "task_table", "curve", "eliminated")


def plain(text: str) -> str:
    """One line, with control characters written out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    table = Table(box=None, pad_edge=False)
    for number, title in enumerate(header):
        table.add_column(title, justify="left" if number < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console.print(table)


def print_json(results: Iterable[Result]) -> None:
    for result in results:
        print(jsonlib.dumps({key: value for key, value in result.items() if key not in _TABLES}))


def print_results(results: Result | list[Result], *, json: bool) -> None:
    listed = results if isinstance(results, list) else [results]
    if json:
        print_json(listed)
    elif "runs" in listed[0]:
        _print_sweep(listed)
    else:
        _print_experiment(listed[0])


def print_listing(entries: list[Result], *, json: bool) -> None:
    """Not a Rich table, which takes a minute to lay out 100,000 rows."""
    if json:
        print_json(entries)
        return
    width = max((len(entry.name) for entry in entries), default=0)
    if not entries:
        print("The server holds no experiments.")
    for entry in entries:
        print(
            f"{entry.name:{width}}  {entry.state:8}  {entry.algorithm:13} {entry.arms:7,} arms {entry.pulls:15,} pulls"
        )


def _print_experiment(result: Result) -> None:
    if "tasks" in result:
        print(f"{result.tasks} tasks; the figures are totals, and the arms those of the last.")
    print(plain(wording.answer(result)), end="\n\n")
    if result.best_arm is not None:
        shown = heapq.nlargest(ARMS_SHOWN, result.p_best, key=lambda arm: (result.p_best[arm], result.pulls[arm]))
        print_table(("arm", "pulls", "mean", "95% interval", "chance best"), (_arm_row(result, arm) for arm in shown))
        hidden = len(result.p_best) - len(shown)
        print(f"and {hidden:,} more\n" if hidden else "")
    for label, text in _figures(result):
        print(f"{label:<10}{plain(text)}")


def _arm_row(result: Result, arm: str) -> tuple[str, ...]:
    mean, interval = wording.estimate(result.means[arm], result.intervals[arm]) if result.intervals[arm] else ("", "")
    name = (arm if len(arm) <= 60 else arm[:59] + "…") + (" (retired)" if arm in result.get("retired", ()) else "")
    return name, f"{result.pulls[arm]:,}", mean, interval, wording.chance(result.p_best[arm])


def _timing(timing: dict[str, Any]) -> str:
    return f"p50 {timing['p50']:,.1f} ms, p99 {timing['p99']:,.1f} ms"


def _figures(result: Result) -> Iterable[tuple[str, str]]:
    yield "state", result.state + (f": {wording.ending(result)}" if result.state == "finished" else "")
    if result.winner:
        yield "winner", result.winner
    yield "regret", "unknown, since the rewards are real" if result.regret is None else amount(result.regret)
    failed = f", and {result.failed_calls:,} failed calls" if result.get("failed_calls") else ""
    yield (
        "pulls",
        f"{sum(result.pulls.values()):,}{failed}; {result.algorithm}, {result.agents} agents, seed {result.seed}",
    )
    yield "rounds", f"{result.rounds:,}, with {result.messages:,} messages and {result.bytes:,} bytes"
    if result.latency_ms["p50"] is not None:
        yield "latency", _timing(result.latency_ms)
        yield "waiting", _timing(result.wait_ms)
    if result.expected_loss is not None and result.state != "finished":
        yield "loss", f"{result.expected_loss:.2g} a pull is expected from settling on the best arm now"
    if result.get("pulls_unreported"):
        yield "lost", f"{result.agents_lost} agents, with up to {result.pulls_unreported:,} pulls unreported"
    if result.get("refused"):
        yield "refused", ", ".join(f"{count:,} {reason}" for reason, count in result.refused.items())
    for arm, cause in list(result.get("set_aside", {}).items())[:ARMS_SHOWN]:
        yield "set aside", f"{arm}: {cause}"
    for note in result.notes:
        yield "note", note


def _print_sweep(results: list[Result]) -> None:
    rows = [_sweep_row(result) for result in results]
    header = [title for title in rows[0] if any(row[title] for row in rows)]
    print_table(header, ([row[title] for title in header] for row in rows))
    first = results[0]
    over = f"{first.runs} runs" + (f" of {first.tasks} tasks" if "tasks" in first else "")
    print(f"\nMeans over {over}, from seed {first.seed}; ± gives the 95% confidence interval.")


def _sweep_row(result: Result) -> dict[str, str]:
    interval, searches = result.regret_interval, "budget" in result.spec or "stop_at" in result.spec
    return {
        "algorithm": result.algorithm,
        "agents": str(result.agents),
        "spent" if searches else "horizon": amount(result.spent if searches else result.horizon),
        "delay ms": amount(result.delay_ms) if result.get("delay_ms") else "",
        "regret": amount(result.regret) + (f" ±{amount(interval[1] - result.regret)}" if interval else ""),
        "p95": "" if result.regret is None else amount(result.regret_p95),
        "rounds": amount(result.rounds),
        "messages": amount(result.messages),
        "bytes": amount(result.bytes) if "bytes" in result else "",
        "found": f"{result.best_found:.0%}" if "best_found" in result else "",
        "lost": f"{result.best_lost:.1%}" if "best_lost" in result else "",
        "latency ms": f"{result.latency_ms['p50']:.1f}" if "latency_ms" in result else "",
    }
