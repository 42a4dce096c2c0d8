"""The checked contents of a table's columns, by role: names, counts and measures, each for all rows at once."""

import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from brigand.common import limits
from brigand.common.spec.tables.cells import NumberParser, NumericCellText
from brigand.common.spec.tables.roles import TRUTH, Roles, word_of
from brigand.common.spec.tables.sheet import Column, Sheet
from brigand.common.spec.tables.text import normalize_name

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
# What reports, and people, put before text that a spreadsheet would run as a formula.
_ESCAPE = re.compile(r"'(?=\s*[-=+@])")
_PLAIN_DECIMALS = re.compile(r"(?:(?:-?\d{1,15}+(?:\.\d++)?+(?:e-\d++)?+)?+,)*+", re.ASCII)


def _name(cell: str) -> str:
    cell = cell.strip()
    return normalize_name(cell[1:].strip() if _ESCAPE.match(cell) else cell)


def _task_name(cell: str) -> str:
    # Rows of one task are typed one by one, so a doubled or no-break space must not start another.
    return " ".join(_name(cell).split())


def _stripped(cell: str) -> str:
    return cell if isinstance(cell, NumericCellText) else cell.strip()


class ColumnParser:
    def __init__(self, sheet: Sheet, roles: Roles) -> None:
        self._sheet, self._roles = sheet, roles

    def refuse(self, role: str, faulty: NDArray[np.bool_], fault: str = "") -> None:
        """Raise for the first faulty row, if there is one."""
        if faulty.any():
            raise self._sheet.cell_error(int(faulty.argmax()), self._roles[role], fault)

    def refuse_cells(self, role: str, column: Column, is_faulty: Callable[[str], bool], fault: str = "") -> None:
        for code, value in enumerate(column.values):
            if is_faulty(value):
                self.refuse(role, column.codes == code, fault)

    def names(self, role: str) -> Column:
        """Some may be empty."""
        column = self._sheet.column(self._roles[role]).mapped(_task_name if role == "task" else _name)
        if "\N{NO-BREAK SPACE}" in "".join(column.values):
            # It looks like any other space, so the first spelling stands for both.
            spellings: dict[str, str] = {}
            column = column.mapped(lambda name: spellings.setdefault(name.replace("\N{NO-BREAK SPACE}", " "), name))
        limit = {"task": limits.MAX_NAME_CHARS, "arm": limits.MAX_ARM_NAME_CHARS}.get(role)
        if limit:
            fault = f"is longer than {limit:,} characters; use a short name, and put the text in another column"
            self.refuse_cells(role, column, lambda name: len(name) > limit, fault)
        return column

    def measures(self) -> dict[str, Floats]:
        measures = self._numbers("mean", "sd", counts=False)
        for role, values in measures.items():
            self.refuse(role, np.isnan(values))
        if "sd" in measures:
            self.refuse("sd", measures["sd"] < 0, "is negative; write a standard deviation of 0 or more")
        return measures

    def counts(self) -> dict[str, Floats]:
        counts = self._numbers("successes", "trials", counts=True)
        empty = np.isnan(counts["successes"])
        # Advertising platforms export a count of 0 as an empty cell.
        if empty.any() and word_of(self._sheet.titles[self._roles["trials"]]) in ("impressions", "impr"):
            self._sheet.notes.append(f"read empty cells of {self._sheet.titles[self._roles['successes']]!r} as 0")
            counts["successes"][empty] = 0
        for role, values in counts.items():
            self.refuse(role, np.isnan(values))
        self.refuse("trials", counts["trials"] < 0, "gives no rate; write a count above 0, or delete the row")
        self.refuse("successes", counts["successes"] < 0, "is not between 0 and the trials; correct the counts")
        return counts

    def rewards(self) -> Floats:
        """NaN for a call that failed."""
        rewards = self._sheet.decimals.get(self._roles["reward"])
        if rewards is None:
            rewards = self._numbers("reward", counts=False)["reward"]
            if "case" not in self._roles:
                self.refuse("reward", np.isnan(rewards))
            elif failed := np.isnan(rewards).sum():
                self._sheet.notes.append(
                    f"{failed:,} of {len(rewards):,} rows have no reward, and count as failed calls"
                )
        self.refuse("reward", abs(rewards) > limits.MAX_REWARD, f"is past the limit of ±{limits.MAX_REWARD:g}")
        return rewards

    def _numbers(self, *roles: str, counts: bool) -> dict[str, Floats]:
        """Those of the roles that have a column, read in one notation. An empty cell is NaN."""
        columns = {role: self._sheet.column(self._roles[role]) for role in roles if role in self._roles}
        joined = "".join(",".join(column.values) + "," for column in columns.values())
        # Where all are as a program writes them, nothing is in doubt.
        plain = _PLAIN_DECIMALS.fullmatch(joined) and joined.count(",") == sum(len(c.values) for c in columns.values())
        if plain and ("." not in joined or (self._sheet.delimiter == "," and not counts)):
            return {
                role: np.array([float(cell or "nan") for cell in column.values])[column.codes]
                for role, column in columns.items()
            }
        words = TRUTH if "reward" in columns else {}
        columns = {role: column.mapped(_stripped) for role, column in columns.items()}
        cells = (cell for column in columns.values() for cell in column.values)
        reader = NumberParser(cells, counts=counts, delimiter=self._sheet.delimiter)
        numbers = {}
        for role, column in columns.items():
            values = np.full(len(column.values), np.nan)
            for code, cell in enumerate(column.values):
                try:
                    values[code] = float(words.get(cell.lower()) or reader.read(cell)) if cell else np.nan
                except ValueError as fault:
                    self.refuse(role, column.codes == code, str(fault))
            numbers[role] = values[column.codes]
        return numbers
