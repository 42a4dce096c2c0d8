"""Opens a table of any kind: a file by its extension, a pandas or Polars frame, or a list of dicts."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from brigand.common.errors import InputError
from brigand.common.spec.tables.text import read_text

if TYPE_CHECKING:
    from brigand.common.spec.tables.sheet import HeaderScore, Sheet

# A path, a frame or a list of dicts. The frames' libraries are the caller's, and are never imported here.
Source = Any

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES, *WORKBOOK_SUFFIXES)
MAX_CELLS = 2**25
_NEXT_VALUE = re.compile(r"\S")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def is_path(source: Source) -> bool:
    return isinstance(source, str | os.PathLike)


def is_json(source: Source) -> bool:
    return is_path(source) and Path(source).suffix.lower() in JSON_SUFFIXES


def is_frame(source: Source) -> bool:
    return _is_a(source, "pandas", "DataFrame") or _is_a(source, "polars", "DataFrame")


def is_table(source: Source) -> bool:
    """Whether it is a table in memory."""
    return is_frame(source) or (
        isinstance(source, list | tuple) and any(isinstance(row, Mapping) for row in source[:1])
    )


def _is_a(source: Source, library: str, kind: str) -> bool:
    return isinstance(source, getattr(sys.modules.get(library), kind, ()))


def open_sheet(source: Source, score: "HeaderScore") -> "Sheet":
    from brigand.common.spec.tables.delimited import DelimitedSheet

    if is_json(source):
        return _from_records(str(source), list(read_json(source)), "line")
    if is_path(source) and Path(source).suffix.lower() in WORKBOOK_SUFFIXES:
        from brigand.common.spec.tables.workbooks import read_workbook

        return read_workbook(source, score)
    if is_path(source):
        return DelimitedSheet(source, score)
    if is_frame(source):
        return _from_frame(source)
    if is_table(source):
        return _from_records("the list", list(enumerate(source, 1)), "row")
    raise InputError(f"a table must be a path, a pandas or Polars frame, or a list of dicts, not {source!r:.80}")


def read_json(path: str | os.PathLike[str]) -> Iterator[tuple[int, Any]]:
    """Each value of a JSON Lines file with its line, or each item of a .json file that is one array with its own."""
    text, decoder = read_text(path), json.JSONDecoder(object_pairs_hook=_object)
    values, end, line, counted = [], 0, 1, 0
    while found := _NEXT_VALUE.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
            if _SURROGATE_ESCAPE.search(text, found.start(), end):
                json.dumps(value, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            why = "it has half of a Unicode character" if isinstance(error, UnicodeError) else error
            # Quoted, since the parser's words do not show a fence, a comment or an unseen character.
            rest = text[error.pos : error.pos + 20].split("\n")[0] if isinstance(error, json.JSONDecodeError) else ""
            fault = f"not valid JSON at {rest!r}" if rest else "not valid JSON"
            raise InputError(f"{path}, line {line}: {fault} ({why}); write one object on each line") from None
        values.append((line, value))
    if len(values) == 1 and isinstance(values[0][1], list):
        return enumerate(values[0][1], 1)
    return iter(values)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


def _from_records(origin: str, records: list[tuple[int, Any]], unit: str) -> "Sheet":
    from brigand.common.spec.tables.sheet import Sheet

    for place, record in records:
        if not isinstance(record, Mapping):
            raise InputError(f'{origin}, {unit} {place}: {record!r:.40} is not an object such as {{"arm": "a"}}')
    if not records:
        raise InputError(f'{origin}: is empty; write one object such as {{"arm": "a"}} on each line')
    titles = list(dict.fromkeys(title for _, record in records for title in record))
    if len(titles) * len(records) > MAX_CELLS:
        raise InputError(f"{origin}: has more than the limit of {MAX_CELLS:,} cells; use the same keys in every row")
    rows: Iterable[tuple[int, list[Any]]] = ((place, list(map(record.get, titles))) for place, record in records)
    return Sheet(origin, (0, titles), rows, unit=unit)


def _from_frame(frame: Any) -> "Sheet":
    from brigand.common.spec.tables.sheet import Sheet

    if _is_a(frame, "polars", "DataFrame"):
        return Sheet("the frame", (0, frame.columns), enumerate(frame.iter_rows(), 1))
    # After groupby or set_index the arms are in the index.
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    return Sheet("the frame", (0, list(frame.columns)), enumerate(rows, 1))


def tell(sheet: "Sheet") -> str:
    """Log how the table was read, unless there is nothing to say, and return the same words."""
    if not sheet.notes:
        return ""
    reading = f"{sheet.origin}: {'; '.join(sheet.notes)}"
    logging.getLogger("brigand.tables").warning("%s", reading)
    return reading
