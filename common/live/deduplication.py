"""Which decisions have been rewarded by token: one bit each, for as long as another reward could arrive.

Invariant: every decision later than `forgotten_until` that was rewarded has its bit set. Earlier ones are refused, so
none counts twice however the clock jumps.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from brigand.proto.stored_live_pb2 import RewardedPage

PAGE_BITS = 4096
# How long a token is good for where there is no reward window.
TOKEN_LIFETIME_S = 7 * 86_400
# How long after its token expired a reward made in time may still reach the server, as after an outage.
DELIVERY_GRACE_S = 86_400
# So many pages, half a megabyte, are kept even if they seem too old, since the clock may be wrong.
PAGES_KEPT = 1_000
SWEEP_EVERY_S = 600

# An issuer, and its serials' quotient by PAGE_BITS.
PageKey = tuple[int, int]


@dataclass(slots=True)
class BitmapPage:
    bits: bytearray = field(default_factory=lambda: bytearray(PAGE_BITS // 8))
    latest_decision: float = 0.0


class RewardDeduplicator:
    def __init__(self, window: float, forgotten_until: float = 0.0) -> None:
        self.lifetime, self.forgotten_until = window or TOKEN_LIFETIME_S, forgotten_until
        self.pages: dict[PageKey, BitmapPage] = {}
        self._swept_at = 0.0

    def refusal(self, issuer: int, serial: int, decided: float, rewarded: float, now: float) -> str:
        """Why this reward does not count; or nothing, and then it is the only one for its decision that will."""
        lifetime = self.lifetime
        if rewarded - decided > lifetime or now - decided > lifetime + DELIVERY_GRACE_S:
            return "expired"
        if 0 < decided <= self.forgotten_until:
            return "expired"
        key = issuer, serial // PAGE_BITS
        page = self.pages.get(key) or self.pages.setdefault(key, BitmapPage())
        byte, bit = serial % PAGE_BITS >> 3, 1 << (serial & 7)
        if page.bits[byte] & bit:
            return "duplicate"
        page.bits[byte] |= bit
        if decided > page.latest_decision:
            page.latest_decision = decided
        return ""

    def expire(self, now: float) -> list[PageKey]:
        """Forget pages that no reward can count against any more, and return them."""
        if abs(now - self._swept_at) < SWEEP_EVERY_S:
            return []
        self._swept_at, horizon = now, now - self.lifetime - DELIVERY_GRACE_S
        by_age = sorted(self.pages, key=lambda key: self.pages[key].latest_decision)
        old = [key for key in by_age[:-PAGES_KEPT] if self.pages[key].latest_decision < horizon]
        for key in old:
            self.forgotten_until = max(self.forgotten_until, self.pages.pop(key).latest_decision)
        return old

    def restore(self, records: Mapping[str, bytes]) -> None:
        """Add the pages among these records to its own."""
        for name, record in records.items():
            if name.startswith("claims/"):
                (_, issuer, number), stored = name.split("/"), RewardedPage.FromString(record)
                page = self.pages.setdefault((int(issuer), int(number)), BitmapPage())
                page.bits[:] = (int.from_bytes(page.bits) | int.from_bytes(stored.bits)).to_bytes(len(page.bits))
                page.latest_decision = max(page.latest_decision, stored.latest_decision)

    def records(self, keys: Iterable[PageKey]) -> dict[str, bytes]:
        """Empty for a page that has been forgotten."""
        pages = {f"claims/{key[0]}/{key[1]}": self.pages.get(key) for key in keys}
        return {name: _record(page) if page else b"" for name, page in pages.items()}


def _record(page: BitmapPage) -> bytes:
    return RewardedPage(bits=bytes(page.bits), latest_decision=page.latest_decision).SerializeToString()
