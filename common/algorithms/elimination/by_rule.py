"""Algorithms 1 and 2 of the paper, with the length of a phase and the margin left to a `Rule`."""

from dataclasses import dataclass, replace

import numpy as np

from brigand.common.algorithms.elimination.checked_rule import LAST_IDLE_PHASE, CheckedRule
from brigand.common.algorithms.elimination.protocol import ELIMINATED, EliminationProtocol, Reports, Task
from brigand.common.algorithms.elimination.rules import Rule, Standing
from brigand.common.algorithms.interface import AgentView, Fleet
from brigand.common.errors import InputError
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.packing import (
    EvidenceBuffer,
    checked_pulls,
    joined_counts,
    numbers,
    pack_counts,
    pack_rows,
    unpack_counts,
    unpack_evidence,
)
from brigand.common.stats.reward_models import Bounded
from brigand.proto.algorithms_pb2 import EliminationDirective, EliminationReport
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.rounds_pb2 import Report

# A rule's margins count only real pulls. At full strength a prior draws the samples together, and so puts off every
# elimination, at a cost of about a tenth more regret.
PRIOR_WIDENING = 100


@dataclass(slots=True)
class PosteriorSamples:
    """One sample of each of some arms (line 13)."""

    rule: Rule
    standing: Standing
    samples: Array

    def largest(self) -> tuple[int, float, float]:
        """The place of the largest sample, the sample, and the variance of one reward of its arm."""
        place = int(self.samples.argmax())
        return place, float(self.samples[place]), float(self.standing.posterior.noise[place])

    def survivors(self, theta: float, theta_noise: float) -> Array:
        """Line 16: those with θ + margin ≥ θ*."""
        self.standing.theta_noise = theta_noise
        return np.asarray(self.samples + np.maximum(self.rule.margins(self.standing, theta), 0) >= theta)


