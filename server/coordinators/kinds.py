"""Which coordinator an experiment gets."""

from brigand.common.algorithms.registry import is_search
from brigand.proto.experiment_pb2 import Definition
from brigand.server.coordinators.base import Coordinator, Records
from brigand.server.coordinators.calls.coordinator import CallsCoordinator
from brigand.server.coordinators.calls.search import SearchCoordinator
from brigand.server.coordinators.live import LiveCoordinator


def rounds_coordinator(definition: Definition, records: Records, now: float) -> CallsCoordinator:
    return (SearchCoordinator if is_search(definition.settings) else CallsCoordinator)(definition, records, now)


def coordinator_for(definition: Definition, records: Records, now: float) -> Coordinator:
    return (LiveCoordinator if definition.settings.live else rounds_coordinator)(definition, records, now)
