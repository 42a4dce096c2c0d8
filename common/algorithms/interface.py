"""What an algorithm played in rounds is. It has no socket, disk or clock, so a simulation plays the code that ships."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
from google.protobuf.message import Message
from numpy.typing import ArrayLike

from brigand.common.algorithms.payloads import decode, encode
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.machine_effects import AdjustedEvidence
from brigand.common.stats.priors import ExperimentPrior
from brigand.common.stats.reward_models import reward_model
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.rounds_pb2 import Report
from brigand.proto.stored_pb2 import RoundRecord


class AgentView(Protocol):
    """What an agent's step sees, and acts on."""

    rank: int
    round: int  # From 0. An agent that replaces a lost one starts in a later round.
    clock: int  # The steps of the horizon that are over.
    rng: np.random.Generator
    leader: int | None  # As the coordinator last named it.

    @property
    def steps_left(self) -> int: ...

    @property
    def real(self) -> bool: ...

    @property
    def stopped(self) -> bool:
        """Whether pulls are of no more use, and so are no longer made."""

    @property
    def given_up(self) -> set[int]:
        """The arms of the latest `pull` that are set aside, because their calls keep failing."""

    def pull(self, arms: ArrayLike, times: ArrayLike = 1) -> Evidence:
        """Pull each arm that many times, or in proportion as far as the horizon allows.

        The result has an entry for each of `arms`.
        """

    def hand_in(self, arm: int | None = None) -> None:
        """Send, with this step's report, the counts that the coordinator has not had yet: one arm's, or all."""


@dataclass
class Fleet:
    """What the coordinator's step sees, and acts on."""

    round: int
    clock: int  # That of the agent that has gone furthest.
    ranks: list[int]  # The agents that reported, and that await a message.
    totals: Evidence  # All that was handed in, by arm.
    compare: Callable[[], AdjustedEvidence]
    usable: Array  # False for arms that were set aside because their calls fail.
    slots: int  # How many pulls the agents make at once.
    spent: int  # The pulls ordered so far.
    real: bool
    stopping: bool  # Somebody has asked for the experiment to stop.
    rng: np.random.Generator
    record: RoundRecord  # This round's row in reports.
    last_sent: Callable[[int], Any]  # By rank, the message that a report answers.
    # Before the next step, agents that are behind `clock` catch up on this arm. With None they lose those steps.
    leader: int | None
    messages: dict[int | None, Any] = field(default_factory=dict)
    finishing: bool = False
    ending: str = ""

    @property
    def comparison(self) -> AdjustedEvidence:
        return self.compare()

    @property
    def evidence(self) -> Evidence:
        """The totals, with what is due to the machines taken out."""
        return self.comparison.evidence

    def send(self, message: Any, to: int | None = None) -> None:
        """To one agent, or to all that are sent nothing of their own."""
        self.messages[to] = message

    def finish(self, leader: int) -> None:
        """Stop talking: agents spend the rest of the horizon on this arm, and hand in."""
        self.leader, self.finishing = int(leader), True

    def end(self, ending: str) -> None:
        """End at once, for this reason. Counts that were not handed in are lost."""
        self.ending = ending


class Algorithm(ABC):
    """In a round, every agent takes a step and reports; then the coordinator takes one, and sends each a message.

    Each agent and the coordinator have an instance of their own. Arms are numbers from 0.
    """

    # Reports and messages are plain values, unless they are given protobuf types.
    report_type: ClassVar[type[Message] | None] = None
    message_type: ClassVar[type[Message] | None] = None
    # With real rewards, which cost time or money, agents wait rather than catch up or finish on the leader.
    spares_real_pulls = False
    # A fractional reward is replaced by a Bernoulli trial, rather than counted as that much of a success.
    trial_per_pull = False

    def __init__(self, definition: Definition) -> None:
        self.settings = definition.settings
        self.arms, self.agents, self.horizon = len(definition.arms), self.settings.agents, self.settings.horizon
        self.model, self.priors = reward_model(self.settings), ExperimentPrior(definition)
        # On the coordinator: what it must remember if the server restarts.
        self.state: dict[str, Any] = {}

    @abstractmethod
    def agent_step(self, agent: AgentView, message: Any) -> Any:
        """Make some pulls, and return the report. In an agent's first step, `message` is None."""

    @abstractmethod
    def coordinator_step(self, fleet: Fleet, reports: dict[int, Any]) -> None:
        """Given the reports by rank: `send`, `finish` or `end`. At the horizon it finishes by itself."""

    def agent_finish(self) -> Any:
        """The report that goes with the last counts."""
        return None

    def coordinator_finish(self, fleet: Fleet, reports: dict[int, Any]) -> None:
        fleet.end("stopped" if fleet.stopping else "horizon")

    def save(self) -> bytes:
        """Called on the coordinator after each of its steps."""
        return encode(self.state)

    def load(self, saved: bytes) -> None:
        """Called on the coordinator before its first step, with no bytes unless the server has restarted."""
        self.state = decode(saved) or self.state

    def check(self, report: Any, envelope: Report, rank: int, *, answers_step: bool) -> None:  # noqa: B027
        """Raise InputError for a report that could not be true. Nothing has changed yet."""

    def eliminated(self) -> Array:
        return np.zeros(self.arms, bool)

    def assigned(self, last_sent: dict[int, Any], *, over: bool) -> dict[int, list[int]]:
        """For reports: by rank, the arms that agents are playing or, in the end, last played."""
        return {}
