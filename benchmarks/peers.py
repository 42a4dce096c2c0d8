"""Other ways to run Thompson sampling on clicks. Each gives `choose()`, which returns an arm, and `reward(arm, x)`."""

import numpy as np


class NumpyLoop:
    def __init__(self, arms):
        self.rng, self.wins, self.losses = np.random.default_rng(), np.ones(arms), np.ones(arms)

    def choose(self):
        return self.rng.beta(self.wins, self.losses).argmax()

    def reward(self, arm, reward):
        (self.wins if reward else self.losses)[arm] += 1


class River:
    def __init__(self, arms):
        from river import bandit, proba

        self.arms, self.policy = list(range(arms)), bandit.ThompsonSampling(proba.Beta())

    def choose(self):
        return self.policy.pull(self.arms)

    def reward(self, arm, reward):
        self.policy.update(arm, bool(reward))


class RiverRolling(River):
    """Thompson sampling on each arm's last `window` rewards."""

    def __init__(self, arms, window=1000):
        from river import bandit, proba, utils

        self.arms, self.policy = list(range(arms)), bandit.ThompsonSampling(utils.Rolling(proba.Beta(), window))


class RiverDecaying(River):
    """ε-greedy on means that decay, which keeps trying the other arms."""

    def __init__(self, arms, epsilon=0.02, fading=0.002):
        from river import bandit, stats

        self.arms = list(range(arms))
        self.policy = bandit.EpsilonGreedy(epsilon, reward_obj=stats.EWMean(fading), burn_in=20)


class Mabwiser:
    def __init__(self, arms):
        from mabwiser.mab import MAB, LearningPolicy

        self.bandit = MAB(list(range(arms)), LearningPolicy.ThompsonSampling())
        self.bandit.fit([0], [0])

    def choose(self):
        return self.bandit.predict()

    def reward(self, arm, reward):
        self.bandit.partial_fit([arm], [int(reward)])


class VowpalWabbit:
    """It has no Thompson sampler; this is its default, and cheapest, exploration."""

    def __init__(self, arms):
        import vowpalwabbit

        self.rng, self.model = np.random.default_rng(), vowpalwabbit.Workspace(f"--cb_explore {arms} --quiet")

    def choose(self):
        self.chances = self.model.predict("| x")
        return min(int(np.searchsorted(np.cumsum(self.chances), self.rng.random())), len(self.chances) - 1)

    def reward(self, arm, reward):
        self.model.learn(f"{arm + 1}:{-int(reward)}:{self.chances[arm]} | x")


class RedisEachTime:
    """The fleet's counts as one packed array: a call to read it, and a call to add to it."""

    def __init__(self, arms, redis):
        self.arms, self.redis, self.rng = arms, redis, np.random.default_rng()
        redis.set("counts", np.ones(2 * arms, ">u4").tobytes())

    def counts(self):
        return np.frombuffer(self.redis.get("counts"), ">u4").reshape(2, -1)

    def choose(self):
        return self.rng.beta(*self.counts()).argmax()

    def reward(self, arm, reward):
        self.redis.execute_command("BITFIELD", "counts", "INCRBY", "u32", f"#{arm + self.arms * (not reward)}", 1)


class RedisBatched(RedisEachTime):
    """Its best form: a cached posterior, and one exchange for each `batch` decisions."""

    def __init__(self, arms, redis, batch):
        super().__init__(arms, redis)
        self.batch, self.unsent, self.waiting = batch, np.zeros((2, arms), int), 0
        self.known = self.counts().astype(float)

    def choose(self):
        return self.rng.beta(self.known[0], self.known[1]).argmax()

    def reward(self, arm, reward):
        row = 0 if reward else 1
        self.known[row, arm] += 1
        self.unsent[row, arm] += 1
        self.waiting += 1
        if self.waiting >= self.batch:
            flat = self.unsent.ravel()
            additions = [part for at in np.flatnonzero(flat) for part in ("INCRBY", "u32", f"#{at}", int(flat[at]))]
            both = (
                self.redis.pipeline(transaction=False).execute_command("BITFIELD", "counts", *additions).get("counts")
            )
            self.known = np.frombuffer(both.execute()[1], ">u4").reshape(2, -1).astype(float)
            self.unsent[:], self.waiting = 0, 0
