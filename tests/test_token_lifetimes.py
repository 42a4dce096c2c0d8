"""For how long a token and its reward are good."""

import pytest

from brigand.common.live.deduplication import DELIVERY_GRACE_S, RewardDeduplicator
from brigand.common.live.tokens import FORMAT, HEADER, PROBABILITY, KeyRing, TokenKey
from brigand.proto.live_pb2 import SigningKey

NOW, DAY = 1.8e9, 86_400


@pytest.mark.parametrize(
    ("rewarded", "delivered", "refusal"),
    [(59, 59, ""), (61, 61, "expired"), (59, 59 + DELIVERY_GRACE_S, ""), (59, 61 + DELIVERY_GRACE_S, "expired")],
)
def test_a_reward_made_in_time_outlasts_an_outage(rewarded, delivered, refusal):
    assert RewardDeduplicator(60).refusal(1, 0, NOW, NOW + rewarded, NOW + delivered) == refusal


def test_two_processes_rewards_for_one_issuer_are_both_remembered():
    ours, theirs = RewardDeduplicator(60), RewardDeduplicator(60)
    ours.refusal(1, 0, NOW, NOW, NOW)
    theirs.refusal(1, 1, NOW, NOW, NOW)
    ours.restore(theirs.records(theirs.pages))
    assert [ours.refusal(1, serial, NOW, NOW, NOW) for serial in range(3)] == ["duplicate", "duplicate", ""]


def test_a_replaced_key_is_honoured_for_as_long_as_a_token_lives():
    key, ring = SigningKey(secret=b"old", retired_at=NOW), KeyRing("x")
    token = TokenKey(key).write(b"x", HEADER.pack(FORMAT, False, 1, 1, 0, 1, NOW), PROBABILITY.pack(0.5))
    ring.replace([SigningKey(secret=b"new"), key], 7 * DAY)
    assert [bool(ring.read(token, NOW + days * DAY)) for days in (0, 6.9, 7.1)] == [True, True, False]
