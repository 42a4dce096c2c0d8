"""Messages that no honest agent sends change nothing, and harm no other agent."""

import math
import time

import numpy as np
import pytest

import brigand
from brigand.common import limits
from brigand.common.errors import InputError, NotFoundError, StaleError
from brigand.common.live.timeline import arm_keys
from brigand.common.rpc import methods
from brigand.proto.experiment_pb2 import Counts, Definition, Settings
from brigand.proto.live_pb2 import Bucket, Claim, Claims, Delta, RegisterRequest
from brigand.proto.rounds_pb2 import Directive, JoinRequest, Report


def table(*numbers):
    return np.array(numbers, "<f8").tobytes()


# Pulls, the sum of rewards, and M2.
IMPOSSIBLE = [
    (math.nan, 0, 0),
    (1, math.nan, 0),
    (1, 0, math.nan),
    (math.inf, 1, 0),
    (-1, 0, 0),
    (1.5, 1, 0),
    (2, 3, 0),
    (2, -1, 0),
    (0, 1, 0),
    (2, 1, -1),
    (2, 1, 9),
    (1e15, 1, 0),
    (2, 1),
]


def test_bad_reports(server):
    server.admin.create("x", arms={"a": 0.1, "b": 0.9, "c": 0.5}, agents=1, horizon=3000)
    call = server.admin.connection.call
    welcome = call(methods.JOIN, JoinRequest(experiment="x", request=7))
    seat = {"experiment": welcome.definition.uid, "member": welcome.member}

    def exchange(**fields):
        return call(methods.EXCHANGE, Report(**seat | {"clock": 10} | fields))

    bad = [{"counts": Counts(arms=[0], table=table(*row))} for row in [*IMPOSSIBLE, (11, 1, 0)]]
    bad += [{"counts": Counts(arms=[3], table=table(1, 1, 0))}, {"counts": Counts(arms=[0, 0], table=table(*[0] * 6))}]
    bad += [{"dropped": [3]}, {"dropped": [1, 1]}, {"given_up": {9: "?"}}, {"clock": 3001}, {"phase": 10**6}]
    bad += [{"latency_ms": math.nan}, {"regret": math.nan}, {"regret": math.inf}, {"sample": 0.5}]
    for fields in bad:
        with pytest.raises(InputError):
            exchange(**fields)
    for fields in ({"round": 1}, {"member": 8}):
        with pytest.raises(StaleError):
            exchange(**fields)
    with pytest.raises(NotFoundError):
        exchange(experiment=1)
    assert server.admin.status("x").rounds == 0

    honest = {"counts": Counts(arms=[0, 1], table=table(5, 5, 1, 4, 0.8, 0.8)), "phase": 2}
    assert exchange(**honest) == exchange(**honest)
    for fields in ({"sample": math.nan}, {"sample": 1.5}, {"sample": 0.5, "arm": 3}, {"held": 4}, honest):
        with pytest.raises(InputError):
            exchange(round=1, **fields)
    assert exchange(round=1, sample=0.5, arm=1, held=3).task == Directive.SAMPLE
    with pytest.raises(StaleError):
        exchange(**honest)
    assert server.admin.status("x").pulls == {"a": 5, "b": 5, "c": 0}


def test_bad_deltas_and_claims(server):
    call, (key,) = server.admin.connection.call, arm_keys("a")
    registration = call(methods.REGISTER, RegisterRequest(seed=Definition(name="x", arms=["a", "b"])))
    good = Bucket(arms=key.tobytes(), table=table(2, 2, 1, 0.5))

    def sync(*buckets, **fields):
        addressed = {"experiment": registration.experiment, "agent": registration.agent, "number": 1}
        return call(methods.SYNC, Delta(buckets=buckets, **addressed | fields))

    bad = [Bucket(arms=key.tobytes(), table=table(2, *row)) for row in IMPOSSIBLE]
    bad += [Bucket(arms=arms, table=good.table) for arms in (arm_keys("z").tobytes(), b"short", b"")]
    for bucket in [*bad, Bucket(arms=key.tobytes(), table=table(-2, 2, 1, 0.5))]:
        with pytest.raises(InputError):
            sync(good, bucket)
    with pytest.raises(InputError):
        sync(good, refused={"other": 1})
    with pytest.raises(StaleError):
        sync(good, agent=1)
    for _ in range(2):
        sync(good)

    honest = {"arm": int(key), "decided": time.time(), "rewarded": time.time(), "reward": 1}
    faults = [{"reward": math.nan}, {"reward": 2}, {"arm": 1}, {"decided": math.nan}, {"decided": 1e300}, {"uid": 5}]
    call(methods.REDEEM, Claims(experiment="x", claims=[Claim(**honest | fault) for fault in [*faults, {}]]))
    status = server.admin.status("x")
    assert (status.pulls, status.rewards["a"], status.refused) == ({"a": 3, "b": 0}, 2, {"invalid": 6})


def test_bad_definitions(server):
    faults = [
        {"name": ""},
        {"name": "two\nlines"},
        {"arms": []},
        {"arms": ["a", "a"]},
        {"arms": map(str, range(limits.MAX_ARMS + 1))},
        {"means": [0.5]},
        {"means": [0.5, math.nan]},
        {"settings": Settings(agents=limits.MAX_AGENTS + 1)},
        {"settings": Settings(algorithm="central")},
        {"settings": Settings(lease=math.nan)},
        {"settings": Settings(reward_range=[1])},
        {"settings": Settings(rule="os:system")},
    ]
    for fault in faults:
        with pytest.raises(brigand.InputError):
            server.admin.submit(Definition(**{"name": "x", "arms": ["a", "b"]} | fault))
    assert server.admin.experiments() == []
