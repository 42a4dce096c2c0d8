"""One decision, and how it gets a name that other processes can reward it by."""

import itertools
import secrets
import struct
import threading
from typing import Any

from brigand.common.live.tokens import FORMAT, HEADER, KeyRing

# With the arm's key as it is in a draw.
_pack_header = struct.Struct(HEADER.format.replace("Qd", "8sd")).pack


class TokenIssuer:
    """Names one process's decisions for one experiment, from one fork to the next."""

    def __init__(self, experiment: str, uid: int, key_ring: KeyRing, lock: threading.RLock) -> None:
        self.experiment, self.uid, self.key_ring, self.lock = experiment.encode(), uid, key_ring, lock
        self.id, self.serials = secrets.randbits(64), itertools.count()
        # Whether its decisions get serials as they are made, for a log; and whether they may be in several processes.
        self.numbered = self.forked = False


class Decision:
    """What `Agent.choose` returns. It has no `__init__`, since that would double the cost of choosing."""

    __slots__ = ("_decided", "_draw", "_issuer", "_serial", "_token", "_unrewarded", "arm", "probability")

    arm: Any
    # The chance with which this arm was chosen.
    probability: float

    _decided: float
    # As batches.DRAW.
    _draw: bytes
    # None in a copy, which has only its token.
    _issuer: TokenIssuer | None
    # Deleted once the decision is rewarded, or has a token. From then on a reward goes by the token.
    _unrewarded: object
    _serial: int
    _token: str

    @classmethod
    def of_token(cls, token: str, arm: Any, probability: float) -> "Decision":
        decision = cls()
        decision.arm, decision.probability, decision._token, decision._issuer = arm, probability, token, None
        return decision

    @property
    def token(self) -> str:
        """URL-safe text by which any Agent of the same server can reward this decision."""
        if (issuer := self._issuer) is None:
            return self._token
        with issuer.lock:
            try:
                del self._unrewarded
                spent = False
            except AttributeError:
                if hasattr(self, "_token"):
                    return self._token
                spent = True
            if issuer.numbered:
                name, serial = issuer.id, self._serial
            elif issuer.forked:
                # A parent and its child would count on separately, but they agree on where the decision is in memory.
                name, serial = hash((issuer.id, id(self), self._decided)) % 2**64, 0
            else:
                name, serial = issuer.id, next(issuer.serials)
            header = _pack_header(FORMAT, spent, issuer.uid, name, serial, self._draw[8:16], self._decided)
            token = self._token = issuer.key_ring.keys[0].write(issuer.experiment, header, self._draw[16:])
        return token

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, in this process or another, is the same decision: only one reward for them counts."""
        return Decision.of_token, (self.token, self.arm, self.probability)

    def __repr__(self) -> str:
        return f"Decision(arm={self.arm!r}, probability={self.probability:.4g})"
