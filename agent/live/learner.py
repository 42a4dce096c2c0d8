"""What a live agent believes, and so how it shares traffic: the fleet's last view, plus what it has seen since."""

from collections.abc import Iterable

import numpy as np

from brigand.common.algorithms.thompson import thompson_allocation
from brigand.common.errors import InputError
from brigand.common.live.timeline import TICK_S, Tally, Timeline, arm_keys
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.priors import Priors
from brigand.common.stats.reward_models import ArmPriors, reward_model
from brigand.proto.live_pb2 import Terms


class Learner:
    """Arms are kept in slots, in the order in which this process heard of them, which may not be the server's."""

    def __init__(self, terms: Terms) -> None:
        self.names = np.empty(0, object)
        self.keys = arm_keys([])
        self.slot_of_key: dict[int, int] = {}
        self._slot_of_name: dict[str, int] = {}
        self._terms: Terms | None = None
        self._beliefs: tuple[Evidence, ArmPriors | None] | None = None
        self.adopt(terms)

    def adopt(self, terms: Terms) -> None:
        """Follow these arms and settings from now on."""
        definition = terms.definition
        new = [name for name in definition.arms if name not in self._slot_of_name]
        slots, keys = range(len(self.names), len(self.names) + len(new)), arm_keys(new)
        self._slot_of_name.update(zip(new, slots, strict=True))
        self.slot_of_key.update(zip(keys.tolist(), slots, strict=True))
        self.names = np.concatenate([self.names, np.array(new, object)])
        self.keys = np.concatenate([self.keys, keys])

        # The slot of each of the definition's arms, and the other way round, with -1 for one that gets no traffic.
        self._slots = np.array([self._slot_of_name[name] for name in definition.arms], np.int64)
        self._active = np.delete(np.arange(len(self._slots)), terms.retired[:])
        self._arm_of_name = {definition.arms[arm]: arm for arm in self._active.tolist()}
        self.listed = np.isin(np.arange(len(self.names)), self._slots)

        self.definition, self.model = definition, reward_model(definition.settings)
        self.winner = terms.winner if terms.HasField("winner") else None
        self._priors = Priors(definition)
        if self._terms is None or self._terms.definition.uid != definition.uid:
            self._start_from(None, 0)
        self._timeline.widen(len(self.names))
        self._terms, self._beliefs = terms, None

    def _start_from(self, fleet: Tally | None, now: float) -> None:
        self._timeline = Timeline(self.model, self.definition.settings.reward_window, len(self.names))
        self._first_tick = int(now // TICK_S)
        self._beliefs = None
        self.seen = 0.0
        if fleet:
            self.add(self._first_tick, fleet, now)

    def take_view(self, evidence: Evidence, now: float) -> None:
        """The fleet's evidence, for the definition's arms, replaces all that was added so far."""
        rewards = Evidence.empty(len(self.names))
        rewards[self._slots] = evidence
        self._start_from(Tally(rewards.pulls, rewards), now)

    def add(self, tick: int, tally: Tally, now: float) -> None:
        timeline = self._timeline
        timeline.age(now)
        # A reward for an older decision joins the fleet's view, which holds that decision.
        timeline.add(timeline.bucket_of(max(tick, self._first_tick), now), tally.padded(len(self.names)))
        self.seen += tally.decisions.sum()
        if self.definition.settings.reward_window or tally.rewards.pulls.any():
            self._beliefs = None

    def only_successes(self) -> bool:
        return self._timeline.only_successes()

    @property
    def arms(self) -> list[str]:
        return list(self._arm_of_name)

    def shares(self, among: Iterable[str] | None) -> tuple[Array, Array]:
        """The slots of the arms that may be chosen, and the chance of each."""
        arms = self._active if among is None else self._eligible(among)
        if self._beliefs is None:
            evidence = self._timeline.comparable()[self._slots]
            self._beliefs = evidence, self._priors.given(evidence)
        evidence, priors = self._beliefs
        if self.winner is not None:
            means = self.model.posterior(evidence, priors).mean
            return self._slots[[self.winner if self.winner in arms else arms[means[arms].argmax()]]], np.ones(1)
        if len(arms) < len(evidence):
            evidence, priors = evidence[arms], None if priors is None else priors[arms]
        least = self.definition.settings.min_share
        return self._slots[arms], least + max(1 - least * len(arms), 0) * thompson_allocation(
            self.model, evidence, priors
        )

    def _eligible(self, among: Iterable[str]) -> Array:
        arms = sorted({self._arm_of_name[name] for name in among if name in self._arm_of_name})
        if not arms:
            raise InputError(f"among must list at least one arm of {self.definition.name} that is not retired")
        return np.array(arms)
