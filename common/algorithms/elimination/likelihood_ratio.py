"""The default elimination: the paper's protocol, with arms paced and dropped by their likelihood ratio against θ*.

Every agent also pulls the leader, the arm that θ* came from. That costs little regret, makes θ* precise, and measures
the machines against each other.
"""

import math

import numpy as np

from brigand.common.algorithms.elimination.protocol import ELIMINATED, SHARED, EliminationProtocol, Reports, Task
from brigand.common.algorithms.elimination.schedule import Constants, PullSchedule
from brigand.common.algorithms.interface import AgentView, Fleet
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.packing import pack_counts, pack_rows, unpack_counts, unpack_rows
from brigand.common.stats.posteriors import Posterior
from brigand.common.stats.random_streams import BURN_IN, random_stream
from brigand.common.stats.reward_models import ArmPriors
from brigand.common.stats.ties import best_first
from brigand.proto.algorithms_pb2 import Deal, EliminationDirective, EliminationReport, Order
from brigand.proto.experiment_pb2 import Definition


class ArmSubset:
    """Some arms, with their evidence and what the whole experiment says about how to read it."""

    def __init__(self, arms: Array, evidence: Evidence, priors: ArmPriors | None = None, noise: float = 0.0) -> None:
        self.arms, self.evidence, self.priors, self.noise = arms, evidence, priors, noise

    def __getitem__(self, places: Array | slice) -> "ArmSubset":
        return ArmSubset(self.arms[places], self.evidence[places], self.priors and self.priors[places], self.noise)


