"""Messages that no honest agent sends change nothing, and harm no other agent."""

import math

import numpy as np
import pytest

import brigand
from brigand.common import limits
from brigand.common.errors import InputError, NotFoundError, StaleError
from brigand.common.rpc import methods
from brigand.proto.algorithms_pb2 import EliminationReport
from brigand.proto.experiment_pb2 import Counts, Definition, Settings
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
    server.admin.create("x", arms={"a": 0.1, "b": 0.9, "c": 0.5}, agents=1, horizon=3000, algorithm="paper")
    call = server.admin.connection.call
    welcome = call(methods.JOIN, JoinRequest(experiment="x", request=7))
    seat = {"experiment": welcome.definition.uid, "member": welcome.member}

    def exchange(**fields):
        own = {key: fields.pop(key) for key in list(fields) if key in EliminationReport.DESCRIPTOR.fields_by_name}
        envelope = seat | {"clock": 10, "payload": EliminationReport(**own).SerializeToString()}
        return call(methods.EXCHANGE, Report(**envelope | fields))

    bad = [{"counts": Counts(arms=[0], table=table(*row))} for row in [*IMPOSSIBLE, (11, 1, 0)]]
    bad += [{"arm_counts": each["counts"]} for each in bad] + [{"variance": math.nan}, {"variance": -1}]
    bad += [{"counts": Counts(arms=[3], table=table(1, 1, 0))}, {"counts": Counts(arms=[0, 0], table=table(*[0] * 6))}]
    bad += [{"dropped": [3]}, {"dropped": [1, 1]}, {"clock": 3001}, {"phase": 10**6}]
    bad += [{"latency_ms": math.nan}, {"regret": math.nan}, {"regret": math.inf}, {"sample": 0.5}, {"payload": b"\xff"}]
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
    assert exchange(round=1, sample=0.5, arm=1, held=3).task == Directive.STEP
    with pytest.raises(StaleError):
        exchange(**honest)
    assert server.admin.status("x").pulls == {"a": 5, "b": 5, "c": 0}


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
