"""Results put into words, the same in the terminal as on a page."""

import math
import re

from brigand.common.results import Result

UNFINISHED = ("waiting", "running", "stopping")
SLIGHT_CHANCE = 0.001
NAME_CHARS = 60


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


def slug(title: str) -> str:
    """For a file's name, or an element's id."""
    return "-".join(re.findall("[a-z0-9]+", title.lower().replace("θ", "theta").replace("'", "")))[:NAME_CHARS]


def is_search(result: Result) -> bool:
    return any(key in result.spec for key in ("budget", "stop_at", "top"))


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
    interval, searches = result.regret_interval, is_search(result)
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
