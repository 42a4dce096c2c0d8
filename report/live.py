"""What is shown of live traffic."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from brigand.common.live import CLEAR_WINNER
from brigand.report import context
from brigand.report.charts import Chart, chart, series
from brigand.report.view import Row, Rows, Section, Table, View
from brigand.report.wording import chance, clipped, estimate

CHANGES_SHOWN = 20
# The mean of fewer rewards would be mostly noise.
FEWEST_PULLS_CHARTED = 5


def _when(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _moved(change: Row) -> str:
    before, after = change["before"], change["after"]
    return f"{clipped(change['arm'])} {'rose' if after > before else 'fell'} from {before:.3g} to {after:.3g}"


def _lift(lift: dict[str, Any] | None) -> str:
    if lift is None:
        return ""
    if lift["interval"] is None:
        return f"{lift['estimate']:+.0%} (too early to say)"
    return "{:+.1%} ({:+.1%} to {:+.1%})".format(lift["estimate"], *lift["interval"])


def _share(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.001 else f"{share:.1%}"


class LiveView(View):
    def answer(self) -> str:
        result = self.result
        if by_context := context.answer(result):
            return by_context
        if result.best_arm is None or result.confidence >= CLEAR_WINNER:
            return super().answer()
        mean, interval = estimate(result.means[result.best_arm], result.interval)
        lead = f"{result.winner} was named the winner, but no" if result.winner else "No"
        return (
            f"{lead} arm is a clear winner: {result.best_arm} leads with a mean of {mean} (95% interval {interval}), "
            f"and its chance of being best is {chance(result.confidence)}."
        )

    @property
    def _lift_time(self) -> str:
        return "now" if self.result.get("context", {}).get("adjusted") else "so far"

    def figures(self) -> Iterator[tuple[str, str]]:
        result = self.result
        for label, text in super().figures():
            if label == "pulls":
                yield "decisions", f"{sum(result.decisions.values()):,}; agents connected: {result.agents}"
                if result.changes:
                    yield "last change", f"{_moved(result.changes[-1])} at {_when(result.changes[-1]['time'])}"
                if result.get("overall_lift"):
                    yield (
                        "lift",
                        f"{_lift(result.overall_lift)} {self._lift_time}, "
                        f"for all traffic against {clipped(result.control)}",
                    )
                yield from context.figures(result)
            elif label != "regret":
                yield label, text

    def arm_columns(self) -> dict[str, Callable[[str], str]]:
        result = self.result
        columns = {"share now": lambda arm: _share(result.shares[arm])}
        if "lift" in result:
            columns[f"lift {self._lift_time}"] = lambda arm: (
                "control" if arm == result.control else _lift(result.lift[arm])
            )
        return columns

    def arm_row(self, arm: str) -> Row:
        result = self.result
        row = super().arm_row(arm) | {"decisions": result.decisions[arm], "share": result.shares[arm]}
        if "lift" in result:
            lift = result.lift.get(arm) or {}
            low, high = lift.get("interval") or (None, None)
            row |= {"lift": lift.get("estimate"), "lift_low": low, "lift_high": high}
        return row

    def sections(self) -> Iterator[Section]:
        yield from context.sections(self.result)
        note = "Older points cover longer times." + " Dashed lines mark the changes." * bool(self.result.changes)
        charts = [
            self._over_time("Shares", "share", "share of the traffic"),
            self._over_time("Rates", "mean", "mean reward"),
        ]
        yield Section("Over time", note, [*charts, self.all_arms_chart()])
        latest = self.result.changes[: -CHANGES_SHOWN - 1 : -1]
        rows = [(_when(each["time"]), each["arm"], f"{each['before']:.3g}", f"{each['after']:.3g}") for each in latest]
        yield Section("Changes", table=Table(("when", "arm", "mean before", "mean after"), rows, text_columns=2))

    def _over_time(self, title: str, column: str, axis: str) -> Chart | None:
        by_arm = defaultdict(list)
        for row in self.result.get("history_table", ()):
            if column == "share" or row["pulls"] >= FEWEST_PULLS_CHARTED:
                by_arm[row["arm"]].append((row["time"], row[column]))
            else:
                by_arm.setdefault(row["arm"], [])
        lines = [series(arm, points) for arm, points in by_arm.items()]
        marks = [(change["time"], _moved(change)) for change in self.result.changes]
        return chart(title, "time", axis, lines, time=True, percent=column == "share", marks=marks)

    def tables(self) -> dict[str, Rows]:
        tables = {name: rows for name, rows in super().tables().items() if name not in ("rounds", "holdings")}
        tables |= context.tables(self.result)
        return tables | {"changes": self.result.changes, "history": self.result.get("history_table", [])}
