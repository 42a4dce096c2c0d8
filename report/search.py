"""What is shown of a search."""

import heapq
import math
from collections.abc import Callable, Iterator

from brigand.report.rounds import RoundsView
from brigand.report.view import Row, Rows, Section, Table
from brigand.report.wording import clipped, counted, estimate

CASES_SHOWN = 20


class SearchView(RoundsView):
    def figures(self) -> Iterator[tuple[str, str]]:
        result = self.result
        if len(top := result.get("top", ())) > 1:
            yield f"top {len(top)}", ", ".join(map(clipped, top))
        for label, text in super().figures():
            if label == "state" and result.ending == "cases":
                yield label, "finished: the contenders have met every case"
            else:
                yield label, text
        if "cases" in result and result.best_arm is not None:
            met, every = self.arm_pulls(result.best_arm), result.cases * len(result.means)
            yield (
                "cases",
                f"the best arm has met {met:,} of {result.cases:,}; every arm on each would be {every:,} calls",
            )

    def communication(self) -> Iterator[tuple[str, str]]:
        if self.result.rounds:
            yield from super().communication()
        else:
            yield "traffic", f"{counted(self.result.messages, 'message')} and {self.result.bytes:,} bytes"

    def leading_arms(self, most: int) -> list[str]:
        """The top, and then the rest by their means."""
        means, top = self.result.means, self.result.get("top", [])[:most]
        sign = -1 if self.result.spec["goal"] == "minimize" else 1
        rest = [arm for arm in means if arm not in top]
        return [
            *top,
            *heapq.nlargest(most - len(top), rest, lambda arm: -math.inf if means[arm] is None else sign * means[arm]),
        ]

    def arm_columns(self) -> dict[str, Callable[[str], str]]:
        differences = self.result.get("differences")
        if not differences:
            return super().arm_columns()

        def difference(arm: str) -> str:
            if arm not in differences:
                return ""
            return "{} ({})".format(*estimate(differences[arm]["estimate"], differences[arm]["interval"]))

        return {"less the best, on shared cases": difference} | super().arm_columns()

    def arm_row(self, arm: str) -> Row:
        if "differences" not in self.result:
            return super().arm_row(arm)
        found = self.result.differences.get(arm, {})
        low, high = found.get("interval", (None, None))
        paired = {"difference": found.get("estimate"), "difference_low": low, "difference_high": high}
        return super().arm_row(arm) | paired | {"shared_cases": found.get("cases")}

    def sections(self) -> Iterator[Section]:
        if cases := self.result.get("case_table"):
            rows = [
                [each["case"], *("" if reward is None else f"{reward:.4g}" for reward in each["rewards"].values())]
                for each in cases[:CASES_SHOWN]
            ]
            note = "Those with the widest spread come first. differing_cases.csv has more."
            yield Section("Cases on which the top arms differ", note, table=Table(["case", *cases[0]["rewards"]], rows))
        yield from super().sections()

    def tables(self) -> dict[str, Rows]:
        cases = [
            {"case": each["case"], "arm": arm, "reward": reward}
            for each in self.result.get("case_table", ())
            for arm, reward in each["rewards"].items()
        ]
        return super().tables() | ({"differing_cases": cases} if "case_table" in self.result else {})
