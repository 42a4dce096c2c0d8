"""The conversation of a live Agent and its server, as short scripts with no thread; and messages that are wrong."""

import math
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from brigand import Agent, Client, Server, UnavailableError
from brigand.agent.live.sync.outbox import Outbox
from brigand.agent.live.sync.state import SyncStateMachine
from brigand.common.live.model import LiveModel
from brigand.common.live.observations import Observations, Rewards
from brigand.common.live.tokens import FORMAT, REWARD_FIELDS, TokenKey, experiment_of
from brigand.common.live.view_diffs import ViewHistory, patched, revision_of
from brigand.common.rpc.live_methods import SYNC
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.live_pb2 import Delta, RegisterRequest, SigningKey, SyncRequest, TokenRewards, Update
from brigand.server.coordinators.live import LiveCoordinator

INVALID_ARGUMENT, ABORTED = 3, 10


class Script:
    """An Agent whose messages the test carries."""

    def __init__(self, server, arms=("a", "b"), **options):
        self.server, self.agent = server, Agent("x", arms, **options)
        self.core = self.agent._core
        self.core.has_server = self.core.shares = True
        seed = Definition(name="x", arms=arms, settings=self.core.model.definition.settings)
        self.sync = SyncStateMachine(self.core, RegisterRequest(seed=seed, create=True))
        self.exchange()

    def call(self, update):
        return self.server.admin.connection.call(SYNC, SyncRequest(updates=[update])).answers[0]

    def send(self):
        return self.call(self.sync.update(time.time()))

    def exchange(self):
        return self.sync.receive(self.send(), time.time())

    def flush(self):
        wanted = self.sync.begun + 1
        while self.sync.flushed < wanted:
            assert self.exchange() is None

    def play(self, count):
        for _ in range(count):
            self.agent.reward(self.agent.choose(), 1)

    def be_forgotten(self):
        self.call(Update(registration=self.sync.outbox.state.registration, leave=True))

    def stored(self):
        return sum(self.server.admin.status("x").pulls.values())


def test_a_delta_whose_answer_is_lost_counts_once_and_what_came_since_follows(server):
    script = Script(server)
    script.play(3)
    script.send()
    script.play(4)
    script.exchange()
    assert (script.stored(), script.sync.unsent_rewards()) == (3, 4)
    assert script.sync.flushed < script.sync.begun
    script.flush()
    assert (script.stored(), script.sync.unsent_rewards()) == (7, 0)


def test_a_delta_that_may_have_been_counted_is_not_sent_under_a_new_registration(server):
    script = Script(server)
    script.play(3)
    script.send()
    script.be_forgotten()
    script.play(4)
    script.flush()
    assert (script.stored(), script.core.refused) == (7, {"dropped": 3})


def test_a_delta_that_cannot_have_been_counted_is(server):
    script = Script(server)
    script.play(3)
    script.be_forgotten()
    script.flush()
    assert (script.stored(), script.core.refused) == (3, {})


@pytest.mark.parametrize("by_token", [False, True])
def test_rewards_that_are_not_yet_sent_outlast_a_view(server, by_token):
    script = Script(server, reward_window=60)
    with Agent("x", server=server.url) as other:
        other.choose()
    answer = script.send()
    assert answer.view.HasField("patch")
    for _ in range(300):
        decision = script.agent.choose()
        if decision.arm == "b":
            script.agent.reward(decision.token if by_token else decision, 1)
    script.sync.receive(answer, time.time())
    assert sum(script.agent.choose().arm == "b" for _ in range(20)) > 16


def test_impossible_deltas_and_token_rewards_change_nothing(server):
    script, now = Script(server), time.time()
    model, registration = script.core.model, script.sync.outbox.state.registration

    def tally(value):
        one = np.ones(1)
        rewards = Rewards(now * one, np.array([0]), one, np.array([0]), now * one, value * one)
        return model.encode(model.tally(Observations(rewards=rewards)))[0]

    def status(**delta):
        return script.call(Update(registration=registration, delta=Delta(number=1, **delta))).status

    good = tally(1)
    unknown_arm = good.replace(model.keys[0].tobytes(), bytes(8))
    for bad in (tally(2), tally(-1), tally(math.nan), unknown_arm, b"short", good[:-1]):
        assert status(tally=bad) == INVALID_ARGUMENT
    assert status(tally=good, refused={"other": 1}) == INVALID_ARGUMENT
    assert (status(tally=good), status(tally=good)) == (0, 0)
    registration.agent = 1
    assert status(tally=good) == ABORTED

    honest = {"uid": 0, "issuer": 1, "serial": 1, "arm": model.keys.item(0), "decided": now, "probability": 0.5}
    honest |= {"rewarded": now, "value": 1}
    faults = [{"value": math.nan}, {"value": 2}, {"arm": 1}, {"decided": math.nan}, {"decided": 1e300}, {"uid": 5}]
    faults += [{"probability": 0}, {"rewarded": math.inf}]
    rows = [REWARD_FIELDS.pack(FORMAT, False, *(honest | fault).values()) for fault in [*faults, {}]]
    groups = [TokenRewards(experiment="x", rows=[*rows, b"short"]), TokenRewards(experiment="y", rows=rows[:2])]
    assert script.call(Update(registration=registration, token_rewards=groups)).undeliverable == 2
    result = server.admin.status("x")
    assert (result.pulls, result.rewards["a"], result.refused) == ({"a": 2, "b": 0}, 2, {"invalid": 8, "expired": 1})


