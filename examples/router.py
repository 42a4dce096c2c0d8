"""Send each prompt to the cheapest language model that can answer it, learning which that is from the answers.

python examples/router.py
"""

import random

from brigand import Agent

# What a call costs, as a share of what a good answer is worth.
PRICES = {"small": 0.01, "coder": 0.08, "large": 0.25}


def describe(prompt: str, plan: str) -> dict[str, str | bool | float]:
    """Whatever may bear on the choice, as it comes. Features that turn out not to matter do no harm."""
    return {"characters": len(prompt), "code": "def " in prompt, "plan": plan}


def answers_well(model: str, prompt: str) -> bool:
    """Stands in for a call to the model, and for a judge or the user's thumb."""
    if "def " in prompt:
        chances = {"small": 0.3, "coder": 0.9, "large": 0.9}
    elif len(prompt) > 1000:
        chances = {"small": 0.4, "coder": 0.4, "large": 0.95}
    else:
        chances = {"small": 0.9, "coder": 0.7, "large": 0.95}
    return random.random() < chances[model]


def next_prompt() -> str:
    return random.choice(["Why ", "Tell me ", "def "]) + "x" * int(random.lognormvariate(6.5, 1))


if __name__ == "__main__":
    # With server=..., every worker that runs this learns from all the others.
    with Agent("router", list(PRICES), reward_range=(-0.25, 1)) as agent:
        for _ in range(10_000):
            prompt = next_prompt()
            decision = agent.choose(context=describe(prompt, random.choice(["free", "team"])))
            agent.reward(decision, answers_well(decision.arm, prompt) - PRICES[decision.arm])
        found = agent.result().context

    for kind in found["kinds"]:
        print(f"{kind['arm']:>5} for {kind['share']:.0%} of prompts: {kind['features']}")
    low, high = found["gain"]["interval"]
    print(f"That gains {low:.2f} to {high:.2f} a prompt over always using {found['best_single_arm']}.")
