"""One experiment played by the real agents and coordinator, handing messages over by function call."""

from brigand.agent.rounds.agent import RoundsAgent
from brigand.agent.sources.base import SimulatedSource
from brigand.common.errors import ExperimentError
from brigand.common.rpc import methods
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.rounds_pb2 import JoinRequest
from brigand.server.coordinators.rounds import RoundsCoordinator
from brigand.server.families.deliveries import delivery_of, request_for
from brigand.server.families.service import FamilyService


def play(definition: Definition) -> RoundsCoordinator:
    """Returns the coordinator, once the experiment has ended."""
    # The ids and timings are those of a real run in size alone, so that the same bytes are counted.
    definition.uid = 1
    coordinator = RoundsCoordinator(definition, {}, now=0)
    agents = []
    for member in range(1, definition.settings.agents + 1):
        welcome = coordinator.join(JoinRequest(request=member), now=0)
        agents.append(RoundsAgent(welcome, SimulatedSource(welcome.definition, welcome.rank)))
    reports = [agent.open() for agent in agents]
    while True:
        for report in reports:
            coordinator.submit(report, now=0)
        if coordinator.run.failure:
            raise ExperimentError(coordinator.run.failure)
        if coordinator.run.ending:
            return coordinator
        reports = [agent.follow(member.reply) for agent, member in zip(agents, coordinator.roster, strict=True)]
        for report in reports:
            report.latency_ms = 0


def play_in_family(definition: Definition, library: FamilyService) -> RoundsCoordinator:
    """As `play`, from the family's prior, and giving the evidence back."""
    definition.prior.CopyFrom(library.call(methods.ASK, request_for(definition)))
    coordinator = play(definition)
    delivery = delivery_of(coordinator)
    # Simulated experiments share a uid, but the tasks of a run have different seeds.
    delivery.task.name = str(definition.settings.seed)
    library.call(methods.GIVE, delivery)
    return coordinator
