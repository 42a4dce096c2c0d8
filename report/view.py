"""What is shown of one experiment's result: the same in the terminal, on its page and in its tables."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from brigand.common.results import Result
from brigand.report.charts import Chart, Point, Series, chart
from brigand.report.wording import SLIGHT_CHANCE, UNFINISHED, amount, chance, counted, estimate, is_search

Row = dict[str, Any]
# A table to save: its rows; or, for one too long to be saved as JSON too, its columns by name.
Rows = list[Row] | dict[str, Sequence[Any]]

ARMS_SHOWN = 12
CAUSES_SHOWN = 10
_ENDINGS = {
    "one arm left": "one arm was left",
    "horizon": "the horizon was reached",
    "budget": "the budget was spent",
    "sure": "the winner was sure enough",
}


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # The first this many columns are text, and the rest numbers.
    text_columns: int = 1


class Section(NamedTuple):
    """A part of a page. One with neither a chart nor a row is left out."""

    title: str
    note: str = ""
    charts: Sequence[Chart | None] = ()
    table: Table | None = None


def single_values(result: Row) -> Row:
    """As a row of a table, with percentiles as columns of their own."""
    row = {key: value for key, value in result.items() if not isinstance(value, dict | list)}
    for timing in ("latency_ms", "wait_ms"):
        row |= {f"{timing}_{rank}": value for rank, value in result.get(timing, {}).items()}
    return row


class View:
    """What all kinds of experiment have in common. `views.view_of` gives the subclass for a result."""

    def __init__(self, result: Result) -> None:
        self.result = result

    def answer(self) -> str:
        """The answer so far, in one sentence."""
        result = self.result
        if result.best_arm is None:
            return "No winner can be named." if any(result.pulls.values()) else "No rewards have been handed in."
        mean, interval = estimate(result.means[result.best_arm], result.interval)
        lead = "The best arm so far is" if result.state in UNFINISHED else "The best arm is"
        if result.winner not in (None, result.best_arm):
            lead = f"{result.winner} was named the winner, though the best arm by the rewards is"
        sure = chance(result.confidence)
        return f"{lead} {result.best_arm}: mean {mean} (95% interval {interval}), {sure} sure to be best."

    def series_note(self) -> str:
        tasks = self.result.get("tasks")
        return f"{tasks} tasks; the figures are totals, and the arms those of the last." if tasks else ""

    def figures(self) -> Iterator[tuple[str, str]]:
        """The lines under the answer, each a label and a text."""
        result = self.result
        ending = f": {_ENDINGS.get(result.ending, result.ending)}" if result.state == "finished" else ""
        yield "state", result.state + ending
        if result.winner:
            yield "winner", result.winner
        yield "regret", "unknown, since the rewards are real" if result.regret is None else amount(result.regret)
        failed = f", and {result.failed_calls:,} failed calls" if result.get("failed_calls") else ""
        played = "search" if is_search(result) else result.algorithm
        fleet = f"{played}, {counted(result.agents, 'agent')}, seed {result.seed}"
        yield "pulls", f"{sum(result.pulls.values()):,}{failed}; {fleet}"
        yield from self.communication()
        if result.expected_loss is not None and result.state != "finished":
            yield "loss", f"settling on the leading arm now is expected to lose {result.expected_loss:.2g} a pull"
        if pulls := result.get("pulls_unreported"):
            yield "lost", f"{counted(result.agents_lost, 'agent')}, with about {pulls:,} pulls unreported"
        if result.get("refused"):
            yield "refused", ", ".join(f"{count:,} {reason}" for reason, count in result.refused.items())
        for arm, cause in list(result.get("set_aside", {}).items())[:CAUSES_SHOWN]:
            yield "set aside", f"{arm}: {cause}"
        yield from (("note", note) for note in result.notes)

    def communication(self) -> Iterator[tuple[str, str]]:
        yield "traffic", f"{counted(self.result.messages, 'message')} and {self.result.bytes:,} bytes"

    def leading_arms(self, most: int) -> list[str]:
        """By their chance of being best, and where that is next to nothing, by their means."""
        chances, means, sign = (
            self.result.p_best,
            self.result.means,
            -1 if self.result.spec["goal"] == "minimize" else 1,
        )

        def standing(arm: str) -> tuple[float, float]:
            return max(chances[arm] or 0, SLIGHT_CHANCE), -math.inf if means[arm] is None else sign * means[arm]

        return heapq.nlargest(most, chances, key=standing)

    def arm_pulls(self, arm: str) -> int:
        """Those behind its mean: in a series of tasks, the last one's."""
        return int(self.result.get("last_pulls", self.result.pulls)[arm])

    def arm_cells(self, arm: str) -> tuple[str, str, str, str]:
        """Its pulls, mean, interval and chance of being best."""
        mean, ends, p_best = (self.result[key][arm] for key in ("means", "intervals", "p_best"))
        shown, interval = estimate(mean, ends) if ends else ("", "")
        return f"{self.arm_pulls(arm):,}", shown, interval, "" if p_best is None else chance(p_best)

    def arm_columns(self) -> dict[str, Callable[[str], str]]:
        """Further columns of the arms' table: each one's title, and its cell for an arm."""
        return {}

    def fates(self) -> dict[str, str]:
        """A word for each arm that is no longer simply in play."""
        words = {"eliminated": "eliminated", "set_aside": "set aside", "retired": "retired"}
        ousted = {arm: word for key, word in words.items() for arm in self.result.get(key, ())}
        return ousted | ({self.result.winner: "winner"} if self.result.winner else {})

    def sections(self) -> Iterator[Section]:
        """The page, between its arms and its agents."""
        yield Section("Learning", charts=[self.all_arms_chart()])

    def all_arms_chart(self) -> Chart | None:
        result = self.result
        pulled = [arm for arm, mean in result.means.items() if mean is not None]
        if len(pulled) <= ARMS_SHOWN:
            return None
        pulled.sort(key=result.means.get, reverse=result.spec["goal"] == "maximize")
        points = [Point(rank, result.means[arm], result.intervals[arm]) for rank, arm in enumerate(pulled, 1)]
        return chart(f"All {len(pulled):,} arms tried", "rank", "mean and 95% interval", [Series("", points)])

    def arm_row(self, arm: str) -> Row:
        """Its row of arms.csv."""
        result = self.result
        low, high = result.intervals[arm] or (None, None)
        row = {"arm": arm, "pulls": self.arm_pulls(arm), "rewards": result.rewards[arm], "mean": result.means[arm]}
        return row | {"low": low, "high": high, "p_best": result.p_best[arm]}

    def tables(self) -> dict[str, Rows]:
        result, fates, agents = self.result, self.fates(), self.result.get("agent_table", [])
        tables: dict[str, Rows] = {
            "summary": [single_values(result)],
            "arms": [self.arm_row(arm) | {"status": fates.get(arm)} for arm in result.means],
            "rounds": result.get("round_table", []),
            "agents": [agent | {"arms": len(agent["arms"])} for agent in agents],
            "holdings": [{"agent": agent["agent"], "arm": arm} for agent in agents for arm in agent["arms"]],
        }
        return tables | ({"tasks": result.task_table} if "task_table" in result else {})
