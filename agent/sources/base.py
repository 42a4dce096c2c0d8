"""Where rewards come from. Of all the code that plays an experiment, only a source knows the true means."""

from abc import ABC, abstractmethod

import numpy as np

from brigand.agent.sources.recorded import RecordedResults
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.random_streams import REWARDS, random_stream
from brigand.common.stats.regret import gaps
from brigand.common.stats.reward_models import reward_model
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.rounds_pb2 import Report

LARGEST_FLOAT32 = 3e38


class Source(ABC):
    real: bool

    def __init__(self) -> None:
        # The arms that turned out, in the latest batch, to have been set aside.
        self.given_up: set[int] = set()
        self.stopped = False

    @abstractmethod
    def pull(self, arms: Array, counts: Array) -> Evidence:
        """Pull each arm that many times. Arms that fail, and a stop, make for fewer pulls."""

    @abstractmethod
    def annotate(self, report: Report) -> None:
        """Add what the source has to tell since the last report."""

    def stop(self) -> None:
        """Make no more pulls. May be called from any thread."""
        self.stopped = True


class SimulatedSource(Source):
    """Answers a whole batch of an arm's pulls with one draw of their summary."""

    real = False

    def __init__(self, definition: Definition, rank: int) -> None:
        super().__init__()
        self._rng = random_stream(definition.settings.seed, REWARDS, rank)
        self._model = reward_model(definition.settings)
        self._means = np.array(definition.means[:])
        self._sds = np.array(definition.sds[:]) if definition.settings.reward == "gaussian" else None
        self._rates = self._model.levels(Evidence(np.ones(len(self._means)), self._means, self._means))
        self._gaps = gaps(definition)
        self._recorded = RecordedResults(definition) if definition.cases.recorded.arms else None
        self.regret = 0.0

    def pull(self, arms: Array, counts: Array) -> Evidence:
        pulls = counts.astype(float)
        self.regret += pulls @ self._gaps[arms]
        if self._recorded:
            return self._recorded.resample(arms, counts, self._rng)
        if self._sds is not None:
            sds = self._sds[arms]
            total = pulls * self._means[arms] + sds * np.sqrt(pulls) * self._rng.standard_normal(len(arms))
            return Evidence(pulls, total, 2 * sds**2 * self._rng.standard_gamma(np.maximum(pulls - 1, 0) / 2))
        wins, unit = self._rng.binomial(counts, self._rates[arms]), self._model.unit
        m2 = wins * (pulls - wins) * (unit * unit / np.maximum(pulls, 1))
        return Evidence(pulls, self._model.low * pulls + unit * wins, m2)

    def annotate(self, report: Report) -> None:
        report.regret = min(self.regret, LARGEST_FLOAT32)
