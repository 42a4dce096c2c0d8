"""`brigand.Algorithm`: what a user's own algorithm can do and how its faults show; and DPE2, which is written on it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import cli, cli_json
from fleets import definition, played

import brigand
from brigand.common.algorithms import registry
from brigand.common.algorithms.payloads import decode, encode
from brigand.common.spec.options import ALGORITHMS
from brigand.common.stats.regret import gaps

HALVING = "halving:Halving"


@pytest.fixture
def example(monkeypatch, tmp_path):
    shutil.copy(Path(__file__).parent.parent / "examples" / "halving.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.fixture
def play_own(monkeypatch, tmp_path, request):
    """Plays a class whose two steps have these bodies. The agent's is on line 4, and the coordinator's on line 6."""
    monkeypatch.syspath_prepend(tmp_path)

    def play(agent, coordinator, **options):
        module = f"own_{abs(hash(request.node.name))}"
        Path(f"{module}.py").write_text(
            f"import brigand\nclass Own(brigand.Algorithm):\n  def agent_step(self, agent, message):\n    {agent}\n"
            f"  def coordinator_step(self, fleet, reports):\n    {coordinator}\n"
        )
        options = {"arms": {"a": 0.0, "b": 1.0}, "agents": 2, "horizon": 100, "runs": 1, "seed": 1} | options
        return brigand.simulate(algorithm=f"{module}:Own", **options)

    return play


def test_the_options_name_the_algorithms_that_there_are():
    built_in = {name for name in registry._ALGORITHMS if ":" not in name}
    assert set(ALGORITHMS) == built_in | {"central", "independent"}


@pytest.mark.usefixtures("example")
def test_it_plays_on_processes_as_it_does_in_a_simulation_beside_built_in_ones():
    options = "--algorithm", f"{HALVING},dpe2", "--agents", 2, "--horizon", 3000, "--seed", 3
    real, simulated = cli_json("run", *options), cli_json("simulate", *options, "--runs", 1)
    assert [result.algorithm for result in real] == [HALVING, "dpe2"]
    for ran, twin in zip(real, simulated, strict=True):
        assert (ran.pulls, ran.rounds, ran.bytes) == (twin.pulls, twin.rounds, twin.bytes)
        assert (sum(ran.pulls.values()), ran.latency_ms["p50"] > 0) == (6000, True)


@pytest.mark.usefixtures("example")
def test_a_server_or_an_agent_loads_only_what_its_own_command_names(unstarted_server):
    server = unstarted_server.start("--algorithm", HALVING)
    with pytest.raises(brigand.InputError, match="--algorithm halving:Other"):
        server.admin.create("y", algorithm="halving:Other")
    server.admin.create("x", arms={"a": 0.1, "b": 0.9}, algorithm=HALVING, agents=1, horizon=100, lease=0.5)
    agent = "agent", "x", "--server", server.agent_file
    assert f"--algorithm {HALVING}" in cli(*agent, status=2).stderr
    cli(*agent, "--algorithm", HALVING)
    assert server.admin.status("x").pulls == {"a": 5, "b": 95}


@pytest.mark.usefixtures("example")
@pytest.mark.parametrize("algorithm", [HALVING, "dpe2", "elimination", "paper-literal", "pooled"])
def test_a_coordinator_that_restarts_after_every_round_orders_the_same_pulls(algorithm):
    registry.allow_algorithm(algorithm)
    chosen = definition(np.linspace(0.3, 0.7, 9), algorithm=algorithm, agents=3, horizon=2000)

    def draw(arms, rank, rng):
        return rng.random(len(arms)) < (0.3 + arms / 20) * (1 - rank / 4)

    steady, restarted = played(chosen, draw), played(chosen, draw, restarts=True)
    assert len(steady.history) > 3
    assert (steady.totals.pulls.tolist(), steady.history) == (restarted.totals.pulls.tolist(), restarted.history)


def test_reports_reach_the_coordinator_by_rank_and_each_agent_gets_its_own_message(play_own):
    agent = "return agent.pull(message or 0, 10 + agent.rank)"
    coordinator = "fleet.send(0); fleet.send(1, to=max(reports, key=lambda rank: reports[rank].pulls[0]))"
    # Agent 1 makes 11 pulls a round, all but the first 11 of b, and agent 0 loses a step in each round.
    result = play_own(agent, coordinator, horizon=99)
    assert (result.pulls, result.rounds) == ({"a": 11 + 90, "b": 88}, 10)


def test_agents_that_are_behind_catch_up_on_the_leader_and_none_passes_the_horizon(play_own):
    result = play_own("agent.pull([0, 0], 10**15 * agent.rank)", "fleet.leader = 1")
    assert result.pulls == {"a": 100, "b": 100}


@pytest.mark.parametrize(
    ("agent", "coordinator", "said"),
    [
        ("1 / 0", "pass", r"Own failed at own_\d+.py, line 4: ZeroDivisionError"),
        ("agent.pull(0)", "reports[5]", r"line 6: KeyError: 5"),
        ("agent.pull(2)", "pass", "line 4: .*arms are whole numbers from 0 to 1, not 2"),
        ("agent.pull(-1)", "pass", "not -1"),
        ("agent.pull('a')", "pass", "not 'a'"),
        ("agent.pull(0, float('nan'))", "pass", "cannot be pulled nan times"),
        ("return {1, 2}", "pass", "a set cannot be sent or stored"),
        ("agent.pull(0)", "self.state['f'] = print", "cannot be sent or stored"),
        ("agent.pull(0)", "fleet.finish(2)", "the leader must be an arm's number, not 2"),
        ("pass", "pass", "no agent has pulled an arm in 1,000 rounds"),
    ],
)
def test_a_fault_is_one_line_that_names_its_cause(play_own, agent, coordinator, said):
    with pytest.raises(brigand.BrigandError, match=said):
        play_own(agent, coordinator)


@pytest.mark.parametrize(
    ("name", "said"),
    [("brigand:Algorithm", "must define agent_step and coordinator_step"), ("brigand:Rule", "must be a subclass")],
)
def test_what_is_no_algorithm_is_refused(name, said):
    with pytest.raises(brigand.InputError, match=said):
        brigand.simulate(algorithm=name)


def test_payloads_come_back_as_they_went_and_bad_ones_are_refused():
    table = np.arange(6, dtype=np.int16).reshape(2, 3)
    back = decode(encode({1: [np.float32(0.5), "é", None], "table": table}))
    assert (back[1], back["table"].dtype, back["table"].tolist()) == ([0.5, "é", None], np.int16, table.tolist())
    packed = encode(table)
    for bad in (packed[:-1], packed + b"\0", packed.replace(b"<i2", b"|O8"), b"\xc1", b"\x91" * 5000, b"\xd4\x02\0"):
        with pytest.raises(brigand.InputError):
            decode(bad)


def test_dpe2_agrees_with_its_authors_code():
    """Which had a regret of 310 on these arms, with 6 announcements."""
    chosen = [definition(np.linspace(0.1, 0.9, 10), algorithm="dpe2", agents=8, seed=seed) for seed in range(30)]
    runs = [played(each) for each in chosen]
    assert np.mean([run.totals.pulls @ gaps(chosen[0]) for run in runs]) == pytest.approx(310, rel=0.25)
    assert np.mean([len(run.history) - 3 for run in runs]) == pytest.approx(6, abs=3)
    assert {run.pulls for run in runs} == {800_000}
