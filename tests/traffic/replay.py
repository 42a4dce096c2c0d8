"""A live model on a simulated clock, with each step's traffic drawn at once. It is what an Agent does, but quicker."""

import numpy as np

from brigand.common.live.model import LiveModel
from brigand.common.live.observations import Decisions, Observations, Rewards
from brigand.common.results_builder import build_result
from brigand.proto.experiment_pb2 import Definition, Settings

MIDNIGHT = 1.8e9 // 86_400 * 86_400
HOUR, DAY = 3600, 86_400


class Replay:
    def __init__(self, arms, seed, **options):
        options = {"reward": "bounded", "reward_range": (0, 1), "goal": "maximize", "live": True} | options
        self.names = [f"arm-{arm}" for arm in range(arms)]
        self.model = LiveModel(Definition(arms=self.names, settings=Settings(**options)))
        self.rng, self.seconds = np.random.default_rng(seed), 0.0
        self._late = np.zeros((5, 0))
        self._conditions = {b"": 0}

    def step(self, seconds, *groups):
        """Each group is (among, decisions, outcome). `outcome(arms)` gives their rewards, or those and their delays.

        A reward of NaN is never reported. Returns the arms that were chosen for each group.
        """
        now, made, chosen = MIDNIGHT + self.seconds, [], []
        self.model.refresh(now)
        for among, count, outcome in groups:
            policy = self.model.policy(among and [self.names[arm] for arm in among])
            kind = self._conditions.setdefault(policy.conditions, len(self._conditions))
            picks = policy.probabilities.cumsum()[:-1].searchsorted(self.rng.random(count))
            chosen.append(arms := policy.slots[picks])
            values, delays = result if isinstance(result := outcome(arms), tuple) else (result, 0.0)
            made.append(np.array(np.broadcast_arrays(now, arms, kind, now + delays, values), float))
        made = np.concatenate(made, axis=1)
        self.seconds += seconds
        late = np.concatenate([self._late, made[:, ~np.isnan(made[4])]], axis=1)
        due = late[3] <= now + seconds
        came, self._late = late[:, due], late[:, ~due]
        decisions = Decisions(made[0], made[1].astype(int), made[0], made[2].astype(int), np.ones(made.shape[1]))
        rewards = Rewards(came[0], came[1].astype(int), came[0], came[2].astype(int), came[3], came[4])
        self.model.add(self.model.tally(Observations(decisions, rewards, list(self._conditions))), now + seconds)
        if not self._late.size:
            self._conditions = {b"": 0}
        return chosen

    def run(self, seconds, per_second, outcome, most=100):
        """Unrestricted traffic, in steps that grow to `most` decisions. Returns each arm's decisions."""
        counts, left = np.zeros(len(self.names)), round(seconds * per_second)
        while left:
            count = min(left, most, int(self.seconds * per_second / 10) + 1)
            counts += np.bincount(self.step(count / per_second, (None, count, outcome))[0], minlength=len(counts))
            left -= count
        return counts

    def clicks(self, rates):
        rates = np.asarray(rates)
        return lambda arms: self.rng.random(len(arms)) < rates[arms]

    def result(self, details=False):
        model, facts = self.model, self.model.facts(MIDNIGHT + self.seconds, details=details)
        return build_result(model.definition, "running", model.totals, model.estimator()(), facts)
