"""One step of the filter: weigh the hypotheses and the level, learn from the rewards, and announce what has changed."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from brigand.common.live.inference import changepoints
from brigand.common.live.inference.baseline import RandomWalkConstants
from brigand.common.live.inference.beliefs import AUDIENCE, MOST_COUPLED, ArmState, Beliefs
from brigand.common.live.inference.changepoints import KINDS, SETTLED, ChangeKind, HazardConstants, Hypotheses
from brigand.common.live.inference.comparison import TrafficBatch
from brigand.common.stats.empirical_bayes import fitted_priors
from brigand.common.stats.evidence import Array


class FilterConstants:
    # One reward is worth at most this many nats between two hypotheses, so that no outlier is taken for a change.
    MOST_NATS = 4.0
    # The level is judged by at most this many arms, those with the most pulls in the step.
    LEVEL_ARMS = 256
    # From this many arms, the luckiest would pass for a falling level as their luck wore off, so each is first
    # drawn toward the rest, by at most this many pulls. Without that, it fell by 2.5 among 1,000 steady arms.
    MANY_ARMS, MOST_SHRINKING = 16, 100.0
    # A change is announced at this chance, if the arm has moved by this many standard errors.
    SURE, SIGNIFICANT, MOST_CHANGES = 0.99, 3.0, 200
    # The decisions over which the recent traffic, and an arm's audience, are averaged.
    MEMORY = 200.0
    # The variance of the error in an audience's estimate, in natural steps. It limits how soon a change in the
    # visitors is taken for one in the arm.
    AUDIENCE_ERROR = 0.12
    # With a smaller share of unrestricted decisions than this, audiences are measured against their own average.
    FEW = 0.01
    # In a Newton step, this precision is divided among the arms to hold them where they are. If each had it all, a
    # large group could not be moved by what one of them shows against another group.
    DAMPING = 0.3


def observe(beliefs: Beliefs, step: TrafficBatch) -> None:
    if step.rewards.pulls.any():
        _Update(beliefs, step).run()


class _Sample(NamedTuple):
    """Some arms' hypotheses as their visitors would show them, and their rewards in this step."""

    chance: Array
    mean: Array
    worth: Array
    pulls: Array
    total: Array
    noise: Array


