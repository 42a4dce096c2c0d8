"""What every coordinator is: a state machine for one experiment, with no socket, disk or clock.

Messages and the time go in; replies, and the records that must be stored before a reply leaves, come out.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np

from brigand.common.errors import ConflictError, InputError
from brigand.common.results import Result
from brigand.common.results_builder import Estimates
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.priors import ExperimentPrior
from brigand.common.stats.reward_models import reward_model
from brigand.common.stats.ties import best_arm
from brigand.proto.experiment_pb2 import Definition

Records = Mapping[str, bytes]
Kind = TypeVar("Kind", bound="Coordinator")


class Coordinator(ABC):
    # For a caller that takes an experiment for another kind: what this kind is, and how to create one.
    SERVES: ClassVar[str]
    CREATED_BY: ClassVar[str]

    def __init__(self, definition: Definition, records: Records) -> None:
        self.definition, self.settings = definition, definition.settings
        self.model = reward_model(definition.settings)
        self.priors = ExperimentPrior(definition)
        # The keys of the records that differ from what is stored.
        self.changed: set[str] = set() if records else {"definition"}

    def as_kind(self, kind: type[Kind]) -> Kind:
        if isinstance(self, kind):
            return self
        raise ConflictError(f"{self.definition.name} {self.SERVES}; {kind.CREATED_BY}")

    def take_changes(self) -> dict[str, bytes | None]:
        """The records to store, None meaning to delete."""
        changed, self.changed = self.changed, set()
        return {
            key: self.definition.SerializeToString() if key == "definition" else self._record(key) for key in changed
        }

    def arm_named(self, name: str) -> int:
        try:
            return list(self.definition.arms).index(name)
        except ValueError:
            raise InputError(f"{self.definition.name} has no arm {name!r}; `brigand status` lists its arms") from None

    def leader(self) -> int | None:
        """The arm with the best posterior mean, among those that were pulled and could be the winner."""
        evidence = self.comparable()
        posterior = self.model.posterior(evidence, self.priors.given(evidence))
        candidates = np.flatnonzero(self.usable() & (evidence.pulls > 0))
        return best_arm(self.definition, evidence, posterior, candidates) if len(candidates) else None

    def estimator(self) -> Callable[[], Estimates | None]:
        """Copies what the estimates are made from, and returns the slow rest, which is safe on any thread."""
        model, evidence, usable, leader = self.model, self.comparable(), self.usable(), self.leader()
        posterior, pulled = model.posterior(evidence, self.priors.given(evidence)), evidence.pulls > 0
        return lambda: None if leader is None else Estimates.from_posterior(model, posterior, pulled, usable, leader)

    @abstractmethod
    def _record(self, key: str) -> bytes | None: ...

    @property
    @abstractmethod
    def state(self) -> str:
        """waiting, running, stopping, finished, stopped or failed."""

    @property
    def stored_state(self) -> str:
        """Its state once it has left memory, with nobody attending."""
        return self.state

    @property
    def over(self) -> bool:
        return self.state in ("finished", "stopped", "failed")

    @property
    @abstractmethod
    def real(self) -> bool:
        """Whether its rewards are real rather than simulated."""

    @property
    @abstractmethod
    def totals(self) -> Evidence:
        """All that was handed in, exactly."""

    @property
    def pulls(self) -> int:
        return int(self.totals.pulls.sum())

    @property
    def evidence_version(self) -> int:
        """Grows with the evidence. 0 while there is none that a family should believe."""
        return self.pulls

    @abstractmethod
    def comparable(self) -> Evidence:
        """The evidence by which arms may be compared."""

    @abstractmethod
    def usable(self) -> Array:
        """Which arms could be the winner: those neither set aside nor retired."""

    @property
    def milestone(self) -> Hashable:
        """Changes whenever a call that is being held may have its answer."""
        return self.state

    @property
    def busy(self) -> bool:
        """Whether it holds anything that is not in its records, and so must stay in memory."""
        return False

    @abstractmethod
    def tick(self, now: float) -> None:
        """Let time pass."""

    @abstractmethod
    def stop(self, winner: str | None, now: float) -> None: ...

    @abstractmethod
    def add_facts(self, facts: Result, now: float, *, details: bool) -> None:
        """Add to a result what only this kind of experiment has."""

    @abstractmethod
    def agents_alive(self, now: float) -> list[bool]:
        """For each agent that it expects to hear from, whether it does."""

    @property
    def rounds_played(self) -> int:
        return 0

    def progress(self, after_round: int) -> dict[str, Any]:
        """For a watcher: how many agents are `awaited`, and the rows of the later `rounds`."""
        return {"awaited": 0, "rounds": []}
