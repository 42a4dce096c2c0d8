"""Numbers as people and spreadsheets write them: 0.045, 0,045, 4.5%, 1 234,5.

Most cells can be read in one way only. One like 1,234 cannot, and takes its meaning from the cells around it.
"""

import math
import re
from collections.abc import Iterable

_SPACERS = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}'\N{RIGHT SINGLE QUOTATION MARK}"


def _notation(mark: str, separators: str) -> re.Pattern[str]:
    """The pattern of numbers with this decimal mark."""
    # Groups of two are the Indian way: 1,23,456. A percentage is never grouped, so 4.125% is not in doubt.
    grouped = rf"[1-9]\d{{0,2}}(?P<gap>[{separators}])(?:\d{{2,3}}(?P=gap))*\d{{3}}(?:[{mark}]\d*)?"
    ungrouped = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+|[{_SPACERS}]?%)?"
    return re.compile(rf"[-+−]?(?:{ungrouped}|{grouped})")


_NOTATIONS = {".": _notation(".", "," + _SPACERS), ",": _notation(",", "." + _SPACERS)}
# Moving the exponent, unlike dividing by 100, makes 0.7% the very same float as 0.007.
_TO_PYTHON = {
    mark: str.maketrans({**dict.fromkeys(".," + _SPACERS), mark: ".", "−": "-", "%": "e-2"}) for mark in _NOTATIONS
}


class NumericCellText(str):
    """The text of a value that was stored as a number, and so has one reading."""


class NumberParser:
    """The reader of cells that share a notation: a table's counts, or its means and sds."""

    def __init__(self, cells: Iterable[str], *, counts: bool, delimiter: str) -> None:
        self._counts = counts
        self._readings = {cell: _readings(cell) for cell in set(cells)}
        shown = {mark for readings in self._readings.values() if len(readings) == 1 for mark in readings}
        # The decimal mark to assume in a cell that could be read both ways, by the mark that it holds.
        self._assumed: dict[str, str] = {}
        if len(shown) == 1:
            self._assumed = dict.fromkeys(".,", shown.pop())
        elif delimiter == "," and not shown:
            self._assumed = {",": "."} if counts else {".": "."}
        elif counts and not shown:
            # Small counts written bare, as in 93 of 6.642, show that the mark is there for the thousands.
            digits = [len(cell) for cell in self._readings if cell.isdecimal()]
            if digits and max(digits) <= 3:
                self._assumed = {".": ",", ",": "."}

    def read(self, cell: str) -> float:
        """The cell's value. Raises ValueError, with the fault and its fix, unless there is exactly one."""
        if self._counts and cell.endswith("%"):
            raise ValueError("is a percentage; write a count, or put rates in a column 'mean'")
        values = set(self._readings[cell].values())
        if not values:
            raise ValueError("is not a finite number; write one such as 12 or 0.25")
        if len(values) == 1:
            return values.pop()
        held = "." if "." in cell else ","
        if held not in self._assumed:
            raise ValueError(f"is ambiguous; write {cell.replace(held, '')} for thousands or {cell}0 for a decimal")
        return self._readings[cell][self._assumed[held]]


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that makes it a finite number."""
    if cell.isdecimal() and len(cell) < 20:  # the commonest cell, and much quicker without a pattern
        return dict.fromkeys(_NOTATIONS, float(cell))
    if isinstance(cell, NumericCellText):
        return dict.fromkeys(_NOTATIONS, float(cell)) if math.isfinite(float(cell)) else {}
    readings = {}
    for mark, pattern in _NOTATIONS.items():
        if pattern.fullmatch(cell) and math.isfinite(value := float(cell.translate(_TO_PYTHON[mark]))):
            readings[mark] = value
    return readings
