"""What the tests of an Agent with a server share."""

from collections import Counter

ARMS = ["a", "b", "c"]


def play(agent, decisions, best="b"):
    chosen = Counter()
    for _ in range(decisions):
        decision = agent.choose()
        agent.reward(decision, decision.arm == best)
        chosen[decision.arm] += 1
    return chosen


def pulls(server, name="x"):
    return Counter(server.admin.status(name).pulls)
