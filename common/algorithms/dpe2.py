"""DPE2 (Wang, Proutiere, Ariu, Jedra and Russo, 2020), written as a user would write an algorithm.

One agent explores by KL-UCB, and announces its best arm whenever that changes. The others play what it last announced.
"""

import math

import numpy as np

from brigand.common.algorithms.interface import AgentView, Algorithm, Fleet
from brigand.common.errors import InputError
from brigand.common.stats.evidence import Evidence
from brigand.common.stats.ties import best_first
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.rounds_pb2 import Report

# The explorer looks at its rewards again once it has made this share more pulls, rather than after each.
GROWTH = 0.02


class Dpe2(Algorithm):
    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self._seen = Evidence.empty(self.arms)

    def agent_step(self, agent: AgentView, message: int | None) -> int | None:
        """The explorer goes on until its best arm is not the announced one, and reports that arm."""
        best = message
        while best is not None and best == message and agent.steps_left and not agent.stopped:
            self._explore(agent, best)
            scores = np.where(self._seen.pulls > 0, self.model.scores(self._seen), -np.inf)
            if scores.max() > scores[best]:
                best = int(best_first(scores, agent.rng)[0])
        return best

    def _explore(self, agent: AgentView, best: int) -> None:
        """Half the steps go to the arms whose KL-UCB index is above the best mean: n·KL ≤ ln t + 4 ln ln t."""
        seen, made = self._seen, self._seen.pulls.sum()
        steps, log_time = min(max(int(GROWTH * made), 1), agent.steps_left), math.log(max(made, 3))
        observed = self.model.unswayed(seen, self.model.scores(seen)[best], weight=1e-3)
        per_pull = observed.divergence(observed.mean[best])
        # No more than would bring an arm's index down to the best mean.
        wanted = np.ceil((log_time + 4 * math.log(log_time)) / np.maximum(per_pull, 1e-18) - seen.pulls).clip(0)
        wanted[seen.pulls == 0], wanted[best] = 1, 0
        counts = np.zeros(self.arms, np.int64)
        if wanted.any():
            drawn = agent.rng.multinomial(agent.rng.binomial(steps, 0.5), (wanted > 0) / np.count_nonzero(wanted))
            counts = np.minimum(drawn, wanted).astype(np.int64)
        counts[best] = steps - counts.sum()
        arms = np.flatnonzero(counts)
        seen[arms] = seen[arms] + agent.pull(arms, counts[arms])

    def coordinator_step(self, fleet: Fleet, reports: dict[int, int | None]) -> None:
        """Followers hear at once, so they spend the explorer's steps on the arm that was announced before those."""
        announced = [arm for arm in reports.values() if arm is not None]
        fleet.leader = self.state.get("announced", int(fleet.rng.integers(self.arms)))
        self.state["announced"] = announced[0] if announced else fleet.leader
        fleet.send(self.state["announced"], to=min(fleet.ranks))

    def check(self, report: object, envelope: Report, rank: int, *, answers_step: bool) -> None:
        if not (report is None or (type(report) is int and 0 <= report < self.arms)):
            raise InputError("it names an unknown arm")
