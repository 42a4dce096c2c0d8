"""The calls of search.proto."""

import json
from functools import partial
from typing import Any

from brigand.common.errors import NotFoundError
from brigand.common.rpc.connection import Connection, persistently
from brigand.common.rpc.methods import Method
from brigand.proto.control_pb2 import Json
from brigand.proto.experiment_pb2 import Definition, Empty
from brigand.proto.rounds_pb2 import Seat
from brigand.proto.search_pb2 import CallsRequest, LeaseReply, LeaseRequest

LEASE = Method("Calls/Lease", LeaseRequest, LeaseReply, deadline_s=86_400, conversation=True)
HEARTBEAT = Method("Calls/Heartbeat", Seat, Empty, deadline_s=5)
LIST_CALLS = Method("Calls/List", CallsRequest, Json)
RESUME = Method("Calls/Resume", Definition, Empty, admin_only=True)


def stored_calls(connection: Connection, name: str) -> dict[str, list[Any]]:
    """The columns of calls.csv; none if there has been no real call."""
    request, columns = CallsRequest(experiment=name), dict[str, list[Any]]()
    while True:
        page = json.loads(persistently(partial(connection.call, LIST_CALLS, request), for_s=10).text)
        if page["next"] == request.start:
            return columns
        request.start = page["next"]
        for title, cells in page["columns"].items():
            columns.setdefault(title, []).extend(cells)


def resume(connection: Connection, definition: Definition, *, for_s: float) -> bool:
    """False if the server has no experiment of its name."""
    try:
        persistently(partial(connection.call, RESUME, definition), for_s=for_s)
    except NotFoundError:
        return False
    return True
