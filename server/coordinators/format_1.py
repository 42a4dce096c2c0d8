"""Format 1 kept an elimination's task and phase in the barrier's own record, and its holders under `field`."""

import numpy as np

from brigand.common.stats.evidence import Evidence
from brigand.common.stats.machine_effects import EvidenceByAgent
from brigand.proto.algorithms_pb2 import EliminationDirective
from brigand.proto.stored_pb2 import EliminationState, Run
from brigand.server.coordinators.base import Records


def upgrade(run: Run, records: Records) -> bytes:
    """Bring `run` up to date, and return the algorithm's saved state."""
    if "field" not in records:
        return b""
    run.current.leader = run.current.leader  # Arm 0 was left out.
    old = EliminationDirective.FromString(run.current.SerializeToString())
    state = EliminationState.FromString(records["field"])
    state.task, state.phase = old.task, old.phase
    return state.SerializeToString()


def by_agent(totals: Evidence) -> bytes:
    """Format 1 did not keep who made which pulls, so they count as those of one machine that is no member's."""
    cells = EvidenceByAgent(len(totals))
    cells.add(np.full(len(totals), -1), np.arange(len(totals)), totals)
    return cells.packed()
