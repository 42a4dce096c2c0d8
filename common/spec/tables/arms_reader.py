"""From a table's rows to its arms. Whatever is wrong or in doubt is refused with its place and its fix."""

import re
from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from brigand.common import limits
from brigand.common.errors import InputError
from brigand.common.spec.tables.arms import ArmsTable, Recorded
from brigand.common.spec.tables.groups import Groups
from brigand.common.spec.tables.roles import Roles, header_score
from brigand.common.spec.tables.sheet import Column
from brigand.common.spec.tables.sources import Source, open_sheet, tell
from brigand.common.spec.tables.values import ColumnParser, Floats, Indices

_NUMBERS = ("mean", "sd", "successes", "trials")
_TOTALS = re.compile(r"(?:grand )?totals?(?::.*)?|--", re.IGNORECASE)
_MAY_BE_TOTALS = re.compile(rf"{_TOTALS.pattern}|all|overall|sum|", re.IGNORECASE)


class ArmsReader:
    """Groups the rows by task and arm. Each number is then one for each group: its only row's, or a sum of its rows."""

    def __init__(self, source: Source, given: Mapping[str, str], *, needs_rates: bool, real: bool) -> None:
        self._sheet = sheet = open_sheet(source, header_score(given))
        self._roles = roles = Roles(sheet, given, numbers=not real)
        self._values, self._needs_rates = ColumnParser(sheet, roles), needs_rates
        self._prefetch()
        if "task" not in roles and len((cells := sheet.column(roles["arm"])).values) > limits.MAX_ARMS:
            raise self._too_many_arms(int(np.argmax(cells.codes == limits.MAX_ARMS)))
        self._arms = self._values.names("arm")
        rows = len(self._arms.codes)
        self._tasks = self._values.names("task") if "task" in roles else None
        if self._tasks and roles.is_inferred("task") and len(self._tasks.values) == rows > 1:
            # One arm is no experiment, so this column is something else.
            self._tasks = None
            roles.drop("task")
        self._task_codes = self._tasks.codes if self._tasks else np.zeros(rows, np.intp)
        self._groups = Groups(self._task_codes, self._arms.codes) if self._tasks else Groups(self._arms.codes)
        self._summed = self._groups.count < rows
        if self._summed:
            roles.find_outcomes()
            self._check_repeats()
        else:
            roles.drop("per")
        if roles.doubts:
            raise roles.doubt()
        self._kept = np.ones(self._groups.count, bool)
        self._pairs: tuple[list[str], Indices, Indices, Floats] | None = None

    def _prefetch(self) -> None:
        text = [at for role, at in self._roles.items() if role not in ("reward", "per")]
        reward = self._roles.get("reward", self._roles.usual("reward"))
        if reward is not None and self._sheet.delimiter != ",":
            # Only beside commas is 1.234 surely a decimal.
            text, reward = [*text, reward], None
        self._sheet.prefetch(text, reward)

    def _check_repeats(self) -> None:
        """Rows of one arm are summed only where something shows that they are not a mistake."""
        sheet, roles, repeat = self._sheet, self._roles, None
        more: dict[str, int | None] = {}
        if "successes" in roles and "mean" not in roles:
            if roles.given.get("per"):
                return
            sheet.prefetch(roles.unread())
            keys = [self._groups.of_row]
            if "per" in roles and len(sheet.column(roles["per"]).values) > 1:
                keys += [sheet.column(at).codes for at in (roles["per"], *roles.unread())]
                if not (repeat := Groups(*keys).first_repeat()):
                    return
            splits = {at: Groups(keys[0], sheet.column(at).codes).count for at in roles.unread()}
            if max(splits.values(), default=0) > self._groups.count or repeat:
                more = {"per": roles["per"] if repeat else max(splits, key=splits.__getitem__)}
        elif "reward" in roles and "mean" not in roles:
            most_repeat = len(self._arms.codes) >= 2 * self._groups.count
            if most_repeat or roles.keys() & {"case", "per"} or "reward" in roles.given:
                return
            more = {"reward": roles["reward"]}
        elif (reward := roles.likeliest_reward()) is not None and "trials" not in roles:
            more = {"reward": reward}
        if roles.doubts:
            raise roles.doubt(**more)
        row, earlier = repeat or self._groups.first_repeat() or (0, 0)
        fix = f", or sum an arm's rows with {roles.option(**more)}" if more else ""
        raise sheet.cell_error(row, roles["arm"], f"is already on {sheet.place(earlier)}; rename or delete one{fix}")

    def tables(self) -> list[ArmsTable]:
        roles, groups = self._roles, self._groups
        has_rewards = "reward" in roles and (self._summed or "case" in roles or "reward" in roles.given)
        if has_rewards and not roles.keys() & {"mean", "successes"}:
            numbers = self._from_rewards()
        else:
            roles.drop("reward", "case")
            numbers = self._from_summaries()
        self._check_names()
        # By task, and within one as the file has them.
        order = np.lexsort((groups.first_rows, self._task_codes[groups.first_rows]))
        order = order[self._kept[order]]
        rows = groups.first_rows[order]
        tasks = self._task_codes[rows]
        edges = [0, *(np.flatnonzero(np.diff(tasks)) + 1).tolist(), len(rows)]
        for start, end in pairwise(edges):
            if end - start > limits.MAX_ARMS:
                raise self._too_many_arms(rows[start + limits.MAX_ARMS])

        names = self._arms.cells(rows)
        lists = [numbers[role][order].tolist() if role in numbers else None for role in _NUMBERS]
        passed_on = {} if self._summed or self._pairs else self._passed_on(rows)
        task_names = self._tasks.cells(rows[edges[:-1]]) if self._tasks else [None]
        if self._summed and not self._pairs:
            self._sheet.notes.append(f"summed {len(self._arms.codes):,} rows into {len(rows):,}")
        self._sheet.notes[:0] = roles.reading()
        reading, tables = tell(self._sheet), []
        for task, (start, end) in zip(task_names, pairwise(edges), strict=True):
            means, sds, successes, trials = [column and column[start:end] for column in lists]
            columns = {title: cells[start:end] for title, cells in passed_on.items()}
            recorded = self._recorded(order[start:end])
            tables.append(ArmsTable(names[start:end], means, sds, successes, trials, columns, task, recorded, reading))
        return tables

    def _from_summaries(self) -> dict[str, Floats]:
        groups = self._groups
        numbers = self._values.measures() | (self._values.counts() if "successes" in self._roles else {})
        numbers = {role: groups.sums(values) for role, values in numbers.items()}
        if numbers:
            self._leave_out_totals(numbers.get("trials"))
        if "successes" in numbers:
            won, tried = numbers["successes"], numbers["trials"]
            if self._needs_rates and self._roles.is_inferred("trials") and tried[self._kept].any():
                # An export lists what was never shown, too.
                self._leave_out(tried == 0, "with no trials")
            elif self._needs_rates:
                self._refuse("trials", tried == 0, "gives no rate; write a count above 0, or delete the row")
            if (over := (won > tried) & self._kept).any():
                total = " with the arm's other rows" if self._summed else ""
                fault = f"is not between 0 and the {tried[over.argmax()]:.15g} trials{total}; correct the counts"
                self._refuse("successes", np.arange(len(over)) == over.argmax(), fault)
            numbers.setdefault("mean", won / np.where(tried, tried, 1))
        return numbers

    def _leave_out_totals(self, trials: Floats | None) -> None:
        """Rows that are named as totals are, and whose trials are the sum of two or more others in their task."""
        rows, last = self._groups.first_rows, len(self._arms.codes) - 1
        named = np.array([bool(_MAY_BE_TOTALS.fullmatch(name)) for name in self._arms.values])[self._arms.codes[rows]]
        if trials is not None and named.any():
            tasks = self._task_codes[rows]
            others, their_trials = np.bincount(tasks, ~named)[tasks], np.bincount(tasks, trials * ~named)[tasks]
            self._leave_out(named & (others > 1) & (trials == their_trials), "as totals")
        in_doubt = self._groups.count > 1 and self._kept[self._groups.of_row[last]]
        if in_doubt and _TOTALS.fullmatch(self._arms.values[self._arms.codes[last]]):
            fault = "looks like a row of totals; delete it, or move it up if it is an arm"
            raise self._sheet.cell_error(last, self._roles["arm"], fault)

    def _from_rewards(self) -> dict[str, Floats]:
        groups, rewards = self._groups, self._values.rewards()
        cases = self._values.names("case") if "case" in self._roles else None
        if np.isnan(rewards).all():
            self._values.refuse("reward", np.isnan(rewards))
        # The calls of a run without cases have none.
        if cases and cases.values != [""]:
            self._values.refuse_cells("case", cases, lambda name: not name)
            pairs = Groups(groups.of_row, cases.codes)
            rewards, group_of_pair = pairs.means(rewards)[0], groups.of_row[pairs.first_rows]
            self._pairs = cases.values, group_of_pair, cases.codes[pairs.first_rows], rewards
            groups = Groups(group_of_pair)
        means, sizes = groups.means(rewards)
        self._leave_out(sizes == 0, "with no reward")
        if self._pairs:
            return {"mean": means}
        if np.nanmin(rewards) >= 0 and np.nanmax(rewards) <= 1:
            return {"mean": means, "successes": groups.sums(np.fmax(rewards, 0)), "trials": sizes}
        variances = groups.means((rewards - means[groups.of_row]) ** 2)[0] * sizes / np.maximum(sizes - 1, 1)
        return {"mean": means, "sd": np.sqrt(variances)}

    def _recorded(self, groups: Indices) -> Recorded | None:
        """Of one task, whose arms are these groups."""
        if not self._pairs:
            return None
        cases, group, case, reward = self._pairs
        if not np.array_equal(groups, np.arange(self._groups.count)):
            starts, ends = np.searchsorted(group, [groups, groups + 1])
            taken = np.concatenate([np.arange(start, end) for start, end in zip(starts, ends, strict=True)])
            used, case = np.unique(case[taken], return_inverse=True)
            cases, reward = [cases[at] for at in used], reward[taken]
            group = np.arange(len(groups)).repeat(ends - starts)
        return Recorded(cases, group, case, reward)

    def _too_many_arms(self, row: int) -> InputError:
        fault = f"is past the limit of {limits.MAX_ARMS:,} arms an experiment; use fewer"
        return self._sheet.cell_error(row, self._roles["arm"], fault)

    def _check_names(self) -> None:
        named: dict[str, Column | None] = {"arm": self._arms, "task": self._tasks}
        for role, column in named.items():
            if column and "" in column.values:
                self._refuse(role, column.codes[self._groups.first_rows] == column.values.index(""))

    def _passed_on(self, rows: Indices) -> dict[str, list[str]]:
        named = self._sheet.named_columns()
        wanted = {title: at for title, at in named.items() if at != self._roles["arm"] and title.lower() != "task"}
        self._sheet.prefetch(list(wanted.values()))
        return {title: self._sheet.column(at).mapped(str).cells(rows) for title, at in wanted.items()}

    def _refuse(self, role: str, faulty: NDArray[np.bool_], fault: str = "") -> None:
        """`faulty` is by group."""
        self._values.refuse(role, (faulty & self._kept)[self._groups.of_row], fault)

    def _leave_out(self, unwanted: NDArray[np.bool_], why: str) -> None:
        if (unwanted := unwanted & self._kept).any():
            self._kept &= ~unwanted
            names = self._arms.cells(self._groups.first_rows[unwanted])
            more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
            self._sheet.notes.append(f"left out {names[0]!r:.40}{more}, {why}")
