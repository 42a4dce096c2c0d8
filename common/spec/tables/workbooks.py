"""Excel workbooks."""

import io
import os
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any
from zipfile import ZipFile

from openpyxl import load_workbook

from brigand.common.errors import InputError
from brigand.common.spec.tables.sheet import HEADER_SEARCH_ROWS, HeaderScore, Sheet, find_header, text_of, width_of
from brigand.common.spec.tables.text import check_size, read_bytes

_EMPTY = "is empty; start with a header such as arm and mean"


def read_workbook(path: str | os.PathLike[str], score: HeaderScore) -> Sheet:
    """The visible sheet with the likeliest header; of equals, the one that was showing when the book was saved."""
    if not (data := read_bytes(path)):
        raise InputError(f"{path}: {_EMPTY}")
    file = io.BytesIO(data)
    try:
        # ZipFile never unpacks more than an entry declares.
        check_size(sum(entry.file_size for entry in ZipFile(file).infolist()), f"{path}: unpacked, it is")
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which are not read.
            return _best_sheet(str(path), load_workbook(file, read_only=True, data_only=True, keep_links=False), score)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its ZIP and XML parsers raise.
        fix = "if it has a password, remove that; or save it again as .xlsx or 'CSV UTF-8'"
        raise InputError(f"{path}: is not a workbook that can be read; {fix}") from error


def _best_sheet(path: str, book: Any, score: HeaderScore) -> Sheet:
    readings = []
    for page in book.worksheets:
        rows = _rows(path, page)
        if page.sheet_state == "visible" and (top := list(islice(rows, HEADER_SEARCH_ROWS))):
            widest = max(len(cells) for _, cells in top)
            rank, at = find_header([_padded(cells, widest) for _, cells in top], score)
            readings.append(((rank[:2], page is book.active), page.title, top[at], chain(top[at + 1 :], rows)))
    if not readings:
        raise InputError(f"{path}: {_EMPTY}")
    _, title, (place, header), below = max(readings, key=lambda reading: reading[0])
    sheet = Sheet(path, (place, header), [(place, _padded(cells, len(header))) for place, cells in below])
    if len(readings) > 1:
        sheet.notes.append(f"read only the sheet {title!r}")
    return sheet


def _rows(path: str, page: Any) -> Iterator[tuple[int, list[str]]]:
    page.reset_dimensions()  # Other programs often write wrong ones.
    size = 0
    for place, values in enumerate(page.iter_rows(values_only=True), 1):
        cells = list(map(text_of, values))
        # Empty cells and repeated text take almost no room in the file, so they are counted as CSV would hold them.
        size += 1 + len(cells) + sum(map(len, cells))
        check_size(size, f"{path}: as text, it is")
        if width := width_of(cells):
            yield place, cells[:width]


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))