def test_deltas_that_arrive_together_are_each_judged_alone(server):
    scripts = [Script(server) for _ in range(5)]
    for count, script in enumerate(scripts, 1):
        for _ in range(count):
            script.agent.reward(script.agent.choose(["b" if count % 2 else "a"]), count / 8)
    first, impossible, unknown, *others = (script.sync.update(time.time()) for script in scripts)
    # Its rewards lie within the extremes of the others', but not within its own.
    impossible.delta.tally = impossible.delta.tally.replace(np.float64(0.25).tobytes(), np.float64(0.5).tobytes())
    unknown.registration.agent = 1
    for updates, statuses in (
        ([first, first, unknown], [0, 0, ABORTED]),
        ([*others, impossible, first], [0, 0, INVALID_ARGUMENT, 0]),
    ):
        answers = server.admin.connection.call(SYNC, SyncRequest(updates=updates)).answers
        assert [answer.status for answer in answers] == statuses
    result = server.admin.status("x", details=True)
    assert (result.pulls, result.rewards) == ({"a": 4, "b": 6}, {"a": 16 / 8, "b": 26 / 8})
    assert [row["pulls"] for row in result.agent_table] == [1, 0, 0, 4, 5]


def test_rewards_outlast_a_view_that_was_made_before_they_arrived(server):
    script = Script(server, reward_window=60)
    (stale := ViewHistory()).publish(script.sync.view.model)
    for _ in range(300):
        decision = script.agent.choose()
        script.agent.reward(decision, decision.arm == "b")
    answer = script.send()
    answer.view.patch.CopyFrom(stale.patch_since(0))
    answer.view.lacks_update = True
    script.sync.receive(answer, time.time())
    assert sum(script.agent.choose().arm == "b" for _ in range(20)) > 16


def test_what_is_handed_over_during_a_call_counts_once(server):
    script = Script(server)
    script.play(3)
    answer = script.send()
    script.play(4)
    outbox = Outbox(script.sync.hand_over(time.time()), Counter())
    script.play(5)
    script.sync.receive(answer, time.time())
    assert script.sync.flushed < script.sync.begun
    script.flush()
    while not outbox.empty:
        update = outbox.update()
        assert outbox.acknowledge(update, script.call(update)) is None
    assert script.stored() == 12


def test_more_token_rewards_than_fit_in_a_call_or_in_memory(server, monkeypatch):
    monkeypatch.setattr("brigand.agent.live.sync.outbox.TOKEN_BYTES_PER_UPDATE", 1)
    monkeypatch.setattr("brigand.agent.live.sync.state.MAX_TOKEN_REWARDS", 2_500)
    script = Script(server)
    for _ in range(2):
        for _ in range(2_501):
            script.agent.reward(script.agent.choose().token, 0.5)
        script.flush()
    assert (script.stored(), server.admin.status("x").refused) == (5_000, {"dropped": 2})


def test_an_agent_is_told_whether_it_is_alone(server):
    script = Script(server)
    assert script.sync.view.alone
    with Agent("x", server=server.url) as other:
        other.flush()
        script.exchange()
        assert not script.sync.view.alone


def test_a_view_carries_only_what_has_changed_and_arrives_whole(server):
    script = Script(server, [f"arm-{number}" for number in range(5_000)])
    for _ in range(3):
        for _ in range(50):
            script.agent.reward(script.agent.choose(["arm-7"]), 1)
        answer = script.send()
        script.sync.receive(answer, time.time())
    whole = script.call(Update(registration=script.sync.outbox.state.registration, known={})).view.patch
    assert script.sync.view.model == patched(b"", whole)
    assert 0 < answer.view.patch.ByteSize() < whole.ByteSize() / 2 < whole.length / 20


