"""One step of the filter: weigh the hypotheses and the level, learn from the rewards, and announce what has changed."""

import numpy as np

from brigand.common.live.inference import changepoints
from brigand.common.live.inference.baseline import RandomWalkConstants
from brigand.common.live.inference.beliefs import MOST_COUPLED, ArmState, Beliefs
from brigand.common.live.inference.changepoints import KINDS, SETTLED, ChangeKind, HazardConstants, Hypotheses
from brigand.common.live.inference.comparison import TrafficBatch
from brigand.common.stats.evidence import Array


class FilterConstants:
    # One reward is worth at most this many nats between two hypotheses, so that no outlier is taken for a change.
    MOST_NATS = 4.0
    # Changes are looked for in at most this many arms in one step.
    MOST_WATCHED = 1024
    # A change is announced at this chance, if the arm has moved by this many standard errors.
    SURE, SIGNIFICANT, MOST_CHANGES = 0.99, 3.0, 200
    # The decisions over which the recent traffic, and an arm's audience, are averaged.
    MEMORY = 200.0
    # Variances in natural steps: of what an audience adds, which limits what is learned other than by contrast, and of
    # the error in its estimate, which limits how soon a change in the visitors is taken for one in the arm.
    AUDIENCE, AUDIENCE_ERROR = 1.0, 0.12
    # With a smaller share of unrestricted decisions than this, audiences are measured against their own average.
    FEW = 0.01
    # Precision that holds each arm where it is in a Newton step, since the arms' common value may be wholly unknown.
    DAMPING = 1.0


def observe(beliefs: Beliefs, step: TrafficBatch) -> None:
    if step.rewards.pulls.any():
        _Update(beliefs, step).run()


