"""Results put into words, the same in the terminal as on a page."""

import heapq
import math
from collections.abc import Iterable
from typing import Any

from brigand.common.results import Result

UNFINISHED = ("waiting", "running", "stopping")
SLIGHT_CHANCE = 0.001
NAME_CHARS = 60
CAUSES_SHOWN = 10

_ENDINGS = {
    "one arm left": "one arm was left",
    "horizon": "the horizon was reached",
    "budget": "the budget was spent",
    "sure": "the winner was sure enough",
    "stopped": "it was stopped",
    "failed": "it failed",
}


def ending(result: Result) -> str:
    return _ENDINGS[result.ending]


def chance(probability: float) -> str:
    """Never rounded to certainty."""
    if probability > 1 - SLIGHT_CHANCE:
        return "over 99.9%"
    return "under 0.1%" if probability < SLIGHT_CHANCE else f"{probability:.1%}"


def estimate(mean: float, interval: list[float]) -> tuple[str, str]:
    """A mean and its interval, with as many decimals as the interval's width makes meaningful."""
    low, high = interval
    decimals = min(max(1 - math.floor(math.log10(high - low)), 0), 12) if high > low else 6
    return f"{mean:z,.{decimals}f}", f"{low:z,.{decimals}f} to {high:z,.{decimals}f}"


def amount(value: float | None) -> str:
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def clipped(name: str) -> str:
    return name if len(name) <= NAME_CHARS else name[: NAME_CHARS - 1] + "…"


def answer(result: Result) -> str:
    """The answer so far, in one sentence."""
    if result.best_arm is None:
        return "No winner can be named." if any(result.pulls.values()) else "No rewards have been handed in."
    mean, interval = estimate(result.means[result.best_arm], result.interval)
    lead = "The best arm so far is" if result.state in UNFINISHED else "The best arm is"
    if result.winner not in (None, result.best_arm):
        lead = f"{result.winner} was named the winner, though the best arm by the rewards is"
    return (
        f"{lead} {result.best_arm}: mean {mean} (95% interval {interval}), {chance(result.confidence)} sure to be best."
    )


def series_note(result: Result) -> str:
    return f"{result.tasks} tasks; the figures are totals, and the arms those of the last."


def leading_arms(result: Result, most: int) -> list[str]:
    """By their chance of being best, and where that is next to nothing, by their means."""
    chances, means, sign = result.p_best, result.means, -1 if result.spec["goal"] == "minimize" else 1

    def standing(arm: str) -> tuple[float, float]:
        return max(chances[arm] or 0, SLIGHT_CHANCE), -math.inf if means[arm] is None else sign * means[arm]

    return heapq.nlargest(most, chances, key=standing)


def arm_pulls(result: Result, arm: str) -> int:
    """Those behind its mean: in a series of tasks, the last one's."""
    return int(result.get("last_pulls", result.pulls)[arm])


def arm_cells(result: Result, arm: str) -> tuple[str, str, str, str]:
    """Its pulls, mean, interval and chance of being best."""
    mean, interval = estimate(result.means[arm], result.intervals[arm]) if result.intervals[arm] else ("", "")
    return (
        f"{arm_pulls(result, arm):,}",
        mean,
        interval,
        "" if result.p_best[arm] is None else chance(result.p_best[arm]),
    )


def fates(result: Result) -> dict[str, str]:
    """A word for each arm that is no longer simply in play."""
    words = {"eliminated": "eliminated", "set_aside": "set aside", "retired": "retired"}
    ousted = {arm: word for key, word in words.items() for arm in result.get(key, ())}
    return ousted | ({result.winner: "winner"} if result.winner else {})


def _timing(timing: dict[str, Any]) -> str:
    return f"p50 {timing['p50']:,.1f} ms, p99 {timing['p99']:,.1f} ms"


def figures(result: Result) -> Iterable[tuple[str, str]]:
    yield "state", result.state + (f": {ending(result)}" if result.state == "finished" else "")
    if result.winner:
        yield "winner", result.winner
    yield "regret", "unknown, since the rewards are real" if result.regret is None else amount(result.regret)
    failed = f", and {result.failed_calls:,} failed calls" if result.get("failed_calls") else ""
    fleet = f"{result.algorithm}, {counted(result.agents, 'agent')}, seed {result.seed}"
    yield "pulls", f"{sum(result.pulls.values()):,}{failed}; {fleet}"
    traffic = f"{counted(result.messages, 'message')} and {result.bytes:,} bytes"
    yield ("traffic", traffic) if result.spec.get("live") else ("rounds", f"{result.rounds:,}, with {traffic}")
    if result.latency_ms["p50"] is not None:
        yield "latency", _timing(result.latency_ms)
        yield "waiting", _timing(result.wait_ms)
    if result.expected_loss is not None and result.state != "finished":
        yield "loss", f"{result.expected_loss:.2g} a pull is expected from settling on the best arm now"
    if result.get("pulls_unreported"):
        yield "lost", f"{counted(result.agents_lost, 'agent')}, with about {result.pulls_unreported:,} pulls unreported"
    if result.get("refused"):
        yield "refused", ", ".join(f"{count:,} {reason}" for reason, count in result.refused.items())
    for arm, cause in list(result.get("set_aside", {}).items())[:CAUSES_SHOWN]:
        yield "set aside", f"{arm}: {cause}"
    for note in result.notes:
        yield "note", note


def sweep_note(result: Result) -> str:
    over = counted(result.runs, "run") + (f" of {result.tasks} tasks" if "tasks" in result else "")
    spread = "; ± gives the 95% confidence interval" if result.regret_interval else ""
    family = " Each run's family started empty, and was not stored." if "family" in result.spec else ""
    return f"Means over {over}, from seed {result.seed}{spread}.{family}"


def sweep_table(results: list[Result]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, without the columns that would be empty."""
    delayed = any(result.get("delay_ms") for result in results)
    rows = [_sweep_row(result, delayed) for result in results]
    header = [title for title in rows[0] if any(row.get(title) for row in rows)]
    return header, [[row.get(title, "") for title in header] for row in rows]


def _sweep_row(result: Result, delayed: bool) -> dict[str, str]:
    interval, searches = result.regret_interval, "budget" in result.spec or "stop_at" in result.spec
    return {
        "algorithm": result.algorithm,
        "agents": str(result.agents),
        "spent" if searches else "horizon": amount(result.spent if searches else result.horizon),
        "delay ms": amount(result.delay_ms) if delayed else "",
        "regret": amount(result.regret) + (f" ±{amount(interval[1] - result.regret)}" if interval else ""),
        "p95": "" if result.regret is None else amount(result.regret_p95),
        "rounds": amount(result.rounds),
        "messages": amount(result.messages),
        "bytes": amount(result.bytes) if "bytes" in result else "",
        "found": f"{result.best_found:.0%}" if "best_found" in result else "",
        "lost": f"{result.best_lost:.1%}" if "best_lost" in result else "",
        "latency ms": f"{result.latency_ms['p50']:.1f}" if "latency_ms" in result else "",
    }
