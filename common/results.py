"""The result of an experiment, as the commands print it."""

import math
from collections.abc import Iterable
from typing import Any, TypedDict

ONLY_SUCCESSES = (
    "Only successes are being reported, so every arm looks perfect and no winner can be named. "
    "Report every outcome, 0 too, or use a reward_window so that silence counts as 0."
)
# The kinds of round in which arms are eliminated.
ELIMINATION_ROUNDS = ("reallocation", "max-sample", "rebalance", "shared")


class Result(dict[str, Any]):
    """What `--json` prints: a dict, whose keys can also be read as attributes. docs/reference.md lists them."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(key) from None


class RoundRow(TypedDict):
    round: int
    kind: str
    phase: int
    theta: float | None
    arms_left: int
    fewest_held: int | None
    most_held: int | None
    steps: int
    regret: float | None
    messages: int
    bytes: int
    largest_report: int
    slowest_agent: int
    latency_ms_p50: float | None
    latency_ms_p99: float | None
    wait_ms_p50: float | None
    wait_ms_p99: float | None


class AgentRow(TypedDict):
    agent: int
    label: str
    health: str
    pulls: int
    arms: list[str]


def regret_curve(points: Iterable[Iterable[float]]) -> list[dict[str, float]]:
    """A result's `curve`, from rows of pulls and regret so far, and for several runs the ends of a band."""
    return [dict(zip(("pulls", "regret", "low", "high"), point, strict=False)) for point in points]


def percentiles(samples: Iterable[float]) -> dict[str, float | None]:
    """By nearest rank."""
    ordered = sorted(samples)
    return {f"p{p}": round(ordered[math.ceil(len(ordered) * p / 100) - 1], 3) if ordered else None for p in (50, 99)}
