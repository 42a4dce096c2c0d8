"""Arms tables, read as people save them. Whatever is wrong or in doubt is refused with its place and its fix."""

import csv
import io
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from charset_normalizer import from_bytes

from brigand.common.errors import InputError
from brigand.common.limits import MAX_ARM_NAME_CHARS, MAX_ARMS, MAX_NAME_CHARS, MAX_TABLE_BYTES
from brigand.common.spec.tables.cells import Numbers

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_KNOWN_COLUMNS = {"task", "arm", "mean", "sd", "successes", "trials"}
# The tab is first because a header of `arm` alone fits them all, and names are likelier to hold any of the others.
_DELIMITERS = "\t,;|"
_HEADER_SEARCH_LINES = 100
_TOTALS = {"total", "totals", "grand total"}


@dataclass(frozen=True)
class ArmsTable:
    """The arms of one experiment. Every list has one entry for each arm, in the file's order."""

    names: list[str]
    means: list[float] | None = None  # None where rewards are real
    sds: list[float] | None = None
    successes: list[float] | None = None
    trials: list[float] | None = None
    columns: dict[str, list[str]] = field(default_factory=dict)  # all but `arm` and `task`, for the reward function
    task: str | None = None


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows-1252, without its byte-order mark."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_TABLE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); check the path and its permissions") from error
    if len(data) > MAX_TABLE_BYTES:
        raise InputError(f"{path}: is larger than the limit of {MAX_TABLE_BYTES // 2**20} MiB; split or shorten it")
    # Names are not prose, and judged as prose they get the wrong encoding. A one-byte sample and no threshold leave
    # nothing to judge, so the first candidate that decodes the whole file wins.
    match = from_bytes(
        data, cp_isolation=_ENCODINGS, steps=1, chunk_size=1, threshold=math.inf, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{path}: is not a text file; save it as UTF-8 text (in a spreadsheet, as 'CSV UTF-8')")
    return str(match)


def read_arms(path: str | os.PathLike[str], *, needs_rates: bool = True) -> list[ArmsTable]:
    """One table for each task, in order of first appearance; a single one when there is no `task` column.

    Unless it `needs_rates`, an arm may have no trials, as one that a past experiment never showed.
    """
    sheet = _Sheet(path)
    tasks = _read_tasks(sheet)
    measures = sheet.numbers("mean", "sd", counts=False)
    counts = sheet.numbers("successes", "trials", counts=True) if "successes" in sheet.known else {}
    last = len(sheet.rows) - 1
    if last and (measures or counts) and sheet.cell(last, "arm").lower() in _TOTALS:
        raise sheet.cell_error(last, "arm", "looks like a row of totals; delete it, or move it up if it is an arm")
    for row, sd in enumerate(measures.get("sd", [])):
        if sd < 0:
            raise sheet.cell_error(row, "sd", "is negative; write a standard deviation of 0 or more")
    rates = _rates(sheet, counts["successes"], counts["trials"], needs_rates) if counts else None
    numbers = [measures.get("mean", rates), measures.get("sd"), counts.get("successes"), counts.get("trials")]
    passed_on = {title: at for at, title in enumerate(sheet.titles) if title.lower() not in ("", "arm", "task")}

    tables = []
    for task, arms in tasks.items():
        rows = arms.values()
        means, sds, successes, trials = [column and [column[row] for row in rows] for column in numbers]
        columns = {title: [sheet.rows[row][at] for row in rows] for title, at in passed_on.items()}
        tables.append(ArmsTable(list(arms), means, sds, successes, trials, columns, task))
    return tables


class _Sheet:
    """A file's header and rows, and the errors that point into them. Rows are numbered from 0, empty ones left out."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        self.rows: list[list[str]] = []
        self.lines: list[int] = []  # where each row starts in the file
        # The default would refuse a prompt of 128 KiB. The setting is the whole process's, so it is never lowered.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_TABLE_BYTES))
        text = io.StringIO(read_text(path), newline=None)
        top = list(islice(text, _HEADER_SEARCH_LINES))
        skipped, self.delimiter, padded = self._find_header(top)
        self._records = self._split(chain(top[skipped:], text), skipped + 1, padded)
        self.header_line, header = next(self._records)
        self._header_cells = len(header)
        self.titles = [cell.strip() for cell in header]
        while not self.titles[-1]:
            self.titles.pop()
        self.known = {title.lower(): at for at, title in enumerate(self.titles) if title.lower() in _KNOWN_COLUMNS}
        self._check_header()

    def load(self) -> Iterator[int]:
        """Reads the rows, yielding each one's number, so that the caller can stop at a limit."""
        width = len(self.titles)
        # Spare empty cells are harmless, unless the last column may be empty: then they can hide a stray delimiter.
        may_overhang = self.titles[-1].lower() in self.known
        for line, cells in self._records:
            overhangs = len(cells) > self._header_cells and not may_overhang
            if len(cells) < width or overhangs or "".join(cells[width:]).strip():
                raise self.error(
                    line,
                    f"the row does not fit the header (cells: {len(cells)}, columns: {width}); "
                    f"give it one cell for each column, with double quotes around any that holds {self.delimiter!r}",
                )
            self.rows.append(cells)
            self.lines.append(line)
            yield len(self.rows) - 1

    def cell(self, row: int, column: str) -> str:
        if cell := self.rows[row][self.known[column]].strip():
            return cell
        raise self.error(self.lines[row], "the cell is empty; fill it in or delete the row", column)

    def numbers(self, *columns: str, counts: bool) -> dict[str, list[float]]:
        """The values of those of the columns that exist, read in one notation."""
        rows = range(len(self.rows))
        cells = {column: [self.cell(row, column) for row in rows] for column in columns if column in self.known}
        reader = Numbers(chain.from_iterable(cells.values()), counts=counts, delimiter=self.delimiter)
        values: dict[str, list[float]] = {column: [] for column in cells}
        for column in cells:
            for row, cell in enumerate(cells[column]):
                try:
                    values[column].append(reader.read(cell))
                except ValueError as fault:
                    raise self.cell_error(row, column, str(fault)) from None
        return values

    def error(self, line: int, fault: str, column: str | None = None) -> InputError:
        place = f"line {line}, column {column!r}" if column else f"line {line}"
        return InputError(f"{self.path}, {place}: {fault}")

    def cell_error(self, row: int, column: str, fault: str) -> InputError:
        cell = self.cell(row, column)
        shown = cell if len(cell) <= 40 else cell[:40] + "..."
        return self.error(self.lines[row], f"{shown!r} {fault}", column)

    def _find_header(self, top: list[str]) -> tuple[int, str, bool]:
        """The number of lines above the header, its delimiter, and whether a space follows every delimiter.

        The header is the first line with `arm` and the most known columns. A title or a `sep=;` line is thus skipped.
        """
        found, most = None, 0
        for skipped, line in enumerate(top):
            if "arm" not in line.lower():
                continue
            for delimiter in _DELIMITERS:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                known = _KNOWN_COLUMNS.intersection(cell.strip().lower() for cell in cells)
                if "arm" in known and len(known) > most:
                    padded = 0 < line.count(delimiter) == line.count(delimiter + " ")
                    found, most = (skipped, delimiter, padded), len(known)
        if found is None:
            raise self.error(
                1, "no header names a column 'arm'; start with one such as arm,mean or arm,successes,trials"
            )
        return found

    def _split(self, lines: Iterator[str], first_line: int, padded: bool) -> Iterator[tuple[int, list[str]]]:
        """Each record that is not empty, with the line that it starts on."""
        # Strict, or a quote left open would swallow the rows below it.
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=padded, strict=True)
        line = first_line
        try:
            for cells in reader:
                # A table pasted from Markdown ends in a fence, which is no arm.
                if "".join(cells).strip() not in ("", "```"):
                    yield line, cells
                line = first_line + reader.line_num
        except csv.Error:
            fault = 'a quote is left open or has text after it; quote the whole cell, and write "" for " inside it'
            raise self.error(line, fault) from None

    def _check_header(self) -> None:
        seen = set()
        for title in filter(None, self.titles):
            column = title.lower() if title.lower() in self.known else title
            if column in seen:
                raise self.error(self.header_line, "the header names it twice; rename or delete one", title)
            seen.add(column)
        needs = {"successes": "trials"}
        if "mean" not in self.known:
            # Read as real rewards, such a table would silently lose its numbers.
            needs |= {"trials": "successes", "sd": "mean"}
        for column, partner in needs.items():
            if column in self.known and partner not in self.known:
                raise self.error(self.header_line, f"it needs a column {partner!r}; add one, or rename this", column)


