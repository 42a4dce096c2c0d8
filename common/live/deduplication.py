"""Which decisions have been rewarded by token: one bit each, for as long as another reward could arrive."""

from dataclasses import dataclass, field

PAGE_BITS = 4096
# How long a token is good for where there is no reward window.
TOKEN_LIFETIME_S = 7 * 86_400
# How long after its token expired a reward made in time may still reach the server, as after an outage.
DELIVERY_GRACE_S = 86_400
SWEEP_EVERY_S = 600

PageKey = tuple[int, int]


@dataclass(slots=True)
class Page:
    bits: bytearray = field(default_factory=lambda: bytearray(PAGE_BITS // 8))
    latest_decision: float = 0.0


class RewardDeduplicator:
    def __init__(self, window: float) -> None:
        self.lifetime = window or TOKEN_LIFETIME_S
        self.pages: dict[PageKey, Page] = {}
        self._swept_at = 0.0

    def refusal(self, issuer: int, serial: int, decided: float, rewarded: float, now: float) -> str:
        """Why this reward does not count; or nothing, and then it is the only one for its decision that will."""
        if rewarded - decided > self.lifetime or now - decided > self.lifetime + DELIVERY_GRACE_S:
            return "expired"
        key = issuer, serial // PAGE_BITS
        page = self.pages.get(key) or self.pages.setdefault(key, Page())
        byte, bit = serial % PAGE_BITS >> 3, 1 << (serial & 7)
        if page.bits[byte] & bit:
            return "duplicate"
        page.bits[byte] |= bit
        page.latest_decision = max(page.latest_decision, decided)
        return ""

    def expire(self, now: float) -> list[PageKey]:
        """Forget the pages that no reward can count against any more, and return them."""
        if abs(now - self._swept_at) < SWEEP_EVERY_S:
            return []
        self._swept_at, horizon = now, now - self.lifetime - DELIVERY_GRACE_S
        old = [key for key, page in self.pages.items() if page.latest_decision < horizon]
        for key in old:
            del self.pages[key]
        return old
