"""The calls that a server offers, with their message types and who may make them. Both ends work from this table."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from google.protobuf.message import Message

from brigand.proto import control_pb2 as control
from brigand.proto import families_pb2 as families
from brigand.proto import rounds_pb2 as rounds
from brigand.proto.experiment_pb2 import Definition, Empty

Request = TypeVar("Request", bound=Message)
Reply = TypeVar("Reply", bound=Message)


@dataclass(frozen=True, eq=False)
class Method(Generic[Request, Reply]):
    name: str  # SERVICE/METHOD
    request: type[Request]
    reply: type[Reply]
    admin_only: bool = False
    # The longest that it may go without sending or receiving any of its messages.
    deadline_s: float = 60.0
    # Its requests and replies take turns on a stream that stays open.
    conversation: bool = False
    package: str = "brigand.v1"

    @property
    def path(self) -> str:
        return f"/{self.package}.{self.name}"


# A server's answer to each method: a coroutine function or, for a stream of replies, an async generator.
Handlers = dict[Method[Any, Any], Callable[[Any], Any]]

JOIN = Method("Rounds/Join", rounds.JoinRequest, rounds.Welcome)
ATTEND = Method("Rounds/Attend", rounds.Seat, rounds.Notice)
EXCHANGE = Method("Rounds/Exchange", rounds.Report, rounds.Directive, deadline_s=math.inf, conversation=True)

CREATE = Method("Experiments/Create", Definition, Empty)
STATUS = Method("Experiments/Status", control.StatusRequest, control.Json)
WATCH = Method("Experiments/Watch", control.WatchRequest, control.Json)
LIST = Method("Experiments/List", control.ListRequest, control.Listing)

STOP = Method("Admin/Stop", control.StopRequest, Empty, admin_only=True)
DELETE = Method("Admin/Delete", control.DeleteRequest, Empty, admin_only=True)
CHANGE_ARMS = Method("Admin/ChangeArms", control.ArmsChange, Empty, admin_only=True)

# An experiment's creation waits for this one, and would rather start from the flat prior than wait long.
ASK = Method("Families/Ask", families.PriorRequest, families.Prior, deadline_s=15)
GIVE = Method("Families/Give", families.Delivery, families.Receipt)
LIST_FAMILIES = Method("Families/List", families.FamilyQuery, families.FamilyListing)
SHOW_FAMILY = Method("Families/Show", families.FamilyQuery, families.FamilyPrior)
IMPORT = Method("Families/Import", families.History, families.Receipt, admin_only=True)
FORGET = Method("Families/Forget", families.FamilyQuery, families.Receipt, admin_only=True)
FAMILIES: tuple[Method[Any, Any], ...] = (ASK, GIVE, LIST_FAMILIES, SHOW_FAMILY, IMPORT, FORGET)
