"""From a file to text, and from text to names that can be compared."""

import math
import os
import re
import unicodedata
from pathlib import Path

from charset_normalizer import from_bytes

from brigand.common import limits
from brigand.common.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Nearly any bytes are valid Windows-1252, and names are too short to tell code pages apart. These are the marks of
# another one: characters that Western text hardly uses, or accented letters with no plain one beside them.
_NOT_WESTERN = re.compile(
    r"[ƒ†‡ˆ‰Š‹Ž˜š›žŸ¤¦¨¬¯¸¹³¼¾ÐðÞþÝý]|Ã[¡-¿]|(?<![A-Za-z])[À-ÿ]{2}(?![A-Za-z])|(?<![\w ])[À-Þ](?![\w ])"  # noqa: RUF001
)


def normalize_name(name: str) -> str:
    """The one spelling of names that differ only in Unicode form, as "é" and "e" with a combining accent do."""
    return unicodedata.normalize("NFC", name)


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(limits.MAX_TABLE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); check the path and its permissions") from error
    check_size(len(data), f"{path}: is")
    return data


def check_size(size: int, subject: str) -> None:
    if size > limits.MAX_TABLE_BYTES:
        raise InputError(
            f"{subject} larger than the limit of {limits.MAX_TABLE_BYTES // 2**20} MiB; split or shorten it"
        )


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file in UTF-8, UTF-16 or Windows-1252, without its byte-order mark and with LF line ends."""
    # Names are not prose, and judged as prose they get the wrong encoding. A one-byte sample and no threshold leave
    # nothing to judge, so the first candidate that decodes the whole file wins.
    match = from_bytes(
        read_bytes(path), cp_isolation=_ENCODINGS, steps=1, chunk_size=1, threshold=math.inf, preemptive_behaviour=False
    ).best()
    fix = "save it as UTF-8 text (in a spreadsheet, as 'CSV UTF-8')"
    unread = "is not a text file, or is in an encoding that is not read"
    if match is None:
        raise InputError(f"{path}: {unread}; {fix}")
    if "\r" in (text := str(match)):
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise InputError(f"{path}, line {line}: has a NUL character; delete it. If the file {unread}, {fix}")
    if match.encoding == "cp1252" and (garbled := _NOT_WESTERN.search(text)):
        line = text.count("\n", 0, garbled.start()) + 1
        raise InputError(f"{path}, line {line}: the encoding is not UTF-8, and the text would be garbled; {fix}")
    return text