class RuleElimination(EliminationProtocol):
    def __init__(self, rule: type[Rule], definition: Definition) -> None:
        super().__init__(definition)
        made = rule(self.agents, self.arms, self.horizon)
        self._rule = CheckedRule(made) if self.settings.rule else made
        self.trial_per_pull = made.trial_per_pull
        initial = self.priors.initial
        self._widened_priors = initial and replace(initial, variance=PRIOR_WIDENING * initial.variance)
        # On an agent: the arms held; and for each, all that is known, the latest phase's part of it, and the trials.
        self._held: Array = np.arange(0)
        self._known = self._latest = self._trials = Evidence.empty(0)
        self._noise = 0.0
        self._dropped: list[int] = []
        self._unsent_trials = EvidenceBuffer()
        self._draw: PosteriorSamples | None = None

    def _sample(
        self, phase: int, arms: Array, seen: Evidence, clock: int, noise: float, rng: np.random.Generator
    ) -> PosteriorSamples:
        """`seen` is the arms' evidence, or their trials under a rule that makes one a phase."""
        priors, pulls_left = self._widened_priors, self.agents * (self.horizon - clock)
        posterior = self.model.posterior(seen, None if priors is None else priors[arms], noise)
        span = 1.0 if isinstance(self.model, Bounded) else 2 * (noise or self.model.noise(seen)) ** 0.5
        standing = Standing(phase, seen.pulls, self.model.scores(seen), posterior, pulls_left, span)
        return PosteriorSamples(self._rule, standing, self._rule.samples(standing, rng))

    def _trial(self, batch: Evidence, rng: np.random.Generator) -> Evidence:
        """One Bernoulli trial on the mean of each arm that was pulled, as if that were a single pull."""
        pulled = (batch.pulls > 0).astype(float)
        won = rng.random(len(batch)) < self.model.levels(batch)
        return Evidence(pulled, pulled * np.where(won, self.model.high, self.model.low), np.zeros(len(batch)))

    # The agent's side.

    def agent_step(self, agent: AgentView, message: EliminationDirective | None) -> EliminationReport:
        if message is None:
            steps = 0 if agent.round else self.horizon // (self.agents * self.arms)
            return self._hand_in(agent, unfinished=self._burn_in(agent, steps) if steps else 0)
        if self._draw and message.HasField("theta"):
            self._drop_all_but(self._draw.survivors(message.theta, message.theta_noise))
        self._draw = None
        if message.HasField("deal"):
            self._hold(*unpack_counts(message.deal.counts))
            self._trials = unpack_counts(message.deal.trials)[1].padded(len(self._held))
            self._noise = message.deal.noise
        if message.task == Task.FILL_ORDER:
            agent.pull(message.order.arms[:], message.order.pulls[:])
            return self._hand_in(agent)
        round_robin = self._rule.plays_unfinished_phase or agent.real
        played = self._play(agent, message.phase, until=self.horizon, round_robin=round_robin)
        if message.task == Task.HAND_IN:
            return self._hand_in(agent)
        if not played:
            return EliminationReport(held=len(self._held))
        self._draw = self._sample_held(agent, message.phase)
        place, sample, noise = self._draw.largest()
        return EliminationReport(sample=sample, arm=self._held[place], held=len(self._held), noise=noise)

    def agent_finish(self) -> EliminationReport:
        trials = self._unsent_trials.take() if self._rule.trial_per_phase else None
        report, self._dropped = EliminationReport(dropped=self._dropped, trials=trials), []
        return report

    def _hand_in(self, agent: AgentView, unfinished: int = 0) -> EliminationReport:
        agent.hand_in()
        report = self.agent_finish()
        report.phase = unfinished
        return report

    def _burn_in(self, agent: AgentView, steps: int) -> int:
        """Algorithm 1: eliminate alone. Returns the phase that was left unfinished."""
        self._hold(np.arange(self.arms))
        phase = 1
        while len(self._held) > 1 and self._play(agent, phase, until=steps, round_robin=True):
            draw = self._sample_held(agent, phase)
            draw.standing.judges = self.agents
            self._drop_all_but(draw.survivors(*draw.largest()[1:]))
            phase += 1
        if len(self._held) == 1 and agent.clock < steps and not agent.real:
            agent.pull(self._held, steps - agent.clock)
        return phase

    def _play(self, agent: AgentView, phase: int, *, until: int, round_robin: bool) -> bool:
        """Make a phase's pulls (line 9). True if it was played in full and there are arms to judge."""
        if not len(self._held) or agent.stopped:
            return False
        steps = until - agent.clock
        quota = np.minimum(self._rule.quota(phase, self._known.pulls), steps + 1)
        fits = quota.sum() <= steps
        if not fits and round_robin:
            quota = np.diff(np.round(quota.cumsum() * (steps / quota.sum())), prepend=0)
        elif not fits:
            quota = steps * (np.arange(len(quota)) == self.model.posterior(self._known).mean.argmax())
        self._latest = agent.pull(self._held, quota)
        self._known += self._latest
        if agent.given_up:
            self._keep(~np.isin(self._held, list(agent.given_up)))
        return bool(fits and len(self._held) and not agent.stopped)

    def _sample_held(self, agent: AgentView, phase: int) -> PosteriorSamples:
        seen = self._known
        if self._rule.trial_per_phase:
            trials = self._trial(self._latest, agent.rng)
            self._unsent_trials.add(self._held, trials)
            seen = self._trials = self._trials + trials
        return self._sample(phase, self._held, seen, agent.clock, self._noise, agent.rng)

    def _hold(self, arms: Array, known: Evidence | None = None) -> None:
        self._latest = self._trials = Evidence.empty(len(arms))
        self._held, self._known = arms, known or self._latest

    def _drop_all_but(self, survivors: Array) -> None:
        if not survivors.all():
            self._dropped += self._held[~survivors].tolist()
            self._keep(survivors)

    def _keep(self, kept: Array) -> None:
        self._held, self._known = self._held[kept], self._known[kept]
        self._trials, self._latest = self._trials[kept], self._latest[kept]

    # The coordinator's side. Its trials are those of all arms.

    def load(self, saved: bytes) -> None:
        super().load(saved)
        self._trials = unpack_evidence(self.stored.trials).padded(self.arms if self._rule.trial_per_phase else 0)

    def save(self) -> bytes:
        self.stored.trials = pack_rows(self._trials.rows)
        return super().save()

    def check(self, report: EliminationReport, envelope: Report, rank: int, *, answers_step: bool) -> None:
        super().check(report, envelope, rank, answers_step=answers_step)
        # The built-in rules' phases grow geometrically, but a user's may be one pull long.
        if report.phase > LAST_IDLE_PHASE + (envelope.clock + 1 if self.settings.rule else 0):
            raise InputError("it is in a later phase than can be")
        if checked_pulls(report.trials, self.arms, self.model) > envelope.clock:
            raise InputError("it has more trials than steps")

    def coordinator_step(self, fleet: Fleet, reports: Reports) -> None:
        if self._rule.trial_per_phase:
            arms, trials = joined_counts([report.trials for report in reports.values()])
            self._trials += trials.grouped(arms, self.arms)
        super().coordinator_step(fleet, reports)

    def _unite_survivors(self, fleet: Fleet, reports: Reports) -> None:
        """Lines 4 and 5: an arm is out only if every agent dropped it."""
        fleet.record.held.extend(self.arms - len(report.dropped) for report in reports.values())
        dropped = numbers([arm for report in reports.values() for arm in report.dropped])
        self.holders[np.bincount(dropped, minlength=self.arms) == len(reports)] = ELIMINATED

    def _send_theta(self, fleet: Fleet, sampled: list[EliminationReport]) -> None:
        directive = self._directive()
        if sampled:
            best = max(sampled, key=lambda report: report.sample)
            fleet.record.theta = directive.theta = best.sample
            fleet.leader, directive.theta_noise = best.arm, best.noise
        fleet.send(directive)

    def _played(self, fleet: Fleet) -> Array:
        """The arms that were played in this phase by an agent that is still here, and whose calls work."""
        if self.stored.task == Task.FILL_ORDER:
            played = np.unique(numbers([arm for rank in fleet.ranks for arm in fleet.last_sent(rank).order.arms]))
        else:
            played = np.flatnonzero(np.isin(self.holders, fleet.ranks))
        return np.asarray(played[fleet.usable[played] & (fleet.totals.pulls[played] > 0)])

    def _judge(self, fleet: Fleet) -> None:
        if len(played := self._played(fleet)) < 2:
            return
        seen = fleet.totals[played]
        if self._rule.trial_per_phase:
            seen = self._trials[played] = self._trials[played] + self._trial(seen, fleet.rng)
        draw = self._sample(self.stored.phase, played, seen, fleet.clock, self.model.noise(fleet.totals), fleet.rng)
        _, fleet.record.theta, theta_noise = draw.largest()
        self.holders[played[~draw.survivors(fleet.record.theta, theta_noise)]] = ELIMINATED

    def _best_first(self, fleet: Fleet, alive: Array) -> Array:
        if not fleet.totals.pulls.any() and self.horizon * self.agents < self.arms:
            return fleet.rng.permutation(alive)  # Or else the rows that come first would get the few pulls.
        return np.asarray(alive[np.argsort(-self.model.posterior(fleet.totals[alive]).mean, kind="stable")])

    def _allocate(self, fleet: Fleet, alive: Array, phase: int) -> None:
        while not (quota := self._rule.quota(phase, fleet.totals.pulls[alive])).any():
            phase += 1
        self.stored.phase = phase
        if len(alive) < len(fleet.ranks):
            self._share(fleet, alive, quota)
            return
        self.stored.task, noise = Task.SAMPLE, self.model.noise(fleet.totals)
        for rank, hand in self._deal(fleet, alive).items():
            directive = self._directive()
            directive.deal.counts.CopyFrom(pack_counts(hand, fleet.totals[hand]))
            directive.deal.noise = noise
            if self._rule.trial_per_phase:
                directive.deal.trials.CopyFrom(pack_counts(hand, self._trials[hand]))
            fleet.send(directive, to=rank)

    def _share(self, fleet: Fleet, alive: Array, quota: Array) -> None:
        """With fewer arms than agents, each agent plays part of one arm's phase."""
        steps, sharers = self.horizon - fleet.clock, self._sharers(quota, len(fleet.ranks))
        parts = np.ceil(quota / sharers)
        if parts.max() > steps and not (self._rule.plays_unfinished_phase or fleet.real):
            fleet.finish(alive[0])
            return
        self.stored.task = Task.FILL_ORDER
        for rank, arm, pulls in zip(fleet.ranks, alive.repeat(sharers), parts.repeat(sharers), strict=True):
            directive = self._directive()
            directive.order.arms.append(arm)
            directive.order.pulls.append(int(min(pulls, steps)))
            fleet.send(directive, to=rank)
