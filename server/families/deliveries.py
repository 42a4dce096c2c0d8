"""What an experiment says to its family: the request for a prior, and the evidence that it gives back."""

import numpy as np

from brigand.common.stats.evidence import Evidence
from brigand.common.stats.packing import pack_rows
from brigand.common.stats.reward_models import Bounded, reward_model
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.families_pb2 import Delivery, PriorRequest, Task
from brigand.server.coordinators.base import Coordinator


def request_for(definition: Definition) -> PriorRequest:
    settings = definition.settings
    return PriorRequest(
        family=settings.family,
        reward=settings.reward,
        simulated=bool(definition.means) and not settings.live,
        arms=definition.arms,
        hyperparameters=settings.hyperparameters,
        seed=settings.seed,
    )


def delivery_of(coordinator: Coordinator) -> Delivery:
    """Its evidence so far. Its `age` is as of time 0: whoever sends it adds the time of sending."""
    return delivery(
        coordinator.definition, coordinator.comparable(), coordinator.evidence_version, real=coordinator.real
    )


def delivery(definition: Definition, evidence: Evidence, version: int, *, real: bool) -> Delivery:
    model, rows = reward_model(definition.settings), evidence.rows
    if isinstance(model, Bounded):
        rows = evidence.pulls, model.successes(evidence), np.zeros(len(evidence))
    task = Task(
        name=f"{definition.uid:x}", version=min(version, 2**63 - 1), arms=definition.arms, table=pack_rows(rows)
    )
    return Delivery(
        family=definition.settings.family,
        reward=definition.settings.reward,
        simulated=not real,
        task=task,
        epoch=definition.prior.epoch,
        age=-definition.prior.asked_at,
    )


def family_to_update(coordinator: Coordinator) -> str:
    """The family that should get its evidence. Empty if it has no family, or no evidence that can be believed."""
    return coordinator.settings.family if coordinator.settings.family and coordinator.evidence_version else ""