class _Update:
    """`arms` were pulled in this step, and `pulls`, `total` and `m2` are their rewards."""

    def __init__(self, beliefs: Beliefs, step: TrafficBatch) -> None:
        self.beliefs, self.step, self.scale, self.state = beliefs, step, beliefs.scale, ArmState(*beliefs.state)
        seen, scale = step.rewards, beliefs.scale
        arms, self.count = np.flatnonzero(seen.pulls), float(seen.pulls.sum())
        if scale.linear and (blank := ~beliefs.present.pulled).any():
            beliefs.hypotheses[1][:, blank] = seen.total.sum() / self.count
            beliefs.invalidate()
        self.arms, self.present, self.noise = arms, beliefs.present, beliefs.present.noise[arms]

        # The rewards as they would have been at the step's average level.
        self.pulls, self.m2 = seen.pulls[arms], seen.m2[arms]
        self.total = seen.total[arms]
        if step.stratum[-1]:
            # An arm that is hardly known yet must not pass for a good or a bad time, so it is expected to be average.
            average = seen.total.sum() / self.count
            known = self.present.worth * scale.slope(scale.possible(np.array(average), np.array(self.count)))
            self.total -= step.timing(average + (self.present.mean - average) * known / (known + 2))[arms]
        if not scale.linear:
            self.total = np.minimum(np.maximum(self.total, 0), self.pulls)
        # The share of them that were restricted, and so how far their audience lies above the average.
        self.restricted = self.audience = step.restricted[arms] / self.pulls
        if step.any_restricted:
            mean = self.present.mean[arms]
            theirs = scale.inverse(scale.link(mean) + self.state.audience[arms])
            self.audience = scale.link(mean + self.restricted * (theirs - mean)) - scale.link(mean)

    def run(self) -> None:
        beliefs, state, arms, count = self.beliefs, self.state, self.arms, self.count
        self._note_settled()
        beliefs.decisions += count
        beliefs.level.wander(count)
        recency = count / (count + min(FilterConstants.MEMORY, beliefs.decisions - count))
        beliefs.unrestricted += (1 - self.step.restricted.sum() / count - beliefs.unrestricted) * recency
        unsure = (beliefs.level.variance + AUDIENCE * self.restricted) * self.present.step**2

        kept, exposure = beliefs.hypotheses.shape[1], beliefs.exposure(arms)
        table = beliefs.with_newborn(arms, exposure * changepoints.hazards(beliefs.change_counts, arms))
        rows = Hypotheses(*table)
        rows.time[kept:], rows.born[kept:] = self.step.start, beliefs.decisions - count
        counted = rows.chance[:kept].copy()
        self._weigh(rows)
        # Online expectation-maximization: the expected number of changes moves as the chances of its hypotheses do.
        found = rows.chance[kept:] + ((rows.chance[:kept] - counted) * (rows.kind[:kept] == KINDS[:, None])).sum(axis=1)
        changes, exposed = beliefs.change_counts.take(arms, axis=2) * np.exp(exposure[0] / -HazardConstants.MEMORY)
        beliefs.change_counts[..., arms] = np.maximum(changes + found, 0), exposed + exposure

        table = changepoints.pruned(table, kept, self.scale, self.noise)
        rows = Hypotheses(*table)
        score = self._learn(rows, unsure)
        beliefs.hypotheses[..., arms] = table
        state.pulled_at[arms], state.level[arms] = beliefs.decisions, beliefs.level.value
        state.upsets[arms] = beliefs.upsets
        state.traffic[:] += (self.step.rewards.pulls / count - state.traffic) * recency
        if len(beliefs.head_to_head.leaders):
            expected = self.scale.link(self.present.mean) + state.audience
            beliefs.head_to_head.add(self.step, self.scale, state.traffic, expected)
        beliefs.invalidate()
        if self.step.any_restricted or len(beliefs.pairs):
            self._learn_from_pairs(score)
        if len(suspects := arms[(rows.chance * (rows.kind != SETTLED)).sum(axis=0) > FilterConstants.SURE]):
            self._announce(suspects)

    def _note_settled(self) -> None:
        """Keep what each arm is while it is not in doubt, against which a change will be tested."""
        beliefs, scale, present = self.beliefs, self.scale, self.present
        top = Hypotheses(*beliefs.hypotheses[:, 0])
        arms = self.arms[settled := top.kind[self.arms] == SETTLED]
        variance = 1 / (present.worth[arms] * scale.information(present.mean[arms], present.noise[arms]) + 1e-100)
        if self.step.any_restricted or top.paired.any():
            share = np.maximum(top.paired[arms], self.restricted[settled]) * present.step**2
            if len(beliefs.pairs):
                variance = np.maximum(variance, np.minimum(beliefs.variance_against_busiest(arms), share * AUDIENCE))
            unlearned = FilterConstants.MEMORY / (beliefs.decisions + 1)
            variance += share * (FilterConstants.AUDIENCE_ERROR + AUDIENCE * unlearned)
        self.state.settled[arms] = scale.link(present.mean[arms]) - beliefs.level.value
        self.state.settled_width[arms] = np.sqrt(variance)

    def _weigh(self, rows: Hypotheses) -> None:
        """Bayes's rule, jointly for the level's speed and each arm's hypotheses. Moves them all to the new level."""
        watched = self.present.pulled[self.arms].nonzero()[0]
        if not (len(watched) and self.present.watching):
            return
        if len(watched) > FilterConstants.LEVEL_ARMS:
            watched = watched[np.argsort(-self.pulls[watched])]
        busiest, others = watched[: FilterConstants.LEVEL_ARMS], watched[FilterConstants.LEVEL_ARMS :]
        level, step, seen = self.beliefs.level, self.present.step, self._sample(rows, busiest)
        move, variance, cost = level.proposals(
            self.scale, seen.mean[0], seen.worth[0], seen.pulls, seen.total, self.noise[busiest], step
        )
        chances, log_likelihood = self._bayes(seen, step * move)
        moved = level.settle(move, variance, cost + log_likelihood, step)
        rows.chance[:, busiest] = (level.filters[0] @ chances.reshape(len(move), -1)).reshape(seen.chance.shape)
        if len(others):
            rows.chance[:, others] = self._bayes(self._sample(rows, others), np.array([moved]))[0][0]
        rows.mean[:], rows.worth[:] = self.scale.shifted(rows.mean, rows.worth, moved)

    def _sample(self, rows: Hypotheses, places: Array) -> _Sample:
        chance, mean, worth = (row.take(places, axis=1) for row in rows[:3])
        pulls, total = self.pulls[places], self.total[places]
        # Rewards that vary more among themselves than the arm's used to, as rare prizes do, say that much less.
        noise = np.maximum(self.noise[places], self.m2[places] / pulls)
        if prior := self._population_prior:
            added = prior[1] * (rows.time.take(places, axis=1) == 0)
            mean, worth = mean + (prior[0] - mean) * added / (worth + added + 1e-300), worth + added
        if self.step.any_restricted:
            mean, worth = self.scale.shifted(mean, worth, self.audience[places])
            error = self.restricted[places] * FilterConstants.AUDIENCE_ERROR * self.present.step**2
            say = 1 / (1 + pulls * self.scale.information(mean[0], noise) * error)
            pulls, total = pulls * say, total * say
        return _Sample(chance, mean, worth, pulls, total, noise)

    @cached_property
    def _population_prior(self) -> tuple[float, float] | None:
        """The mean and worth of what the other arms say of one that has never changed."""
        scale, present = self.scale, self.present
        if present.pulled.sum() < FilterConstants.MANY_ARMS:
            return None
        if (priors := fitted_priors(scale.model, scale.evidence(present.mean, present.worth, present.m2))) is None:
            return None
        noise = scale.variance(priors.mean[:1], np.full(1, present.step**2))[0]
        return priors.mean[0], min(noise / priors.variance[0], FilterConstants.MOST_SHRINKING)

    def _bayes(self, seen: _Sample, moves: Array) -> tuple[Array, Array]:
        """For each of these moves of the level: the hypotheses' new chances, and the log-likelihood of the rewards."""
        mean, worth = self.scale.shifted(seen.mean, seen.worth, moves[:, None, None])
        fit = self.scale.log_likelihood(mean, worth, seen.pulls, seen.total, seen.noise)
        best = np.where(seen.chance > 0, fit, -np.inf).max(axis=1, keepdims=True)
        joint = seen.chance * np.exp(np.minimum(np.maximum(fit - best, -FilterConstants.MOST_NATS * seen.pulls), 0))
        marginal = joint.sum(axis=1, keepdims=True)
        return joint / marginal, (best + np.log(marginal)).sum(axis=(1, 2))

    def _learn(self, rows: Hypotheses, unsure: Array) -> Array:
        """Add the rewards to each hypothesis: as they are until it is as sure as the level is, and then by contrast.

        Returns the score by which each arm's likeliest hypothesis has moved.
        """
        scale, arms, pulls, restricted = self.scale, self.arms, self.pulls, self.restricted
        expected = scale.shifted(rows.mean, rows.worth, self.audience)[0] if self.step.any_restricted else rows.mean
        miss, new = self.total / pulls - expected, rows.worth < 1
        scatter = self.m2 + ~new * miss**2 * (rows.worth * pulls / (rows.worth + pulls))
        if self.step.any_restricted:
            # A pull says more of a rate where its audience brings that nearer to a half.
            exchange = scale.slope(expected) / scale.slope(rows.mean)
            pulls, miss = pulls * exchange, miss / exchange
        # How much is taken must not depend on what it says, unless nothing at all was known.
        whole = pulls + rows.worth
        guess = np.where(new, scale.possible(rows.mean + miss * (pulls / whole), whole), rows.mean)
        room = 1 / (unsure * scale.information(guess, self.noise) + 1e-100) - rows.worth
        direct = np.minimum(np.maximum(room, new), pulls)
        worth = rows.worth + direct
        mean = scale.possible(rows.mean + miss * direct / worth, worth)

        means, worths = self.present.mean.copy(), self.present.worth + self.step.rewards.pulls
        means[arms] = mean[0]
        score, contested = (row[arms] for row in self.step.contrasts(means))
        # As if the arms had always had the shares that they have of all that is known, as independent beliefs must.
        weight = np.minimum(
            contested / np.maximum(1 - worths[arms] / worths.sum(), 1e-9), self.pulls * (1 - restricted)
        )
        rest = 1 - direct / pulls
        worth += rest * weight
        moved = (1 - restricted) * miss[0] * direct[0] + rest[0] * score
        mean += rest * (score - contested * (mean - mean[0])) / worth

        # The noise is measured on all the rewards, whatever they are worth for the mean.
        measured = np.maximum(rows.worth - 1, 0) + self.pulls
        rows.m2[:] = (rows.m2 + scatter) / np.maximum(measured - new, 1) * np.maximum(worth - 1, 0)
        rows.seen_at[:] += (self.beliefs.level.value - rows.seen_at) * ((worth - rows.worth) / worth)
        rows.paired[:] = (rows.paired * rows.worth + restricted * direct) / worth
        rows.mean[:], rows.worth[:] = scale.possible(mean, worth), worth
        return np.bincount(arms, moved, len(means))

    def _learn_from_pairs(self, applied: Array) -> None:
        """A Newton step on the restricted decisions, in which an arm pulls along those that it was compared with."""
        beliefs, scale, step, size = self.beliefs, self.scale, self.step, len(self.beliefs)
        rows, means = Hypotheses(*beliefs.hypotheses), beliefs.present.mean
        self._follow_audiences(means)
        score, halves = step.pair_contrasts(means, self.state.audience)
        added = ((step.by_arm(halves) + step.by_rival(halves)) / scale.slope(means)) * (rows.worth > 0)
        worth = rows.worth + added + 1e-300
        change = (score - added * (rows.mean - rows.mean[0])) * (rows.worth > 0) / np.maximum(worth, 1)
        rows.m2[:] += added * beliefs.present.noise
        rows.paired[:] += (1 - rows.paired) * (added / worth)
        rows.worth[:] += added
        rows.mean[:] = scale.possible(rows.mean + change, worth)
        if size <= MOST_COUPLED:
            pairs = np.bincount(step.arm * size + step.rival * step.paired, halves, size * size).reshape(size, size)
            beliefs.pairs = pairs + pairs.T + (beliefs.pairs if len(beliefs.pairs) else 0)
            precision = beliefs.joint_precision(means, rows.worth[0], rows.paired[0])
            precision += (FilterConstants.DAMPING * np.eye(size) + 1) / size
            # What solving for all arms at once adds to solving for each alone.
            along = np.linalg.solve(precision, score + applied) - (score + applied) / precision.diagonal()
            along = along if scale.linear else np.clip(along, -1, 1)
            rows.mean[:], rows.worth[:] = scale.shifted(rows.mean, rows.worth, along)
        beliefs.invalidate()

    def _follow_audiences(self, means: Array) -> None:
        scale, audience = self.scale, self.state.audience
        error, offered = self.step.audience_errors(means, audience)
        slope = np.maximum(scale.slope(means), scale.slope(scale.inverse(scale.link(means) + audience)))
        memory = offered + min(FilterConstants.MEMORY, 0.1 * self.beliefs.decisions)
        change, gain = error / (slope * memory), offered / memory
        audience += change if scale.linear else np.clip(change, -1, 1)
        if self.beliefs.unrestricted < FilterConstants.FEW and offered.any():
            audience -= gain * (audience @ offered / (gain @ offered + 1e-300))

    def _announce(self, arms: Array) -> None:
        """List those of these arms' changes that are significant. Settle them, so that each is listed once."""
        beliefs, scale, state, level = self.beliefs, self.scale, self.state, self.beliefs.level
        rows, top = Hypotheses(*beliefs.hypotheses), Hypotheses(*beliefs.hypotheses[:, 0, arms])
        before, noise = scale.inverse(state.settled[arms] + level.value), self.present.noise[arms]
        unsure = state.settled_width[arms] ** 2 + RandomWalkConstants.LAG * level.variance * self.present.step**2
        # The likelihood-ratio test that both beliefs are of one mean, which is sought between them.
        moved = (scale.link(top.mean) - scale.link(before)) * np.linspace(0, 1, 32)[:, None]
        misfit = 2 * top.worth * scale.divergence(top.mean, scale.inverse(scale.link(before) + moved), noise)
        significant = (misfit + moved**2 / (unsure + 1e-300)).min(axis=0) >= FilterConstants.SIGNIFICANT**2
        # If the arm is by now far better known than it was, no more rewards can show that it has changed.
        corrected = top.worth * scale.information(top.mean, noise) * unsure > FilterConstants.SIGNIFICANT**2
        for place in (significant | corrected).nonzero()[0]:
            arm, kind, time = arms[place], top.kind[place], top.time[place]
            if significant[place] and kind != ChangeKind.LEFT_BEHIND:
                # What it was after its previous change is better known now than it was then.
                beliefs.changes[np.flatnonzero(beliefs.changes[:, 0] == arm)[-1:], 3] = before[place]
                change = [arm, time, before[place], top.mean[place]]
                beliefs.changes = np.vstack([beliefs.changes, change])[-FilterConstants.MOST_CHANGES :]
                beliefs.upsets += state.traffic[arm] * (kind != ChangeKind.BACK)
                state.upsets[arm] = beliefs.upsets
            if kind != ChangeKind.LEFT_BEHIND:
                beliefs.head_to_head.forget(arm)
            if significant[place]:
                state.changed[arm], beliefs.changed_at = time, beliefs.decisions
            rows.kind[rows.chance[:, arm] > 1e-3, arm] = SETTLED
            if len(beliefs.pairs):
                beliefs.pairs[arm] = beliefs.pairs[:, arm] = rows.paired[:, arm] = 0
