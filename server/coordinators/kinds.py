"""Which coordinator an experiment gets."""

from brigand.proto.experiment_pb2 import Definition
from brigand.server.coordinators.base import Coordinator, Records
from brigand.server.coordinators.live import LiveCoordinator
from brigand.server.coordinators.rounds import RoundsCoordinator


def coordinator_for(definition: Definition, records: Records, now: float) -> Coordinator:
    return (LiveCoordinator if definition.settings.live else RoundsCoordinator)(definition, records, now)
