"""An agent's part in an experiment played in rounds: a directive goes in, pulls are made, a report comes out.

No socket, disk or clock: gRPC and the simulator drive the same objects.
"""

import numpy as np
from numpy.typing import ArrayLike

from brigand.agent.sources.base import Source
from brigand.common.algorithms.payloads import decode, encode
from brigand.common.algorithms.registry import blamed, make_algorithm
from brigand.common.limits import MAX_HORIZON
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.packing import EvidenceBuffer
from brigand.common.stats.random_streams import POLICY, apportion, random_stream
from brigand.proto.rounds_pb2 import Directive, Report, Welcome


class RoundsAgent:
    """Takes the algorithm's steps, as its `AgentView`.

    Invariants: the clock never passes the horizon; every pull is in the counts of exactly one report, or still unsent.
    """

    def __init__(self, welcome: Welcome, source: Source) -> None:
        self._uid, self._member = welcome.definition.uid, welcome.member
        self._name = welcome.definition.settings.algorithm
        self._algorithm, self._source = make_algorithm(welcome.definition), source
        self.rank, self.round, self.clock = welcome.rank, welcome.round, welcome.clock
        self.rng = random_stream(welcome.definition.settings.seed, POLICY, welcome.rank)
        self.leader: int | None = None
        self._unsent = EvidenceBuffer()
        self._to_hand_in: list[int | None] = []

    def open(self) -> Report:
        """The first report."""
        with blamed(self._name):
            return self._signed(self._algorithm.agent_step(self, None))

    def follow(self, directive: Directive) -> Report:
        self.round += 1
        self.leader = directive.leader if directive.HasField("leader") else None
        waits = self.leader is None or (self.real and self._algorithm.spares_real_pulls)
        if directive.clock > self.clock and not waits:
            self._pull(np.array([directive.leader]), np.array([directive.clock - self.clock]))
        self.clock = max(self.clock, directive.clock)
        if directive.task == Directive.FINISH:
            self.hand_in()
            return self._signed(self._algorithm.agent_finish())
        message = decode(directive.payload, self._algorithm.message_type)
        with blamed(self._name):
            return self._signed(self._algorithm.agent_step(self, message))

    @property
    def steps_left(self) -> int:
        return self._algorithm.horizon - self.clock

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
        pulled = np.array(arms, ndmin=1)
        counts = np.empty(len(pulled))
        counts[:] = times
        if not len(pulled):
            return Evidence.empty(0)
        # A negative number becomes a huge one.
        if pulled.dtype.kind not in "iu" or pulled.astype(np.uint64).max() >= self._algorithm.arms:
            raise ValueError(f"arms are whole numbers from 0 to {self._algorithm.arms - 1}, not {arms!r:.60}")
        if not counts.min() >= 0:
            raise ValueError(f"an arm cannot be pulled {times!r:.60} times")
        if counts.sum() > self.steps_left:
            counts = np.minimum(counts, MAX_HORIZON)
            counts = apportion(counts / counts.sum(), self.steps_left, self.rng)
        return self._pull(pulled.astype(np.int64, copy=False), counts.astype(np.int64))

    def _pull(self, arms: Array, counts: Array) -> Evidence:
        batch = self._source.pull(arms, counts)
        self._unsent.add(arms, batch)
        self.clock += sum(counts.tolist())
        return batch

    def hand_in(self, arm: int | None = None) -> None:
        self._to_hand_in.append(arm)

    def _signed(self, payload: object) -> Report:
        report, arms, self._to_hand_in = Report(), self._to_hand_in, []
        if len(arms) == 1 and arms[0] is not None:
            report.arm_counts.CopyFrom(self._unsent.take_arm(arms[0]))
        elif arms:
            report.counts.CopyFrom(self._unsent.take())
        report.experiment, report.member = self._uid, self._member
        report.round, report.clock, report.payload = self.round, self.clock, encode(payload)
        self._source.annotate(report)
        return report
