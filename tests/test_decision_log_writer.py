import json
import resource
import stat
import threading
from pathlib import Path

import numpy as np
import pytest

from brigand.agent.live import decision_log
from brigand.agent.live.decision_log import DecisionLog
from brigand.common.errors import InputError


def decide(log, serial, context=None):
    log.decision(255, serial, 1.5, "a\n", 0.25, ("a\n", "b"), context)


def lines(name="log.jsonl"):
    return Path(name).read_text().splitlines()


def test_records_are_private_json_lines_and_the_file_can_be_rotated():
    log, context = DecisionLog("log.jsonl", "routes"), {"size": np.int64(3), "gap": float("nan")}
    decide(log, 1, context)
    context["size"] = 4
    log.flush(None)
    Path("log.jsonl").rename("old.jsonl")
    log.reward("routes", 255, 1, 2.5, 1.0)
    log.flush(None)
    log.close()
    both = {"experiment": "routes", "id": "ff-1"}
    choice = {"arm": "a\n", "probability": 0.25, "eligible": ["a\n", "b"], "context": {"size": 3, "gap": None}}
    assert list(map(json.loads, lines("old.jsonl"))) == [{"type": "decision", "time": 1.5, **both, **choice}]
    assert list(map(json.loads, lines())) == [{"type": "reward", "time": 2.5, "reward": 1, **both}]
    assert stat.S_IMODE(Path("log.jsonl").stat().st_mode) == 0o600


def test_a_function_that_hangs_or_fails_blocks_nothing_and_every_record_is_accounted_for(monkeypatch, caplog):
    monkeypatch.setattr(decision_log, "MAX_WAITING_BYTES", 5_000)
    released, seen = threading.Event(), []

    def slow(record):
        released.wait()
        seen.append(1 / (record["id"] != "ff-0"))

    log = DecisionLog(slow, "routes")
    for serial in range(100):
        decide(log, serial)
    assert not seen
    released.set()
    log.flush(None)
    log.close()
    assert 10 <= len(seen) == 100 - log.dropped < 60
    assert caplog.text.count("dropping records") == 1


def test_a_full_disk_spoils_only_the_lines_that_it_dropped():
    log, limits = DecisionLog("log.jsonl", "routes"), resource.getrlimit(resource.RLIMIT_FSIZE)
    decision_log.log.disabled = True  # Its warning would go to a file too.
    resource.setrlimit(resource.RLIMIT_FSIZE, (400, limits[1]))
    try:
        for serial in range(5):
            decide(log, serial)
        log.flush(None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        decision_log.log.disabled = False
    decide(log, 9)
    log.flush(None)
    log.close()
    assert [json.loads(line)["id"] for line in lines() if line.endswith("}")] == ["ff-0", "ff-1", "ff-9"]
    assert log.dropped == 3


@pytest.mark.parametrize("target", ["no/such/folder.jsonl", ".", 7])
def test_a_log_that_cannot_be_written_is_refused_at_once(target):
    with pytest.raises(InputError, match="log"):
        DecisionLog(target, "routes")
