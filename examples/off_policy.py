"""What would another policy have earned? Answered from a decision log by vw-estimators (pip install vw-estimators).

python examples/off_policy.py [LOG]: with no log of yours, it makes one in which the true answer is known.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

from estimators.bandits import cs, snips

from brigand import Agent

RATES = {"phone": {"short": 0.30, "long": 0.20}, "laptop": {"short": 0.25, "long": 0.45}}


def policy(context, eligible):
    """The policy to be judged, as its chance of choosing each arm. This one tosses a coin on phones."""
    return {"short": 0.5, "long": 0.5} if context["device"] == "phone" else {"long": 1}


def joined(log):
    """Each decision with its reward. Only the first reward counts, and a decision that got none counts as 0."""
    with Path(log).open(encoding="utf-8") as lines:
        records = sorted(map(json.loads, lines), key=lambda record: record["time"])
    rewards = {record["id"]: record["reward"] for record in reversed(records) if record["type"] == "reward"}
    return [(record, rewards.get(record["id"], 0)) for record in records if record["type"] == "decision"]


def evaluate(log, policy):
    """The policy's mean reward, and a 95% interval that holds although the log's own policy kept changing."""
    estimator, interval = snips.Estimator(), cs.Interval(rmin=0, rmax=1)
    for decision, reward in joined(log):
        chance = policy(decision["context"], decision["eligible"]).get(decision["arm"], 0)
        estimator.add_example(decision["probability"], reward, chance)
        interval.add_example(decision["probability"], reward, chance)
    return estimator.get(), interval.get(alpha=0.05)


def make_log(log, decisions=20_000, seed=1):
    luck = random.Random(seed)
    # A log can judge only the choices that it sometimes made, which min_share sees to.
    with Agent("layout", ["short", "long"], min_share=0.1, log=log, seed=seed) as agent:
        for _ in range(decisions):
            device = luck.choice(list(RATES))
            decision = agent.choose(context={"device": device})
            agent.reward(decision, luck.random() < RATES[device][decision.arm])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        log = sys.argv[1] if sys.argv[1:] else Path(folder, "decisions.jsonl")
        if not sys.argv[1:]:
            make_log(log)
            print("The true value is 0.350.")
        estimate, (low, high) = evaluate(log, policy)
    print(f"The policy would have earned {estimate:.3f} a decision ({low:.3f} to {high:.3f}).")
