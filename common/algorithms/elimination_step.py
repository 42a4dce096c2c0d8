"""One phase's judgement, the same on an agent as on the coordinator: samples, then who survives θ*."""

from dataclasses import dataclass

import numpy as np

from brigand.common import plugins
from brigand.common.algorithms.checked_rule import CheckedRule
from brigand.common.algorithms.rules import Demab, PaperLiteral, Rule, Standing, Tuned
from brigand.common.errors import InputError
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.priors import Priors
from brigand.common.stats.reward_models import Bounded, reward_model
from brigand.proto.experiment_pb2 import Definition

_RULES: dict[str, type[Rule]] = {"elimination": Tuned, "paper": Rule, "paper-literal": PaperLiteral, "demab": Demab}


def allow_rule(name: str) -> None:
    """Let experiments in this process use the rule `module:Class`. A definition alone can never make it load code."""
    rule = plugins.load(name)
    if not (isinstance(rule, type) and issubclass(rule, Rule)):
        raise InputError(f"{name} must be a subclass of brigand.Rule")
    _RULES[name] = rule


def make_rule(definition: Definition) -> Rule:
    settings = definition.settings
    rule = _RULES.get(settings.rule or settings.algorithm)
    if rule is None:
        raise InputError(f"{definition.name} has a rule of its own: give the server and agents --rule {settings.rule}")
    made = rule(settings.agents, len(definition.arms), settings.horizon)
    return CheckedRule(made) if settings.rule else made


@dataclass(slots=True)
class Draw:
    rule: Rule
    standing: Standing
    samples: Array

    def largest(self) -> tuple[int, float, float]:
        """The place of the largest sample, the sample, and the variance of one reward of its arm."""
        place = int(self.samples.argmax())
        return place, float(self.samples[place]), float(self.standing.posterior.noise[place])

    def survivors(self, theta: float, theta_noise: float) -> Array:
        self.standing.theta_noise = theta_noise
        return np.asarray(self.samples + np.maximum(self.rule.margins(self.standing, theta), 0) >= theta)


class EliminationStep:
    def __init__(self, definition: Definition) -> None:
        self.rule = make_rule(definition)
        self.model = reward_model(definition.settings)
        self._priors = Priors(definition).initial

    def trials(self, batch: Evidence, rng: np.random.Generator) -> Evidence:
        """One Bernoulli trial on the mean of each arm that was pulled, as if that were a single pull."""
        pulled = (batch.pulls > 0).astype(float)
        won = rng.random(len(batch)) < self.model.levels(batch)
        return Evidence(pulled, pulled * np.where(won, self.model.high, self.model.low), np.zeros(len(batch)))

    def draw(
        self, phase: int, arms: Array, seen: Evidence, *, pulls_left: float, noise: float, rng: np.random.Generator
    ) -> Draw:
        """`seen` is the arms' evidence, or their trials under a rule that makes one a phase."""
        posterior = self.model.posterior(seen, None if self._priors is None else self._priors[arms], noise)
        span = 1.0 if isinstance(self.model, Bounded) else 2 * (noise or self.model.noise(seen)) ** 0.5
        standing = Standing(phase, seen.pulls, self.model.scores(seen), posterior, pulls_left, span)
        return Draw(self.rule, standing, self.rule.samples(standing, rng))
