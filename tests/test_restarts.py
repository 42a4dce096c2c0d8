"""Each change to a coordinator is stored by itself, and not only along with a later one."""

from contextlib import closing

import numpy as np
from fleets import definition
from leased_fleet import LeasedFleet, definition_of

from brigand.common.live.deduplication import DELIVERY_GRACE_S
from brigand.common.live.tokens import FORMAT, REWARD_FIELDS
from brigand.proto.control_pb2 import ArmsChange, Listing
from brigand.proto.rounds_pb2 import JoinRequest
from brigand.server.coordinators.kinds import coordinator_for
from brigand.server.storage.store import Change, Store

NOW = 1.8e9


class Stored:
    """A coordinator and its records."""

    def __init__(self, chosen):
        self.coordinator, self.records = coordinator_for(chosen, {}, NOW), {}
        self.restarted()

    def restarted(self, now=NOW):
        changes = self.coordinator.take_changes()
        self.records = {key: value for key, value in (self.records | changes).items() if value is not None}
        chosen = type(self.coordinator.definition).FromString(self.records["definition"])
        self.coordinator = coordinator_for(chosen, self.records, now)
        return self.coordinator


def test_a_live_winner_stays():
    stored = Stored(definition_of(3, live=True))
    stored.coordinator.stop("2", NOW)
    assert (stored.restarted().state, stored.coordinator.terms.winner) == ("stopped", 2)


def test_a_retired_arm_stays_out_until_it_is_added_again():
    stored = Stored(definition_of(3, live=True))
    stored.coordinator.change_arms(ArmsChange(retire=["0", "1"]))
    assert stored.restarted().usable().tolist() == [False, False, True]
    stored.coordinator.change_arms(ArmsChange(add=["1"]))
    assert stored.restarted().usable().tolist() == [False, True, True]


def test_a_forgotten_token_does_not_count_again_when_the_clock_is_set_back(monkeypatch):
    monkeypatch.setattr("brigand.common.live.deduplication.PAGES_KEPT", 1)
    stored = Stored(definition_of(2, live=True, reward_window=60))
    arm = stored.coordinator.live_model.keys.item(0)
    rows = [REWARD_FIELDS.pack(FORMAT, False, 0, issuer, 0, arm, NOW - issuer, 0.5, NOW, 1) for issuer in (1, 2)]
    stored.coordinator.redeem(rows, NOW)
    stored.restarted().tick(NOW + 2 * DELIVERY_GRACE_S)
    stored.restarted().redeem(rows, NOW)
    assert stored.coordinator.live.refused == {"duplicate": 1, "expired": 1}


def test_a_stop_that_waits_for_an_agent_stays():
    stored = Stored(definition([0.1, 0.9], agents=1))
    stored.coordinator.join(JoinRequest(request=1), NOW)
    stored.restarted().stop(None, NOW)
    assert stored.restarted().state == "stopping"


def test_evidence_that_comes_during_a_delivery_is_still_owed_to_the_family(tmp_path):
    change = Change(1, Listing.Entry(name="x"), family="f")
    with closing(Store(tmp_path / "store.sqlite")) as store:
        store.write([change])
        (under_way,) = store.outbox()
        store.write([change])
        store.mark_delivered(under_way)
        (owed,) = store.outbox()
        store.mark_delivered(owed)
        assert store.outbox() == []


def test_an_arm_that_was_set_aside_stays_so():
    fleet = LeasedFleet(3, lambda arm, *_: None if arm == 2 else 0.5, budget=5000)
    assert fleet.play(until=20).set_aside == {"2": "refused"}
    fleet.restart_server()
    assert np.flatnonzero(fleet.coordinator.usable()).tolist() == [0, 1]
