"""The families of this machine's user, which `brigand run` keeps from one run to the next."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from brigand.common.errors import InputError
from brigand.common.rpc import methods
from brigand.common.rpc.families_client import Families
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.families_pb2 import Prior

if TYPE_CHECKING:
    from brigand.common.stats.evidence import Evidence
    from brigand.server.families.service import FamilyService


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
        # Imported here, since an Agent uses this module and must not load grpcio.
        from brigand.common.rpc.client import Client

        with Client(server) as client:
            yield client.families
        return
    with closing(_service()) as service:
        yield Families(service)


def local_prior(definition: Definition) -> Prior:
    """For an experiment that has no server."""
    from brigand.server.families.deliveries import request_for

    with closing(_service()) as service:
        prior = service.call(methods.ASK, request_for(definition))
    prior.asked_at = time.time()
    return prior


def teach_local_family(definition: Definition, evidence: "Evidence", version: int) -> None:
    """All the real evidence so far of an experiment that has no server. It replaces any of an earlier `version`."""
    from brigand.server.families.deliveries import delivery

    given = delivery(definition, evidence, version, real=True)
    given.age += time.time()
    with closing(_service()) as service:
        service.call(methods.GIVE, given)


def _service() -> "FamilyService":
    # Imported here, since a command that talks to a server starts sooner without NumPy.
    from brigand.server.families.service import FamilyService
    from brigand.server.families.store import FamilyStore

    return FamilyService(FamilyStore.in_folder(home()))
