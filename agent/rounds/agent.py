"""An agent's part in an experiment played in rounds: a directive goes in, pulls are made, a report comes out.

No socket, disk or clock: gRPC and the simulator drive the same objects.
"""

import numpy as np
from numpy.typing import ArrayLike

from brigand.agent.sources.base import Source
from brigand.common.algorithms.payloads import decode, encode
from brigand.common.algorithms.registry import make_algorithm
from brigand.common.stats.evidence import Evidence
from brigand.common.stats.packing import Unsent
from brigand.common.stats.random_streams import POLICY, random_stream
from brigand.proto.rounds_pb2 import Directive, Report, Welcome


class RoundsAgent:
    """Takes the algorithm's steps, as its `AgentView`.

    Invariants: the clock never passes the horizon; every pull is in the counts of exactly one report, or still unsent.
    """

    def __init__(self, welcome: Welcome, source: Source) -> None:
        self._uid, self._member = welcome.definition.uid, welcome.member
        self._algorithm, self._source = make_algorithm(welcome.definition), source
        self.rank, self.round, self.clock = welcome.rank, welcome.round, welcome.clock
        self.rng = random_stream(welcome.definition.settings.seed, POLICY, welcome.rank)
        self._unsent, self._report = Unsent(), Report()

    def open(self) -> Report:
        """The first report."""
        return self._signed(self._algorithm.agent_step(self, None))

    def follow(self, directive: Directive) -> Report:
        self.round += 1
        waits = not directive.HasField("leader") or (self.real and self._algorithm.spares_real_pulls)
        if directive.clock > self.clock and not waits:
            self.pull(directive.leader, directive.clock - self.clock)
        self.clock = max(self.clock, directive.clock)
        if directive.task == Directive.FINISH:
            self.hand_in()
            return self._signed(self._algorithm.agent_finish())
        return self._signed(self._algorithm.agent_step(self, decode(directive.payload, self._algorithm.message_type)))

    @property
    def real(self) -> bool:
        return self._source.real

    @property
    def stopped(self) -> bool:
        return self._source.stopped

    @property
    def given_up(self) -> set[int]:
        return self._source.given_up

    def pull(self, arms: ArrayLike, times: ArrayLike = 1) -> Evidence:
        pulled = np.array(arms, np.int64, ndmin=1)
        counts = np.full(len(pulled), times, np.int64)
        batch = self._source.pull(pulled, counts)
        self._unsent.add(pulled, batch)
        self.clock += int(counts.sum())
        return batch

    def hand_in(self) -> None:
        self._report.counts.CopyFrom(self._unsent.take())

    def _signed(self, payload: object) -> Report:
        report, self._report = self._report, Report()
        report.experiment, report.member = self._uid, self._member
        report.round, report.clock, report.payload = self.round, self.clock, encode(payload)
        self._source.annotate(report)
        return report