class LikelihoodRatioElimination(EliminationProtocol):
    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self._schedule = PullSchedule(self.agents, self.arms, self.horizon)
        # On an agent: its arms, with their evidence as on the average machine; and how far this machine is from that.
        self._hand, self._offset = ArmSubset(np.arange(0), Evidence.empty(0)), 0.0
        self._dropped: list[int] = []

    def _posterior(self, hand: ArmSubset) -> Posterior:
        return self.model.posterior(hand.evidence, hand.priors, hand.noise)

    def _largest_sample(self, hand: ArmSubset, among: Array, rng: np.random.Generator) -> list[EliminationReport]:
        """Of the arms that are marked and have been pulled, if there are any."""
        posterior = self._posterior(hand)
        samples = posterior.sharpened(Constants.SHARPNESS).sample(rng)
        samples[~among | (hand.evidence.pulls == 0)] = -np.inf
        if not len(samples) or samples[place := samples.argmax()] == -np.inf:
            return []
        return [EliminationReport(sample=samples[place], arm=hand.arms[place], variance=posterior.variance[place])]

    def _log_ratios(self, hand: ArmSubset, star: EliminationDirective) -> tuple[Array, Array]:
        """The evidence that each arm is below θ*, in nats: that of its own pulls, and what a family's prior adds."""
        if not star.HasField("theta"):
            return np.zeros(len(hand.arms)), np.zeros(len(hand.arms))

        def against(posterior: Posterior) -> Array:
            return posterior.with_variance_floor(star.theta_noise).log_ratio(star.theta, star.theta_variance)

        own = against(self.model.unswayed(hand.evidence, star.theta, hand.noise))
        if hand.priors is None:
            return own, np.zeros(len(own))
        # The prior may be stale, so it never holds back an arm whose own mean is above θ*.
        above = (own == 0) & (hand.evidence.pulls > 0)
        return own, np.clip(against(self._posterior(hand)) - own, 0, Constants.PRIOR_NATS * ~above)

    # The agent's side.

    def agent_step(self, agent: AgentView, message: EliminationDirective | None) -> EliminationReport:
        if message is None:
            return self._burn_in(agent)
        if message.task == Task.FILL_ORDER:
            agent.pull(message.order.arms[:], message.order.pulls[:])
            agent.hand_in()
            return EliminationReport()
        self._take(message)
        self._play(agent, message)
        if message.task == Task.HAND_IN:
            agent.hand_in()
            return self.agent_finish()
        agent.hand_in(agent.leader)
        hand = self._hand
        contenders = (hand.arms != agent.leader) & self._schedule.may_lead(message.phase, hand.evidence.pulls)
        (report,) = self._largest_sample(hand, contenders, agent.rng) or [EliminationReport()]
        report.held = len(self._hand.arms)
        return report

    def agent_finish(self) -> EliminationReport:
        report, self._dropped = EliminationReport(dropped=self._dropped), []
        return report

    def _burn_in(self, agent: AgentView) -> EliminationReport:
        """Each agent tries its own share of the arms, since M agents that all tried each would learn the same."""
        agent.hand_in()
        if agent.round or self.arms == 1:
            return EliminationReport()
        shuffled = random_stream(self.settings.seed, BURN_IN, 0).permutation(self.arms)
        share = shuffled[agent.rank % min(self.agents, self.arms) :: self.agents]
        pulls = math.ceil(Constants.FIRST_PULLS / max(self.agents // self.arms, 1))
        # Half the horizon is kept for phases with a leader, without which machines cannot be compared.
        agent.pull(share, min(pulls, max(self.horizon // (2 * len(share)), 1)))
        return EliminationReport(held=len(share))

    def _take(self, message: EliminationDirective) -> None:
        if message.HasField("deal"):
            self._hand, self._offset = _unpacked(message.deal), message.deal.offset
        if message.led.arms and (held := self._hand.arms == message.led.arms[0]).any():
            self._hand.evidence[held] = unpack_counts(message.led)[1]

    def _play(self, agent: AgentView, message: EliminationDirective) -> None:
        """Drop the arms that θ* has beaten (line 16), and make the next phase's pulls (line 9)."""
        hand, schedule = self._hand, self._schedule
        rivals, nats = hand.arms != agent.leader, self._log_ratios(hand, message)
        threshold = schedule.threshold(hand.evidence.pulls, agent.clock, message.arms_left)
        beaten = rivals & schedule.beaten(*nats, threshold)
        quota = rivals * schedule.quota(message.phase, hand.evidence.pulls, *nats, threshold)
        if beaten.any():
            self._dropped += hand.arms[beaten].tolist()
            self._hand = hand = hand[~beaten]
            quota = quota[~beaten]

        quota = np.concatenate([quota, [schedule.leader_quota(message.phase, self.agents)]])
        if not agent.real and quota.sum() > agent.steps_left:
            quota[:-1], quota[-1] = 0, agent.steps_left  # What a last phase taught would come too late.
        batch = agent.pull(np.concatenate([hand.arms, [agent.leader or 0]]), quota)[:-1]
        hand.evidence += Evidence(batch.pulls, batch.total - self._offset * batch.pulls, batch.m2)
        if agent.given_up:
            self._hand = hand[~np.isin(hand.arms, list(agent.given_up))]

    # The coordinator's side.

    def coordinator_step(self, fleet: Fleet, reports: Reports) -> None:
        priors = self.priors.given(fleet.evidence) if self.priors.from_family else None
        # For this step alone: all arms, and the part of its directives that tells of θ*.
        self._all = ArmSubset(np.arange(self.arms), fleet.evidence, priors, self.model.noise(fleet.evidence))
        self._star = EliminationDirective()
        super().coordinator_step(fleet, reports)

    def _name_leader(self, fleet: Fleet, samples: list[EliminationReport]) -> None:
        """Line 15."""
        if samples:
            best = max(samples, key=lambda report: report.sample)
            noise = self._posterior(self._all[best.arm : best.arm + 1]).noise[0]
            self._star = EliminationDirective(theta=best.sample, theta_variance=best.variance, theta_noise=noise)
            fleet.leader, fleet.record.theta = best.arm, best.sample

    def _directive(self) -> EliminationDirective:
        directive = super()._directive()
        directive.MergeFrom(self._star)
        return directive

    def _unite_survivors(self, fleet: Fleet, reports: Reports) -> None:
        fleet.record.held.extend(report.held for report in reports.values())
        self._judge(fleet)
        self.holders[:] = SHARED  # Until a leader has run on every machine, an arm cannot be told from its machine.

    def _send_theta(self, fleet: Fleet, sampled: list[EliminationReport]) -> None:
        """No agent knows all the leader's pulls, so its sample is drawn here."""
        leader = fleet.leader or 0
        led = self._all[leader : leader + 1]
        self._name_leader(fleet, self._largest_sample(led, fleet.usable[led.arms], fleet.rng) + sampled)
        if self._deal_is_stale(fleet):
            self.stored.task = Task.HAND_IN
        directive = self._directive()
        directive.arms_left = fleet.record.arms_left
        # An agent's own arms are as unsure as its machine's offset is.
        directive.theta_variance += (max(fleet.comparison.errors.values(), default=0) / self.model.unit) ** 2
        directive.led.CopyFrom(pack_counts(led.arms, led.evidence))
        fleet.send(directive)

    def _deal_is_stale(self, fleet: Fleet) -> bool:
        """Whether agents read their arms by offsets, or a family's prior, that have since been learned better."""
        offsets, errors = fleet.comparison.offsets, fleet.comparison.errors
        dealt = self.stored.offsets
        moved = (abs(offsets[rank] - dealt.get(rank, 0)) > 2 * errors[rank] for rank in offsets.keys() & fleet.ranks)
        aged = self.stored.phase >= self.stored.dealt_in + Constants.PRIOR_PHASES
        withdrawn = not offsets and any(dealt.values())
        return any(moved) or withdrawn or (aged and self.priors.from_family)

    def _judge(self, fleet: Fleet) -> None:
        """All arms are judged afresh, so that one comes back if it was beaten by luck or by a better machine."""
        out = self.eliminated()
        contenders = fleet.usable & ~out & self._schedule.may_lead(self.stored.phase, fleet.totals.pulls)
        contenders = contenders if contenders.any() else fleet.usable
        self._name_leader(fleet, self._largest_sample(self._all, contenders, fleet.rng))
        own, prior = self._log_ratios(self._all, self._star)
        threshold = self._schedule.threshold(fleet.evidence.pulls, fleet.clock, int((~out).sum()))
        self._standing = np.array([fleet.evidence.pulls, own, prior, threshold])
        stays_out = out & (own + prior > Constants.RETURN * threshold)
        self.holders[:] = np.where(self._schedule.beaten(own, prior, threshold) | stays_out, ELIMINATED, SHARED)
        if self._star.HasField("theta"):
            self.holders[fleet.leader] = SHARED

    def _best_first(self, fleet: Fleet, alive: Array) -> Array:
        means = self._posterior(self._all[alive]).mean
        if self._star.HasField("theta") and not self._out_of_time(fleet):
            means = np.where(alive == fleet.leader, np.inf, means)
        return np.asarray(alive[best_first(means, fleet.rng)])

    def _allocate(self, fleet: Fleet, alive: Array, phase: int) -> None:
        rivals = alive[1:]
        standing = self._standing[:, rivals]
        while not (quota := self._schedule.quota(phase, *standing)).any():
            phase += 1
        self.stored.phase = self.stored.dealt_in = phase
        if len(alive) < max(len(fleet.ranks), 2):
            self._share(fleet, rivals[quota > 0], quota[quota > 0])
            return
        self.stored.task = Task.SAMPLE
        self.stored.offsets.clear()
        self.stored.offsets.update({rank: fleet.comparison.offsets.get(rank, 0) for rank in fleet.ranks})
        for rank, arms in self._deal(fleet, alive).items():
            directive = self._directive()
            directive.arms_left = len(alive)
            directive.deal.CopyFrom(_packed(self._all[arms], fleet.comparison.offsets.get(rank, 0)))
            fleet.send(directive, to=rank)

    def _share(self, fleet: Fleet, rivals: Array, quota: Array) -> None:
        """With fewer arms than agents, each agent plays part of one rival's phase, and the leader."""
        self.stored.task, leader, steps = Task.FILL_ORDER, fleet.leader or 0, self.horizon - fleet.clock
        sharers = self._sharers(quota, len(fleet.ranks))
        parts = np.concatenate([(int(n) + np.arange(k)) // k for n, k in zip(quota, sharers, strict=True)])
        length = parts.max() + self._schedule.leader_quota(self.stored.phase, len(rivals))
        if length > steps and not fleet.real:
            fleet.finish(leader)
            return
        if length > steps:
            parts, length = np.ceil(parts * (steps / length)).astype(np.int64), steps
        for rank, arm, pulls in zip(fleet.rng.permutation(fleet.ranks), rivals.repeat(sharers), parts, strict=True):
            order = Order(arms=[arm, leader], pulls=[pulls, length - pulls])
            fleet.send(EliminationDirective(task=Task.FILL_ORDER, order=order), to=int(rank))


def _packed(hand: ArmSubset, offset: float) -> Deal:
    deal = Deal(counts=pack_counts(hand.arms, hand.evidence), noise=hand.noise, offset=offset)
    if priors := hand.priors:
        deal.priors = pack_rows([priors.mean, priors.variance])
        deal.typical, deal.prior_noise, deal.prior_noise_pulls = priors.typical, priors.noise, priors.noise_pulls
    return deal


def _unpacked(deal: Deal) -> ArmSubset:
    hand = ArmSubset(*unpack_counts(deal.counts), noise=deal.noise)
    if deal.priors:
        mean, variance = unpack_rows(deal.priors, 2)
        hand.priors = ArmPriors(
            mean, variance, noise=deal.prior_noise, noise_pulls=deal.prior_noise_pulls, typical=deal.typical
        )
    return hand
