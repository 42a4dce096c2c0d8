"""A table of any format, as titles and rows, with the errors that point into it. It knows nothing of arms."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from brigand.common.errors import InputError
from brigand.common.spec.tables.cells import NumericCellText

# A row's place in its source, counted from 1, and its cells.
Row = tuple[int, Sequence[Any]]
# How surely these cells are a header, from 0 for not at all.
HeaderScore = Callable[[list[str]], int]
HEADER_SEARCH_ROWS = 100


class Column(NamedTuple):
    """Each distinct cell once, in order of first appearance, so that each is checked once however long the column."""

    values: list[str]
    codes: NDArray[np.intp]  # For each row, its cell's position in `values`.

    @classmethod
    def of(cls, cells: Iterable[str]) -> "Column":
        code_of = numbering()
        codes = np.fromiter(map(code_of.__getitem__, cells), np.intp)
        return cls(list(code_of), codes)

    def mapped(self, change: Callable[[str], str]) -> "Column":
        changed = Column.of(map(change, self.values))
        return Column(
            changed.values, self.codes if len(changed.values) == len(self.values) else changed.codes[self.codes]
        )

    def cells(self, rows: NDArray[np.intp]) -> list[str]:
        cells: list[str] = np.array(self.values, object)[self.codes[rows]].tolist()
        return cells


def numbering() -> defaultdict[str, int]:
    """Gives each new key the next number."""
    return defaultdict(count().__next__)


def text_of(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, int | float | np.number):
        return NumericCellText(value) if value == value else ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


class Sheet:
    """Rows are numbered from 0, with empty ones left out. Each has a cell for every title."""

    def __init__(self, origin: str, header: Row, rows: Iterable[Row], *, unit: str = "row") -> None:
        self.origin, self.header_place, self._unread, self._unit = origin, header[0], rows, unit
        self.titles = [text_of(cell).strip() for cell in header[1]]
        # The delimiter hints at the decimal mark. Formats that have none come from programs, which write a point.
        self.delimiter = ","
        # What the user should know of how the table was read.
        self.notes: list[str] = []
        # Columns that `prefetch` found to hold nothing but plain decimals.
        self.decimals: dict[int, NDArray[np.float64]] = {}
        self._columns: dict[int, Column] = {}

    @cached_property
    def rows(self) -> list[Row]:
        rows = list(self._unread)
        if not rows:
            raise self.header_error("there are no rows below the header; add some")
        return rows

    def prefetch(self, text: Sequence[int], decimal: int | None = None) -> None:
        """Say which columns will be asked for, and which one probably holds decimals, so that one pass reads them."""

    def column(self, at: int) -> Column:
        if at not in self._columns:
            self._columns[at] = Column.of(text_of(cells[at]) for _, cells in self.rows)
        return self._columns[at]

    def sample(self, at: int) -> list[str]:
        """A column's first cells."""
        return [text_of(cells[at]).strip() for _, cells in self.rows[:HEADER_SEARCH_ROWS]]

    def named_columns(self) -> dict[str, int]:
        """By title. One that is used twice is left out, since nothing says which is meant."""
        uses = Counter(filter(None, self.titles))
        self.notes += [f"left out the columns named {title!r}" for title, times in uses.items() if times > 1]
        return {title: at for at, title in enumerate(self.titles) if uses[title] == 1}

    def row(self, number: int) -> Row:
        return self.rows[number]

    def place(self, row: int) -> str:
        return f"{self._unit} {self.row(row)[0]}"

    def header_error(self, fault: str, at: int | None = None) -> InputError:
        place = f", {self._unit} {self.header_place}" if self.header_place else ""
        column = "" if at is None else f", column {self.titles[at]!r}"
        return InputError(f"{self.origin}{place}{column}: {fault}")

    def cell_error(self, row: int, at: int, fault: str) -> InputError:
        """`fault` follows the cell's text. An empty cell has a fault of its own."""
        value = self.row(row)[1][at]
        cell = text_of(value).strip()
        shown = cell if len(cell) <= 40 else cell[:40] + "..."
        nothing = "NaN" if isinstance(value, float) else "empty"
        said = f"{shown!r} {fault}" if cell else f"the cell is {nothing}; fill it in or delete the row"
        return InputError(f"{self.origin}, {self.place(row)}, column {self.titles[at]!r}: {said}")


def width_of(cells: Sequence[str]) -> int:
    """Without the empty cells at the end."""
    return next((at for at in range(len(cells), 0, -1) if cells[at - 1].strip()), 0)


def find_header(top: list[list[str]], score: HeaderScore) -> tuple[tuple[int, ...], int]:
    """Which of a table's first rows, none of them empty, is its header; before that, a rank to compare readings by.

    It is the first row with the best score. Where none scores, it is the first that is wider than a title is, if the
    rows below are as wide; otherwise the very first.
    """
    scores = [score(cells) for cells in top]
    if best := max(scores):
        return (2, best, -scores.index(best)), scores.index(best)
    at = next((at for at, cells in enumerate(top) if width_of(cells) > 1), 0)
    width, below = width_of(top[at]), top[at + 1 :]
    fits = bool(below) and all(width_of(cells) <= width <= len(cells) for cells in below)
    if width > 1 and fits:
        return (1, -at, width), at
    return (0, len(top[0])), 0
