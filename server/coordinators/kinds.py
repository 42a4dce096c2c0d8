"""Which coordinator an experiment gets."""

from brigand.proto.experiment_pb2 import Definition
from brigand.server.coordinators.base import Coordinator, Records
from brigand.server.coordinators.elimination import EliminationCoordinator
from brigand.server.coordinators.live import LiveCoordinator
from brigand.server.coordinators.pooled import PooledCoordinator
from brigand.server.coordinators.rounds import RoundsCoordinator
from brigand.server.coordinators.search import SearchCoordinator


def rounds_coordinator(definition: Definition, records: Records, now: float) -> RoundsCoordinator:
    settings = definition.settings
    if settings.algorithm != "pooled":
        return EliminationCoordinator(definition, records, now)
    return (SearchCoordinator if settings.budget or settings.stop_at else PooledCoordinator)(definition, records, now)


def coordinator_for(definition: Definition, records: Records, now: float) -> Coordinator:
    return (LiveCoordinator if definition.settings.live else rounds_coordinator)(definition, records, now)
