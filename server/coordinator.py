"""What every coordinator is: a state machine for one experiment, with no socket, disk or clock.

Messages and the time go in; replies, and the records that must be stored before a reply leaves, come out.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping

import numpy as np

from brigand.common.definitions import Priors, reward_model
from brigand.common.errors import InputError
from brigand.common.evidence import Array, Evidence
from brigand.proto.experiment_pb2 import Definition

Records = Mapping[str, bytes]


class Coordinator(ABC):
    def __init__(self, definition: Definition, records: Records) -> None:
        self.definition, self.settings = definition, definition.settings
        self.model = reward_model(definition.settings)
        self.priors = Priors(definition)
        # The keys of the records that differ from what is stored.
        self.changed: set[str] = set() if records else {"definition"}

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
        means = self.model.posterior(evidence, self.priors.given(evidence)).mean
        candidates = np.flatnonzero(self.usable() & (evidence.pulls > 0))
        return int(candidates[means[candidates].argmax()]) if len(candidates) else None

    @abstractmethod
    def _record(self, key: str) -> bytes | None: ...

    @property
    @abstractmethod
    def state(self) -> str:
        """waiting, running, stopping, finished, stopped or failed."""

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