class _Update:
    """`arms` were pulled in this step. `table` has their hypotheses, and `pulls`, `total` and `m2` their rewards."""

    def __init__(self, beliefs: Beliefs, step: TrafficBatch) -> None:
        self.beliefs, self.step, self.scale, self.state = beliefs, step, beliefs.scale, ArmState(*beliefs.state)
        seen, scale = step.rewards, beliefs.scale
        arms, self.count = np.flatnonzero(seen.pulls), float(seen.pulls.sum())
        if scale.linear and (blank := ~beliefs.pulled).any():
            beliefs.hypotheses[1, blank] = seen.total.sum() / self.count
            beliefs.changed()
        self.arms, self.present, self.noise = arms, beliefs.present, beliefs.present.noise[arms]

        # The rewards as they would have been at the step's average level.
        self.pulls, self.m2 = seen.pulls[arms], seen.m2[arms]
        # An arm that is hardly known yet must not pass for a good or a bad time, so it is expected to be average.
        average = seen.total.sum() / self.count
        known = self.present.worth * scale.slope(scale.possible(np.array(average), np.array(self.count)))
        self.total = (seen.total - step.timing(average + (self.present.mean - average) * known / (known + 2)))[arms]
        if not scale.linear:
            self.total = np.minimum(np.maximum(self.total, 0), self.pulls)
        # The share of them that were restricted, and so how far their audience lies above the average.
        self.restricted = self.audience = step.restricted[arms] / self.pulls
        if self.restricted.any():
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
        unsure = (beliefs.level.variance + FilterConstants.AUDIENCE * self.restricted) * self.present.step**2

        kept, exposure = beliefs.hypotheses.shape[2], beliefs.exposure(arms)
        table = beliefs.with_newborn(arms, exposure * changepoints.hazards(*beliefs.tallies)[arms])
        rows = Hypotheses(*table)
        rows.time[:, kept:], rows.born[:, kept:] = self.step.start, beliefs.decisions - count
        counted = rows.chance * (np.arange(table.shape[2]) < kept)
        self._weigh(rows)
        # Online expectation-maximization: the expected number of changes moves as the chances of its hypotheses do.
        tallies = beliefs.tallies[:, arms] * np.exp(-exposure[:, :1] / HazardConstants.MEMORY)
        found = np.einsum("ah,ahk->ak", rows.chance - counted, rows.kind[..., None] == KINDS)
        beliefs.tallies[:, arms] = np.maximum(tallies[0] + found, 0), tallies[1] + exposure

        table = changepoints.pruned(table, kept, self.scale, self.noise)
        score = self._learn(Hypotheses(*table), unsure)
        beliefs.hypotheses[:, arms] = table
        state.pulled_at[arms], state.level[arms] = beliefs.decisions, beliefs.level.value
        state.upsets[arms] = beliefs.upsets
        state.traffic[:] += (self.step.rewards.pulls / count - state.traffic) * recency
        beliefs.changed()
        if self.restricted.any() or len(beliefs.pairs):
            self._learn_from_pairs(score)
        for arm in arms[(table[0] * (Hypotheses(*table).kind != SETTLED)).sum(axis=1) > FilterConstants.SURE]:
            self._announce(arm)

    def _note_settled(self) -> None:
        arms = self.arms[Hypotheses(*self.beliefs.hypotheses).kind[self.arms, 0] == SETTLED]
        mean, noise = self.present.mean[arms], self.present.noise[arms]
        self.state.settled[arms] = self.scale.link(mean) - self.beliefs.level.value
        self.state.settled_width[arms] = (
            self.present.worth[arms] * self.scale.information(mean, noise) + 1e-100
        ) ** -0.5

    def _weigh(self, rows: Hypotheses) -> None:
        """Bayes's rule, jointly for the level's speed and each arm's hypotheses. Moves them all to the new level."""
        scale, step, level = self.scale, self.present.step, self.beliefs.level
        watched = np.flatnonzero(self.beliefs.pulled[self.arms] & self.beliefs.watching)
        if not len(watched):
            return
        if len(watched) > FilterConstants.MOST_WATCHED:
            watched = watched[np.argsort(-self.pulls[watched])[: FilterConstants.MOST_WATCHED]]
        pulls, total, noise, chance = (
            self.pulls[watched],
            self.total[watched],
            self.noise[watched],
            rows.chance[watched],
        )
        mean, worth = rows.mean[watched], rows.worth[watched]
        # Rewards that vary more among themselves than the arm's used to, as rare prizes do, say that much less.
        wild = np.maximum(noise, self.m2[watched] / pulls)
        if self.restricted.any():
            mean, worth = scale.shifted(mean, worth, self.audience[watched, None])
            error = self.restricted[watched] * FilterConstants.AUDIENCE_ERROR * step**2
            say = 1 / (1 + pulls * scale.information(mean[:, 0], wild) * error)
            pulls, total = pulls * say, total * say

        move, variance, cost = level.proposals(scale, mean[:, 0], worth[:, 0], pulls, total, noise, step)
        mean, worth = scale.shifted(mean, worth, step * move[:, None, None])
        fit = scale.log_likelihood(mean, worth, pulls[:, None], total[:, None], wild[:, None])
        best = np.where(chance > 0, fit, -np.inf).max(axis=2, keepdims=True)
        joint = chance * np.exp(np.minimum(np.maximum(fit - best, -FilterConstants.MOST_NATS * pulls[:, None]), 0))
        marginal = joint.sum(axis=2, keepdims=True)
        moved = level.settle(move, variance, cost + (best + np.log(marginal)).sum(axis=(1, 2)), step)
        rows.chance[watched] = np.einsum("r,rah->ah", level.filters[0], joint / marginal)
        rows.mean[:], rows.worth[:] = scale.shifted(rows.mean, rows.worth, moved)

    def _learn(self, rows: Hypotheses, unsure: Array) -> Array:
        """Add the rewards to each hypothesis: as they are until it is as sure as the level is, and then by contrast.

        Returns the score by which each arm's likeliest hypothesis has moved.
        """
        scale, arms, pulls = self.scale, self.arms, self.pulls[:, None]
        expected = scale.shifted(rows.mean, rows.worth, self.audience[:, None])[0] if self.audience.any() else rows.mean
        miss = self.total[:, None] / pulls - expected
        scatter = self.m2[:, None] + (rows.worth >= 1) * miss**2 * (rows.worth * pulls / (rows.worth + pulls))
        # A pull says more of a rate where its audience brings that nearer to a half.
        exchange = scale.slope(expected) / scale.slope(rows.mean)
        pulls, miss = pulls * exchange, miss / exchange
        gain = pulls / (pulls + rows.worth)
        # How much is taken must not depend on what it says, unless nothing at all was known.
        guess = np.where(rows.worth < 1, scale.possible(rows.mean + miss * gain, pulls + rows.worth), rows.mean)
        information = scale.information(guess, self.noise[:, None])
        room = 1 / (unsure[:, None] * information + 1e-100) - rows.worth
        direct = np.minimum(np.maximum(room, rows.worth < 1), pulls)
        worth = rows.worth + direct
        mean = scale.possible(rows.mean + miss * direct / worth, worth)

        means, worths = self.present.mean.copy(), self.present.worth + self.step.rewards.pulls
        means[arms] = mean[:, 0]
        score, contested = (row[arms, None] for row in self.step.contrasts(means))
        # As if the arms had always had the shares that they have of all that is known, as independent beliefs must.
        weight = np.minimum(
            contested / np.maximum(1 - worths[arms, None] / worths.sum(), 1e-9),
            (self.pulls * (1 - self.restricted))[:, None],
        )
        rest = 1 - direct / pulls
        worth += rest * weight
        restricted = self.restricted[:, None]
        moved = (1 - restricted) * miss * direct + rest * score
        mean += rest * (score - contested * (mean - mean[:, :1])) / worth

        added = worth - rows.worth
        # The noise is measured on all the rewards, whatever they are worth for the mean.
        measured = np.maximum(rows.worth - 1, 0) + self.pulls[:, None]
        noise = (rows.m2 + scatter) / np.maximum(measured - (rows.worth < 1), 1)
        rows.m2[:] = noise * np.maximum(worth - 1, 0)
        rows.seen_at[:] += (self.beliefs.level.value - rows.seen_at) * (added / worth)
        rows.paired[:] = (rows.paired * rows.worth + restricted * direct) / worth
        rows.mean[:], rows.worth[:] = scale.possible(mean, worth), worth
        return np.bincount(arms, moved[:, 0], len(means))

    def _learn_from_pairs(self, applied: Array) -> None:
        """A Newton step on the restricted decisions, in which an arm pulls along those that it was compared with."""
        beliefs, scale, step, size = self.beliefs, self.scale, self.step, len(self.beliefs)
        rows, means = Hypotheses(*beliefs.hypotheses), beliefs.present.mean
        self._follow_audiences(means)
        score, halves = step.pair_contrasts(means, self.state.audience)
        added = ((step.by_arm(halves) + step.by_rival(halves)) / scale.slope(means))[:, None] * (rows.worth > 0)
        worth = rows.worth + added + 1e-300
        change = (score[:, None] - added * (rows.mean - rows.mean[:, :1])) * (rows.worth > 0) / np.maximum(worth, 1)
        rows.m2[:] += added * beliefs.present.noise[:, None]
        rows.paired[:] += (1 - rows.paired) * (added / worth)
        rows.worth[:] += added
        rows.mean[:] = scale.possible(rows.mean + change, worth)
        if size <= MOST_COUPLED:
            pairs = np.bincount(step.arm * size + step.rival * step.paired, halves, size * size).reshape(size, size)
            beliefs.pairs = pairs + pairs.T + (beliefs.pairs if len(beliefs.pairs) else 0)
            precision = beliefs.joint_precision(means, rows.worth[:, 0], rows.paired[:, 0])
            precision += FilterConstants.DAMPING * np.eye(size)
            # What solving for all arms at once adds to solving for each alone.
            along = np.linalg.solve(precision, score + applied) - (score + applied) / precision.diagonal()
            along = along if scale.linear else np.clip(along, -1, 1)
            rows.mean[:], rows.worth[:] = scale.shifted(rows.mean, rows.worth, along[:, None])
        beliefs.changed()

    def _follow_audiences(self, means: Array) -> None:
        scale, audience = self.scale, self.state.audience
        error, offered = self.step.audience_errors(means, audience)
        slope = np.maximum(scale.slope(means), scale.slope(scale.inverse(scale.link(means) + audience)))
        memory = offered + min(FilterConstants.MEMORY, 0.1 * self.beliefs.decisions)
        change, gain = error / (slope * memory), offered / memory
        audience += change if scale.linear else np.clip(change, -1, 1)
        if self.beliefs.unrestricted < FilterConstants.FEW and offered.any():
            audience -= gain * (audience @ offered / (gain @ offered + 1e-300))

    def _announce(self, arm: int) -> None:
        """Note a change that has become sure. Its hypotheses are then settled, so that it is noted once."""
        beliefs, scale, level = self.beliefs, self.scale, self.beliefs.level.value
        rows, top = Hypotheses(*beliefs.hypotheses[:, arm]), Hypotheses(*beliefs.hypotheses[:, arm, :1])
        before, noise = scale.inverse(self.state.settled[[arm]] + level), self.present.noise[[arm]]
        unsure = (
            self.state.settled_width[arm] ** 2 + RandomWalkConstants.LAG * beliefs.level.variance * self.present.step**2
        )
        pulls = 1 / (1 / top.worth + unsure * scale.information(before, noise))
        apart = np.minimum(scale.divergence(top.mean, before, noise), scale.divergence(before, top.mean, noise))
        if 2 * pulls * apart < FilterConstants.SIGNIFICANT**2:
            return
        if top.kind != ChangeKind.LEFT_BEHIND:
            # What it was after its previous change is better known now than it was then.
            beliefs.changes[np.flatnonzero(beliefs.changes[:, 0] == arm)[-1:], 3] = before
            change = [arm, top.time[0], before[0], top.mean[0]]
            beliefs.upsets += self.state.traffic[arm] * (top.kind[0] != ChangeKind.BACK)
            self.state.upsets[arm] = beliefs.upsets
            beliefs.changes = np.vstack([beliefs.changes, change])[-FilterConstants.MOST_CHANGES :]
        self.state.changed[arm], beliefs.changed_at = top.time[0], beliefs.decisions
        rows.kind[rows.chance > 1e-3] = SETTLED
        if len(beliefs.pairs):
            beliefs.pairs[arm] = beliefs.pairs[:, arm] = rows.paired[:] = 0
