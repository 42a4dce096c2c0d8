"""A report's folder. It lists the files that were written to it, so that no file of the user's is ever replaced."""

import hashlib
import itertools
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from brigand.common.errors import InputError

PAGE = "report.html"
FIGURES = "figures"
# A file of the user's by one of these names stops a report before the work. Any other file steps aside, to NAME-2.
_TABLES = ("summary", "arms", "rounds", "agents", "holdings", "tasks", "runs", "curves")
_FIXED_NAMES = (PAGE, *(f"{table}.{kind}" for table in _TABLES for kind in ("csv", "json")))
_NAME = re.compile(rf"({FIGURES}/)?[a-z0-9_-]+\.(csv|json|svg|html)")
# Calls were paid for, so a report that has none leaves those of an earlier one.
_CALLS = "calls.csv"
_DIGESTS = ".report-digests"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def prepare_folder(folder: str | os.PathLike[str]) -> dict[str, str]:
    """Make the folder and try it, so that a long run has somewhere to write.

    Returns the digest of each file that an earlier report wrote, and that nobody has changed.
    """
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        listed = set(Path(folder, _DIGESTS).read_text("latin-1").split()) if Path(folder, _DIGESTS).exists() else set()
        names = [name for name in (*_FIXED_NAMES, *filter(_NAME.fullmatch, listed)) if Path(folder, name).exists()]
        found = {name: _digest(Path(folder, name).read_bytes()) for name in names}
    except OSError as error:
        why = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write a report in {folder}: {why}") from None
    in_the_way = [name for name, digest in found.items() if digest not in listed and name in _FIXED_NAMES]
    for name in in_the_way + [FIGURES] * Path(folder, FIGURES).is_file():
        raise InputError(f"a report in {folder} would replace your {name}; move it, or use another folder")
    return {name: digest for name, digest in found.items() if digest in listed}


def replace_report(folder: str | os.PathLike[str], groups: Sequence[tuple[str, Mapping[str, str]]]) -> None:
    """Each group is a name, and the texts to save under it by their suffixes."""
    earlier = prepare_folder(folder)
    digests = {_CALLS: earlier.pop(_CALLS)} if _CALLS in earlier and "calls" not in dict(groups) else {}
    for name in earlier:
        Path(folder, name).unlink()
    contents: dict[str, bytes] = {}
    for wanted, texts in groups:
        for stem in itertools.chain([wanted], (f"{wanted}-{number}" for number in itertools.count(2))):
            if not any(stem + suffix in contents or os.path.lexists(Path(folder, stem + suffix)) for suffix in texts):
                contents |= {stem + suffix: text.encode() for suffix, text in texts.items()}
                break
    digests |= {name: _digest(content) for name, content in contents.items()}
    Path(folder, _DIGESTS).write_text("".join(f"{digest}  {name}\n" for name, digest in digests.items()))
    for name, content in contents.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_bytes(content)