def _read_tasks(sheet: _Sheet) -> dict[str | None, dict[str, int]]:
    """Loads the sheet. For each task, the row of each of its arms."""
    tasks: dict[str | None, dict[str, int]] = defaultdict(dict)
    for row in sheet.load():
        # Rows of one task are typed one by one, so a doubled or no-break space must not start another.
        arms = tasks[" ".join(_name(sheet, row, "task", MAX_NAME_CHARS).split()) if "task" in sheet.known else None]
        arm = _name(sheet, row, "arm", MAX_ARM_NAME_CHARS)
        if arm in arms:
            raise sheet.cell_error(row, "arm", f"is already on line {sheet.lines[arms[arm]]}; rename or delete one")
        if len(arms) == MAX_ARMS:
            raise sheet.cell_error(row, "arm", f"is past the limit of {MAX_ARMS:,} arms an experiment; use fewer")
        arms[arm] = row
    if not tasks:
        raise sheet.error(sheet.header_line, "there are no rows below the header; add one for each arm")
    return tasks


def _name(sheet: _Sheet, row: int, column: str, limit: int) -> str:
    name = sheet.cell(row, column)
    if len(name) > limit:
        fault = f"is longer than {limit:,} characters; use a short name, and put the text in another column"
        raise sheet.cell_error(row, column, fault)
    return name


def _rates(sheet: _Sheet, successes: list[float], trials: list[float], needed: bool) -> list[float]:
    rates = []
    for row, (won, tried) in enumerate(zip(successes, trials, strict=True)):
        if tried < 0 or (needed and not tried):
            raise sheet.cell_error(row, "trials", "gives no rate; write a count above 0, or delete the row")
        if not 0 <= won <= tried:
            raise sheet.cell_error(
                row, "successes", f"is not between 0 and the {tried:.15g} trials; correct the counts"
            )
        rates.append(won / tried if tried else 0)
    return rates
