"""What is shown of an experiment played in rounds."""

from collections import Counter
from collections.abc import Callable, Iterator

from brigand.common.results import ELIMINATION_ROUNDS
from brigand.report.charts import Chart, chart, series
from brigand.report.view import Row, Rows, Section, View
from brigand.report.wording import counted


class RoundsView(View):
    def communication(self) -> Iterator[tuple[str, str]]:
        yield from (("rounds", f"{self.result.rounds:,}, with {text}") for _, text in super().communication())
        for label, timing in ("latency", self.result.latency_ms), ("waiting", self.result.wait_ms):
            if self.result.latency_ms["p50"] is not None:
                yield label, f"p50 {timing['p50']:,.1f} ms, p99 {timing['p99']:,.1f} ms"

    def sections(self) -> Iterator[Section]:
        yield Section("Learning", charts=[self.all_arms_chart(), *self._elimination_charts(), self._regret_chart()])
        charts = [
            self._by_round("Traffic in each round", "count", bytes="bytes", messages="messages"),
            self._by_round("Latency, without the waiting", "ms", latency_ms_p50="p50", latency_ms_p99="p99"),
            self._by_round("Waiting for slower agents", "ms", wait_ms_p50="p50", wait_ms_p99="p99"),
        ]
        yield Section("Communication", self._slowest(), charts)

    def arm_columns(self) -> dict[str, Callable[[str], str]]:
        failures = self.result.get("failures", {})

        def failed(arm: str) -> str:
            count = failures.get(arm, 0)
            return f"{count:,} ({count / (count + self.arm_pulls(arm)):.0%})" if count else ""

        return {"failed calls": failed} if failures else {}

    def arm_row(self, arm: str) -> Row:
        real = "failures" in self.result
        return super().arm_row(arm) | ({"failed_calls": self.result.failures.get(arm, 0)} if real else {})

    def tables(self) -> dict[str, Rows]:
        return super().tables() | ({"calls": self.result.call_table} if "call_table" in self.result else {})

    def _elimination_charts(self) -> Iterator[Chart | None]:
        rounds = [row for row in self.result.round_table if row["kind"] in ELIMINATION_ROUNDS]
        thetas = {row["phase"]: row["theta"] for row in rounds if row["theta"] is not None}
        left = ({0: len(self.result.means)} if rounds else {}) | {row["phase"] or 1: row["arms_left"] for row in rounds}
        extreme = "largest" if self.result.spec["goal"] == "maximize" else "smallest"
        yield chart(f"θ*, the fleet's {extreme} sample", "phase", "θ*", [series("", thetas.items())])
        yield chart("Arms left", "phase", "arms", [series("", left.items())], log="y")

    def _regret_chart(self) -> Chart | None:
        line = series("", ((row["pulls"], row["regret"]) for row in self.result.get("curve", ())))
        return chart("Regret over time", "pulls by the fleet", "regret", [line]) if self.result.round_table else None

    def _by_round(self, title: str, unit: str, **labels: str) -> Chart | None:
        rounds = self.result.round_table
        lines = (series(label, ((row["round"], row[key]) for row in rounds)) for key, label in labels.items())
        return chart(title, "round", unit, lines, log="y")

    def _slowest(self) -> str:
        rounds, agents = self.result.round_table, self.result.agent_table
        if self.result.agents < 2 or not rounds:
            return ""
        ((rank, times),) = Counter(row["slowest_agent"] for row in rounds).most_common(1)
        label = next((f" ({agent['label']})" for agent in agents if agent["agent"] == rank and agent["label"]), "")
        return (
            f"The slowest was agent {rank}{label}: the last to report in {times:,} of {counted(len(rounds), 'round')}."
        )
