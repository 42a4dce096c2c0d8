"""What 0.2.0 stores must open, whole, in every later release. The sample is never made again."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import brigand
from brigand.agent.live.local_state import folder_for
from brigand.common.rpc.urls import resolve

SAMPLES = Path(__file__).parent / "samples"
SAMPLE = SAMPLES / "format-2"


@pytest.fixture
def server(unstarted_server):
    unstarted_server.data.mkdir()
    shutil.copy(SAMPLE / "experiments.sqlite", unstarted_server.data)
    return unstarted_server.start()


def test_it_opens_whole_and_goes_on_without_repeating_a_call(server):
    for name, facts in json.loads((SAMPLE / "expected.json").read_text()).items():
        assert {key: server.admin.status(name)[key] for key in facts} == facts
    for name in ("half-played", "half-searched"):
        before = server.admin.calls(name)["reward"]
        assert len(before) == 60
        brigand.Worker(name, server.url, lambda arm, pull: 0.5).run()
        assert server.admin.status(name).state == "finished"
        assert server.admin.calls(name)["reward"][:60] == before
    calls = server.admin.calls("half-searched")
    assert len(set(zip(calls["arm"], calls["case"], strict=True))) == len(calls["arm"])


def test_an_agents_saved_rewards_are_delivered(server):
    shutil.copytree(SAMPLE / "state", folder_for(Path("state"), "live", resolve(server.url).fingerprint))
    with brigand.Agent("live", server=server.url, state="state") as agent:
        assert sum(agent.result().pulls.values()) == 425


def test_a_saved_model_still_knows_its_visitors():
    shutil.copytree(SAMPLE / "alone", "alone")
    with brigand.Agent("alone", state="alone") as agent:
        assert sum(agent.result().pulls.values()) == 300
        for device, best in (("phone", "a"), ("desktop", "b")):
            assert sum(agent.choose(context={"device": device, "basket": 0.5}).arm == best for _ in range(100)) > 60


def test_an_upgraded_store_says_so_to_an_older_release(unstarted_server):
    shutil.copytree(SAMPLES / "format-1", unstarted_server.data)
    unstarted_server.start()
    with closing(sqlite3.connect(unstarted_server.data / "experiments.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone()[0] > 1
