"""Format 1 kept an elimination's task and phase in the barrier's own record, and its holders under `field`."""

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
