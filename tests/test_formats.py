"""What a released version stored must open, whole, in every later one. The samples are never made again."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import brigand
from brigand.server.storage.database import open_database

SAMPLE = Path(__file__).parent / "samples" / "format-1"


@pytest.fixture
def server(unstarted_server):
    shutil.copytree(SAMPLE, unstarted_server.data)
    return unstarted_server.start()


def test_format_1_opens_whole(server):
    expected = json.loads((SAMPLE / "expected.json").read_text())
    assert [entry.name for entry in server.admin.experiments()] == sorted(expected)
    for name, facts in expected.items():
        status = server.admin.status(name)
        assert {key: status[key] for key in facts} == facts
    assert server.admin.status("live").retired == ["c"]
    family = server.admin.families.show("past")
    assert (family.imported, family.real, family.simulated) == (2, 1, 1)


def test_experiments_of_format_1_go_on(server):
    for name in ("half-played", "half-pooled"):
        brigand.Worker(name, server.url).run()
        assert server.admin.status(name).state == "finished"
    with brigand.Agent("live", server=server.url) as agent:
        assert agent.status().arms == ["a", "b", "d"]
        agent.choose()
    assert sum(server.admin.status("live").pulls.values()) == 301


def test_a_migration_runs_once_and_a_failed_one_changes_nothing(tmp_path):
    path, first = tmp_path / "store.sqlite", "CREATE TABLE counts (n); INSERT INTO counts VALUES (1)"
    open_database(path, [first]).close()
    with pytest.raises(brigand.BrigandError, match="no such table"):
        open_database(path, [first, "UPDATE counts SET n = 5; DROP TABLE missing"])
    for _ in range(2):
        open_database(path, [first, "UPDATE counts SET n = n * 10"]).close()
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT n FROM counts").fetchall() == [(10,)]
