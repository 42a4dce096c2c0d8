"""Test cases: the rows of a table, which a reward function gets one at a time."""

from collections.abc import Iterable, Mapping
from typing import Any

from brigand.common.errors import InputError
from brigand.common.spec.tables.sources import Source, is_frame, is_json, is_path, open_sheet, read_json, tell


def read_cases(source: Source) -> list[Any]:
    """A dict for each row of a table, each value of a JSON Lines file, or the items of any other collection."""
    if is_json(source):
        cases = [value for _, value in read_json(source)]
    elif is_path(source) or is_frame(source):
        sheet = open_sheet(source, lambda _: 0)
        columns = sheet.named_columns()
        cases = [{title: _plain(cells[at]) for title, at in columns.items()} for _, cells in sheet.rows]
        if sheet.header_place > 1:
            sheet.notes.append(f"took the header from row {sheet.header_place}")
        tell(sheet)
    elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
        cases = list(source)
    else:
        raise InputError(f"cases must be a path, a frame or a sequence, not {source!r:.80}")
    if not cases:
        raise InputError(f"{source if is_path(source) else 'cases'}: there are no cases; give at least one")
    return cases


def _plain(cell: Any) -> Any:
    """A workbook's numbers are text, as they are in the same sheet saved as CSV."""
    return str(cell) if isinstance(cell, str) else cell
