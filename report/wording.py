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


def printable(text: str) -> str:
    """One line, with control characters written out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def slug(title: str) -> str:
    """For a file's name, or an element's id."""
    return "-".join(re.findall("[a-z0-9]+", title.lower().replace("θ", "theta").replace("'", "")))[:NAME_CHARS]


def is_search(result: Result) -> bool:
    return any(key in result.spec for key in ("budget", "stop_at", "top"))
