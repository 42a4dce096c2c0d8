"""Results put into words, the same in the terminal as on a page."""

import math

from brigand.common.results import Result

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
    return "over 99.9%" if probability > 0.999 else "under 0.1%" if probability < 0.001 else f"{probability:.1%}"


def estimate(mean: float, interval: list[float]) -> tuple[str, str]:
    """A mean and its interval, with as many decimals as the interval's width makes meaningful."""
    low, high = interval
    decimals = min(max(1 - math.floor(math.log10(high - low)), 0), 12) if high > low else 6
    return f"{mean:,.{decimals}f}", f"{low:,.{decimals}f} to {high:,.{decimals}f}"


def amount(value: float | None) -> str:
    if value is None:
        return "unknown"
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


def answer(result: Result) -> str:
    """The answer so far, in one sentence."""
    if result.best_arm is None:
        return "No winner can be named." if any(result.pulls.values()) else "No rewards have been handed in."
    mean, interval = estimate(result.means[result.best_arm], result.interval)
    lead = "The best arm so far is" if result.state in ("waiting", "running", "stopping") else "The best arm is"
    return (
        f"{lead} {result.best_arm}: mean {mean} (95% interval {interval}), {chance(result.confidence)} sure to be best."
    )
