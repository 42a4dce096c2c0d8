"""What `status`, `stop` and the page say of live traffic."""

import random

from conftest import cli
from test_pages import fetch, printed_address

from brigand import Agent


def play(agent, rates, rounds):
    luck = random.Random(0)
    for _ in range(rounds):
        for decision in [agent.choose() for _ in range(100)]:
            agent.reward(decision, luck.random() < rates[decision.arm])
        agent.flush()


def test_without_a_clear_winner_status_says_so_and_stop_asks_for_one(server):
    with Agent("x", ["a", "b"], server.url) as agent:
        play(agent, {"a": 1, "b": 1}, 3)
    assert cli("status", "x", "--server", server.agent_file).stdout.startswith("No arm is a clear winner")
    assert "--winner" in cli("stop", "x", "--server", server.admin_file, status=1).stderr
    cli("stop", "x", "--winner", "b", "--server", server.admin_file)
    assert "b was named the winner, but no arm" in cli("status", "x", "--server", server.agent_file).stdout


def test_the_page_shows_shares_changes_and_lift_and_nothing_of_rounds(server):
    with Agent("x", ["old", "<new>"], server.url, control="old") as agent:
        play(agent, {"old": 0.5, "<new>": 0.99}, 20)
        play(agent, {"old": 0.5, "<new>": 0.0}, 10)
    status = cli("status", "x", "--server", server.agent_file).stdout
    assert "<new> fell from 0.9" in status
    page = fetch(f"{printed_address(server)}experiment?name=x").text
    for shown in ("Shares", "Rates", "Changes", "share now", "lift", "&lt;new&gt; fell from"):
        assert shown in page
    for absent in ("<new>", "regret", "Rounds", "seed 0"):
        assert absent not in page
