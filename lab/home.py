"""The families of this machine's user, which `brigand run` keeps from one run to the next."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import platformdirs

from brigand.common.errors import InputError
from brigand.common.rpc.client import Client
from brigand.common.rpc.families_client import Families


def home() -> Path:
    folder = Path(os.environ.get("BRIGAND_HOME") or platformdirs.user_data_path("brigand"))
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot keep families in {folder}: {error.strerror}; set BRIGAND_HOME to a folder") from None
    return folder


@contextmanager
def open_families(server: str | None) -> Iterator[Families]:
    """A server's, if one is given or BRIGAND_SERVER names one; else this machine's."""
    if server or os.environ.get("BRIGAND_SERVER"):
        with Client(server) as client:
            yield client.families
        return
    from brigand.server.families.service import FamilyService
    from brigand.server.families.store import FamilyStore

    with closing(FamilyService(FamilyStore.in_folder(home()))) as service:
        yield Families(service)