@given(st.lists(st.lists(st.sampled_from([b"\0" * 8, b"12345678", b"abc"]), max_size=12).map(b"".join), min_size=1))
def test_a_patch_leads_from_any_earlier_view_to_the_latest(views):
    history = ViewHistory()
    for view in views:
        history.publish(view)
    for earlier in [*views, b"one that it never had"]:
        assert patched(earlier, history.patch_since(revision_of(earlier))) == views[-1]


@pytest.mark.parametrize(("reward", "scale"), [("bounded", 1), ("gaussian", 1e-60), ("gaussian", 1e9)])
def test_a_view_is_rounded_too_finely_to_move_any_arms_share(reward, scale):
    definition, rng = define("x", Spec(live=True, reward=reward), ArmsTable([*"abcd"])), np.random.default_rng(1)
    fleet, agent, slots, ones = LiveModel(definition), LiveModel(definition), np.arange(400) % 4, np.ones(400)
    for now in range(100):
        values = rng.random(400) < np.array([0.5, 0.5, 0.49, 0.5 * (now < 50)])[slots]
        values = scale * (values if reward == "bounded" else 1 + 1e-9 * values)
        rewards = Rewards(now * ones, slots, ones / 4, 0 * slots, now * ones, 1.0 * values)
        fleet.add(fleet.tally(Observations(rewards=rewards)), now)
        agent.take_view(fleet.view(now), now)
        assert agent.policy(None).probabilities == pytest.approx(fleet.policy(None).probabilities, abs=0.01)


@pytest.mark.parametrize("pages_kept", [1, 1_000])
def test_a_server_clock_that_jumps_ten_days_and_back_counts_no_token_twice(monkeypatch, pages_kept):
    monkeypatch.setattr("brigand.common.live.deduplication.PAGES_KEPT", pages_kept)
    now, definition, records = 1.8e9, define("x", Spec(live=True), ArmsTable(["a"])), {}

    def at(time, *decisions):
        coordinator = LiveCoordinator(definition, {key: value for key, value in records.items() if value}, time)
        arm = coordinator.live_model.keys.item(0)
        rows = [REWARD_FIELDS.pack(FORMAT, False, 0, *named, arm, made, 1, time, 1) for *named, made in decisions]
        coordinator.redeem(rows, time)
        records.update(coordinator.take_changes())
        return coordinator.pulls

    decisions = [(issuer, 0, now - issuer) for issuer in range(3)]
    assert at(now, *decisions) == 3
    at(now + 10 * 86_400)
    assert sum(key.startswith("claims") and bool(value) for key, value in records.items()) == min(pages_kept, 3)
    assert at(now + 5, *decisions, (9, 0, now + 1)) == 4


# As releases wrote them, with the key b"key". They are never made again.
TOKEN_SAMPLES = {
    "AQABAAAAAAAAAAIAAAAAAAAAAwAAAAAAAAAEAAAAAAAAAAAAAIB00tpBaMOpYWRsaW5lcw6ea2e2c24072f3f5d95a2a59": (1, b""),
    "AgABAAAAAAAAAAIAAAAAAAAAAwAAAAAAAAAEAAAAAAAAAAAAAIB00tpBaMOpYWRsaW5lcwAAAAAAAADQPwe3515229785ed77b3f49bd07": (
        0.25,
        b"",
    ),
    "AgABAAAAAAAAAAIAAAAAAAAAAwAAAAAAAAAEAAAAAAAAAAAAAIB00tpBaMOpYWRsaW5lcwBidpe-2xfAyUs58N4LMZnj7RTkqx0qdnRQvMG3uR5zxQ"
    "f7fc619d5f5d924b46d7d1cd": (0.25, b"\x80\0"),
}


@pytest.mark.parametrize("token", TOKEN_SAMPLES)
def test_a_token_of_each_format_is_read(token):
    experiment, fields, conditions = TokenKey(SigningKey(secret=b"key")).read(token)
    *decision, probability, _, _ = REWARD_FIELDS.unpack(fields + bytes(16))[1:]
    assert (experiment, experiment_of(token), decision) == ("héadlines", "héadlines", [False, 1, 2, 3, 4, 1.8e9])
    assert (probability, conditions) == TOKEN_SAMPLES[token]


def test_a_delta_is_kept_if_counting_it_fails_unexpectedly(monkeypatch):
    with Server("data", "127.0.0.1:0") as server, Client(server.admin_url) as admin:
        script = Script(SimpleNamespace(admin=admin))
        script.agent.reward(script.agent.choose(), 1)
        with monkeypatch.context() as patch:
            patch.setattr(LiveModel, "add", lambda model, tally, now, senders=None: senders and 1 / 0)
            assert isinstance(script.exchange(), UnavailableError)
        assert script.exchange() is None
        assert sum(admin.status("x").pulls.values()) == 1
