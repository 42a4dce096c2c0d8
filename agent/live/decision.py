"""One decision, and how it gets a name that other processes can reward it by."""

import itertools
import os
import secrets
import threading
from typing import Any

from brigand.agent.live.batches import SLOTS_PER_TICK
from brigand.agent.live.learner import Learner
from brigand.common.live.tokens import TokenPayload, write_token


class Issuer:
    """Names one process's decisions, from one fork to the next."""

    def __init__(self, experiment: str, learner: Learner, token_keys: list[bytes]) -> None:
        self._experiment, self._learner = experiment, learner
        self.token_keys = token_keys
        self._id, self._serials = secrets.randbits(64), itertools.count()
        # Once it has a successor, the experiment's uid at that time.
        self._final_uid: int | None = None

    def successor(self) -> "Issuer":
        self._final_uid = self._learner.definition.uid
        return Issuer(self._experiment, self._learner, self.token_keys)

    def ticket(self, decision: "Decision", *, spent: bool) -> TokenPayload:
        uid, issuer, serial = self._learner.definition.uid, self._id, next(self._serials)
        if self._final_uid is not None:
            uid = self._final_uid
            # A parent and its child would count on separately, but they agree on where the decision is in memory.
            issuer, serial = hash((issuer, id(decision), decision._decided)) % 2**64, 0
        arm = self._learner.keys.item(int(decision._cell) % SLOTS_PER_TICK)
        return TokenPayload(self._experiment, spent, uid, issuer, serial, arm, decision._decided)


class Decision:
    """What `Agent.choose` returns. It has no `__init__`, since that would double the cost of choosing."""

    __slots__ = ("_cell", "_decided", "_issuer", "_named", "_token", "_unrewarded", "arm", "probability")

    arm: str
    # The chance with which this arm was chosen.
    probability: float

    _cell: float
    _decided: float
    _issuer: Issuer
    # Deleted once the decision is rewarded, or named. From then on a reward travels by itself, as a claim.
    _unrewarded: object
    _named: TokenPayload
    _token: str

    @property
    def token(self) -> str:
        """URL-safe text by which any Agent of the same server can reward this decision."""
        if not hasattr(self, "_token"):
            self._token = write_token(self._ticket(), self._issuer.token_keys[0])
        return self._token

    def _ticket(self) -> TokenPayload:
        with _naming:
            if not hasattr(self, "_named"):
                try:
                    del self._unrewarded
                    spent = False
                except AttributeError:
                    spent = True
                self._named = self._issuer.ticket(self, spent=spent)
        return self._named

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """A copy, in this process or another, is the same decision: only one reward for them counts."""
        known = {"arm": self.arm, "probability": self.probability, "_named": self._ticket(), "_token": self.token}
        return None, known | {"_issuer": None}

    def __repr__(self) -> str:
        return f"Decision(arm={self.arm!r}, probability={self.probability:.4g})"


_naming = threading.Lock()
os.register_at_fork(before=_naming.acquire, after_in_parent=_naming.release, after_in_child=_naming.release)
