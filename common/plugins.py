"""Loading the user's own code. Names come only from this process's command line or caller, never from the wire."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from brigand.common.errors import InputError


def load(name: str) -> Any:
    """The object named `module:attribute`. A module in the working directory is found.

    With `FOLDER/./module:attribute`, as a spec file's reward function is named, that folder is looked in first.
    """
    if ":" not in name:
        raise InputError(f"{name!r} must be written module:name, as in rewards:score")
    folder, _, name = name.rpartition("/./")
    for place in (Path.cwd(), Path(folder).resolve()):
        if str(place) not in sys.path:
            sys.path.insert(0, str(place))
    module, _, attribute = name.rpartition(":")
    try:
        found = pkgutil.resolve_name(f"{module.removesuffix('.py').replace('/', '.')}:{attribute}")
    except Exception as error:
        raise InputError(f"cannot load {name}: {one_line(error)}") from error
    if not callable(found):
        raise InputError(f"{name} cannot be called: it is of type {type(found).__name__}")
    return found


def one_line(error: BaseException) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return text.encode(errors="replace").decode()
