"""An agent's part in an experiment played in rounds: a directive goes in, pulls are made, a report comes out.

No socket, disk or clock: gRPC and the simulator drive the same objects.
"""

import numpy as np

from brigand.agent.sources.base import Source
from brigand.common.algorithms.elimination_step import Draw, EliminationStep
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.packing import numbers, pack_counts, unpack_counts
from brigand.common.stats.random_streams import POLICY, random_stream
from brigand.proto.experiment_pb2 import Counts
from brigand.proto.rounds_pb2 import Deal, Directive, Report, Welcome


def make_policy(welcome: Welcome, source: Source) -> "Policy":
    pooled = welcome.definition.settings.algorithm == "pooled"
    return (Policy if pooled else EliminationPolicy)(welcome, source)


class Unsent:
    """Batches of evidence that the coordinator has not had yet."""

    def __init__(self) -> None:
        self._batches: list[tuple[Array, Evidence]] = []

    def add(self, arms: Array, batch: Evidence) -> None:
        self._batches.append((arms, batch))

    def take(self) -> Counts:
        batches, self._batches = self._batches, []
        if len(batches) <= 1:
            return pack_counts(*batches[0]) if batches else Counts()
        arms, evidence = zip(*batches, strict=True)
        return pack_counts(*Evidence.joined(evidence).by_arm(np.concatenate(arms)))


class Policy:
    """Fills the coordinator's orders and hands in the counts, which is all that the pooled algorithm asks."""

    def __init__(self, welcome: Welcome, source: Source) -> None:
        self._uid, self._member = welcome.definition.uid, welcome.member
        self._source = source
        self._round, self._clock = welcome.round, welcome.clock
        self._unsent = Unsent()

    def open(self) -> Report:
        """The first report."""
        return self._signed(self._hand_in())

    def follow(self, directive: Directive) -> Report:
        self._round += 1
        if directive.clock > self._clock:
            self._catch_up(directive)
        return self._signed(self._carry_out(directive))

    def _catch_up(self, directive: Directive) -> None:
        self._clock = directive.clock

    def _carry_out(self, directive: Directive) -> Report:
        if directive.order.arms:
            self._pull(numbers(directive.order.arms), numbers(directive.order.pulls))
        return self._hand_in()

    def _pull(self, arms: Array, counts: Array) -> Evidence:
        batch = self._source.pull(arms, counts)
        self._unsent.add(arms, batch)
        self._clock += int(counts.sum())
        return batch

    def _hand_in(self) -> Report:
        return Report(counts=self._unsent.take())

    def _signed(self, report: Report) -> Report:
        report.experiment, report.member = self._uid, self._member
        report.round, report.clock = self._round, self._clock
        self._source.annotate(report)
        return report


class EliminationPolicy(Policy):
    """Algorithms 1 and 2 of the paper: a burn-in alone, then one maximum sample up and θ* down in each phase."""

    def __init__(self, welcome: Welcome, source: Source) -> None:
        super().__init__(welcome, source)
        self._step = EliminationStep(welcome.definition)
        self._rule = self._step.rule
        self._rng = random_stream(welcome.definition.settings.seed, POLICY, welcome.rank)
        self._burn_in_steps = welcome.burn_in
        # The arms held; and for each, all that is known here, the latest phase's part of it, and the phases' trials.
        self._held = np.arange(self._rule.arms if welcome.burn_in else 0)
        self._known = self._latest = self._trials = Evidence.empty(len(self._held))
        self._noise = 0.0
        self._dropped: list[int] = []
        self._unsent_trials = Unsent()
        self._draw: Draw | None = None

    def open(self) -> Report:
        unfinished = self._burn_in() if self._burn_in_steps else 0
        report = super().open()
        report.phase = unfinished
        return report

    def _burn_in(self) -> int:
        """Eliminate alone, and return the phase that was left unfinished."""
        steps, phase = self._burn_in_steps, 1
        while len(self._held) > 1 and self._play(phase, until=steps, round_robin=True):
            draw = self._sample(phase)
            draw.standing.judges = self._rule.agents
            self._keep(draw.survivors(*draw.largest()[1:]))
            phase += 1
        if len(self._held) == 1 and self._clock < steps and not self._source.real:
            self._pull(self._held, np.array([steps - self._clock]))
        return phase

    def _catch_up(self, directive: Directive) -> None:
        """Simulated steps all count toward regret, so those that the busiest agent had more are spent on the leader."""
        if not self._source.real:
            self._pull(np.array([directive.leader]), np.array([directive.clock - self._clock]))
        super()._catch_up(directive)

    def _carry_out(self, directive: Directive) -> Report:
        if self._draw and directive.HasField("theta"):
            self._keep(self._draw.survivors(directive.theta, directive.theta_noise))
        self._draw = None
        if directive.HasField("deal"):
            self._take(directive.deal)
        if directive.task not in (Directive.SAMPLE, Directive.HAND_IN):
            return super()._carry_out(directive)

        round_robin = self._rule.plays_unfinished_phase or self._source.real
        played = self._play(directive.phase, until=self._rule.horizon, round_robin=round_robin)
        if directive.task == Directive.HAND_IN:
            return self._hand_in()
        if not played:
            return Report(held=len(self._held))
        self._draw = self._sample(directive.phase)
        place, sample, noise = self._draw.largest()
        return Report(sample=sample, arm=self._held[place], held=len(self._held), noise=noise)

    def _play(self, phase: int, *, until: int, round_robin: bool) -> bool:
        """Make a phase's pulls. True if it was played in full and there are arms to judge."""
        if not len(self._held) or self._source.stopped:
            return False
        steps = until - self._clock
        quota = np.minimum(self._rule.quota(phase, self._known.pulls), steps + 1)
        fits = quota.sum() <= steps
        if not fits and round_robin:
            quota = np.diff(np.round(quota.cumsum() * (steps / quota.sum())), prepend=0)
        elif not fits:
            quota = steps * (np.arange(len(quota)) == self._step.model.posterior(self._known).mean.argmax())
        batch = self._pull(self._held, quota.astype(np.int64))
        self._known, self._latest = self._known + batch, batch
        if self._source.given_up:
            self._hold(~np.isin(self._held, list(self._source.given_up)))
        return bool(fits and len(self._held) and not self._source.stopped)

    def _sample(self, phase: int) -> Draw:
        seen, pulls_left = self._known, self._rule.agents * (self._rule.horizon - self._clock)
        if self._rule.trial_per_phase:
            trials = self._step.trials(self._latest, self._rng)
            self._unsent_trials.add(self._held, trials)
            seen = self._trials = self._trials + trials
        return self._step.draw(phase, self._held, seen, pulls_left=pulls_left, noise=self._noise, rng=self._rng)

    def _keep(self, survivors: Array) -> None:
        if not survivors.all():
            self._dropped += self._held[~survivors].tolist()
            self._hold(survivors)

    def _hold(self, kept: Array) -> None:
        self._held, self._known = self._held[kept], self._known[kept]
        self._trials, self._latest = self._trials[kept], self._latest[kept]

    def _take(self, deal: Deal) -> None:
        self._held, self._known = unpack_counts(deal.counts)
        self._trials = unpack_counts(deal.trials)[1].padded(len(self._held))
        self._noise = deal.noise

    def _hand_in(self) -> Report:
        report = Report(counts=self._unsent.take(), dropped=self._dropped)
        if self._rule.trial_per_phase:
            report.trials.CopyFrom(self._unsent_trials.take())
        self._dropped = []
        return report
