"""A sweep's words and tables. Its results, of several runs each, are told apart by the options in which they differ."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath
from typing import Any

from brigand.common.results import Result
from brigand.report.view import Row, Rows, Table, single_values
from brigand.report.wording import amount, counted, is_search

MOST_RUNS = 1_000
# Options in the order in which a label gives them, each with its words there. Any other reads "key value".
_PHRASES: dict[str, Callable[[Any], str]] = {
    "algorithm": str,
    "method": str,
    "family": lambda name: f"family {name}",
    "arms": str,
    "agents": lambda agents: counted(agents, "agent"),
    "horizon": "horizon {:,}".format,
    "budget": "budget {:,}".format,
    "max_rounds": lambda rounds: counted(rounds, "round"),
    "delay_ms": "{:g} ms delay".format,
}


def options_of(result: Result) -> Row:
    """What was played, in single values. A rule stands for its algorithm, since it is the rule that decides."""
    given = result.get("options", {})
    options = given | result.spec | {key: result[key] for key in ("delay_ms", "tasks", "runs") if key in result}
    options |= {"algorithm": result.spec.get("rule") or result.algorithm, "method": result.get("method")}
    # `rounds` is also a figure of the result.
    options["max_rounds"] = result.spec.get("rounds") if "rounds" in given else None
    if is_search(result) and "horizon" not in given:
        del options["horizon"]
    if isinstance(options.get("arms"), str):
        options["arms"] = PurePath(options["arms"]).name
    shown = (key for key in _PHRASES | options if key not in ("rule", "rounds") and options.get(key) is not None)
    return {key: str(options[key]) if isinstance(options[key], list | dict) else options[key] for key in shown}


class Sweep:
    def __init__(self, results: list[Result]) -> None:
        self.results = results
        self.options = [options_of(result) for result in results]
        keys = dict.fromkeys([*_PHRASES, *(key for options in self.options for key in options)])
        differing = [key for key in keys if len({options.get(key) for options in self.options}) > 1]
        # The seed and the number of runs say nothing of what was played, so they serve only if nothing else does.
        self.varied = [key for key in differing if key not in ("seed", "runs")]
        if len(set(self.labels(self.varied))) < len(results):
            self.varied = differing

    def labels(self, keys: Sequence[str]) -> list[str]:
        """For each result, these of its options in words."""
        return [_phrase(options, keys) or (f"no {keys[0]}" if keys else "") for options in self.options]

    def headline(self) -> str:
        labels = self.labels(self.varied)
        if any(result.regret is None for result in self.results):
            winners = Counter(run["best_arm"] for result in self.results for run in result.run_table)
            ((winner, times),) = winners.most_common(1)
            return f"{winner or 'No arm'} was named best in {times:,} of {winners.total():,} runs."
        searches = all(map(is_search, self.results))
        key, shown = ("best_found", "{:.0%}".format) if searches else ("regret", amount)
        ranked = sorted(zip((result[key] for result in self.results), labels, strict=True))
        if not self.varied:
            first = self.results[0]
            if searches:
                return f"The best arm was found in {shown(first[key])} of runs, for {amount(first.spent)} calls."
            return f"The mean regret is {shown(first[key])}, for {amount(first.messages)} messages."
        least, most = (f"{shown(value)} ({label})" for value, label in (ranked[0], ranked[-1]))
        subject = "share of runs that found the best arm" if searches else "mean regret"
        return f"The {subject} ranges from {least} to {most}."

    def note(self) -> str:
        """What all the results share."""
        first, shared = self.options[0], [key for key in _PHRASES if key not in self.varied]
        played = _phrase(first, [key for key in shared if key not in ("family", "arms") and first.get(key)])
        over = counted(first["runs"], "run") if len({each["runs"] for each in self.options}) == 1 else "runs"
        over += f" of {counted(first['tasks'], 'task')}" if "tasks" in first and "tasks" not in self.varied else ""
        over += f", from seed {first['seed']}" if len({each["seed"] for each in self.options}) == 1 else ""
        spread = "; ± gives the 95% confidence interval" if any(r.regret_interval for r in self.results) else ""
        family = any("family" in options for options in self.options)
        stored = " Each run's family started empty, and was not stored." if family else ""
        return f"{played and f'With {played}. '}Means over {over}{spread}.{stored}"

    def table(self) -> Table:
        """What was varied comes first. Columns that would be empty are left out."""
        leading = self.varied or ["algorithm"]
        rows = [
            {key.replace("_", " "): _cell(options.get(key)) for key in leading} | _figures(result)
            for options, result in zip(self.options, self.results, strict=True)
        ]
        header = [title for title in rows[0] if any(row[title] for row in rows)]
        return Table(header, [[row[title] for title in header] for row in rows], len(leading))

    def runs_table(self) -> Table:
        labelled = zip(self.labels(self.varied or ["algorithm"]), self.results, strict=True)
        runs = [(label, run) for label, result in labelled for run in result.run_table][:MOST_RUNS]
        timed = all("latency_ms" in run for _, run in runs)
        header = ["options", "best arm", "seed", "regret", "rounds", "messages", *["latency ms"] * timed]

        def cells(label: str, run: Row) -> list[str]:
            figures = [
                run.get("regret"),
                run["rounds"],
                run["messages"],
                *([run["latency_ms"]["p50"]] if timed else []),
            ]
            return [label, run["best_arm"] or "", str(run["seed"]), *map(amount, figures)]

        return Table(header, [cells(*run) for run in runs], 2)

    def tables(self) -> dict[str, Rows]:
        tables: dict[str, list[Row]] = {"summary": [], "runs": [], "curves": [], "arms": [], "tasks": []}
        for everything, result in zip(self.options, self.results, strict=True):
            options = {key: value for key, value in everything.items() if key in _PHRASES or key in self.varied}
            low, high = result.regret_interval or (None, None)
            figures = single_values(result) | {"regret_low": low, "regret_high": high}
            tables["summary"].append(options | figures | options)
            tables["runs"] += [options | single_values(run) for run in result.run_table]
            tables["curves"] += [options | point for point in result.get("curve", [])]
            tables["arms"] += [options | {"arm": arm, "pulls": pulls} for arm, pulls in result.pulls.items()]
            tables["tasks"] += [options | task for task in result.get("task_table", [])]
        optional: dict[str, Rows] = {"tasks": tables.pop("tasks"), "calls": self._calls()}
        return {**tables, **{name: rows for name, rows in optional.items() if rows}}

    def _calls(self) -> dict[str, Sequence[Any]]:
        """The real calls of all the results, by column."""
        columns: dict[str, list[Any]] = {}
        for label, result in zip(self.labels(self.varied or ["algorithm"]), self.results, strict=True):
            if calls := result.get("call_table"):
                for name, cells in (calls | {"options": [label] * len(calls["arm"])}).items():
                    columns.setdefault(name, []).extend(cells)
        return dict(columns)


def _phrase(options: Row, keys: Iterable[str]) -> str:
    def words(key: str) -> str:
        if key in options:
            return _PHRASES[key](options[key]) if key in _PHRASES else f"{key} {_cell(options[key])}"
        return "no family" if key == "family" else ""

    return ", ".join(filter(None, map(words, keys)))


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:,.12g}" if type(value) in (int, float) else str(value)


def _figures(result: Result) -> dict[str, str]:
    def share(key: str, decimals: int = 0) -> str:
        return f"{result[key]:.{decimals}%}" if key in result else ""

    interval, latency = result.regret_interval, result.get("latency_ms")
    return {
        "regret": amount(result.regret) + (f" ±{amount(interval[1] - result.regret)}" if interval else ""),
        "p95": "" if result.regret is None or result.runs == 1 else amount(result.regret_p95),
        "spent": amount(result.spent) if is_search(result) else "",
        "rounds": amount(result.rounds),
        "messages": amount(result.messages),
        "bytes": amount(result.bytes) if "bytes" in result else "",
        "found": share("best_found"),
        "top found": share("top_found"),
        "lost": share("best_lost", 1),
        "latency ms": f"{latency['p50']:.1f}" if latency else "",
    }
