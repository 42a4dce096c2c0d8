"""CSV and its kin, as people save them: any usual delimiter, a title above the header, empty rows, spare cells."""

import csv
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from brigand.common import limits
from brigand.common.errors import InputError
from brigand.common.spec.tables.sheet import (
    HEADER_SEARCH_ROWS,
    Column,
    HeaderScore,
    Row,
    Sheet,
    find_header,
    numbering,
    width_of,
)
from brigand.common.spec.tables.text import read_text

# The tab is first because a header of one column fits them all, and names are likelier to hold any of the others.
_DELIMITERS = "\t,;|"
# A row with nothing in it, the fence around a table that was pasted from Markdown, or the rule under its header.
_NO_ROW = re.compile(r"\s*(?:```\w*\s*)?")
_RULE = re.compile(r"\|[-:| ]+")
_LINE = re.compile(r".*\n|.+")
_NEVER_EMPTY = {"task", "arm", "mean", "sd", "successes", "trials"}


class DelimitedSheet(Sheet):
    def __init__(self, path: str | os.PathLike[str], score: HeaderScore) -> None:
        # The default would refuse a prompt of 128 KiB. The setting is the whole process's, so it is never lowered.
        csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_TABLE_BYTES))
        self.origin, self._text = str(path), read_text(path)
        top = [line[0] for line in islice(_LINE.finditer(self._text), HEADER_SEARCH_ROWS)]
        readings = [reading for delimiter in _DELIMITERS if (reading := _reading(top, delimiter, score))]
        if not readings:
            raise InputError(f"{path}, line 1: no header names the columns; start with one such as arm,mean")
        _, self._skipped, delimiter = max(readings, key=lambda reading: reading[0])
        self.delimiter, first = delimiter, top[self._skipped]
        self._padded = 0 < first.count(delimiter) == first.count(delimiter + " ") + first.endswith("|\n")
        self._start = sum(map(len, top[: self._skipped]))
        line, header = next(self._records())
        self._header_cells = len(header)
        super().__init__(str(path), (line, header[: width_of(header)]), self._rows(), unit="line")
        self.delimiter = delimiter

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each record that is not empty, from the header on, with the line that it starts on."""
        lines = (line[0] for line in _LINE.finditer(self._text, self._start))
        # Strict, or a quote left open would swallow the rows below it.
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self._padded, strict=True)
        line = self._skipped + 1
        try:
            for cells in reader:
                ruled = self.delimiter == "|" and _RULE.fullmatch("|".join(cells))
                if not ruled and not _NO_ROW.fullmatch("".join(cells)):
                    yield line, cells
                line = self._skipped + 1 + reader.line_num
        except csv.Error:
            fault = 'a quote is left open or has text after it; quote the whole cell, and write "" for " inside it'
            raise InputError(f"{self.origin}, line {line}: {fault}") from None

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        width = len(self.titles)
        # Spare empty cells are harmless, unless the last column may be empty: then they can hide a stray delimiter.
        most = math.inf if self.titles[-1].lower() in _NEVER_EMPTY else self._header_cells
        for line, cells in islice(self._records(), 1, None):
            if not width <= len(cells) <= most or "".join(cells[width:]).strip():
                raise InputError(
                    f"{self.origin}, line {line}: the row does not fit the header (cells: {len(cells)}, columns: "
                    f"{width}); give it one cell for each column, with double quotes around any that holds "
                    f"{self.delimiter!r}"
                )
            yield line, cells

    @cached_property
    def _first_rows(self) -> list[tuple[int, list[str]]]:
        return list(islice(self._rows(), HEADER_SEARCH_ROWS))

    def row(self, number: int) -> Row:
        return next(islice(self._rows(), number, None))

    def sample(self, at: int) -> list[str]:
        return [cells[at].strip() for _, cells in self._first_rows]

    def prefetch(self, text: Sequence[int], decimal: int | None = None) -> None:
        """NumPy's parser is several times as fast as `csv`, and is used where the two must agree.

        That is in a UTF-8 file whose rows have one cell for each title, and whose quotes stand only around whole cells.
        It reads the file again, which is quicker than being handed the lines.
        """
        text = [at for at in text if at not in self._columns]
        if not text or self._padded or self.delimiter == "|" or self._header_cells > len(self.titles):
            return
        quoted = rf'(?<![^{self.delimiter}\n])"(?:[^"]++|"")*+"(?![^{self.delimiter}\n])'
        sound = '"' not in self._text or re.compile(rf'(?:[^"]++|{quoted})*+').fullmatch(self._text, self._start)
        if (
            sound
            and self._first_rows
            and self.origin.lower().endswith((".csv", ".tsv"))
            and Path(self.origin).is_file()
        ):
            attempts = [(text, None)] if decimal is None else [(text, decimal), ([*text, decimal], None)]
            for attempt in attempts:
                with suppress(ValueError):
                    self._parse(*attempt)
                    break

    def _parse(self, text: Sequence[int], decimal: int | None) -> None:
        codes = {at: numbering() for at in text}
        kinds = [np.intp if at in codes else float if at == decimal else "U0" for at in range(len(self.titles))]
        table = np.loadtxt(
            Path(self.origin).absolute(),
            [(str(at), kind) for at, kind in enumerate(kinds)],
            comments=None,
            delimiter=self.delimiter,
            converters={at: code_of.__getitem__ for at, code_of in codes.items()},
            skiprows=self._first_rows[0][0] - 1,
            quotechar='"',
            encoding="utf-8-sig",
            ndmin=1,
        )
        if decimal is None and all(any(map(_NO_ROW.fullmatch, cells)) for cells in codes.values()):
            raise ValueError("some row may be empty")
        self._columns |= {at: Column(list(cells), table[str(at)].copy()) for at, cells in codes.items()}
        if decimal is not None and np.isfinite(decimals := table[str(decimal)].copy()).all():
            self.decimals[decimal] = decimals


def _reading(top: list[str], delimiter: str, score: HeaderScore) -> tuple[tuple[int, ...], int, str] | None:
    """The rank of this delimiter, the number of lines above the header that it gives, and the delimiter."""
    # Line by line for words, since a title may leave a quote open. Otherwise by record, since cells may span lines.
    lines = [(at, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))) for at, line in enumerate(top)]
    if not any(score(cells) for _, cells in lines):
        reader = csv.reader(top, delimiter=delimiter, skipinitialspace=True)
        ends = [(reader.line_num, cells) for cells in reader]
        lines = [(start, cells) for (start, _), (_, cells) in zip([(0, [""]), *ends], ends, strict=False)]
        # The last may have been cut short.
        lines = lines[:-1] if len(top) == HEADER_SEARCH_ROWS and len(lines) > 1 else lines
    lines = [(at, cells) for at, cells in lines if not _NO_ROW.fullmatch("".join(cells)) and top[at][:4] != "sep="]
    if not lines:
        return None
    rank, header = find_header([cells for _, cells in lines], score)
    return rank, lines[header][0], delimiter
